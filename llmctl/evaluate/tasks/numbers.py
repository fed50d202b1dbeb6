"""Answers that end in a number, as in GSM8K and MATH."""

from contextlib import suppress
from fractions import Fraction

from llmctl.data.answer_kinds import without_thought
from llmctl.data.conversations import Answer
from llmctl.data.final_answers import NUMBER, final_answer, first_final_answer
from llmctl.evaluate.tasks.base import Mark, Task


class Numbers(Task):
    name = "number"
    metrics = ("number_match",)
    judged_by = ("number_match", "loss")

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        solution = without_thought(reference.text)
        expected = final_answer(solution)
        if expected is None:
            return Mark()
        # Where the reference itself goes on past a first result, so may the answer.
        find = first_final_answer if first_final_answer(solution) == expected else final_answer
        given = find(answer.text or "")
        return Mark({"number_match": given is not None and _value(given) == _value(expected)}, expected, given)


def _value(text: str) -> Fraction | str:
    """Returns a number's exact value, for comparing. An expression is returned as it is written."""
    with suppress(ValueError, ZeroDivisionError):
        if NUMBER.fullmatch(text):
            return Fraction(text.replace(",", ""))
    return text
