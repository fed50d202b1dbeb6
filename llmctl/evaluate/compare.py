"""Marks every model's answers, and sums them up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Json
from llmctl.core.wording import counted
from llmctl.data.conversations import NO_ANSWER
from llmctl.data.examples import Example
from llmctl.data.rows import Row
from llmctl.evaluate.answers import Answers, Prediction
from llmctl.evaluate.drift import Drift
from llmctl.evaluate.load_groups import leave_out
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scorer import Scorer
from llmctl.evaluate.scoring import average_loss
from llmctl.evaluate.setups import Conditions
from llmctl.evaluate.tasks.base import Mark, Summary, Task
from llmctl.evaluate.tasks.text import measure

_FAILURES_SHOWN = 5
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
        return self.row.examples[0]

    @property
    def has_losses(self) -> bool:
        return all(answer.loss for answer in self.answers.values())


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

    def count(self, metric: str) -> str:
        """Returns a share as a count, as in "6 of 8"."""
        total = sum(self.averages[metric].weights)
        return f"{round(self.averages[metric].mean * total):,} of {round(total):,}"

    @property
    def is_mostly_cut_off(self) -> bool:
        return self.cut_off is not None and self.cut_off > 0.5


@dataclass(frozen=True, kw_only=True)
class Comparison:
    task: Task
    standings: list[Standing]  # In the order given, the base first.
    cases: list[Case]
    base_name: str
    conditions: Conditions
    skipped: int = 0  # Rows that are bad, or that a model failed on.
    unscored: int = 0  # Rows on which the scorer failed.
    left_out: dict[str, Json] = field(default_factory=dict)  # Each failed model's `code` and `reason`.
    rank_by: str | None = None
    twins: dict[str, str] = field(default_factory=dict)  # Models that were not run, and the one that each equals.
    steps: dict[str, dict[str, int]] = field(default_factory=dict)  # By run, the number of each checkpoint.
    trained_on: list[int] | None = None  # Lines whose prompts are training rows.

    @property
    def ranked_by(self) -> str | None:
        """The metric that orders the table."""
        return next(iter(self._measured(self.rank_by, "loss", *self.judged_by)), None)

    @property
    def is_whole(self) -> bool:
        """Whether every row and every adapter has its figures. A server need not offer its base."""
        return not (self.skipped or self.unscored or self.left_out.keys() - {BASE})

    @property
    def rows_text(self) -> str:
        """Says how many rows were compared, and how many of them the deciding metric covers."""
        text = counted(len(self.cases), "row")
        metric = next((metric for metric in self.judged_by if metric != "drift"), None)
        scored = len(self.leader(metric).averages[metric].values) if metric else 0
        if scored < len(self.cases):
            text += f", {scored:,} of them scored"
        if (prompts := len({case.prompt for case in self.cases})) < len(self.cases):
            text += f", with {counted(prompts, 'different prompt')}"
        return f"{text}; {self.skipped:,} more left out" if self.skipped else text

    @property
    def judged_by(self) -> list[str]:
        """The metric that picks the model to keep, and those that break its ties."""
        return self._measured(self.rank_by, "score", *self.task.judged_by, "loss")

    @cached_property
    def ranking(self) -> list[Standing]:
        return self.ordered([self.ranked_by] if self.ranked_by else [])

    def ordered(self, metrics: Sequence[str]) -> list[Standing]:
        """Returns the standings, best first."""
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
            "left_out": [{"model": model} | why for model, why in self.left_out.items()],
            "sampling": self.conditions.shared_sampling,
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
            **self.conditions.to_json(standing.model),
        }


@dataclass(frozen=True)
class Marked:
    """The rows that every model answered, with their marks."""

    models: list[str]
    cases: list[Case]
    left_out: dict[str, Json]
    unscored: int


def mark_answers(
    rows: Sequence[Row],
    answers: Answers,
    order: Sequence[str],
    task: Task | None,
    scorer: Scorer | None,
    reporter: Reporter,
) -> Marked:
    """Marks each answer for the task, which is None if there are only losses. `order` has the adapters' names."""
    left_out = _failed_models(answers, reporter)
    models = [model for model in answers.by_model if model not in left_out]
    models.sort(key=lambda model: order.index(model) if model in order else -1)
    cases = _whole_cases(rows, models, answers, reporter)
    for model in models:
        if warnings := [warning for case in cases if (warning := case.answers[model].warning)]:
            reporter.warn(f"{model}, in {len(warnings)} of {len(cases)} rows: {warnings[0]}")
    if task:
        cases = [replace(case, marks={model: _mark(task, case, model) for model in models}) for case in cases]
    unscored = _add_scores(scorer, cases, reporter) if scorer else 0
    return Marked(models, cases, left_out, unscored)


def _failed_models(answers: Answers, reporter: Reporter) -> dict[str, Json]:
    """Leaves out each model that answered under half as many rows as another: the rest would lose those rows too."""
    answered = {model: sum(isinstance(each, Prediction) for each in own) for model, own in answers.by_model.items()}
    most = max(answered.values())
    if not most:
        raise LlmctlError(f"No row could be answered. {next(reversed(answers.by_model.values()))[0]}")
    left_out = {}
    for model, outcomes in answers.by_model.items():
        if 2 * answered[model] < most:
            error = next(outcome for outcome in outcomes if isinstance(outcome, LlmctlError))
            message = f"It answered {answered[model]:,} of {counted(len(outcomes), 'row')}. {error.message}"
            left_out[model] = leave_out(model, LlmctlError(message, error.fix, code=error.code), reporter)
    return left_out


def _whole_cases(rows: Sequence[Row], models: list[str], answers: Answers, reporter: Reporter) -> list[Case]:
    """Returns the rows that every model answered: averages over different rows would not be comparable."""
    cases = []
    failures = []
    for index, row in enumerate(rows):
        outcomes = {model: answers.by_model[model][index] for model in models}
        given = {model: outcome for model, outcome in outcomes.items() if isinstance(outcome, Prediction)}
        if failed := next((model for model in models if model not in given), None):
            failures.append(f"Line {row.record.line} is left out, as {failed} failed on it: {outcomes[failed]}")
        else:
            cases.append(Case(row, _whole_prompt_key(row.examples[0]), given))
    if not cases:
        raise LlmctlError(f"No row was answered by every model. {failures[0]}")
    for failure in failures[:_FAILURES_SHOWN]:
        reporter.warn(failure)
    return cases


def _whole_prompt_key(example: Example) -> str:
    """Returns a key of all that the model is shown. The system prompt counts, as it may hold the row's document."""
    request = example.request
    turns = [
        (message.get("role"), message.get("content"), message.get("tool_calls")) for message in request.messages or ()
    ]
    return digest(repr((turns, request.prompt, request.tools)))


def _mark(task: Task, case: Case, model: str) -> Mark:
    reference = case.example.answer
    prediction = case.answers[model]
    if reference == NO_ANSWER:
        return Mark(prompt=case.prompt)
    mark = task.mark(reference, prediction.answer)
    scores = measure(prediction.text, reference.shown or "") | mark.scores
    return replace(mark, scores={metric: float(value) for metric, value in scores.items()}, prompt=case.prompt)


def _add_scores(scorer: Scorer, cases: list[Case], reporter: Reporter) -> int:
    """Adds the scorer's marks, and returns on how many rows it failed. Those get no score for any model."""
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


def sum_up(model: str, cases: list[Case], task: Task, drift: Drift | None) -> Standing:
    """Returns one model's figures over all the rows."""
    averages = {}
    if scored := [case for case in cases if case.has_losses]:
        losses = [loss for case in scored if (loss := case.answers[model].loss)]
        averages["loss"] = replace(average_loss(losses), prompts=[case.prompt for case in scored])
    if not cases[0].marks:
        return Standing(model, averages, Summary(), None, None, None)
    marks = [case.marks[model] for case in cases]
    for metric in METRICS:
        if having := [mark for mark in marks if metric in mark.scores]:
            averages[metric] = Average.of([mark.scores[metric] for mark in having], [mark.prompt for mark in having])
    own = [mark for mark in marks if not mark.scores.keys().isdisjoint(task.metrics)]
    summary = task.summarise(own) if own else Summary()
    averages |= summary.averages | ({"drift": drift.kl} if drift else {})
    same = [case.answers[BASE].text == case.answers[model].text for case in cases if BASE in case.answers]
    cut_off = sum(case.answers[model].cut_off for case in cases) / len(cases)
    return Standing(model, averages, summary, cut_off, sum(same) / len(same) if same else None, drift)
