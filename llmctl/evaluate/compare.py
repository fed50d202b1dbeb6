"""The result of a comparison: its rows, each model's standing, and their ranking."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llmctl.core.request import BASE, Json
from llmctl.core.wording import counted
from llmctl.data.examples import Example
from llmctl.data.rows import Row
from llmctl.evaluate.agreement import AGREEMENT_KEYS, Agreement
from llmctl.evaluate.answers import Prediction
from llmctl.evaluate.coverage import Coverage, Thresholds
from llmctl.evaluate.drift import Drift
from llmctl.evaluate.forgetting import Forgetting, judge_forgetting
from llmctl.evaluate.intervals import Interval, interval_of
from llmctl.evaluate.load_groups import ScaledModel
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.noise import Average
from llmctl.evaluate.setups import Conditions
from llmctl.evaluate.tasks.base import Mark, Summary, Task

_DETAILS = ("per_label", "confusion", "invalid_answers", "per_field")


@dataclass(frozen=True)
class Case:
    """One row, with every model's answer."""

    row: Row
    prompt: str  # A key that rows with the same prompt share.
    answers: dict[str, Prediction]
    marks: dict[str, Mark] = field(default_factory=dict)

    @property
    def line(self) -> int:
        return self.row.record.line

    @property
    def example(self) -> Example:
        """The row's example. Any boxes in it are as the last model has them, which is an adapter if there is one."""
        grounded = [prediction.grounded for prediction in self.answers.values() if prediction.grounded]
        return grounded[-1] if grounded else self.row.examples[0]

    def example_for(self, model: str) -> Example:
        """Returns the row's example as a model was given it. Models may differ in the coordinates of boxes."""
        return self.answers[model].grounded or self.example

    @property
    def has_losses(self) -> bool:
        return all(answer.loss or answer.is_deployed for answer in self.answers.values())


@dataclass(frozen=True)
class Standing:
    """One model's figures over all the rows."""

    model: str
    averages: dict[str, Average]  # By metric, for those that could be measured.
    summary: Summary
    cut_off: float | None
    same_as_base: float | None
    drift: Drift | None

    def badness(self, metric: str) -> float:
        """Returns a metric's figure, signed so that lower is better. It is infinite if it was not measured."""
        return METRICS[metric].badness(self.averages[metric].mean) if metric in self.averages else float("inf")

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """Returns the 95% interval of each metric that has one."""
        found = {metric: interval_of(metric, average) for metric, average in self.averages.items()}
        return {metric: interval for metric, interval in found.items() if interval}

    def count(self, metric: str) -> str:
        """Returns a share as a count, as in "6 of 8"."""
        total = sum(self.averages[metric].weights)
        return f"{round(self.averages[metric].mean * total):,} of {round(total):,}"

    @property
    def is_mostly_cut_off(self) -> bool:
        return self.cut_off is not None and self.cut_off > 0.5


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of compare: every model's standing, the rows behind them, and how they were run."""

    task: Task
    standings: list[Standing]  # In the order given, the base first.
    cases: list[Case]
    base_name: str
    conditions: Conditions
    skipped: int = 0  # Rows that are bad, or that a model failed on.
    unscored: int = 0  # Rows on which the scorer failed.
    left_out: dict[str, Json] = field(default_factory=dict)  # Each failed model's `code` and `reason`.
    rank_by: str | None = None
    duplicates: dict[str, str] = field(default_factory=dict)  # Each model that was not run, and its equal.
    steps: dict[str, dict[str, int]] = field(default_factory=dict)  # By run, the number of each checkpoint.
    scaled: dict[str, ScaledModel] = field(default_factory=dict)  # By name, the models of --strengths.
    takes_strengths: bool = False  # Whether --strengths could be added to this comparison.
    trained_on: list[int] | None = None  # Lines whose prompts are training rows.
    thresholds: Thresholds | None = None  # With --target-accuracy.
    copies: list[Standing] = field(default_factory=list)  # Of --against. They are in the table, but are not ranked.
    agreements: dict[str, Agreement] = field(default_factory=dict)  # By the name of each copy.

    @property
    def ranked_by(self) -> str | None:
        """Returns the key of the metric that orders the table."""
        return next(iter(self._measured(self.rank_by, "loss", *self.judged_by)), None)

    @property
    def is_whole(self) -> bool:
        """Returns whether every row and every adapter has its figures. A server need not offer its base."""
        return not (self.skipped or self.unscored or self.left_out.keys() - {BASE})

    @property
    def rows_text(self) -> str:
        """Says how many rows were compared, and how many of them the deciding metric covers."""
        text = counted(len(self.cases), "row")
        metric = next((metric for metric in self.judged_by if metric != "drift"), None)
        scored = len(self.leader(metric).averages[metric].values) if metric else 0
        if scored < len(self.cases):
            text += f", {scored:,} of them scored"
        prompts = len({case.prompt for case in self.cases})
        if prompts < len(self.cases):
            text += f", with {counted(prompts, 'different prompt')}"
        return f"{text}; {self.skipped:,} more left out" if self.skipped else text

    @property
    def judged_by(self) -> list[str]:
        """Returns the key of the metric that picks the model to keep, then the keys of its tie-breakers."""
        return self._measured(self.rank_by, "score", *self.task.judged_by, "loss")

    @cached_property
    def ranking(self) -> list[Standing]:
        """Returns the standings in the table's order."""
        return self.ordered([self.ranked_by] if self.ranked_by else [])

    @cached_property
    def forgetting(self) -> dict[str, Forgetting]:
        """Returns the verdict on each adapter that was asked general prompts, by its name."""
        references = [case.example.reference for case in self.cases] if self.task.name == "label" else []
        labels = {reference.strip().lower() for reference in references if reference}
        return {
            standing.model: judge_forgetting(standing.model, standing.drift.answers, labels)
            for standing in self.standings
            if standing.drift and standing.drift.answers
        }

    def ordered(self, metrics: Sequence[str]) -> list[Standing]:
        """Returns the standings, best first by the first metric. Later metrics break ties."""
        return sorted(self.standings, key=lambda standing: [*map(standing.badness, metrics)])

    def leader(self, metric: str) -> Standing:
        return self.ordered([metric, *self.judged_by])[0]

    def is_close(self, standing: Standing, metric: str) -> bool:
        """Returns whether a model that does not lead in a metric is within noise of the one that does."""
        leader = self.leader(metric)
        is_rival = standing is not leader and metric in standing.averages
        return is_rival and standing.averages[metric].within_noise(leader.averages[metric])

    def name(self, standing: Standing) -> str:
        """Returns a model's name joined to those of its duplicates, as in "checkpoint-6 = final"."""
        return " = ".join([standing.model, *self._duplicates_of(standing)])

    def changed_cases(self, agreement: Agreement) -> list[Case]:
        """Returns the rows that a deployed copy answers differently."""
        lines = set(agreement.changed_lines)
        return [case for case in self.cases if case.line in lines]

    def to_json(self) -> dict[str, Any]:
        models = []
        for standing in [*self.ranking, *self.copies]:
            figures = self._standing_json(standing)
            models.append(figures)
            for duplicate in self._duplicates_of(standing):
                models.append(figures | {"model": duplicate, "same_as": standing.model})
        return {
            "models": models,
            "ranked_by": self.ranked_by,
            "task": self.task.name,
            "rows": len(self.cases),
            "rows_with_reference": sum(case.example.reference is not None for case in self.cases),
            "rows_skipped": self.skipped,
            "rows_in_training": None if self.trained_on is None else len(self.trained_on),
            "left_out": [{"model": model} | why for model, why in self.left_out.items()],
            "sampling": self.conditions.shared_sampling,
        }

    def _measured(self, *metrics: str | None) -> list[str]:
        """Returns those of the metrics that some model has a figure for, in order and without repeats."""
        measured = {metric for standing in self.standings for metric in standing.averages}
        return [metric for metric in dict.fromkeys(metrics) if metric and metric in measured]

    def _duplicates_of(self, standing: Standing) -> list[str]:
        return [duplicate for duplicate, model in self.duplicates.items() if model == standing.model]

    def _standing_json(self, standing: Standing) -> dict[str, Any]:
        averages = standing.averages
        figures = {metric: averages[metric].mean if metric in averages else None for metric in METRICS}
        intervals = {metric: list(interval) for metric, interval in standing.intervals.items()}
        if standing.model == BASE and self._measured("drift"):
            figures["drift"] = 0.0
            intervals["drift"] = [0.0, 0.0]
        coverage = self.thresholds.by_model.get(standing.model, Coverage()) if self.thresholds else Coverage()
        agreement = self.agreements.get(standing.model)
        forgetting = self.forgetting.get(standing.model)
        return {
            "model": standing.model,
            **figures,
            "interval": intervals,
            **coverage.to_json(),
            **dict.fromkeys(_DETAILS) | standing.summary.details,
            "cut_off": standing.cut_off,
            "same_as_base": standing.same_as_base,
            "same_as": None,
            "forgetting": forgetting.to_json() if forgetting else None,
            "within_noise_of_best": [metric for metric in averages if self.is_close(standing, metric)],
            **self.conditions.to_json(standing.model),
            **(agreement.to_json() if agreement else dict.fromkeys(AGREEMENT_KEYS)),
        }
