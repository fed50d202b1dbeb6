"""The base and each adapter answer the same examples, and are ranked by their references."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmctl.batch.jobs import converse
from llmctl.batch.window import Job
from llmctl.data.examples import Example
from llmctl.engine.base import Engine
from llmctl.errors import GenerationError, LlmctlError, RequestError
from llmctl.evaluate.metrics import measure
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scoring import Loss, average_loss, run_all, score
from llmctl.reporter import SILENT, Reporter
from llmctl.request import BASE, Sampling

METRICS = {"loss": "loss", "exact_match": "exact match", "rouge_l": "ROUGE-L", "chrf": "chrF"}
_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Prediction:
    text: str
    reasoning: str | None
    cut_off: bool
    loss: Loss | None
    scores: dict[str, float]  # By metric; empty without a reference.
    warning: str | None = None


@dataclass(frozen=True)
class Case:
    """One row, with every model's answer."""

    line: int
    example: Example
    answers: dict[str, Prediction]


@dataclass(frozen=True)
class Standing:
    model: str
    averages: dict[str, Average]  # By metric, for those that could be measured.
    cut_off: float
    same_as_base: float | None


@dataclass(frozen=True)
class Comparison:
    models: list[str]  # In the order given, the base first.
    cases: list[Case]
    skipped: int = 0
    ranking: list[Standing] = field(default_factory=list)  # Best first.

    @property
    def ranked_by(self) -> str | None:
        return next((metric for metric in ("loss", "chrf") if metric in self.ranking[0].averages), None)

    def leader(self, metric: str) -> Standing:
        return min(self.ranking, key=lambda standing: _badness(standing, metric))

    def is_close(self, standing: Standing, metric: str) -> bool:
        """Whether a model that does not lead in a metric is within noise of the one that does."""
        leader = self.leader(metric)
        return standing is not leader and standing.averages[metric].within_noise(leader.averages[metric])

    def verdict(self) -> str:
        best, *others = self.ranking
        if not self.ranked_by:
            return "The rows have no reference answers, so the models are not ranked."
        if not others:
            return f"{best.model} has nothing to be compared with."
        lead = f"{best.model} has the {'lowest loss' if self.ranked_by == 'loss' else 'highest chrF'}"
        close = [standing.model for standing in others if self.is_close(standing, self.ranked_by)]
        if not close:
            return f"{lead}, and its lead is beyond noise."
        base = f" It does beat {BASE}." if BASE in self.models and BASE not in (best.model, *close) else ""
        return f"{lead}, but its lead over {', '.join(close)} is within noise on these rows.{base}"

    def to_json(self) -> dict[str, Any]:
        return {
            "models": [self._standing_json(standing) for standing in self.ranking],
            "ranked_by": self.ranked_by,
            "rows": len(self.cases),
            "rows_with_reference": sum(case.example.reference is not None for case in self.cases),
            "rows_skipped": self.skipped,
        }

    def _standing_json(self, standing: Standing) -> dict[str, Any]:
        averages = standing.averages
        return {
            "model": standing.model,
            **{metric: averages[metric].mean if metric in averages else None for metric in METRICS},
            "cut_off": standing.cut_off,
            "same_as_base": standing.same_as_base,
            "within_noise_of_best": [metric for metric in averages if self.is_close(standing, metric)],
        }


def compare(
    engine: Engine, examples: Sequence[tuple[int, Example]], sampling: Sampling, reporter: Reporter = SILENT
) -> Comparison:
    """`examples` come with their lines. Answers are greedy unless `sampling` has a temperature."""
    info = engine.info
    models = [BASE, *(adapter.name for adapter in info.adapters)]
    if info.default not in (*models, info.base_name):  # A server that does not list its adapters.
        models.append(info.default)
    sampling = sampling.over(Sampling(temperature=0))
    jobs = [_attempt(example, model, sampling) for _, example in examples for model in models]
    results = iter(run_all(engine, jobs, "Comparing", "answers", reporter))
    outcomes = [{model: next(results) for model in models} for _ in examples]
    models = _able_models(models, outcomes, reporter)
    cases = _whole_cases(examples, models, outcomes, reporter)
    for model in models:
        if warnings := [warning for case in cases if (warning := case.answers[model].warning)]:
            reporter.warn(f"{model}, in {len(warnings)} of {len(cases)} rows: {warnings[0]}")
    comparison = Comparison(models, cases, len(examples) - len(cases), [_standing(model, cases) for model in models])
    if comparison.ranked_by == "chrf":
        reporter.warn("This engine cannot score a reference, so there is no loss; the ranking is by chrF.")
    if metric := comparison.ranked_by:
        comparison.ranking.sort(key=lambda standing: _badness(standing, metric))
    return comparison


def _attempt(example: Example, model: str, sampling: Sampling) -> Job[Prediction | LlmctlError]:
    """Of a row with several turns, the first: that is the one whose reference stands alone."""
    request = replace(example.request, model=model, sampling=example.request.sampling.over(sampling))
    reference, loss = example.reference, None
    try:
        try:
            loss = None if reference is None else (yield from score(request, reference))
        except RequestError as error:
            if error.code != "unsupported":
                raise
        (answer,) = yield from converse(request)
    except (RequestError, GenerationError) as error:
        return error.with_traceback(None)
    text = answer.text + "".join(f"\n{call.name}({call.arguments})" for call in answer.tool_calls)
    scores = {} if reference is None else measure(text, reference)
    return Prediction(text, answer.reasoning, answer.finish.reason == "length", loss, scores, answer.finish.warning)


def _able_models(
    models: list[str], outcomes: list[dict[str, Prediction | LlmctlError]], reporter: Reporter
) -> list[str]:
    able = [model for model in models if any(isinstance(row[model], Prediction) for row in outcomes)]
    if not able:
        raise LlmctlError(f"No row could be answered. {outcomes[0][models[-1]]}")
    for model in models:
        if model not in able:
            reporter.warn(f"{model} answered no row, and is left out. {outcomes[0][model]}")
    return able


def _whole_cases(
    examples: Sequence[tuple[int, Example]],
    models: list[str],
    outcomes: list[dict[str, Prediction | LlmctlError]],
    reporter: Reporter,
) -> list[Case]:
    """A row that one model fails on is dropped for all, or their averages would not be comparable."""
    cases, failures = [], []
    for (line, example), row in zip(examples, outcomes, strict=True):
        answers = {model: answer for model in models if isinstance(answer := row[model], Prediction)}
        if failed := next((model for model in models if model not in answers), None):
            failures.append(f"Line {line} is left out, as {failed} failed on it: {row[failed]}")
        else:
            cases.append(Case(line, example, answers))
    if not cases:
        raise LlmctlError(f"No row was answered by every model. {failures[0]}")
    for failure in failures[:_FAILURES_SHOWN]:
        reporter.warn(failure)
    return cases


def _standing(model: str, cases: list[Case]) -> Standing:
    answers = [case.answers[model] for case in cases]
    scored = [answer for answer in answers if answer.scores]
    averages = {}
    if scored and all(answer.loss for case in cases for answer in case.answers.values() if answer.scores):
        averages["loss"] = average_loss([answer.loss for answer in scored if answer.loss])
    for metric in scored[0].scores if scored else ():
        averages[metric] = Average.of([answer.scores[metric] for answer in scored])
    same = [case.answers[BASE].text == case.answers[model].text for case in cases if BASE in case.answers]
    cut_off = sum(answer.cut_off for answer in answers) / len(cases)
    return Standing(model, averages, cut_off, sum(same) / len(same) if same else None)


def _badness(standing: Standing, metric: str) -> float:
    return standing.averages[metric].mean * (1 if metric == "loss" else -1)
