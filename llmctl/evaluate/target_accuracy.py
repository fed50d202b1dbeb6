"""compare --target-accuracy: each model's threshold of confidence, and the words that report it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from llmctl.core.errors import UsageError
from llmctl.core.request import Json
from llmctl.core.wording import counted
from llmctl.evaluate import threshold
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.threshold import Cut, RatedAnswer

if TYPE_CHECKING:
    from llmctl.evaluate.compare import Case, Comparison

_RIGHT_OR_WRONG = ("accuracy", "json_match", "number_match")  # A task has at most one of these.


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


def check_target(target: float | None, loss_only: bool) -> None:
    if target is None:
        return
    if loss_only:
        raise UsageError("--target-accuracy needs answers, and --loss-only generates none.")
    if not 0 < target < 1:
        message = f"--target-accuracy must be above 0 and below 1, not {target:g}."
        raise UsageError(message, "For 95%, give 0.95. No number of rows can prove 100%.")


def find_thresholds(comparison: "Comparison", target: float) -> Thresholds:
    """Chooses each model's threshold. Training rows are left out, since they say nothing of new ones."""
    metric = _deciding_metric(comparison)
    models = [standing.model for standing in comparison.standings]
    marked = [case for case in comparison.cases if all(metric in mark.scores for mark in case.marks.values())]
    training_lines = set(comparison.trained_on or ())
    cases = [case for case in marked if case.line not in training_lines]
    return Thresholds(
        target=target,
        metric=metric,
        by_model={model: _coverage(cases, model, metric, target) for model in models},
        prompts=len({case.prompt for case in cases}),
        training_rows=len(marked) - len(cases),
    )


def _deciding_metric(comparison: "Comparison") -> str:
    """Returns the user's own score if that is always 0 or 1, or else the task's right-or-wrong metric."""
    scores = {
        mark.scores["score"] for case in comparison.cases for mark in case.marks.values() if "score" in mark.scores
    }
    if scores and scores <= {0, 1}:
        return "score"
    return next((metric for metric in comparison.task.metrics if metric in _RIGHT_OR_WRONG), "exact_match")


def _coverage(cases: Sequence["Case"], model: str, metric: str, target: float) -> Coverage:
    answers = []
    by_prompt: dict[str, RatedAnswer] = {}  # Rows that share a prompt are one observation, which any of them can fail.
    for case in cases:
        confidence = case.answers[model].confidence
        if confidence is None:
            return Coverage()
        answer = RatedAnswer(confidence, is_right=case.marks[model].scores[metric] == 1)
        answers.append(answer)
        if case.prompt not in by_prompt or not answer.is_right:
            by_prompt[case.prompt] = answer

    cuts = threshold.cuts_of(answers)
    independent_cuts = threshold.cuts_of(list(by_prompt.values()))
    proven = {cut.confidence for cut in threshold.proven_cuts(independent_cuts, target)}
    usable = [index for index, cut in enumerate(cuts) if cut.confidence in proven and cut.accuracy >= target]
    if not usable:
        return Coverage(cuts, rows_needed=threshold.rows_needed(independent_cuts, target))
    chosen, *dropped = cuts[usable[-1] :]
    highest_dropped = dropped[0].confidence if dropped else -1
    return Coverage(cuts, replace(chosen, confidence=threshold.short_threshold(chosen.confidence, highest_dropped)))
