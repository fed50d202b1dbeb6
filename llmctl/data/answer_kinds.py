"""Tells whether reference answers are labels, numbers, JSON or free text, and reads those that are labels or JSON."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from llmctl.core.wording import counted
from llmctl.data.conversations import Answer
from llmctl.data.final_answers import NUMBER, marks_an_answer
from llmctl.data.records import checked
from llmctl.files.text import refuse_constant

NOT_JSON = object()
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)
_THOUGHT = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_MOST = 0.8  # The share of the references that must be of a kind. A few may be odd.
_DISTINCT_SHARE = 0.75  # Labels repeat, so at most this share of them differ.
_LABEL_CHARS = 64
_LABEL_WORDS = 6
_NUMBERED_LABELS = 20  # Whole numbers below this may be labels.


def guess_kind(references: Sequence[Answer]) -> tuple[str, str]:
    """Returns "label", "number", "json" or "text" for these references, and the reason."""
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
    are_repeated = len(distinct) <= _DISTINCT_SHARE * len(texts)
    are_numbers = _most([bool(NUMBER.fullmatch(text)) for text in texts])
    if are_numbers and not (are_repeated and all(map(_may_number_a_label, distinct))):
        return "number", "the references are numbers"
    if are_repeated and _most([len(text) <= _LABEL_CHARS and len(text.split()) <= _LABEL_WORDS for text in texts]):
        return "label", f"the references are {counted(len(distinct), 'short text')}, repeated"
    return "text", "the references are not labels, JSON or numbers"


def _may_number_a_label(text: str) -> bool:
    return text.lstrip("-").isdigit() and len(text) < 3 and int(text) < _NUMBERED_LABELS


def _most(flags: list[bool]) -> bool:
    return sum(flags) >= _MOST * len(flags)


def without_thought(text: str | None) -> str:
    """Returns a reference without its opening <think> block, since an answer comes without its reasoning too."""
    return _THOUGHT.sub("", text or "").strip()


def key_of(label: str) -> str:
    """Returns the form in which labels are compared, which ignores case, width, spacing, quotes and a full stop."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return text.rstrip(".。").strip("\"'`“”「」").rstrip(".。") or text


def parsed(text: str, fenced: bool) -> Any:
    """Returns the JSON value that a text holds, read as strictly as a program would, or NOT_JSON.

    With `fenced`, the JSON may be inside a Markdown code fence.
    """
    inner = _FENCED.fullmatch(text) if fenced else None
    try:
        value = json.loads(inner[1] if inner else text, parse_constant=refuse_constant)
    except (ValueError, RecursionError):
        return NOT_JSON
    return NOT_JSON if checked(0, {"": value}).fault else value
