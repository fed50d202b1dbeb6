"""Computes a run's validation loss again with each likely precision and prompt, and compares it with the log."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from llmctl import loader
from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainer_log import Evaluation, TrainerLog, own_log
from llmctl.adapters.trainers import trl
from llmctl.core.digest import digest
from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.precision import Precision
from llmctl.core.reporter import OnlyProgress, Reporter
from llmctl.core.training import LossSettings
from llmctl.evaluate.log_candidates import ValidationSet, validation_sets
from llmctl.evaluate.log_check import Attempt, LogCheck
from llmctl.evaluate.log_facts import facts_shown
from llmctl.evaluate.logged_loss import Costs, Scored, TrainersLoss, costs_of, trainers_loss
from llmctl.evaluate.scoring import run_all
from llmctl.plan import Plan
from llmctl.planning import fact_cache, planner, verified
from llmctl.planning.nearby_rows import validation_candidates
from llmctl.planning.planner import make_plan
from llmctl.planning.training import Records
from llmctl.settings.intent import at_full_strength, with_intent

# int8 is too near to an unquantised base for a loss to tell them apart. FP4 is as BitsAndBytesConfig has it by default.
_PRECISIONS = (Precision(), Precision(quant="nf4"), Precision(quant="fp4", double_quant=False))
_CHECKPOINTS = 2  # One loss might be hit by chance.
_FINALISTS = 2  # How many validation sets go on from the first precision to the others.
_HOPELESS_RATIO = 4  # A set is dropped if its loss is this many times that of the nearest set.
# A gap within this many standard errors is beyond chance: other rows come that near one time in nine, at each step.
_CHANCE = 0.2
_LOG_ROUNDING = 0.00005  # Some trainers log four places.

_Attempts = dict[tuple[Precision, ValidationSet], Attempt]
_AllCosts = dict[tuple[tuple[int, ...], str], Costs]  # By a row's ids and a checkpoint's name.


class LogSearch:
    """Searches for the precision and prompt that reproduce one run's logged validation loss."""

    def __init__(self, plan: Plan, adapter: Adapter, log: TrainerLog, reporter: Reporter) -> None:
        self._plan = plan
        self._adapter = adapter
        self._log = log
        self._reporter = reporter
        self._record = plan.models[adapter.name].record
        self._loss_settings = self._record.loss.value if self._record.loss else LossSettings()
        self._row_files = validation_candidates(self._record, adapter.path, log)
        self._checkpoints = _evaluated_checkpoints(log)
        self._sets: list[ValidationSet] = []

    @property
    def cache_key(self) -> str:
        """Returns a digest of all that the outcome depends on."""
        files = sorted({file.path for group in self._row_files for file in group if file.path})
        steps = [checkpoint.step for checkpoint in self._checkpoints]
        flags = (self._plan.settings.quant, self._plan.settings.template, self._plan.settings.system)
        inputs = (self._log.identity, steps, fact_cache.stamps(files), flags, self._plan.base.resolved)
        return "tried-" + digest(fact_cache.code_stamp(), *inputs)

    def prepare(self, max_tokens: int) -> bool:
        """Encodes the validation rows in each likely way, and returns whether there is anything to check."""
        if not self._checkpoints or self._loss_settings.packing:
            return False
        for files in self._row_files:
            with suppress(LlmctlError):
                self._sets += validation_sets(self._plan, self._adapter, files, max_tokens)
        return bool(self._sets)

    def run(self) -> LogCheck:
        """Tries the candidates, and remembers what the nearest one proves."""
        tried: _Attempts = {}
        sets = self._sets
        for precision in self._precisions():
            tried |= self._try_precision(precision, sets)
            sets = _finalist_sets(tried) or sets
            is_guess = self._plan.models[self._adapter.name].setup.precision.is_guess
            is_known_precision = precision == self._plan.precision and not is_guess
            if is_known_precision and self._as_check(tried).is_reproduced:
                return self._conclude(tried)
        # Double quantisation changes a loss by little more than rounding does, so the usual kind stands if it is near.
        if tried and self._varies_precision and not self._as_check(tried).is_reproduced:
            precision, rows = _nearest_first(tried)[0]
            other = replace(precision, double_quant=not precision.double_quant)
            if precision.is_four_bit and (other, rows) not in tried:
                tried |= self._try_precision(other, [rows])
        return self._conclude(tried)

    @property
    def _knows_rows(self) -> bool:
        """Returns whether the validation rows are named by the run's files, and were not merely found nearby."""
        named = self._record.validation
        return bool(named and not named.is_guess and self._row_files == [named.value])

    @property
    def _varies_precision(self) -> bool:
        """Returns whether the precision is open: no flag, stored quantisation or rewriting of the base fixes it."""
        base = self._plan.base
        is_stored = "quantization_config" in (base.config or {}) or base.mlx_quantisation
        return self._plan.settings.quant == "auto" and not is_stored and not self._adapter.rewrites_base

    def _precisions(self) -> Iterator[Precision]:
        """Yields the planned precision, and then the other likely ones."""
        planned = self._plan.precision
        yield planned
        if self._varies_precision:
            same = "none" if planned.quant == "int8" else planned.quant
            yield from (replace(other, dtype=planned.dtype) for other in _PRECISIONS if other.quant != same)

    def _try_precision(self, precision: Precision, sets: list[ValidationSet]) -> _Attempts:
        """Loads the checkpoints at one precision, and scores each set. Returns no attempts if the load fails."""
        wanted = [
            (row.ids, _checkpoint_name(checkpoint))
            for checkpoint in self._checkpoints
            for rows in sets
            for row in rows.encoded
        ]
        label = f"Scoring the validation rows with --quant {precision.quant}"
        try:
            with loader.load(self._plan_at(precision), OnlyProgress(self._reporter)) as engine:
                results = run_all(
                    engine, [costs_of(ids, name) for ids, name in wanted], label, "scores", self._reporter
                )
        except EngineGone:
            raise
        except LlmctlError as error:
            self._reporter.note(f"--quant {precision.quant} was not tried. {error.message}")
            return {}
        costs = dict(zip(wanted, results, strict=True))
        attempts = {(precision, rows): self._best_attempt(precision, rows, costs) for rows in sets}
        return {key: attempt for key, attempt in attempts.items() if attempt}

    def _plan_at(self, precision: Precision) -> Plan:
        """Plans a load of the evaluated checkpoints at one precision. Raises if it would not fit in memory."""
        settings = self._plan.settings
        records = Records(settings, {adapter.name: adapter.path for adapter in self._plan.adapters})
        files = records.files_of(self._adapter.name, self._adapter.path)
        load_settings = replace(
            with_intent(at_full_strength(settings), needs_images=False),
            adapters=tuple(f"{_checkpoint_name(checkpoint)}={checkpoint.folder}" for checkpoint in self._checkpoints),
            trained_with=tuple(
                f"{_checkpoint_name(checkpoint)}={file}" for checkpoint in self._checkpoints for file in files
            ),
            quant=precision.quant if self._varies_precision else settings.quant,
            draft=False,
        )
        plan = planner.fetch(make_plan(load_settings), self._reporter)
        if too_large := next((problem for problem in plan.problems if problem.code == "too_large"), None):
            raise LlmctlError(too_large.message, code=too_large.code)
        return replace(plan, precision=replace(plan.precision, double_quant=precision.double_quant))

    def _best_attempt(self, precision: Precision, rows: ValidationSet, costs: _AllCosts) -> Attempt | None:
        """Returns the losses of a candidate, by whichever of the trainer's possible ways comes nearest to the log."""
        # A known length has cut the rows already. If none is known, TRL's default may have applied.
        max_lengths = [None] if self._loss_settings.max_length else [None, trl.MAX_LENGTH]
        ways = product(_ways_of_scoring(self._loss_settings), max_lengths)
        attempts = []
        for scored, max_length in ways:
            losses = [self._loss(rows, checkpoint, costs, scored, max_length) for checkpoint in self._checkpoints]
            measured = [(loss, checkpoint) for loss, checkpoint in zip(losses, self._checkpoints, strict=True) if loss]
            if len(measured) == len(losses):
                attempts.append(_as_attempt(precision, rows, measured, self._knows_rows))
        return min(attempts, key=lambda attempt: attempt.error, default=None)

    def _loss(
        self, rows: ValidationSet, checkpoint: TrainerLog, costs: _AllCosts, scored: Scored, max_length: int | None
    ) -> TrainersLoss | None:
        """Returns the loss that the trainer would have logged for a checkpoint, had it scored in this way."""
        row_costs = [costs[row.ids, _checkpoint_name(checkpoint)][:max_length] for row in rows.encoded]
        batch_size = self._loss_settings.eval_batch_size or _evaluations_of(checkpoint)[0].batch_size(len(row_costs))
        return trainers_loss(rows.encoded, row_costs, scored, batch_size)

    def _as_check(self, tried: _Attempts) -> LogCheck:
        evaluations = [_evaluations_of(checkpoint)[0] for checkpoint in self._checkpoints]
        attempts = [tried[key] for key in _nearest_first(tried)]
        return LogCheck([logged.step for logged in evaluations], [logged.loss for logged in evaluations], attempts)

    def _conclude(self, tried: _Attempts) -> LogCheck:
        """Returns the outcome of the search. If the log was reproduced, what that shows is remembered."""
        check = self._as_check(tried)
        if check.is_reproduced:
            precision, rows = _nearest_first(tried)[0]
            facts = facts_shown(check, precision, rows, self._plan.models[self._adapter.name])
            verified.remember(self._log, facts.improved_by(verified.recall(self._adapter.path)))
        return check


def _nearest_first(tried: _Attempts) -> list[tuple[Precision, ValidationSet]]:
    return sorted(tried, key=lambda key: tried[key].error)


def _finalist_sets(tried: _Attempts) -> list[ValidationSet]:
    """Returns the sets that are worth trying at another precision. No precision makes up for a hopeless set."""
    errors: dict[ValidationSet, float] = {}
    for precision, rows in _nearest_first(tried):
        errors.setdefault(rows, tried[precision, rows].error)
    threshold = _HOPELESS_RATIO * (1 + min(errors.values(), default=0))
    return [rows for rows, error in errors.items() if 1 + error <= threshold][:_FINALISTS]


def _evaluated_checkpoints(log: TrainerLog) -> list[TrainerLog]:
    """Returns the run's latest saves whose own step has a validation loss in the log."""
    folders = dict.fromkeys([*find.checkpoints(find.run_of(log.folder)), log.folder])
    by_step: dict[int | None, TrainerLog] = {}
    for folder in folders:
        save = own_log(folder)
        if save and save.identity == log.identity and _evaluations_of(save):
            by_step.setdefault(save.step, save)  # A final save may hold the best checkpoint's weights, not the last's.
    return sorted(by_step.values(), key=lambda save: save.step or 0)[-_CHECKPOINTS:]


def _evaluations_of(checkpoint: TrainerLog) -> list[Evaluation]:
    """Returns the evaluations that may be of a save's weights."""
    steps = {checkpoint.step}
    if not find.is_checkpoint(checkpoint.folder):
        steps.add(checkpoint.state.get("best_global_step"))
    return [evaluation for evaluation in reversed(checkpoint.evaluations) if evaluation.step in steps]


def _as_attempt(
    precision: Precision, rows: ValidationSet, measured: list[tuple[TrainersLoss, TrainerLog]], knows_rows: bool
) -> Attempt:
    """Compares the losses that a candidate gave at each checkpoint with the logged ones."""
    gaps = []
    shares = []
    for loss, checkpoint in measured:
        logged_losses = [evaluation.loss for evaluation in _evaluations_of(checkpoint)]
        logged = min(logged_losses, key=lambda logged: abs(logged - loss.mean))
        gap = max(0, abs(logged - loss.mean) - _LOG_ROUNDING)
        gaps.append((gap, loss))
        shares.append(gap / logged)
    return Attempt(
        quant=precision.quant,
        double_quant=precision.double_quant,
        template=rows.template_name,
        system=rows.system,
        rows=", ".join(file.name for file in rows.files),
        losses=[loss.mean for loss, _ in measured],
        error=max(shares),
        is_near=all(gap <= loss.rounding for gap, loss in gaps),
        is_beyond_chance=knows_rows or all(gap <= _CHANCE * loss.standard_error for gap, loss in gaps),
    )


def _checkpoint_name(checkpoint: TrainerLog) -> str:
    return f"step-{checkpoint.step}"


def _ways_of_scoring(settings: LossSettings) -> list[Scored]:
    """Returns each choice of scored tokens that the run's settings leave possible."""
    if settings.tokens == "all":
        return ["all"]
    return ["answers", "last_answer"] if settings.tokens else ["all", "answers", "last_answer"]
