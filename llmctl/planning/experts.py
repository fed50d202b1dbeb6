"""Decides whether a mixture's experts are quantised. bitsandbytes leaves them alone, so training mostly did too."""

from collections.abc import Sequence
from dataclasses import replace

from llmctl.adapters.adapter import Adapter
from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.wording import size_text
from llmctl.models.shape import shape_of
from llmctl.planning.findings import Findings
from llmctl.planning.placement import Placement, place
from llmctl.settings.intent import LoadSettings

CODE = "expert_quant"


def is_mixture(base: Base) -> bool:
    """Returns whether a base is of a family whose experts the fast runner can quantise."""
    shape = shape_of(base.config)
    return bool(shape and shape.architecture and shape.architecture.expert_weights)


def with_expert_quant(
    settings: LoadSettings, base: Base, adapters: Sequence[Adapter], placement: Placement, findings: Findings
) -> Placement:
    """Returns the placement with NF4 experts if those are asked for, or are the only way for the model to fit."""
    is_asked = settings.expert_quant == "nf4"
    if not is_asked and (settings.expert_quant == "none" or placement.fits):
        return placement
    if not is_mixture(base):
        if is_asked and base.config:
            message = "--expert-quant does nothing here: the base is not a mixture that the fast runner knows."
            findings.add(Problem("warning", CODE, message))
        return placement
    quantised = _place_quantised(settings, base, adapters, placement)
    if is_asked and quantised.runner != "fast":
        on_cpu = _place_quantised(replace(settings, device="cpu", runner="auto"), base, adapters, placement)
        fix = "Give --device cpu --runner fast, or leave" if on_cpu.runner == "fast" else "Leave"
        message = (
            f"Only the fast runner can quantise experts, and this is transformers ({quantised.reasons['runner']})."
        )
        findings.add(Problem("error", CODE, message, f"{fix} out --expert-quant."))
        return placement
    if is_asked:
        return quantised
    if quantised.runner != "fast" or not quantised.fits:
        return placement
    sizes = f"about {size_text(placement.needed or 0)} of {size_text(placement.memory)}"
    message = f"The experts are quantised to NF4, since the model would otherwise need {sizes}."
    findings.add(Problem("warning", CODE, message, "Answers may differ a little. --expert-quant none prevents it."))
    return quantised


def how_to_fit(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], placement: Placement) -> str | None:
    """Returns advice for a mixture that --quant nf4 would not make fit, as it leaves the experts. Otherwise None."""
    if not is_mixture(base) or place(settings, base, adapters, replace(placement.precision, quant="nf4")).fits:
        return None
    on_cpu = _place_quantised(replace(settings, device="cpu"), base, adapters, placement)
    if on_cpu.runner == "fast" and on_cpu.fits:
        return "Quantise its experts, with --device cpu --expert-quant nf4."
    return "Use a smaller base, or a machine with more memory."


def _place_quantised(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], plain: Placement) -> Placement:
    return place(settings, base, adapters, replace(plain.precision, expert_quant="nf4"))
