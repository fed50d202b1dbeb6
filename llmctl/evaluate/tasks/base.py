"""What a kind of task does: marks one answer, and sums a model's marks up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llmctl.data.conversations import Answer
from llmctl.evaluate.noise import Average


@dataclass(frozen=True)
class Mark:
    """How good one answer is.

    The keys of `scores` and `fields` depend on the reference alone, so all models are averaged over the same rows.
    """

    scores: dict[str, float] = field(default_factory=dict)  # By metric.
    expected: str | None = None  # A label or a final answer, as it was found in the reference.
    given: str | None = None  # The label or final answer that was found in the model's answer.
    fields: dict[str, list[bool]] = field(default_factory=dict)  # Whether each value under a path is right.
    invented: list[str] = field(default_factory=list)  # The path of each value whose path the reference lacks.
    prompt: str | None = None  # A key that rows with the same prompt share, for the noise test.

    @property
    def wrong_fields(self) -> list[str]:
        wrong = [path for path, values in self.fields.items() if not all(values)]
        return wrong + list(dict.fromkeys(self.invented))


@dataclass(frozen=True)
class Summary:
    """What a task adds to a model's figures, from all of its marks together."""

    averages: dict[str, Average] = field(default_factory=dict)  # By metric, beside the plain means of the scores.
    parts: dict[str, Average] = field(default_factory=dict)  # Each label's F1, or each field's accuracy.
    details: dict[str, Any] = field(default_factory=dict)  # For --json.


class Task:
    """The task of free text, and the base class of the other tasks."""

    name = "text"
    metrics: tuple[str, ...] = ("exact_match", "rouge_l", "chrf")  # As its table shows them.
    judged_by: tuple[str, ...] = ("loss", "chrf")  # The first that could be measured; the rest break ties.

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        """Returns the task's own scores of an answer. There are none if the reference does not suit the task."""
        return Mark()

    def summarise(self, marks: Sequence[Mark]) -> Summary:
        return Summary()
