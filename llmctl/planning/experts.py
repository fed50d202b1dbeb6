"""Decides whether a mixture's experts are quantised.

Under transformers 5, bitsandbytes leaves experts and routers alone. In transformers 4 they are linear layers, so a
QLoRA from there trained on their NF4 codes.
"""

from collections.abc import Sequence
from dataclasses import replace

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.experts import had_linear_experts
from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.precision import Precision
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


def were_quantised(adapter: Adapter, base: Base, precision: Precision) -> bool:
    """Returns whether training at this precision would have quantised the base's experts as it loaded them."""
    return precision.quant == "nf4" and not precision.prequantised and is_mixture(base) and had_linear_experts(adapter)


def with_expert_quant(
    settings: LoadSettings, base: Base, adapters: Sequence[Adapter], placement: Placement, findings: Findings
) -> Placement:
    """Returns the placement with NF4 experts if those are asked for or as trained, or else make the model fit."""
    is_asked = settings.expert_quant == "nf4"
    is_as_trained = bool(adapters) and all(were_quantised(adapter, base, placement.precision) for adapter in adapters)
    is_too_large = not placement.fits and not settings.intent.exporting
    if settings.expert_quant == "none" or not (is_asked or is_as_trained or is_too_large):
        return placement
    if not is_mixture(base):
        if is_asked and base.config:
            message = "--expert-quant does nothing here: the base is not a mixture that the fast runner knows."
            findings.add(Problem("warning", CODE, message))
        return placement
    wanted = replace(placement.precision, expert_quant="nf4", quantises_routers=is_as_trained)
    quantised = place(settings, base, adapters, wanted)
    if is_asked and quantised.runner != "fast":
        on_cpu = _place_quantised(replace(settings, device="cpu", runner="auto"), base, adapters, placement)
        fix = "Give --device cpu --runner fast, or leave" if on_cpu.runner == "fast" else "Leave"
        message = (
            f"Only the fast runner can quantise experts, and this is transformers ({quantised.reasons['runner']})."
        )
        findings.add(Problem("error", CODE, message, f"{fix} out --expert-quant."))
        return placement
    if is_asked or (is_as_trained and quantised.runner == "fast"):
        return quantised
    if is_as_trained:
        message = "Training quantised the experts too, as transformers 4 does, and only the fast CPU runner can."
        findings.add(Problem("note", CODE, message, "Answers may differ a little."))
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
    # merge refuses --expert-quant, and export would write other weights with it.
    if on_cpu.runner == "fast" and on_cpu.fits and not settings.intent.exporting:
        return "Quantise its experts, with --device cpu --expert-quant nf4."
    return "Use a smaller base, or a machine with more memory."


def _place_quantised(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], plain: Placement) -> Placement:
    return place(settings, base, adapters, replace(plain.precision, expert_quant="nf4"))
