"""Finds the template, system prompt and precision of training: those under which its rows cost least."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llmctl.adapters.progress import logged_loss
from llmctl.batch.window import Job
from llmctl.data.training import system_of, with_system
from llmctl.engine.base import Engine
from llmctl.errors import EngineGone, GenerationError, LlmctlError, RequestError
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scoring import Loss, average_loss, run_all, score
from llmctl.evaluate.trials import ROWS, Probe, Trial
from llmctl.plan import Plan
from llmctl.planning.suspects import Suspects, suspects_of
from llmctl.prompts import formats
from llmctl.reporter import SILENT, Reporter
from llmctl.request import BASE, Request
from llmctl.settings import Settings

QUANTS = ("nf4", "none", "fp4")  # int8 is too near to none for a loss to tell them apart.
_USUAL = ("chatml", "alpaca", "markers")
_SCREEN_ROWS = 2
_FINALISTS = 3

Outcomes = list[Loss | LlmctlError]  # One for each row.


class _Prompting(NamedTuple):
    """None is as planned."""

    template: str | None = None
    system: str | None = None

    def of(self, request: Request) -> Request:
        request = request if self.system is None else with_system(request, self.system)
        return replace(request, template=self.template)


def probe_plan(plan: Plan, rows: list[Request], open_engine: Callable[[Settings], Engine], reporter: Reporter) -> Probe:
    """What a flag or the base's own files have settled is not varied."""
    settings, planned = plan.settings, plan.precision.quant
    spec, suspects = plan.prompts[plan.default_name], suspects_of(plan)
    is_settled = settings.quant != "auto" or plan.precision.prequantised
    quants = [planned] if is_settled else list(dict.fromkeys((planned, *QUANTS)))
    if settings.template != "auto":
        suspects = replace(suspects, likely=[], others=[])
    if settings.system is not None or settings.strip_system:
        suspects = replace(suspects, systems={})
    elif (shared := system_of(rows[0])) and all(system_of(row) == shared for row in rows):
        # Questions will come without it, so it is one more thing to advise.
        rows = [replace(row, messages=(row.messages or [])[1:]) for row in rows]
        suspects = replace(suspects, systems=suspects.systems | {shared: ROWS})

    def open_at(quant: Any) -> Engine:
        return open_engine(settings if quant == planned else replace(settings, quant=quant))

    name = spec.template_name if formats.find(spec.template_name) or settings.template != "auto" else "auto"
    found = probe(open_at, rows, suspects, quants, name, reporter)
    return replace(found, training_loss=logged_loss(plan.adapters[0].path) if plan.adapters else None)


def probe(
    open_engine: Callable[[str], Engine],
    rows: Sequence[Request],
    suspects: Suspects,
    quants: Sequence[str] = QUANTS,
    planned: str = "auto",
    reporter: Reporter = SILENT,
) -> Probe:
    """`open_engine` loads the adapter at a precision, and `planned` names the template that it then has."""
    requests = [replace(row, model=None) for row in rows]
    names: dict[_Prompting, str] = {}
    outcomes: dict[tuple[_Prompting, str], Outcomes] = {}
    unloaded: dict[str, LlmctlError] = {}
    base_loss = None
    for quant in quants:
        try:
            engine = open_engine(quant)
        except EngineGone:
            raise
        except LlmctlError as error:
            unloaded[quant] = error
            continue
        with engine:
            names = names or _Screen(engine, requests, suspects, reporter).finalists(planned)
            scored = _score_all(engine, requests, list(names), f"Scoring with --quant {quant}", reporter)
            if not outcomes:
                base_loss = _base_loss(engine, requests, _ranked(scored)[0], reporter)
        outcomes |= {(prompting, quant): losses for prompting, losses in scored.items()}
    if not outcomes:
        raise unloaded[quants[0]]
    for quant, cause in unloaded.items():
        reporter.warn(f"--quant {quant} was not tried. {cause}")
    trials = [
        Trial(names[each], quant, loss, each.template is None, each.system, suspects.systems.get(each.system or ""))
        for (each, quant), loss in _averages(outcomes, reporter).items()
    ]
    return Probe(sorted(trials, key=lambda trial: trial.loss.mean), base_loss)


class _Screen:
    """Tries many promptings on two rows, to pick the few that are scored on all."""

    def __init__(self, engine: Engine, requests: list[Request], suspects: Suspects, reporter: Reporter) -> None:
        self._engine, self._requests, self._suspects, self._reporter = engine, requests, suspects, reporter
        self._rows = sorted(requests, key=lambda request: len(str(request.messages)))[:_SCREEN_ROWS]
        self._twins: dict[tuple[Any, ...], list[_Prompting]] = {}  # Those that write the rows alike would only tie.
        self._scored: dict[_Prompting, Outcomes] = {}

    def finalists(self, planned: str) -> dict[_Prompting, str]:
        """The best and the usual ones, each with its template's name."""
        likely, others, systems = self._suspects.likely, self._suspects.others, list(self._suspects.systems)
        usual = [None, *likely, *(_USUAL if others else ())]
        templates = [*usual, *others]
        # Every pair would be too many. A wrong template still lets the right system prompt stand out, and the reverse.
        self._try(_Prompting(template) for template in templates)
        self._try(_Prompting(template, system) for system in systems for template in usual[:2])
        self._try(_Prompting(self._best().template, system) for system in systems)
        system = self._best().system
        self._try(_Prompting(template, system) for template in templates)
        wanted = {*_ranked(self._scored)[:_FINALISTS], _Prompting(None, system), *map(_Prompting, usual)}
        return {twins[0]: _name(twins, planned) for twins in self._twins.values() if wanted.intersection(twins)}

    def _best(self) -> _Prompting:
        return _ranked(self._scored)[0]

    def _try(self, promptings: Iterable[_Prompting]) -> None:
        for prompting in promptings:
            written = tuple(self._ids(prompting.of(request)) for request in self._requests)
            self._twins.setdefault(written, []).append(prompting)
        if new := [twins[0] for twins in self._twins.values() if twins[0] not in self._scored]:
            self._scored |= _score_all(self._engine, self._rows, new, f"Trying {len(new)} prompts", self._reporter)

    def _ids(self, request: Request) -> tuple[int, ...] | str | None:
        try:
            prompt = self._engine.render(request)
        except RequestError:
            return request.template
        return (*prompt.ids, *prompt.reference_ids)


def _name(twins: list[_Prompting], planned: str) -> str:
    """A model's own template takes the name of a built-in twin, if it has one."""
    first = twins[0]
    if first.template or formats.find(planned):
        return first.template or planned
    return next((twin.template for twin in twins if twin.template and twin.system == first.system), planned)


def _ranked(scored: dict[_Prompting, Outcomes]) -> list[_Prompting]:
    averages = _averages(scored, SILENT)
    return sorted(averages, key=lambda prompting: averages[prompting].mean)


def _base_loss(engine: Engine, requests: list[Request], prompting: _Prompting, reporter: Reporter) -> float | None:
    """None if there is no adapter, or it cannot be switched off."""
    if not engine.info.adapters:
        return None
    rows = [replace(request, model=BASE) for request in requests]
    outcomes = _score_all(engine, rows, [prompting], "Scoring the base", reporter)[prompting]
    losses = [outcome for outcome in outcomes if isinstance(outcome, Loss)]
    return average_loss(losses).mean if losses else None


def _score_all(
    engine: Engine, requests: list[Request], promptings: list[_Prompting], label: str, reporter: Reporter
) -> dict[_Prompting, Outcomes]:
    jobs = [_attempt(prompting.of(request)) for prompting in promptings for request in requests]
    results = iter(run_all(engine, jobs, label, "prompts", reporter))
    return {prompting: [next(results) for _ in requests] for prompting in promptings}


def _attempt(request: Request) -> Job[Loss | LlmctlError]:
    try:
        return (yield from score(request, request.reference or ""))
    except (RequestError, GenerationError) as error:
        return error


def _averages(outcomes: dict[Any, Outcomes], reporter: Reporter) -> dict[Any, Average]:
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
