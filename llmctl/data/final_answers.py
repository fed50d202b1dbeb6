"""Finds the final answer in a worked solution, as in GSM8K and MATH."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
NUMBER = re.compile(rf"(?:(?<![0-9A-Za-z)])-)?(?:{_DIGITS})(?:/[0-9]+|[eE][-+]?[0-9]{{1,3}}(?![0-9]))?")
# A Markdown heading, such as "#### 1. Add them", is no answer.
_AFTER_HASHES = re.compile(r"(?<!#)#### *(?![0-9]+[.)] +\S)(-?\.?[0-9].*)")
# No other number may follow in the clause, as one does in "the answer is 6 * 3 = 18".
_STATED = re.compile(
    rf"(?:answer is|answer:|答案[是为為:：])[ :：*]*+((?>{NUMBER.pattern}))(?=[^0-9\n.,。，]{{0,80}}(?:[\n.,。，]|$))",
    re.IGNORECASE,
)
_NEXT_QUESTION = re.compile(
    r"^[#*\[ ]*+(?:(?:question|problem|q|instruction|human|user|问题|题目|问|用户) ?[0-9]*[*\]]*[:：]|user$)",
    re.IGNORECASE | re.MULTILINE,
)
_BOX = "\\boxed{"
_FRACTION = re.compile(r"\\frac\{([0-9]+)\}\{([0-9]+)\}")
_DECORATION = re.compile(r"\\?[$%¥€£]|\\[!,;]|\\left|\\right|\^\{?\\circ\}?|(?<=[0-9])\s?\\text\{[^{}]*\}")


class _FinalAnswer(NamedTuple):
    """A final answer, and where it stands in its text."""

    start: int
    end: int
    text: str


def marks_an_answer(text: str) -> bool:
    """Tells whether a text has a \\boxed{}, or a number after ####."""
    return bool(_marked_answers(_normalised(text)))


def final_answer(text: str) -> str | None:
    """Returns the last of a text's final answers."""
    finals = _final_answers(_normalised(text))
    return finals[-1].text if finals else None


def first_final_answer(text: str) -> str | None:
    """Returns the first of a text's final answers: a model that does not stop goes on to questions of its own."""
    for part in _NEXT_QUESTION.split(_normalised(text)):
        if finals := _final_answers(part):
            chosen = finals[0]
            for later in finals[1:]:  # One that follows on the same line, and after no question, is a correction.
                if re.search("[\n?？]", part[chosen.end : later.start]):
                    break
                chosen = later
            return chosen.text
    return None


def _final_answers(text: str) -> list[_FinalAnswer]:
    """Returns the marked answers, else those stated as in "the answer is 5", else the last number."""
    stated = [_FinalAnswer(*match.span(), match[1]) for match in _STATED.finditer(text)]
    numbers = [_FinalAnswer(*match.span(), match[0]) for match in NUMBER.finditer(text)]
    return _marked_answers(text) or stated or numbers[-1:]


def _marked_answers(text: str) -> list[_FinalAnswer]:
    """Returns the answers that are in a box or after ####, in the text's order."""
    after_hashes = [_FinalAnswer(*match.span(), NUMBER.findall(match[1])[0]) for match in _AFTER_HASHES.finditer(text)]
    return sorted([*_boxed_answers(text), *after_hashes])


def _boxed_answers(text: str) -> Iterator[_FinalAnswer]:
    """Yields what each box holds, without spaces and without an "x=" in front. A box that is not closed ends it."""
    end = 0
    while (start := text.find(_BOX, end)) >= 0:
        inside = start + len(_BOX)
        end = inside
        depth = 1
        while depth:
            if end == len(text):
                return
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            end += 1
        unspaced = "".join(text[inside : end - 1].split())
        content = re.sub(r"^[A-Za-z]=", "", unspaced)
        if content:
            yield _FinalAnswer(start, end, content)


def _normalised(text: str) -> str:
    """Returns a text with ASCII digits, with fractions as a/b, and without units and LaTeX's decoration."""
    text = re.sub("[０-９．－]", lambda char: unicodedata.normalize("NFKC", char[0]), text).replace("−", "-")
    text = re.sub(r"\\[dt]frac", r"\\frac", text).replace("{,}", ",")
    return _FRACTION.sub(r"\1/\2", _DECORATION.sub("", text))
