"""Finds the template, system prompt and precision of training: by its log, or else by what its rows cost under each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llmctl import loader
from llmctl.adapters.trainer_log import log_of
from llmctl.core import limits
from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.reporter import SILENT, OnlyProgress, Reporter
from llmctl.core.request import BASE, Request
from llmctl.data.training import system_of
from llmctl.engine.base import Engine
from llmctl.evaluate.noise import Average
from llmctl.evaluate.prompt_variants import (
    Outcomes,
    PromptVariant,
    Screening,
    common_averages,
    rank_variants,
    score_variants,
)
from llmctl.evaluate.scoring import Loss, average_loss
from llmctl.evaluate.trials import ROWS, Probe, ProbeTrial
from llmctl.evaluate.verify import check_log
from llmctl.plan import Plan
from llmctl.planning import planner
from llmctl.planning.planner import make_plan
from llmctl.planning.probe_candidates import ProbeCandidates, probe_candidates
from llmctl.prompts import formats

QUANTS = ("nf4", "none", "fp4")  # int8 is too near to none for a loss to tell them apart.
_GROWTH = 4  # Each round scores this many times as many rows as the last.
_MIN_LOSS = 1e-9  # Keeps a logarithm finite.


class _Candidate(NamedTuple):
    variant: PromptVariant
    quant: str


def probe_plan(plan: Plan, rows: list[Request], reporter: Reporter) -> Probe:
    """Probes a plan's default model. What a flag, a record or the trainer's log has settled is not varied."""
    log_check = check_log(plan, reporter)
    if log_check and log_check.is_reproduced:
        plan = planner.replan(plan)
    settings = plan.settings
    search_space, rows = _open_search_space(plan, rows)

    def open_at(quant: Any) -> Engine:
        at_quant = settings if quant == plan.precision.quant else replace(settings, quant=quant)
        return loader.load(make_plan(at_quant), OnlyProgress(reporter))

    template = plan.setup.template.value
    planned = template if formats.find(template) or settings.template != "auto" else "auto"
    result = probe(open_at, rows, search_space, _quants_to_try(plan), planned, reporter)
    log = log_of(plan.adapters[0].path) if plan.adapters else None
    return replace(result, training_loss=log.last_loss if log else None, log=log_check)


def _quants_to_try(plan: Plan) -> list[str]:
    """Returns the planned precision, and after it the other likely ones unless it is settled."""
    planned = plan.precision.quant
    is_forced = plan.settings.quant != "auto" or plan.precision.prequantised or plan.base.mlx_quantisation
    is_known = bool(plan.adapters) and not plan.setup.precision.is_guess
    if is_forced or is_known:
        return [planned]
    return list(dict.fromkeys((planned, *QUANTS)))


def _open_search_space(plan: Plan, rows: list[Request]) -> tuple[ProbeCandidates, list[Request]]:
    """Returns the templates and system prompts that are still open, and the rows to try them on."""
    settings = plan.settings
    search_space = probe_candidates(plan)
    if settings.template != "auto" or plan.setup.template.status == "verified":
        search_space = replace(search_space, likely=[], others=[])
    if settings.system is not None or settings.strip_system or plan.setup.system.status == "verified":
        return replace(search_space, systems={}), rows
    shared = system_of(rows[0])
    if shared and all(system_of(row) == shared for row in rows):
        # The user's questions will come without this system prompt, so it is one more thing to advise.
        rows = [replace(row, messages=(row.messages or [])[1:]) for row in rows]
        search_space = replace(search_space, systems=search_space.systems | {shared: ROWS})
    return search_space, rows


def probe(
    open_engine: Callable[[str], Engine],
    rows: Sequence[Request],
    search_space: ProbeCandidates,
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
    names = race.start(requests[:count], search_space, quants, planned)
    while len(race.leaders) > 1 and count < len(requests):
        race.continue_with(requests[count : count * _GROWTH])
        count *= _GROWTH
    trials = [
        ProbeTrial(
            template=names[candidate.variant],
            quant=candidate.quant,
            loss=loss.mean,
            rows=len(loss.values),
            too_close=candidate in race.leaders[1:],
            planned=candidate.variant.template is None,
            system=candidate.variant.system,
            system_source=search_space.systems.get(candidate.variant.system or ""),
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
        self, requests: list[Request], search_space: ProbeCandidates, quants: Sequence[str], planned: str
    ) -> dict[PromptVariant, str]:
        """Scores the likely variants at each precision that loads, and returns them with their templates' names."""
        names: dict[PromptVariant, str] = {}
        best: PromptVariant | None = None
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
                if not names:
                    names = Screening(engine, requests, search_space, self._reporter).finalists(planned)
                scored = self._score(engine, quant, requests, list(names))
                if best is None:
                    best = rank_variants(scored)[0]
                base_loss = _base_loss(engine, requests, best, self._reporter)
                if base_loss is not None:
                    self.base_losses[quant] = base_loss
        if not self._outcomes:
            raise unloaded[quants[0]]
        for quant, cause in unloaded.items():
            self._reporter.warn(f"--quant {quant} was not tried. {cause}")
        self._update_leaders(list(self._outcomes))
        return names

    def continue_with(self, requests: list[Request]) -> None:
        """Scores the leaders on more rows."""
        for quant in dict.fromkeys(leader.quant for leader in self.leaders):
            with self._open_engine(quant) as engine:
                variants = [leader.variant for leader in self.leaders if leader.quant == quant]
                self._score(engine, quant, requests, variants)
        self._update_leaders(self.leaders)

    def ranking(self) -> list[tuple[_Candidate, Average]]:
        """Returns the candidates with their losses: those that lasted longest first, and among them the lowest."""
        return sorted(self._losses.items(), key=lambda pair: (-len(self._outcomes[pair[0]]), pair[1].mean))

    def _score(
        self, engine: Engine, quant: str, requests: list[Request], variants: list[PromptVariant]
    ) -> dict[PromptVariant, Outcomes]:
        scored = score_variants(engine, requests, variants, f"Scoring with --quant {quant}", self._reporter)
        for variant, outcomes in scored.items():
            self._outcomes.setdefault(_Candidate(variant, quant), []).extend(outcomes)
        return scored

    def _update_leaders(self, candidates: list[_Candidate]) -> None:
        losses = common_averages({candidate: self._outcomes[candidate] for candidate in candidates}, self._reporter)
        self._losses |= losses
        best, *others = sorted(losses, key=lambda candidate: losses[candidate].mean)
        self.leaders = [best, *(other for other in others if self._is_close(other, best))]

    def _is_close(self, candidate: _Candidate, best: _Candidate) -> bool:
        """Returns whether the best one's lead may be chance, or only that its precision suits the bare base better.

        It goes by the ratio of the losses on each row: a wrong format's vary so widely that gaps would hide its defeat.
        """
        theirs = _logarithms(self._losses[candidate])
        ours = _logarithms(self._losses[best])
        head_start = 0.0
        if {candidate.quant, best.quant} <= self.base_losses.keys():
            head_start = max(0.0, math.log(self.base_losses[candidate.quant] / self.base_losses[best.quant]))
        return theirs.mean - ours.mean <= head_start + theirs.margin(ours)


def _logarithms(losses: Average) -> Average:
    return Average.unweighted([math.log(max(value, _MIN_LOSS)) for value in losses.values])


def _base_loss(engine: Engine, requests: list[Request], variant: PromptVariant, reporter: Reporter) -> float | None:
    """Returns the rows' loss without the adapter. Returns None if there is no adapter, or it cannot be switched off."""
    if not engine.info.adapters:
        return None
    rows = [replace(request, model=BASE) for request in requests]
    outcomes = score_variants(engine, rows, [variant], "Scoring the base", reporter)[variant]
    losses = [outcome for outcome in outcomes if isinstance(outcome, Loss)]
    return average_loss(losses).mean if losses else None
