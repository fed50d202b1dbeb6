"""Finds the prompt format and base precision of an adapter's training: the pair under which its rows cost least."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llmctl.batch.window import Job
from llmctl.data.examples import Example
from llmctl.engine.base import Engine
from llmctl.errors import EngineGone, GenerationError, LlmctlError, RequestError
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scoring import Loss, average_loss, run_all, score
from llmctl.prompts import formats
from llmctl.reporter import SILENT, Reporter
from llmctl.request import Request

QUANTS = ("nf4", "none", "fp4")  # int8 is too near to none for a loss to tell them apart.
_USUAL = ("chatml", "alpaca", "markers")
_SCREEN_ROWS = 2
_FINALISTS = 3

Template = str | None  # A built-in format's name, or None for the planned template.


@dataclass(frozen=True)
class Trial:
    template: str  # As --template takes it.
    quant: str
    loss: Average
    planned: bool  # The template is the one that is used when none is named.


@dataclass(frozen=True)
class Probe:
    trials: list[Trial]  # Best first.

    @property
    def templates(self) -> list[str]:
        """The best template and those within noise of it. The first is advised: noise does not unseat the plan."""
        tied = [trial for trial in self._tied() if trial.quant == self.trials[0].quant]
        return [trial.template for trial in sorted(tied, key=lambda trial: not trial.planned)]

    def quants(self, planned: str) -> list[str]:
        """The same for precisions."""
        tied = [trial.quant for trial in self._tied() if trial.template == self.trials[0].template]
        return sorted(tied, key=lambda quant: quant != planned)

    def is_close(self, trial: Trial) -> bool:
        """By the ratio of the losses on each row: a wrong format's vary so widely that gaps would hide its defeat."""
        ours, best = (Average.of([math.log(max(v, 1e-9)) for v in t.loss.values]) for t in (trial, self.trials[0]))
        return trial is not self.trials[0] and ours.mean - best.mean <= ours.margin(best)

    def _tied(self) -> list[Trial]:
        return [self.trials[0], *filter(self.is_close, self.trials)]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"template": each.template, "quant": each.quant, "loss": each.loss.mean, "too_close": self.is_close(each)}
            for each in self.trials
        ]


def probe(
    open_engine: Callable[[str], Engine],
    examples: Sequence[Example],
    quants: Sequence[str] = QUANTS,
    planned: str = "auto",
    other_templates: bool = True,
    reporter: Reporter = SILENT,
) -> Probe:
    """`open_engine` loads the adapter at a precision, and `planned` names the template that it then has."""
    requests = [replace(each.request, model=None, reference=each.reference) for each in examples]
    names: dict[Template, str] = {}
    outcomes: dict[tuple[Template, str], list[Loss | LlmctlError]] = {}
    unloaded: dict[str, LlmctlError] = {}
    for quant in quants:
        try:
            engine = open_engine(quant)
        except EngineGone:
            raise
        except LlmctlError as error:
            unloaded[quant] = error
            continue
        with engine:
            if not names:
                names = _candidates(engine, requests, planned, reporter) if other_templates else {None: planned}
            scored = _score_all(engine, requests, list(names), f"Scoring with --quant {quant}", reporter)
        outcomes |= {(template, quant): losses for template, losses in scored.items()}
    if not outcomes:
        raise unloaded[quants[0]]
    for quant, cause in unloaded.items():
        reporter.warn(f"--quant {quant} was not tried. {cause}")
    averages = _averages(outcomes, reporter)
    trials = [Trial(names[template], quant, loss, template is None) for (template, quant), loss in averages.items()]
    return Probe(sorted(trials, key=lambda trial: trial.loss.mean))


def _candidates(engine: Engine, requests: list[Request], planned: str, reporter: Reporter) -> dict[Template, str]:
    """Every format is tried on two rows. The best go on, with the planned template and the usual formats."""
    names = _distinct(engine, requests, planned)
    shortest = sorted(requests, key=lambda request: len(str(request.messages)))[:_SCREEN_ROWS]
    scored = _score_all(engine, shortest, list(names), f"Trying {len(names)} prompt formats", reporter)
    averages = _averages(scored, SILENT)
    best = sorted(averages, key=lambda template: averages[template].mean)[:_FINALISTS]
    return {template: name for template, name in names.items() if template in (None, *best) or name in _USUAL}


def _distinct(engine: Engine, requests: list[Request], planned: str) -> dict[Template, str]:
    """Formats that write these rows alike would only tie. The planned one takes the name of its twin."""
    twins: dict[tuple[Any, ...], list[Template]] = {}
    for template in (None, *_USUAL, *formats.candidates()):
        twins.setdefault(tuple(_ids(engine, request, template) for request in requests), []).append(template)
    names = {first: first or planned for first, *_ in twins.values()}
    if not formats.find(planned):
        names[None] = next(filter(None, next(iter(twins.values()))), planned)
    return names


def _ids(engine: Engine, request: Request, template: Template) -> tuple[int, ...] | str | None:
    try:
        prompt = engine.render(replace(request, template=template))
    except RequestError:
        return template
    return (*prompt.ids, *prompt.reference_ids)


def _score_all(
    engine: Engine, requests: list[Request], templates: list[Template], label: str, reporter: Reporter
) -> dict[Template, list[Loss | LlmctlError]]:
    jobs = [_attempt(replace(request, template=template)) for template in templates for request in requests]
    results = iter(run_all(engine, jobs, label, "prompts", reporter))
    return {template: [next(results) for _ in requests] for template in templates}


def _attempt(request: Request) -> Job[Loss | LlmctlError]:
    try:
        return (yield from score(request, request.reference or ""))
    except (RequestError, GenerationError) as error:
        return error


def _averages(outcomes: dict[Any, list[Loss | LlmctlError]], reporter: Reporter) -> dict[Any, Average]:
    """Over the rows that every candidate could score, once those that fail on most rows are set aside."""
    errors = [outcome for row in outcomes.values() for outcome in row if isinstance(outcome, LlmctlError)]
    counts = {key: sum(isinstance(outcome, Loss) for outcome in row) for key, row in outcomes.items()}
    able = {key: row for key, row in outcomes.items() if counts[key] * 2 > max(counts.values())}
    rows = [row for row in zip(*able.values(), strict=True) if all(isinstance(outcome, Loss) for outcome in row)]
    if not rows:
        raise LlmctlError(f"The rows could not be scored. {errors[0]}")
    if errors:
        reporter.warn(f"Some rows or formats could not be scored, and are left out. {errors[0]}")
    return {key: average_loss(losses) for key, losses in zip(able, zip(*rows, strict=True), strict=True)}
