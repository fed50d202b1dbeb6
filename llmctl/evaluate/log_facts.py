"""Turns a reproduced validation loss into facts about how a run was trained."""

from dataclasses import replace

from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.training import TrainingRecord
from llmctl.evaluate.log_candidates import ValidationSet
from llmctl.evaluate.log_check import LogCheck
from llmctl.plan import ModelPlan
from llmctl.planning import verified


def facts_shown(check: LogCheck, precision: Precision, rows: ValidationSet, model: ModelPlan) -> TrainingRecord:
    """Returns what a check shows of a model's training. `precision` and `rows` are those that reproduced the log."""
    record = model.record
    has_rival = len({attempt.quant for attempt in check.attempts}) > 1
    recorded = record.precision
    is_confirmed = bool(recorded and not recorded.is_guess and recorded.value.quant == precision.quant)
    facts = TrainingRecord(
        precision=_evidence(check.settles("quant") and (has_rival or is_confirmed)).of(precision),
        validation=_evidence(check.attempts[0].is_beyond_chance).of(rows.files),
    )
    if any(row.answers for row in rows.encoded):  # Finished text shows no part of the prompt.
        facts = replace(facts, template=_evidence(check.settles("template")).of(rows.template))
        if rows.is_system_shared:
            facts = replace(facts, system=_evidence(check.settles("system")).of(rows.system))
    # A part that is known in some other way is not to become a guess.
    known = [part for part, fact in facts.facts().items() if fact.is_guess and part not in model.setup.guesses]
    facts = replace(facts, **dict.fromkeys(known))  # type: ignore[arg-type]
    if record.sampling and not record.sampling.saved:  # A checkpoint that is copied out has no rows.
        facts = replace(facts, sampling=record.sampling)
    return facts


def _evidence(is_settled: bool) -> Fact[None]:
    """Returns a fact's status and source. Where a rival is nearly as close, the nearest is still the best guess."""
    return Fact(None, "verified" if is_settled else "guessed", verified.BY_LOSS)
