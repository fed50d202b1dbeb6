"""Settles the base's quantisation together with its device. Where nothing else decides, the memory does."""

from collections.abc import Sequence
from dataclasses import replace

from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.wording import size_text
from llmctl.planning import experts, old_batches, verified
from llmctl.planning.findings import Findings
from llmctl.planning.model import ModelChoices
from llmctl.planning.placement import Placement, place, too_large
from llmctl.planning.precision import choose_precision
from llmctl.planning.setup import NO_RECORD
from llmctl.settings.intent import LoadSettings

_PROBE_HINT = "`llmctl inspect-adapter --probe ROWS` tests it"
_QUANT_HINT = "--quant sets it"  # For a head, which --probe does not take.


def choose_precision_and_placement(
    settings: LoadSettings, base: Base, models: Sequence[ModelChoices], findings: Findings
) -> tuple[Placement, Fact[Precision]]:
    """Chooses the base's precision, and the device and runner for it.

    Returns the placement, and its precision again as a fact, which says whether that precision is only a guess.
    """
    trained = [(model.adapter, model.record.precision) for model in models if model.adapter]
    # Runners are asked whether they support the adapters, and expect them to be sound.
    adapters = [] if findings.has_errors else [adapter for adapter, _ in trained]

    hint = _QUANT_HINT if any(model.prompt.head for model in models) else _PROBE_HINT
    precision = choose_precision(settings, base, trained, findings)
    if precision:
        placement = place(settings, base, adapters, precision.value)
        reason = precision.reason
        if precision.is_guess and not verified.was_measured(precision):
            reason += f"; {hint}"
    else:  # Nothing decides the precision, so the base stays unquantised if it fits, and otherwise becomes NF4.
        placement = place(settings, base, adapters, Precision())
        must_quantise, reason = _must_quantise(settings, placement)
        if must_quantise:
            placement = place(settings, base, adapters, Precision(quant="nf4"))
            precision = Fact(placement.precision, "guessed", "the memory that it needs")
        elif trained:
            precision = Fact(placement.precision, "guessed", NO_RECORD)
        else:
            precision = Fact(placement.precision, "recorded", "the base's files")
        if trained:
            reason = f"a guess, as training left no record: {reason}; {hint}"

    placement = experts.with_expert_quant(settings, base, adapters, placement, findings)

    findings.explain("quant", reason)
    findings.reasons |= placement.reasons
    if precision.is_guess and placement.precision.quant != "none":
        findings.add(Problem("note", "quant_guess", f"The base is quantised to {placement.precision.quant}: {reason}."))
    if not placement.fits:
        problem = too_large(settings, base, adapters, placement)
        findings.add(replace(problem, fix=experts.how_to_fit(settings, base, adapters, placement) or problem.fix))
    findings.add(*placement.problems)
    return placement, precision.of(placement.precision)


def _must_quantise(settings: LoadSettings, unquantised: Placement) -> tuple[bool, str]:
    """Returns whether the base is too large to run unquantised, and the reason to show the user.

    A card's free memory changes from run to run, so a batch that resumes on a card gets the answer that it began with.
    """
    available = unquantised.memory
    begun = settings.intent.begun
    if begun and unquantised.cards:
        if begun.quant in ("nf4", "none"):
            return begun.quant == "nf4", "the batch began that way"
        available = old_batches.memory_counted_by_0_1(unquantised.cards)
    if not unquantised.needed:
        return False, "the base's size is unknown"
    if unquantised.needed > available:
        return True, f"unquantised it needs about {size_text(unquantised.needed)} of {size_text(available)}"
    return False, "it fits in memory unquantised"
