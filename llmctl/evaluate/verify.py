"""Proves how a run was trained, by finding the precision and prompt that reproduce its logged validation loss.

The lowest loss would not do: early in training, an unquantised base beats the one that a QLoRA is trained on.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from llmctl import loader
from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainer_log import Evaluation, TrainerLog, log_of, own_log
from llmctl.adapters.trainers import axolotl
from llmctl.core import limits
from llmctl.core.digest import digest
from llmctl.core.errors import EngineGone, LlmctlError, has_errors
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.reporter import OnlyProgress, Reporter
from llmctl.core.training import LossSettings, RowFile, TrainedTemplate, TrainingRecord
from llmctl.data.examples import Example
from llmctl.data.training import examples_of, system_prompts
from llmctl.evaluate.log_check import Attempt, LogCheck
from llmctl.evaluate.logged_loss import Costs, Scored, TrainersLoss, costs_of, trainers_loss
from llmctl.evaluate.scoring import run_all
from llmctl.files.folders import shown
from llmctl.plan import Plan
from llmctl.planning import fact_cache, planner, verified
from llmctl.planning.model import trained_prompt
from llmctl.planning.nearby_rows import BY_TOKENS, TRL_MAX_LENGTH, validation_candidates
from llmctl.planning.planner import make_plan
from llmctl.planning.probe_candidates import prompt_candidates
from llmctl.planning.row_tokens import EncodedRow, RowEncoder
from llmctl.planning.training import Records
from llmctl.prompts.prompter import Prompter
from llmctl.settings.intent import with_intent

# int8 is too near to an unquantised base for a loss to tell them apart. FP4 is as BitsAndBytesConfig has it by default.
_PRECISIONS = (Precision(), Precision(quant="nf4"), Precision(quant="fp4", double_quant=False))
_CHECKPOINTS = 2  # One loss might be hit by chance.
_FINALISTS = 2  # The readings that go on from the first precision to the others.
_HOPELESS = 4  # Times the loss of the nearest reading.
_CHANCE = 0.2  # Of a standard error. The loss of other rows comes that near about one time in nine, at each step.
_LOGGED_DIGITS = 0.00005  # Some trainers log four places.


def with_guesses_verified(plan: Plan, reporter: Reporter) -> Plan:
    """Returns the plan as it is once the log of each run whose setup is a guess has been put to the test.

    The base's small files must have been fetched. What is proved is remembered for later loads.
    """
    if has_errors(problem for problem in plan.problems if problem.code != "runs_alone"):
        return plan
    runs: dict[str, tuple[Adapter, TrainerLog]] = {}
    for adapter in plan.adapters:
        if is_in_doubt(plan, adapter.name) and (log := log_of(adapter.path)) and log.evaluations:
            runs.setdefault(log.identity, (adapter, log))
    most_tokens = limits.PROBED_TOKENS if plan.cards else limits.VERIFIED_TOKENS
    is_changed = False
    for adapter, log in runs.values():
        run = _Run(plan, adapter, log, reporter)
        if fact_cache.recall(run.key) is not None:  # This was tried, on the same files.
            continue
        run_name = shown(find.run_of(adapter.path))
        if not run.prepare(most_tokens):
            continue
        reporter.note(f"Computing the logged validation loss of {run_name} again, once, to settle how it was trained.")
        check = run.check()
        fact_cache.keep(run.key, TrainingRecord())
        is_changed |= check.is_reproduced
        if not check.is_reproduced:
            reporter.note("Nothing that was tried gives the logged loss. `llmctl inspect-adapter --probe` shows more.")
    return planner.replan(plan, reporter) if is_changed else plan


def is_in_doubt(plan: Plan, name: str) -> bool:
    """Whether a loss would add to what is known of a model. A count of tokens proves only a system prompt's length."""
    record = plan.models[name].record
    system = plan.models[name].setup.system
    is_counted = bool(record.rows and record.rows.source == BY_TOKENS)
    rests_on_count = is_counted and system.status == "verified" and system.source != verified.BY_LOSS
    return bool(plan.models[name].setup.guesses) or rests_on_count


def check_log(plan: Plan, reporter: Reporter) -> LogCheck | None:
    """Puts the log of the plan's first adapter to the test. None if it has no validation loss whose rows are found."""
    log = log_of(plan.adapters[0].path) if plan.adapters else None
    if not log or not log.evaluations:
        return None
    run = _Run(plan, plan.adapters[0], log, reporter)
    return run.check() if run.prepare(limits.PROBED_TOKENS) else None


@dataclass(frozen=True, eq=False)
class _Reading:
    """One set of validation rows, encoded with one template and system prompt."""

    rows: tuple[RowFile, ...]
    template: TrainedTemplate
    template_name: str
    system: str | None  # The one that all the rows then have.
    is_system_shared: bool
    encoded: tuple[EncodedRow, ...]


_Tried = dict[tuple[Precision, _Reading], Attempt]
_AllCosts = dict[tuple[tuple[int, ...], str], Costs]  # By a row's ids and a checkpoint's name.


class _Run:
    """Checks one training run."""

    def __init__(self, plan: Plan, adapter: Adapter, log: TrainerLog, reporter: Reporter) -> None:
        self._plan = plan
        self._adapter = adapter
        self._log = log
        self._reporter = reporter
        self._record = plan.models[adapter.name].record
        self._settings = self._record.loss.value if self._record.loss else LossSettings()
        self._validation = validation_candidates(self._record, adapter.path, log)
        self._checkpoints = _evaluated_checkpoints(log)
        self._readings: list[_Reading] = []

    @property
    def key(self) -> str:
        """Returns a digest of all that the outcome depends on."""
        files = [rows.path for group in self._validation for rows in group if rows.path]
        files = sorted(set(files))
        steps = [checkpoint.step for checkpoint in self._checkpoints]
        flags = (self._plan.settings.quant, self._plan.settings.template, self._plan.settings.system)
        return "tried-" + digest(self._log.identity, steps, fact_cache.stamps(files), flags, self._plan.base.resolved)

    def prepare(self, most_tokens: int) -> bool:
        """Encodes the validation rows in each likely way, and returns whether there is anything to check."""
        if not self._checkpoints or self._settings.packing:
            return False
        for rows in self._validation:
            with suppress(LlmctlError):
                self._readings += self._readings_of(rows, most_tokens)
        return bool(self._readings)

    def _readings_of(self, rows: tuple[RowFile, ...], most_tokens: int) -> list[_Reading]:
        examples = [example for file in rows for example in examples_of(file, limits.VERIFIED_ROWS + 1)]
        if not 0 < len(examples) <= limits.VERIFIED_ROWS:
            return []
        own_systems = system_prompts(examples)
        readings: dict[tuple[EncodedRow, ...], _Reading] = {}  # Prompts that give the same ids would only tie.
        for template, system in prompt_candidates(self._plan, self._adapter.name, with_systems=None in own_systems):
            guess = Fact(None, "guessed", "")
            record = replace(self._record, template=guess.of(template), system=guess.of(system))
            spec = trained_prompt(self._plan.base, self._adapter, record, self._plan.settings)
            with suppress(LlmctlError):
                encoded = self._encode(examples, Prompter(spec, self._plan.settings.trust_remote_code), most_tokens)
                systems = {own or system for own in own_systems}
                reading = _Reading(rows, template, spec.template_name, next(iter(systems)), len(systems) == 1, encoded)
                readings.setdefault(encoded, reading)
            if len(readings) == limits.VERIFIED_PROMPTS:
                break
        return list(readings.values())

    def _encode(self, examples: Sequence[Example], prompter: Prompter, most_tokens: int) -> tuple[EncodedRow, ...]:
        encoder = RowEncoder(prompter, ends_at_stop=self._record.trainer_name == axolotl.NAME)
        encoded = []
        for example in examples:
            row = encoder.encode(example)
            encoded.append(replace(row, ids=row.ids[: self._settings.max_length or self._plan.context]))
            most_tokens -= len(encoded[-1].ids)
            if most_tokens < 0:
                raise LlmctlError("The validation rows are too long to score.", code="too_many_tokens")
        return tuple(encoded)

    def check(self) -> LogCheck:
        """Tries the candidates, and remembers what the nearest one proves."""
        tried: _Tried = {}
        readings = self._readings
        for precision in self._precisions():
            tried |= self._attempts(precision, readings)
            readings = _finalists(tried) or readings
            is_known = not self._plan.models[self._adapter.name].setup.precision.is_guess
            if is_known and precision == self._plan.precision and self._as_check(tried).is_reproduced:
                return self._remembered(tried)
        # Double quantisation changes a loss by little more than rounding does, so the usual kind stands if it is near.
        if tried and self._varies_precision and not self._as_check(tried).is_reproduced:
            precision, reading = _nearest_first(tried)[0]
            other = replace(precision, double_quant=not precision.double_quant)
            if precision.is_four_bit and (other, reading) not in tried:
                tried |= self._attempts(other, [reading])
        return self._remembered(tried)

    @property
    def _knows_rows(self) -> bool:
        """Whether the validation rows are named by the run's files, and were not merely found nearby."""
        named = self._record.validation
        return bool(named and not named.is_guess and self._validation == [named.value])

    @property
    def _varies_precision(self) -> bool:
        is_stored = "quantization_config" in (self._plan.base.config or {})
        return self._plan.settings.quant == "auto" and not is_stored and not self._adapter.rewrites_base

    def _precisions(self) -> Iterator[Precision]:
        planned = self._plan.precision
        yield planned
        if self._varies_precision:
            same = "none" if planned.quant == "int8" else planned.quant
            yield from (replace(each, dtype=planned.dtype) for each in _PRECISIONS if each.quant != same)

    def _attempts(self, precision: Precision, readings: list[_Reading]) -> _Tried:
        """Loads the checkpoints at one precision, and scores each reading. One that cannot load gives no attempts."""
        wanted = [
            (row.ids, _name(checkpoint))
            for checkpoint in self._checkpoints
            for reading in readings
            for row in reading.encoded
        ]
        label = f"Scoring the validation rows with --quant {precision.quant}"
        try:
            with loader.load(self._plan_at(precision), OnlyProgress(self._reporter)) as engine:
                results = run_all(engine, [costs_of(*each) for each in wanted], label, "scores", self._reporter)
        except EngineGone:
            raise
        except LlmctlError as error:
            self._reporter.note(f"--quant {precision.quant} was not tried. {error.message}")
            return {}
        costs = dict(zip(wanted, results, strict=True))
        attempts = {(precision, reading): self._attempt(precision, reading, costs) for reading in readings}
        return {key: attempt for key, attempt in attempts.items() if attempt}

    def _plan_at(self, precision: Precision) -> Plan:
        settings = self._plan.settings
        records = Records(settings, {each.name: each.path for each in self._plan.adapters})
        files = records.files_of(self._adapter.name, self._adapter.path)
        checkpoints = replace(
            with_intent(settings, only_images=False),
            adapters=tuple(f"{_name(each)}={each.folder}" for each in self._checkpoints),
            trained_with=tuple(f"{_name(each)}={file}" for each in self._checkpoints for file in files),
            quant=precision.quant if self._varies_precision else settings.quant,
            draft=False,
        )
        plan = planner.fetch(make_plan(checkpoints), self._reporter)
        if too_large := next((problem for problem in plan.problems if problem.code == "too_large"), None):
            raise LlmctlError(too_large.message, code=too_large.code)
        return replace(plan, precision=replace(plan.precision, double_quant=precision.double_quant))

    def _attempt(self, precision: Precision, reading: _Reading, costs: _AllCosts) -> Attempt | None:
        """Returns the losses of a candidate, by whichever of the trainer's possible ways comes nearest to the log."""
        ways = product(
            _ways_of_scoring(self._settings), [None] if self._settings.max_length else [None, TRL_MAX_LENGTH]
        )
        attempts = []
        for scored, max_length in ways:
            losses = [self._loss(reading, each, costs, scored, max_length) for each in self._checkpoints]
            measured = [(loss, checkpoint) for loss, checkpoint in zip(losses, self._checkpoints, strict=True) if loss]
            if len(measured) == len(losses):
                attempts.append(_as_attempt(precision, reading, measured, self._knows_rows))
        return min(attempts, key=lambda attempt: attempt.error, default=None)

    def _loss(
        self, reading: _Reading, checkpoint: TrainerLog, costs: _AllCosts, scored: Scored, max_length: int | None
    ) -> TrainersLoss | None:
        own = [costs[row.ids, _name(checkpoint)][:max_length] for row in reading.encoded]
        batch_size = self._settings.eval_batch_size or _logged(checkpoint)[0].batch_size(len(own))
        return trainers_loss(reading.encoded, own, scored, batch_size)

    def _as_check(self, tried: _Tried) -> LogCheck:
        evaluations = [_logged(checkpoint)[0] for checkpoint in self._checkpoints]
        attempts = [tried[key] for key in _nearest_first(tried)]
        return LogCheck([each.step for each in evaluations], [each.loss for each in evaluations], attempts)

    def _remembered(self, tried: _Tried) -> LogCheck:
        check = self._as_check(tried)
        if not check.is_reproduced:
            return check
        precision, reading = _nearest_first(tried)[0]

        def proof(is_settled: bool) -> Fact[None]:
            """Where a rival is nearly as close, the nearest is still the best guess."""
            return Fact(None, "verified" if is_settled else "guessed", verified.BY_LOSS)

        has_rival = len({attempt.quant for attempt in check.attempts}) > 1
        recorded = self._record.precision
        is_confirmed = bool(recorded and not recorded.is_guess and recorded.value.quant == precision.quant)
        facts = TrainingRecord(
            precision=proof(check.settles("quant") and (has_rival or is_confirmed)).of(precision),
            validation=proof(check.attempts[0].is_beyond_chance).of(reading.rows),
        )
        if any(row.answers for row in reading.encoded):  # Finished text shows no part of the prompt.
            facts = replace(facts, template=proof(check.settles("template")).of(reading.template))
            if reading.is_system_shared:
                facts = replace(facts, system=proof(check.settles("system")).of(reading.system))
        # A part that is known in some other way is not to become a guess.
        setup = self._plan.models[self._adapter.name].setup
        doubted = [part for part, fact in facts.facts().items() if fact.is_guess and part not in setup.guesses]
        facts = replace(facts, **dict.fromkeys(doubted))  # type: ignore[arg-type]
        if self._record.sampling and not self._record.sampling.saved:  # A checkpoint that is copied out has no rows.
            facts = replace(facts, sampling=self._record.sampling)
        verified.remember(self._log, facts.improved_by(verified.recall(self._adapter.path)))
        return check


def _nearest_first(tried: _Tried) -> list[tuple[Precision, _Reading]]:
    return sorted(tried, key=lambda key: tried[key].error)


def _finalists(tried: _Tried) -> list[_Reading]:
    """Returns the readings that are worth trying at another precision. No precision makes up for a hopeless one."""
    errors: dict[_Reading, float] = {}
    for key in _nearest_first(tried):
        errors.setdefault(key[1], tried[key].error)
    bar = _HOPELESS * (1 + min(errors.values(), default=0))
    return [reading for reading, error in errors.items() if 1 + error <= bar][:_FINALISTS]


def _evaluated_checkpoints(log: TrainerLog) -> list[TrainerLog]:
    """Returns the run's latest saves whose own step has a validation loss in the log."""
    folders = dict.fromkeys([*find.checkpoints(find.run_of(log.folder)), log.folder])
    by_step: dict[int | None, TrainerLog] = {}
    for folder in folders:
        own = own_log(folder)
        if own and own.identity == log.identity and _logged(own):
            by_step.setdefault(own.step, own)  # A final save may hold the best checkpoint's weights, not the last's.
    return sorted(by_step.values(), key=lambda own: own.step or 0)[-_CHECKPOINTS:]


def _logged(checkpoint: TrainerLog) -> list[Evaluation]:
    """Returns the evaluations that may be of a save's weights."""
    steps = {checkpoint.step}
    if not find.is_checkpoint(checkpoint.folder):
        steps.add(checkpoint.state.get("best_global_step"))
    return [evaluation for evaluation in reversed(checkpoint.evaluations) if evaluation.step in steps]


def _as_attempt(
    precision: Precision, reading: _Reading, measured: list[tuple[TrainersLoss, TrainerLog]], knows_rows: bool
) -> Attempt:
    gaps = []
    shares = []
    for loss, checkpoint in measured:
        logged = min((each.loss for each in _logged(checkpoint)), key=lambda logged: abs(logged - loss.mean))
        gaps.append((max(0, abs(logged - loss.mean) - _LOGGED_DIGITS), loss))
        shares.append(gaps[-1][0] / logged)
    return Attempt(
        quant=precision.quant,
        double_quant=precision.double_quant,
        template=reading.template_name,
        system=reading.system,
        rows=", ".join(rows.name for rows in reading.rows),
        losses=[loss.mean for loss, _ in measured],
        error=max(shares),
        is_near=all(gap <= loss.rounding for gap, loss in gaps),
        is_beyond_chance=knows_rows or all(gap <= _CHANCE * loss.standard_error for gap, loss in gaps),
    )


def _name(checkpoint: TrainerLog) -> str:
    return f"step-{checkpoint.step}"


def _ways_of_scoring(settings: LossSettings) -> list[Scored]:
    if settings.tokens == "all":
        return ["all"]
    return ["answers", "last_answer"] if settings.tokens else ["all", "answers", "last_answer"]
