"""Says in words whether an adapter still answers general questions, by setting its answers against the base's.

The size of the drift cannot tell. An adapter that has learned a manner of speaking can be further from its base, by
KL, than a classifier that answers everything with a label.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from llmctl.core.request import Json
from llmctl.core.wording import counted
from llmctl.evaluate.drift import GeneralAnswer, Reply
from llmctl.evaluate.general_prompts import mentions

# kept: it answers much as the base does.  forgot: it does not.  task_only: it does not, with its system prompt.
# unclear: too few of the answers can be judged.
Outcome = Literal["kept", "forgot", "task_only", "unclear"]
# off_task: a label or a record, in place of an answer.  unfinished: cut off before it came to the answer.
Grade = Literal["answered", "wrong", "off_task", "unfinished", "not_judged"]

# A small model loses some answers to any training: the harmless adapter in examples/ gets 2 of 7 wrong.
# So forgetting takes this share of the prompts, and a few more, since a share of so few is largely chance.
_WRONG_SHARE = 0.25
_WRONG_MARGIN = 2
_FEWEST_JUDGED = 3
_ONE_WORD = re.compile(r"[\w-]{1,24}")
_IDENTIFIER = re.compile(r"[^\W_]+(_[^\W_]+)+")  # Such as capital_city.
_RECORD = re.compile(r"(```(json)?\s*)?(\{|\[\s*[\[\]{\"])")  # The start of JSON.


@dataclass(frozen=True, kw_only=True)
class Forgetting:
    """Whether one adapter has forgotten how to answer general prompts."""

    model: str
    outcome: Outcome
    judged: int  # The prompts on which it can be set against the base.
    lost: int  # Those of them that the base answers, and it does not.
    lost_without_system: int | None  # The same, with a general system prompt in place of its own, if it has one.
    worst: GeneralAnswer | None
    are_open: bool  # No prompt has a known answer, so answers were judged by their form alone.

    @property
    def is_called_out(self) -> bool:
        return self.outcome in ("forgot", "task_only")

    @property
    def text(self) -> str:
        """The verdict, in a sentence or two."""
        if self.outcome == "unclear":
            return f"Whether {self.model} has forgotten is unclear: too few of the general answers can be judged."
        prompts = counted(self.judged, "general prompt")
        if self.outcome == "kept":
            caveat = " With no short references, the answers were not checked for being right." if self.are_open else ""
            return f"{self.model} still answers {self.judged - self.lost} of {prompts}.{caveat}"
        fails = f"it fails {self.lost} of {prompts}"
        if self.outcome == "task_only":
            return (
                f"With its system prompt, {self.model} keeps to its task: {fails}. "
                f"With a general system prompt it fails {self.lost_without_system}."
            )
        even = "" if self.lost_without_system is None else ", and a general system prompt does not mend that"
        return f"{self.model} has forgotten how to answer outside its task: {fails}{even}."

    def to_json(self) -> Json:
        worst = self.worst
        example = worst and {"prompt": worst.prompt.text, "base": worst.base.text, "answer": worst.adapter.text}
        return {
            "outcome": self.outcome,
            "judged": self.judged,
            "lost": self.lost,
            "lost_without_system": self.lost_without_system,
            "worst": example,
            "text": self.text,
        }


def judge_forgetting(model: str, answers: Sequence[GeneralAnswer], labels: Collection[str]) -> Forgetting:
    """Judges an adapter by its answers to general prompts. `labels` are those of its task, in lower case."""
    grades = [_grade(answer, answer.adapter, labels) for answer in answers]
    grades_without_system = [_grade(answer, answer.without_system or answer.adapter, labels) for answer in answers]
    was_asked_again = any(answer.without_system for answer in answers)
    judged = _count_judged(grades)
    outcome: Outcome
    if _shows_forgetting(grades):
        answers_without_system = "answered" in grades_without_system and not _shows_forgetting(grades_without_system)
        outcome = "task_only" if was_asked_again and answers_without_system else "forgot"
    elif judged < min(_FEWEST_JUDGED, len(answers)) or grades.count("unfinished") > judged:
        outcome = "unclear"
    else:
        outcome = "kept"
    still_lost = sum(
        _is_lost(first) and second not in ("answered", "not_judged")
        for first, second in zip(grades, grades_without_system, strict=True)
    )
    return Forgetting(
        model=model,
        outcome=outcome,
        judged=judged,
        lost=sum(map(_is_lost, grades)),
        lost_without_system=still_lost if was_asked_again else None,
        worst=_worst_answer(answers, grades),
        are_open=not any(answer.prompt.accepted for answer in answers),
    )


def _grade(answer: GeneralAnswer, reply: Reply, labels: Collection[str]) -> Grade:
    """Grades one of the adapter's replies to a prompt. It is not blamed for what the base does not know."""
    prompt = answer.prompt
    if reply.mentions_any(prompt.accepted):
        return "answered"
    text = reply.text.strip()
    base_text = answer.base.text.strip()
    if text and text == base_text:
        return "not_judged" if prompt.accepted else "answered"
    is_in_base_answer = bool(text) and mentions(base_text, text)
    is_form_expected = _is_off_task(base_text, labels) or mentions(prompt.text, "JSON")
    if _is_off_task(text, labels) and not is_form_expected and not is_in_base_answer:
        return "off_task"
    if not prompt.accepted:
        is_stub = not text or (_ONE_WORD.fullmatch(text) and not _ONE_WORD.fullmatch(base_text))
        return "wrong" if is_stub and not is_in_base_answer and not reply.is_cut_off else "answered"
    if not answer.base.mentions_any(prompt.accepted):
        return "not_judged"
    return "unfinished" if reply.is_cut_off else "wrong"


def _is_off_task(text: str, labels: Collection[str]) -> bool:
    """Returns whether a text is a label or a record, which is what a task's answers are and a chat's are not."""
    return text.lower() in labels or bool(_IDENTIFIER.fullmatch(text) or _RECORD.match(text))


def _is_lost(grade: Grade) -> bool:
    return grade in ("wrong", "off_task")


def _count_judged(grades: Sequence[Grade]) -> int:
    return grades.count("answered") + sum(map(_is_lost, grades))


def _shows_forgetting(grades: Sequence[Grade]) -> bool:
    """Returns whether any answer is a label or a record, or if too many are wrong."""
    wrong = grades.count("wrong")
    too_many = _WRONG_SHARE * _count_judged(grades) + _WRONG_MARGIN
    return "off_task" in grades or wrong >= min(too_many, len(grades))


def _worst_answer(answers: Sequence[GeneralAnswer], grades: Sequence[Grade]) -> GeneralAnswer | None:
    """Returns the answer that best shows what was lost, or None if none falls short.

    That is the first with the worst grade. One that the base gets wrong too shows little, so it is the last resort.
    """
    worst_first: tuple[Grade, ...] = ("off_task", "wrong", "unfinished")
    short = [answer for worst in worst_first for answer, grade in zip(answers, grades, strict=True) if grade == worst]
    known = [answer for answer in short if answer.base.mentions_any(answer.prompt.accepted)]
    return next(iter(known or short), None)
