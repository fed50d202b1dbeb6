"""How far a deployed copy agrees with the local model, and what most likely makes it differ."""

from dataclasses import dataclass
from typing import Literal

from llmctl.core.request import Json
from llmctl.core.wording import counted

Cause = Literal["no_adapter", "template", "system_prompt", "precision", "unknown"]
# The keys of `Agreement.to_json`, which are null for a local model.
AGREEMENT_KEYS = ("agreement", "compared_with", "changed_lines", "likely_cause", "explanation", "fix")


@dataclass(frozen=True)
class Diagnosis:
    """The fault that reproduces a deployed copy's answers. Its cause is "unknown" if none of those tried does."""

    cause: Cause
    explanation: str
    fix: str


@dataclass(frozen=True)
class Agreement:
    """The result of setting a deployed copy's answers beside those of a local model."""

    model: str
    compared_with: str
    rows: int
    changed_lines: list[int]  # The line numbers of the rows on which the two answers differ.
    diagnosis: Diagnosis | None = None  # None if no answer changed, or if near ties explain the changes.

    @property
    def share(self) -> float:
        return 1 - len(self.changed_lines) / self.rows

    @property
    def headline(self) -> str:
        """Says in one sentence whether the copy is the same."""
        count = f"{len(self.changed_lines):,} of {counted(self.rows, 'row')}"
        if self.diagnosis:
            return f"{self.model} is not the same as {self.compared_with}: it answers {count} differently."
        if self.changed_lines:
            return (
                f"{self.model} agrees with {self.compared_with}, apart from near ties that rounding flips in {count}."
            )
        return f"{self.model} gives the same answers as {self.compared_with}, in {counted(self.rows, 'row')}."

    def to_json(self) -> Json:
        diagnosis = self.diagnosis
        return {
            "agreement": self.share,
            "compared_with": self.compared_with,
            "changed_lines": self.changed_lines,
            "likely_cause": diagnosis.cause if diagnosis else None,
            "explanation": diagnosis.explanation if diagnosis else None,
            "fix": diagnosis.fix if diagnosis else None,
        }
