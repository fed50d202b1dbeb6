"""How answers are marked. Each kind of task is a file here."""

from collections.abc import Sequence

from llmctl.core.wording import counted as counted
from llmctl.data.answer_kinds import key_of as key_of
from llmctl.data.answer_kinds import parsed as parsed
from llmctl.data.answer_kinds import without_thought
from llmctl.data.conversations import Answer
from llmctl.data.final_answers import NUMBER as NUMBER
from llmctl.data.final_answers import marks_an_answer as marks_an_answer
from llmctl.evaluate.tasks.base import Task
from llmctl.evaluate.tasks.labels import Labels
from llmctl.evaluate.tasks.numbers import Numbers
from llmctl.evaluate.tasks.structured import Structured


def make_task(name: str, references: Sequence[Answer], choices: Sequence[str] = (), has_tools: bool = False) -> Task:
    if name == "label":
        return Labels([*(without_thought(reference.shown) for reference in references), *choices])
    if name == "json":
        return Structured(has_tools or any(reference.calls for reference in references))
    return Numbers() if name == "number" else Task()
