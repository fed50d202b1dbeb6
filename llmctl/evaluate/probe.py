"""Finds the template, system prompt and precision of training: by its log, or else by what its rows cost under each."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llmctl import loader
from llmctl.adapters.trainer_log import log_of
from llmctl.batch.window import Job
from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError, RequestError
from llmctl.core.reporter import SILENT, OnlyProgress, Reporter
from llmctl.core.request import BASE, Request
from llmctl.core.wording import counted
from llmctl.data.training import system_of, with_system
from llmctl.engine.base import Engine
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scoring import Loss, average_loss, run_all, score
from llmctl.evaluate.trials import ROWS, Probe, Trial
from llmctl.evaluate.verify import check_log
from llmctl.plan import Plan
from llmctl.planning import planner
from llmctl.planning.planner import make_plan
from llmctl.planning.probe_candidates import Suspects, suspects_of
from llmctl.prompts import formats

QUANTS = ("nf4", "none", "fp4")  # int8 is too near to none for a loss to tell them apart.
_USUAL = ("chatml", "alpaca", "markers")
_SCREEN_ROWS = 2
_FINALISTS = 3
_GROWTH = 4  # Each round scores this many times as many rows as the last.

Outcomes = list[Loss | LlmctlError]  # One for each row.


class _Prompting(NamedTuple):
    """None is as planned."""

    template: str | None = None
    system: str | None = None

    def of(self, request: Request) -> Request:
        request = request if self.system is None else with_system(request, self.system)
        return replace(request, template=self.template)


class _Candidate(NamedTuple):
    prompting: _Prompting
    quant: str


def probe_plan(plan: Plan, rows: list[Request], reporter: Reporter) -> Probe:
    """Probes a plan's default model. What a flag, a record or the trainer's log has settled is not varied."""
    log_check = check_log(plan, reporter)
    if log_check and log_check.is_reproduced:
        plan = planner.replan(plan)
    settings = plan.settings
    setup = plan.setup
    planned = plan.precision.quant
    is_quant_settled = settings.quant != "auto" or plan.precision.prequantised
    is_quant_settled |= bool(plan.adapters) and not setup.precision.is_guess
    quants = [planned] if is_quant_settled else list(dict.fromkeys((planned, *QUANTS)))
    suspects = suspects_of(plan)
    if settings.template != "auto" or setup.template.status == "verified":
        suspects = replace(suspects, likely=[], others=[])
    if settings.system is not None or settings.strip_system or setup.system.status == "verified":
        suspects = replace(suspects, systems={})
    elif (shared := system_of(rows[0])) and all(system_of(row) == shared for row in rows):
        # Questions will come without it, so it is one more thing to advise.
        rows = [replace(row, messages=(row.messages or [])[1:]) for row in rows]
        suspects = replace(suspects, systems=suspects.systems | {shared: ROWS})

    def open_at(quant: Any) -> Engine:
        own = settings if quant == planned else replace(settings, quant=quant)
        return loader.load(make_plan(own), OnlyProgress(reporter))

    template = setup.template.value
    name = template if formats.find(template) or settings.template != "auto" else "auto"
    found = probe(open_at, rows, suspects, quants, name, reporter)
    log = log_of(plan.adapters[0].path) if plan.adapters else None
    return replace(found, training_loss=log.last_loss if log else None, log=log_check)


def probe(
    open_engine: Callable[[str], Engine],
    rows: Sequence[Request],
    suspects: Suspects,
    quants: Sequence[str] = QUANTS,
    planned: str = "auto",
    reporter: Reporter = SILENT,
) -> Probe:
    """Scores the first rows under each candidate, then more rows under those that are too close to call.

    `open_engine` loads the adapter at a precision, and `planned` names the template that it then has.
    """
    requests = [replace(row, model=None) for row in rows]
    race = _Race(open_engine, reporter)
    count = limits.PROBE_FIRST_ROWS
    names = race.start(requests[:count], suspects, quants, planned)
    while len(race.leaders) > 1 and count < len(requests):
        race.go_on(requests[count : count * _GROWTH])
        count *= _GROWTH
    trials = [
        Trial(
            template=names[candidate.prompting],
            quant=candidate.quant,
            loss=loss.mean,
            rows=len(loss.values),
            too_close=candidate in race.leaders[1:],
            planned=candidate.prompting.template is None,
            system=candidate.prompting.system,
            system_source=suspects.systems.get(candidate.prompting.system or ""),
        )
        for candidate, loss in race.ranking()
    ]
    return Probe(trials, race.base_losses.get(trials[0].quant))


class _Race:
    """Keeps each candidate's losses, and which candidates are still in the lead."""

    def __init__(self, open_engine: Callable[[str], Engine], reporter: Reporter) -> None:
        self._open_engine = open_engine
        self._reporter = reporter
        self._outcomes: dict[_Candidate, Outcomes] = {}
        self._losses: dict[_Candidate, Average] = {}
        self.leaders: list[_Candidate] = []  # The best, then those that the rows cannot tell from it.
        self.base_losses: dict[str, float] = {}  # By precision.

    def start(
        self, requests: list[Request], suspects: Suspects, quants: Sequence[str], planned: str
    ) -> dict[_Prompting, str]:
        """Scores the likely promptings at each precision that loads, and returns them with their templates' names."""
        names: dict[_Prompting, str] = {}
        best: _Prompting | None = None
        unloaded: dict[str, LlmctlError] = {}
        for quant in quants:
            try:
                engine = self._open_engine(quant)
            except EngineGone:
                raise
            except LlmctlError as error:
                unloaded[quant] = error
                continue
            with engine:
                names = names or _Screen(engine, requests, suspects, self._reporter).finalists(planned)
                scored = self._score(engine, quant, requests, list(names))
                best = best or _ranked(scored)[0]
                if (base_loss := _base_loss(engine, requests, best, self._reporter)) is not None:
                    self.base_losses[quant] = base_loss
        if not self._outcomes:
            raise unloaded[quants[0]]
        for quant, cause in unloaded.items():
            self._reporter.warn(f"--quant {quant} was not tried. {cause}")
        self._judge(list(self._outcomes))
        return names

    def go_on(self, requests: list[Request]) -> None:
        """Scores the leaders on more rows."""
        for quant in dict.fromkeys(leader.quant for leader in self.leaders):
            with self._open_engine(quant) as engine:
                self._score(engine, quant, requests, [each.prompting for each in self.leaders if each.quant == quant])
        self._judge(self.leaders)

    def ranking(self) -> list[tuple[_Candidate, Average]]:
        """Returns the candidates with their losses: those that lasted longest first, and among them the lowest."""
        return sorted(self._losses.items(), key=lambda pair: (-len(self._outcomes[pair[0]]), pair[1].mean))

    def _score(
        self, engine: Engine, quant: str, requests: list[Request], promptings: list[_Prompting]
    ) -> dict[_Prompting, Outcomes]:
        scored = _score_all(engine, requests, promptings, f"Scoring with --quant {quant}", self._reporter)
        for prompting, outcomes in scored.items():
            self._outcomes.setdefault(_Candidate(prompting, quant), []).extend(outcomes)
        return scored

    def _judge(self, candidates: list[_Candidate]) -> None:
        losses = _averages({candidate: self._outcomes[candidate] for candidate in candidates}, self._reporter)
        self._losses |= losses
        best, *others = sorted(losses, key=lambda candidate: losses[candidate].mean)
        self.leaders = [best, *(other for other in others if self._is_close(other, best))]

    def _is_close(self, candidate: _Candidate, best: _Candidate) -> bool:
        """Whether the best one's lead may be chance, or only that its precision suits the bare base better.

        It goes by the ratio of the losses on each row: a wrong format's vary so widely that gaps would hide its defeat.
        """
        theirs = _logarithms(self._losses[candidate])
        ours = _logarithms(self._losses[best])
        head_start = 0.0
        if {candidate.quant, best.quant} <= self.base_losses.keys():
            head_start = max(0.0, math.log(self.base_losses[candidate.quant] / self.base_losses[best.quant]))
        return theirs.mean - ours.mean <= head_start + theirs.margin(ours)


def _logarithms(losses: Average) -> Average:
    return Average.of([math.log(max(value, 1e-9)) for value in losses.values])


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
            self._scored |= _score_all(
                self._engine, self._rows, new, f"Trying {counted(len(new), 'format')}", self._reporter
            )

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
    results = iter(run_all(engine, jobs, label, "scores", reporter))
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
