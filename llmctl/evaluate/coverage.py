"""The result of compare --target-accuracy, and the words that report it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llmctl.core.request import Json
from llmctl.core.wording import counted
from llmctl.evaluate import threshold
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.threshold import Cut


@dataclass(frozen=True)
class Coverage:
    """How one model's accuracy goes with the share of its answers that are kept."""

    cuts: list[Cut] = field(default_factory=list)  # The strictest first. Empty if the answers have no confidence.
    threshold: Cut | None = None  # The lowest that is shown to reach the target.
    rows_needed: int | None = None  # Without a threshold: about how many rows like these would give one.

    def to_json(self) -> Json:
        cut = self.threshold
        figures = cut and {"confidence": cut.confidence, "kept": cut.kept, "accuracy": cut.accuracy}
        return {"threshold": figures, "rows_needed": self.rows_needed}


@dataclass(frozen=True)
class Thresholds:
    """The result of --target-accuracy."""

    target: float
    metric: str  # The key of the metric that says whether an answer is right.
    by_model: dict[str, Coverage]
    prompts: int  # How many different prompts the rows that were used have.
    training_rows: int  # These were not used.

    @property
    def target_text(self) -> str:
        return f"{100 * self.target:g}%"

    def table(self, models: Sequence[str]) -> list[list[str]]:
        """Returns the headings, and a row for each of the models that has a threshold. It is empty if none has."""
        rows = [
            [model, str(cut.confidence), f"{cut.kept:.1%}", f"{cut.accuracy:.1%}"]
            for model in models
            if (cut := self.by_model[model].threshold)
        ]
        return [["model", "min confidence", "kept", METRICS[self.metric].heading], *rows] if rows else []

    def advice(self, model: str) -> str:
        """Returns sentences that give a model's threshold, or say why it has none."""
        if not self.training_rows:
            return self._outcome(model)
        return f"{self._outcome(model)} This leaves out {counted(self.training_rows, 'training row')}."

    def _outcome(self, model: str) -> str:
        coverage = self.by_model[model]
        if cut := coverage.threshold:
            return (
                f"With generate --min-confidence {cut.confidence}, {model} keeps {cut.rows:,} of "
                f"{counted(cut.total, 'answer')}, and {cut.rows - cut.wrong:,} of those are right. On new rows like "
                f"these, at least {self.target_text} of the kept answers are right. "
                f"The risk that fewer are is at most {threshold.RISK:.0%}."
            )
        if not self.prompts:
            return "There is no threshold, since that takes new rows with references."
        if not coverage.cuts:
            return f"There is no threshold for {model}, since its answers come with no confidence."
        if coverage.rows_needed:
            return (
                f"There are too few rows to prove {self.target_text} for {model}: they have "
                f"{counted(self.prompts, 'different prompt')}, and about {coverage.rows_needed:,} like them would do."
            )
        return (
            f"No threshold brings {model} to {self.target_text} on these rows. Proving that takes at least "
            f"{counted(threshold.least_rows(self.target), 'confident answer')}, all of them right."
        )
