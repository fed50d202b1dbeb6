"""Tells which kind of task some references are of. A kind is a file here."""

from collections.abc import Sequence

from llmctl.data.conversations import Answer
from llmctl.evaluate.tasks.base import Task, without_thought
from llmctl.evaluate.tasks.labels import Labels, key_of
from llmctl.evaluate.tasks.numbers import NUMBER, Numbers, marks_an_answer
from llmctl.evaluate.tasks.structured import Structured, parsed
from llmctl.wording import counted

_MOST = 0.8  # Of the references: a few may be odd.
_LABEL_CHARS, _LABEL_WORDS = 64, 6
_NUMBERED_LABELS = 20


def make_task(name: str, references: Sequence[Answer], choices: Sequence[str] = (), has_tools: bool = False) -> Task:
    if name == "label":
        return Labels([*(without_thought(reference.shown) for reference in references), *choices])
    if name == "json":
        return Structured(has_tools or any(reference.calls for reference in references))
    return Numbers() if name == "number" else Task()


def guess_task(references: Sequence[Answer]) -> tuple[str, str]:
    """Returns the name of the task that the references are of, and the reason."""
    texts = [without_thought(reference.text) for reference in references]
    if not texts:
        return "text", "the rows have no references"
    if any(reference.calls for reference in references):
        return "json", "the references call tools"
    if _most([isinstance(parsed(text, fenced=True), dict | list) for text in texts]):
        return "json", "the references are JSON"
    if _most([marks_an_answer(text) for text in texts]):
        return "number", "the references mark a final answer"
    distinct = {key_of(text) for text in texts}
    is_few = len(distinct) <= 0.75 * len(texts)
    if _most([bool(NUMBER.fullmatch(text)) for text in texts]):
        is_few = is_few and all(
            key.lstrip("-").isdigit() and len(key) < 3 and int(key) < _NUMBERED_LABELS for key in distinct
        )
        if not is_few:
            return "number", "the references are numbers"
    if is_few and _most([len(text) <= _LABEL_CHARS and len(text.split()) <= _LABEL_WORDS for text in texts]):
        return "label", f"the references are {counted(len(distinct), 'short text')}, repeated"
    return "text", "the references are not labels, JSON or numbers"


def _most(flags: list[bool]) -> bool:
    return sum(flags) >= _MOST * len(flags)
