"""Finds out why a deployed copy answers differently, by running the local model with each usual fault.

Only a sample of the rows is run, and each answer only a little past the point at which the two copies parted.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from llmctl.batch.window import Job
from llmctl.core import limits
from llmctl.core.errors import GenerationError, LlmctlError, RequestError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.engine.base import Engine
from llmctl.evaluate.against.faults import NO_FAULT, Fault, usual_faults
from llmctl.evaluate.against.fixes import fix_for
from llmctl.evaluate.against.target import Program
from llmctl.evaluate.against.ties import Parting, find_parting, is_same, shared_bytes
from llmctl.evaluate.agreement import Diagnosis
from llmctl.evaluate.answers import Prediction
from llmctl.evaluate.scoring import run_all

_ALTERNATIVES = 5  # For each token. No more than a few can be in a near tie.
_TOKENS_PAST_PARTING = 16
_SCREENED_ROWS = 3  # A fault that reproduces none of these first rows is tried on no more.
_STRAY_SHARE = 0.1  # Rounding flips a clearer lead now and then, so this share of the changes may be no near ties.
_NEEDED_SHARE = 2 / 3  # Of the changed answers, which a fault must reproduce to be named.
_SETTLING_SHARE = 0.85  # A fault that reproduces this share ends the search.


@dataclass(frozen=True)
class Pair:
    """A row's request to the local model, with the local answer and the deployed one."""

    request: Request
    ours: Prediction
    theirs: Prediction

    @property
    def is_same(self) -> bool:
        return is_same(self.ours, self.theirs)


@dataclass(frozen=True)
class LocalModel:
    """The model that a copy is compared with. `open` loads it: as it was compared, or with another --quant."""

    name: str  # As the engine calls it.
    open: Callable[[str | None], AbstractContextManager[Engine]]


@dataclass(frozen=True)
class _Trial:
    """How well one fault reproduces the deployed answers."""

    fault: Fault
    quant: str | None  # None is the precision of the comparison.
    reproduced: int  # Changed answers that the fault changes in the same way.
    spoiled: int  # Unchanged answers that the fault changes.

    @property
    def gain(self) -> int:
        return self.reproduced - self.spoiled

    @property
    def is_single(self) -> bool:
        """Returns whether it has one fault, and not another precision besides."""
        return self.quant is None or self.fault is NO_FAULT

    @property
    def how(self) -> str:
        if self.quant is None:
            return self.fault.how
        precision = "on an unquantised base" if self.quant == "none" else f"on a base in {self.quant.upper()}"
        return f"{self.fault.how} {precision}".strip()


def diagnose(local: LocalModel, pairs: Sequence[Pair], program: Program, reporter: Reporter) -> Diagnosis | None:
    """Returns the likeliest cause of the changed answers, or None if near ties explain them."""
    changed = _sample([pair for pair in pairs if not pair.is_same])
    unchanged = _sample([pair for pair in pairs if pair.is_same])
    with local.open(None) as engine:
        [partings] = _run(engine, local.name, [NO_FAULT], changed, "Looking for near ties", reporter)
        near_ties = [pair for pair, parting in zip(changed, partings, strict=True) if _is_explained(parting)]
        unexplained = [pair for pair, parting in zip(changed, partings, strict=True) if not _is_explained(parting)]
        if len(unexplained) <= _STRAY_SHARE * len(changed):
            return None
        search = _Search(local.name, [*unexplained, *near_ties], unchanged, reporter)
        search.try_faults(engine, None)
        other_quant = "nf4" if engine.info.quant == "none" else "none"
    remark = ""
    if not search.is_settled:
        reporter.note(f"Loading it with --quant {other_quant} too, to see whether that gives the deployed answers.")
        try:
            with local.open(other_quant) as engine:
                search.try_faults(engine, other_quant)
        except LlmctlError as error:  # The card may have no room for it, or the base may be stored quantised.
            remark = f" --quant {other_quant} could not be tried: {error.message}"
    return _conclude(search.trials, len(changed), program, remark)


def _sample(pairs: list[Pair]) -> list[Pair]:
    """Returns a few pairs from all over the file, which may be sorted by label."""
    count = min(len(pairs), limits.DIAGNOSED_ROWS)
    return [pairs[index * len(pairs) // count] for index in range(count)]


def _is_explained(parting: Parting) -> bool:
    return parting.is_same or parting.is_near_tie


class _Search:
    """Tries faults on the changed answers, and then checks that they leave the unchanged answers alone."""

    def __init__(self, model: str, changed: list[Pair], unchanged: list[Pair], reporter: Reporter) -> None:
        self.trials: list[_Trial] = []
        self._model = model
        self._changed = changed
        self._unchanged = unchanged
        self._reporter = reporter

    @property
    def is_settled(self) -> bool:
        """Returns whether a fault has reproduced nearly every answer, on enough rows that this is no chance."""
        is_nearly_perfect = any(trial.gain >= _SETTLING_SHARE * len(self._changed) for trial in self.trials)
        return is_nearly_perfect and len(self._changed) > _SCREENED_ROWS

    def try_faults(self, engine: Engine, quant: str | None) -> None:
        """Tries each fault on an engine. There are many templates, so those are tried only if nothing else fits."""
        faults = self._distinct(engine, [NO_FAULT, *usual_faults(engine, self._model)])
        if quant is None:
            faults = [fault for fault in faults if fault is not NO_FAULT]
        self._try(engine, quant, [fault for fault in faults if fault.cause != "template"])
        if not self.is_settled:
            self._try(engine, quant, [fault for fault in faults if fault.cause == "template"])

    def _distinct(self, engine: Engine, faults: list[Fault]) -> list[Fault]:
        """Returns the faults without those that make the same prompts, for the same model, as an earlier one."""
        by_prompts: dict[tuple[object, ...], Fault] = {}
        for fault in faults:
            prompts = tuple(self._prompt(engine, fault, pair) for pair in self._changed)
            if any(prompts):
                by_prompts.setdefault(prompts, fault)
        return list(by_prompts.values())

    def _prompt(self, engine: Engine, fault: Fault, pair: Pair) -> tuple[object, ...] | None:
        try:
            request = fault.apply(replace(pair.request, model=self._model))
            return request.model, *engine.render(request).ids
        except RequestError:
            return None

    def _try(self, engine: Engine, quant: str | None, faults: list[Fault]) -> None:
        reproduced = dict.fromkeys(faults, 0)
        stages = [(self._changed[:_SCREENED_ROWS], 1), (self._changed[_SCREENED_ROWS:], _needed(len(self._changed)))]
        for pairs, least in stages:
            results = _run(engine, self._model, faults, pairs, "Trying the usual faults", self._reporter)
            for fault, partings in zip(faults, results, strict=True):
                reproduced[fault] += sum(map(_is_reproduced, pairs, partings))
            faults = [fault for fault in faults if reproduced[fault] >= least]
        results = _run(engine, self._model, faults, self._unchanged, "Checking them on other rows", self._reporter)
        for fault, partings in zip(faults, results, strict=True):
            spoiled = sum(not _is_explained(parting) for parting in partings)
            self.trials.append(_Trial(fault, quant, reproduced[fault], spoiled))


def _needed(changed: int) -> float:
    return _NEEDED_SHARE * changed


def _is_reproduced(pair: Pair, parting: Parting) -> bool:
    """Returns whether a faulty run gave the deployed answer, or followed it further, up to a near tie."""
    follows_further = parting.shared_bytes > shared_bytes(pair.ours, pair.theirs)
    return parting.is_same or (parting.is_near_tie and follows_further)


def _run(
    engine: Engine, model: str, faults: list[Fault], pairs: list[Pair], label: str, reporter: Reporter
) -> list[list[Parting]]:
    """Answers each pair's request with each fault. Returns, by fault, where the answers part from the deployed ones."""
    jobs = [_answer(model, fault, pair) for fault in faults for pair in pairs]
    results = iter(run_all(engine, jobs, label, "answers", reporter) if jobs else ())
    return [[next(results) for _ in pairs] for _ in faults]


def _answer(model: str, fault: Fault, pair: Pair) -> Job[Parting]:
    sampling = pair.request.sampling
    # A token has at least one byte, so this many tokens reach past the parting.
    enough = _TOKENS_PAST_PARTING + (0 if pair.is_same else shared_bytes(pair.ours, pair.theirs))
    is_plain_text = not any(answer.reasoning or answer.answer.calls for answer in (pair.ours, pair.theirs))
    is_shortened = is_plain_text and (sampling.max_tokens is None or enough < sampling.max_tokens)
    if is_shortened:
        sampling = replace(sampling, max_tokens=enough)
    logprobs = None if pair.request.choices else _ALTERNATIVES
    try:
        generation = yield fault.apply(replace(pair.request, model=model, sampling=sampling, logprobs=logprobs))
    except (RequestError, GenerationError):
        return Parting(is_same=False)
    return find_parting(generation, pair.theirs, is_shortened)


def _conclude(trials: list[_Trial], changed: int, program: Program, remark: str) -> Diagnosis:
    """Names the fault that fits best, and any with another cause that fits as well."""
    fitting = [trial for trial in trials if trial.gain >= _needed(changed)]
    if not fitting:
        explanation = (
            "None of the usual faults reproduces its answers: no adapter, no system prompt, another template or "
            f"another precision.{remark}"
        )
        return Diagnosis("unknown", explanation, fix_for("unknown", program))
    best = max(fitting, key=lambda trial: (trial.gain, trial.is_single))
    cause = best.fault.cause
    explanation = (
        f"Run {best.how}, the local model gives the deployed answer in {best.reproduced} of the {changed} changed rows "
        "that were tried."
    )
    as_good = [trial for trial in fitting if trial.gain == best.gain and trial.is_single]
    rival = next((trial for trial in as_good if trial.fault.cause != cause), None)
    if rival:
        explanation += f" So it does {rival.how}; more rows may tell the two apart."
    fix = fix_for(cause, program)
    if best.quant is not None and cause not in ("precision", "no_adapter"):
        fix += f" For the precision: {fix_for('precision', program)}"
    return Diagnosis(cause, explanation + remark, fix)
