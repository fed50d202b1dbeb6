"""Answers that end in a number, as in GSM8K and MATH."""

import re
import unicodedata
from contextlib import suppress
from fractions import Fraction

from llmctl.data.conversations import Answer
from llmctl.evaluate.tasks.base import Mark, Task, without_thought

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
NUMBER = re.compile(rf"(?:(?<![0-9A-Za-z)])-)?(?:{_DIGITS})(?:/[0-9]+|[eE][-+]?[0-9]{{1,3}}(?![0-9]))?")
_AFTER_HASHES = re.compile(r"(?<!#)#### *(-?\.?[0-9].*)")  # And not a Markdown heading.
_BOX = "\\boxed{"
_FRACTION = re.compile(r"\\frac\{([0-9]+)\}\{([0-9]+)\}")
_DECORATION = re.compile(r"\\?[$%¥€£]|\\[!,;]|\\left|\\right|\^\{?\\circ\}?|(?<=[0-9])\s?\\text\{[^{}]*\}")


class Numbers(Task):
    name = "number"
    metrics = ("number_match",)
    judged_by = ("number_match", "loss")

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        expected, given = final_answer(without_thought(reference.text)), final_answer(answer.text or "")
        if expected is None:
            return Mark()
        return Mark({"number_match": given is not None and _value(given) == _value(expected)}, expected, given)


def marked_answer(text: str) -> str | None:
    """What is in the last \\boxed{}, or the number after the last ####."""
    text = _plain(text)
    if _BOX in text:
        inside, depth = text.rpartition(_BOX)[2], 1
        for end, char in enumerate(inside):
            if not (depth := depth + (char == "{") - (char == "}")):
                return re.sub(r"^[A-Za-z]=", "", "".join(inside[:end].split())) or None
    # A heading such as "#### 1. Add them" has more lines under it.
    after = _AFTER_HASHES.findall(text)[-1:]
    is_heading = bool(after and re.match(r"[0-9]+[.)] +\S", after[0]))
    return NUMBER.findall(after[0])[0] if after and not is_heading else None


def final_answer(text: str) -> str | None:
    """The marked one, else the last number."""
    return marked_answer(text) or next(reversed(NUMBER.findall(_plain(text))), None)


def _plain(text: str) -> str:
    text = re.sub("[０-９．－]", lambda char: unicodedata.normalize("NFKC", char[0]), text).replace("−", "-")
    text = re.sub(r"\\[dt]frac", r"\\frac", text).replace("{,}", ",")
    return _FRACTION.sub(r"\1/\2", _DECORATION.sub("", text))


def _value(text: str) -> Fraction | str:
    """An expression is compared as it is written."""
    with suppress(ValueError, ZeroDivisionError):
        if NUMBER.fullmatch(text):
            return Fraction(text.replace(",", ""))
    return text
