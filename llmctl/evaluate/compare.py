"""Marks every model's answers, and sums them up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llmctl.data.conversations import NO_ANSWER
from llmctl.data.examples import Example
from llmctl.data.rows import Row
from llmctl.errors import LlmctlError
from llmctl.evaluate.answers import Answers, Prediction
from llmctl.evaluate.drift import Drift
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scorer import Scorer
from llmctl.evaluate.scoring import average_loss
from llmctl.evaluate.tasks.base import Mark, Summary, Task
from llmctl.evaluate.tasks.text import measure
from llmctl.reporter import Reporter
from llmctl.request import BASE

_FAILURES_SHOWN = 5
_DETAILS = ("per_label", "confusion", "invalid_answers", "per_field")


@dataclass(frozen=True)
class Case:
    """One row, with every model's answer."""

    row: Row
    answers: dict[str, Prediction]
    marks: dict[str, Mark] = field(default_factory=dict)

    @property
    def line(self) -> int:
        return self.row.record.line

    @property
    def example(self) -> Example:
        return self.row.examples[0]


@dataclass(frozen=True)
class Standing:
    model: str
    averages: dict[str, Average]  # By metric, for those that could be measured.
    summary: Summary
    cut_off: float | None
    same_as_base: float | None
    drift: Drift | None

    def badness(self, metric: str) -> float:
        return METRICS[metric].badness(self.averages[metric].mean) if metric in self.averages else float("inf")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    task: Task
    standings: list[Standing]  # In the order given, the base first.
    cases: list[Case]
    skipped: int = 0
    unscored: int = 0  # Rows on which the scorer failed.
    rank_by: str | None = None
    twins: dict[str, str] = field(default_factory=dict)  # Models that were not run, and the one that each equals.
    trained_on: list[int] | None = None  # Lines whose prompts are training rows.

    @property
    def ranked_by(self) -> str | None:
        return next(iter(self._measured(self.rank_by, "loss", "chrf", "score")), None)

    @property
    def judged_by(self) -> list[str]:
        """The metric that picks the model to keep, and those that break its ties."""
        return self._measured(self.rank_by, "score", *self.task.judged_by, "loss")

    @cached_property
    def ranking(self) -> list[Standing]:
        return self.ordered([self.ranked_by] if self.ranked_by else [])

    def ordered(self, metrics: Sequence[str]) -> list[Standing]:
        """Best first."""
        return sorted(self.standings, key=lambda standing: [*map(standing.badness, metrics)])

    def leader(self, metric: str) -> Standing:
        return self.ordered([metric, *self.judged_by])[0]

    def is_close(self, standing: Standing, metric: str) -> bool:
        """Whether a model that does not lead in a metric is within noise of the one that does."""
        leader = self.leader(metric)
        is_rival = standing is not leader and metric in standing.averages
        return is_rival and standing.averages[metric].within_noise(leader.averages[metric])

    def name(self, standing: Standing) -> str:
        return " = ".join([standing.model, *self._twins_of(standing)])

    def to_json(self) -> dict[str, Any]:
        models = []
        for standing in self.ranking:
            figures = self._standing_json(standing)
            models += [
                figures,
                *(figures | {"model": twin, "same_as": standing.model} for twin in self._twins_of(standing)),
            ]
        return {
            "models": models,
            "ranked_by": self.ranked_by,
            "task": self.task.name,
            "rows": len(self.cases),
            "rows_with_reference": sum(case.example.reference is not None for case in self.cases),
            "rows_skipped": self.skipped,
            "rows_in_training": None if self.trained_on is None else len(self.trained_on),
        }

    def _measured(self, *metrics: str | None) -> list[str]:
        return [x for x in dict.fromkeys(metrics) if x and any(x in each.averages for each in self.standings)]

    def _twins_of(self, standing: Standing) -> list[str]:
        return [twin for twin, model in self.twins.items() if model == standing.model]

    def _standing_json(self, standing: Standing) -> dict[str, Any]:
        averages = standing.averages
        figures = {metric: averages[metric].mean if metric in averages else None for metric in METRICS}
        return {
            "model": standing.model,
            **figures | ({"drift": 0.0} if standing.model == BASE and self._measured("drift") else {}),
            **dict.fromkeys(_DETAILS) | standing.summary.details,
            "cut_off": standing.cut_off,
            "same_as_base": standing.same_as_base,
            "same_as": None,
            "within_noise_of_best": [metric for metric in averages if self.is_close(standing, metric)],
        }


def compare(
    rows: Sequence[Row],
    answers: Answers,
    order: Sequence[str],
    task: Task,
    scorer: Scorer | None,
    loss_only: bool,
    reporter: Reporter,
) -> Comparison:
    """`order` lists adapters' names, as the user gave them."""
    models = _able_models(answers, reporter)
    models.sort(key=lambda model: order.index(model) if model in order else -1)
    cases, unscored = _whole_cases(rows, models, answers, reporter), 0
    for model in models:
        if warnings := [warning for case in cases if (warning := case.answers[model].warning)]:
            reporter.warn(f"{model}, in {len(warnings)} of {len(cases)} rows: {warnings[0]}")
    if not loss_only:
        cases = [replace(case, marks={model: _mark(task, case, model) for model in models}) for case in cases]
        unscored = _add_scores(scorer, cases, reporter) if scorer else 0
    standings = [_standing(model, cases, task, answers.drifts.get(model)) for model in models]
    return Comparison(task=task, standings=standings, cases=cases, skipped=len(rows) - len(cases), unscored=unscored)


def _able_models(answers: Answers, reporter: Reporter) -> list[str]:
    outcomes = answers.by_model
    able = [model for model, own in outcomes.items() if any(isinstance(each, Prediction) for each in own)]
    if not able:
        raise LlmctlError(f"No row could be answered. {next(reversed(outcomes.values()))[0]}")
    for model, own in outcomes.items():
        if model not in able:
            reporter.warn(f"{model} answered no row, and is left out. {own[0]}")
    return able


def _whole_cases(rows: Sequence[Row], models: list[str], answers: Answers, reporter: Reporter) -> list[Case]:
    """A row that one model fails on is dropped for all, or their averages would not be comparable."""
    cases, failures = [], []
    for index, row in enumerate(rows):
        outcomes = {model: answers.by_model[model][index] for model in models}
        given = {model: outcome for model, outcome in outcomes.items() if isinstance(outcome, Prediction)}
        if failed := next((model for model in models if model not in given), None):
            failures.append(f"Line {row.record.line} is left out, as {failed} failed on it: {outcomes[failed]}")
        else:
            cases.append(Case(row, given))
    if not cases:
        raise LlmctlError(f"No row was answered by every model. {failures[0]}")
    for failure in failures[:_FAILURES_SHOWN]:
        reporter.warn(failure)
    return cases


def _mark(task: Task, case: Case, model: str) -> Mark:
    reference, prediction = case.example.answer, case.answers[model]
    if reference == NO_ANSWER:
        return Mark()
    mark = task.mark(reference, prediction.answer)
    scores = measure(prediction.text, reference.shown or "") | mark.scores
    return replace(mark, scores={metric: float(value) for metric, value in scores.items()})


def _add_scores(scorer: Scorer, cases: list[Case], reporter: Reporter) -> int:
    """Returns on how many rows it failed. Those get no score for any model, and the rest of the work is not lost."""
    failures = []
    for case in [case for case in cases if case.example.reference is not None] or cases:
        scores = {}
        try:
            for model, answer in case.answers.items():
                scores[model] = scorer(answer.text, case.example.reference, case.row.record.fields)
        except LlmctlError as error:
            failures.append(f"The row on line {case.line} has no score: on the answer of {model}, {error}")
            continue
        for model, value in scores.items():
            case.marks[model].scores["score"] = value
    for failure in failures[:_FAILURES_SHOWN]:
        reporter.warn(failure)
    return len(failures)


def _standing(model: str, cases: list[Case], task: Task, drift: Drift | None) -> Standing:
    losses = [case.answers[model].loss for case in cases if all(answer.loss for answer in case.answers.values())]
    averages = {"loss": average_loss([loss for loss in losses if loss])} if losses else {}
    if not cases[0].marks:
        return Standing(model, averages, Summary(), None, None, None)
    marks = [case.marks[model] for case in cases]
    for metric in METRICS:
        if values := [mark.scores[metric] for mark in marks if metric in mark.scores]:
            averages[metric] = Average.of(values)
    own = [mark for mark in marks if not mark.scores.keys().isdisjoint(task.metrics)]
    summary = task.summarise(own) if own else Summary()
    averages |= summary.averages | ({"drift": drift.kl} if drift else {})
    same = [case.answers[BASE].text == case.answers[model].text for case in cases if BASE in case.answers]
    cut_off = sum(case.answers[model].cut_off for case in cases) / len(cases)
    return Standing(model, averages, summary, cut_off, sum(same) / len(same) if same else None, drift)
