"""Where a model runs: the device, the runner and the dtype, and whether it fits there."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import vision_keys
from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.precision import Precision
from llmctl.core.wording import size_text
from llmctl.models.shape import Shape, shape_of
from llmctl.plan import Plan
from llmctl.planning import cards as nvidia
from llmctl.planning.defaults import choose_context
from llmctl.planning.dtypes import check_dtype, choose_dtype
from llmctl.planning.findings import Findings
from llmctl.planning.precision import needs_unquantised_base
from llmctl.runners.budget import MemoryNeed, fast_need, transformers_need
from llmctl.runners.fast.support import has_kernels, why_not
from llmctl.runners.sizes import vision_tower_weights
from llmctl.settings import check_device
from llmctl.settings.intent import LoadSettings
from llmctl.system import hardware
from llmctl.system.hardware import Gpu

NO_KERNELS = Problem(
    "warning",
    "no_kernels",
    "llmctl's compiled kernels are missing or out of date, so it is slower on the CPU.",
    "Install llmctl again with `pip install -v`, which shows why a build fails. "
    "pip fetches a compiler if it needs one, unless you set CC or give --no-build-isolation.",
)


@dataclass
class Placement:
    """One way to run a model, with the memory that it needs and the reasons for its choices."""

    precision: Precision
    device: str = "cpu"
    runner: Literal["fast", "transformers"] = "transformers"
    needed: int | None = None  # The bytes that the model needs. None if its size is unknown.
    memory: int = 0  # The bytes that the model may take: the room on the cards, or all of the system's memory.
    cards: list[Gpu] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # By topic, as in a Plan.
    problems: list[Problem] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        """Whether the model has room. On a card, it then gets the context that the budget promises."""
        return self.needed is None or self.needed <= self.memory


def place(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], precision: Precision) -> Placement:
    """Places a model on the fewest cards that hold it, or on all if none do. With no card, it takes another device."""
    check_device(settings.device)
    usable, problems = _usable_cards(settings.device)
    for cards in nvidia.candidate_groups(usable) or [[]]:
        placement = _place_on(cards, settings, base, adapters, precision)
        if placement.fits:
            break
    placement.problems[:0] = problems
    return placement


def too_large(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], placement: Placement) -> Problem:
    """Returns the warning for a model that does not fit, with whatever might make it fit."""
    needed = placement.needed or 0
    fixes = []
    if needed <= nvidia.room(placement.cards, if_idle=True):
        fixes.append("close the programs that use the card")
    if placement.cards and settings.max_seq:
        fixes.append("lower --max-seq")
    is_quantised = placement.precision.is_four_bit or (base.config or {}).get("quantization_config")
    if is_quantised or any(map(needs_unquantised_base, adapters)):  # --quant cannot shrink it.
        fixes.append("use a smaller base or another device")
    elif settings.intent.begun:
        fixes.append("start the batch again with --overwrite")
    else:
        fixes.append("use --quant nf4")
    fix = ", or ".join(fixes)
    room = size_text(placement.memory)
    available = f"room for {room} beside CUDA itself" if placement.cards else room
    message = f"The model needs about {size_text(needed)}, and {placement.device} has {available}."
    return Problem("warning", "too_large", message, f"{fix[0].upper()}{fix[1:]}.")


def memory_by_precision(plan: Plan) -> dict[str, int] | None:
    """Returns the bytes that a short chat needs on the plan's device, at each precision. None if unknown.

    They include any vision tower, although that loads only with the first image.
    """
    shape = shape_of(plan.base.config)
    if not shape:
        return None
    if not plan.cards:
        sizes = {"fp32": ("none", 4), "bf16": ("none", 2), "int8": ("int8", 2), "nf4": ("nf4", 2)}
        # On a CPU, a tower's weights take as much as floats, whatever their quantisation.
        tower = vision_tower_weights(plan.base.config or {}) if plan.base.has_tower else 0
        memory = partial(shape.memory, expert_quant=plan.precision.expert_quant)
        return {name: memory(quant, width) + tower * width for name, (quant, width) in sizes.items()}
    precisions = {
        "fp32": Precision(dtype="fp32"),
        "bf16": Precision(dtype="bf16"),
        "int8": replace(plan.precision, quant="int8"),
        "nf4": replace(plan.precision, quant="nf4"),
    }
    needs = {}
    for name, precision in precisions.items():
        runner = "transformers" if name == "int8" else plan.runner
        need = _need_on_cards(replace(plan, precision=precision, runner=runner), plan.adapters, shape)
        needs[name] = need.for_text + need.images
    return needs


def _usable_cards(device: str) -> tuple[list[Gpu], list[Problem]]:
    """Returns the cards that --device allows and torch can use, and the problem with any that the user would expect."""
    severity: Literal["warning", "error"] = "warning" if device == "auto" else "error"

    def no_device(message: str, fix: str) -> tuple[list[Gpu], list[Problem]]:
        return [], [Problem(severity, "no_device", message, fix)]

    if device == "mps" and not hardware.has_mps():
        return no_device("--device mps needs a Mac with Apple silicon.", "Use --device cpu.")
    if device in ("cpu", "mps"):
        return [], []
    if device != "auto" and hardware.torch_build() == "hip":  # An AMD card is not among the NVIDIA ones below.
        return [], []
    installed = hardware.gpus()
    if not installed:
        if device == "auto":
            return [], []
        return no_device(f"--device {device} needs an NVIDIA GPU, and none was found.", "Use --device cpu.")
    _, _, index = device.partition(":")
    allowed = [card for card in installed if not index or card.index == int(index)]
    if not allowed:
        choices = ", ".join(f"cuda:{card.index}" for card in installed)
        return no_device(f"There is no {device}.", f"This machine has {choices}.")
    usable = [card for card in allowed if not nvidia.misfit(card)]
    # Only the largest card's problem is told. One that drives the display may be old, and no loss.
    problem = nvidia.misfit(max(allowed, key=lambda card: card.total_memory))
    if not problem:
        return usable, []
    return usable, [problem if usable else replace(problem, severity=severity)]


def _place_on(
    cards: list[Gpu], settings: LoadSettings, base: Base, adapters: Sequence[Adapter], precision: Precision
) -> Placement:
    """Returns the placement on these cards or, with none, on the device that the settings name or that is best."""
    memory = nvidia.room(cards) if cards else hardware.total_memory()
    placement = Placement(precision, cards=cards, memory=memory)
    placement.device = _device_name(settings.device, cards)
    placement.reasons["device"] = _device_reason(settings.device, cards)
    _choose_runner(settings, base, adapters, placement)
    if settings.device == "auto" and not cards and placement.runner != "fast" and hardware.has_mps():
        placement.device = "mps"
    if settings.dtype == "auto":
        dtype, reason = choose_dtype(base.config, placement.device, cards, placement.runner)
    else:
        dtype = settings.dtype
        reason = "set by --dtype"
    placement.precision = replace(precision, dtype=dtype)
    placement.reasons["dtype"] = reason
    placement.problems += check_dtype(dtype, base.config, cards)
    _estimate_memory(settings, base, adapters, placement)
    return placement


def _device_name(asked: str, cards: list[Gpu]) -> str:
    if len(cards) == 1:
        return f"cuda:{cards[0].index}"
    if cards:
        return "cuda"
    return "cpu" if asked == "auto" else asked


def _device_reason(asked: str, cards: list[Gpu]) -> str:
    if asked != "auto":
        return "set by --device"
    if len(cards) == 1:
        return f"{cards[0].name}, with {size_text(cards[0].free_memory)} free"
    if cards:
        return f"spread over {len(cards)} cards, since it fits on none alone"
    return "no CUDA device is usable"


def _choose_runner(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], placement: Placement) -> None:
    """Gives the placement the fast runner if it can run this, and the reason either way."""
    if settings.runner == "transformers":
        reason = "set by --runner"
    elif settings.runner == "auto" and placement.device != "cpu" and not placement.cards:
        reason = "the default on a GPU that is not NVIDIA's"
    elif base.config is None:
        reason = "it depends on the base's config"
    elif obstacle := _obstacle_to_fast_runner(base, adapters, placement):
        reason = f"not the fast runner: {obstacle}"
        if settings.runner == "fast":
            message = f"The fast runner cannot run this: {obstacle}."
            placement.problems.append(Problem("error", "runner", message, "Use --runner transformers."))
        elif placement.device == "cpu" and not has_kernels():
            placement.problems.append(NO_KERNELS)
    else:
        placement.runner = "fast"
        reason = "set by --runner" if settings.runner == "fast" else "it supports all of this model"
    placement.reasons["runner"] = reason


def _obstacle_to_fast_runner(base: Base, adapters: Sequence[Adapter], placement: Placement) -> str | None:
    """Returns why the fast runner cannot run the model, or the adapters' tensors for its tower. None if it can."""
    if base.is_classifier:
        return "the base is an encoder, or has a head of its own"
    obstacle = why_not(base.config, adapters, placement.precision, placement.device)
    trained_towers = [adapter for adapter in adapters if vision_keys(adapter.tensors)]
    if obstacle or not (base.config and base.has_tower and trained_towers):
        return obstacle
    from llmctl.runners.tower import support as tower_support  # Only now, so that text alone does not import it.

    return tower_support.why_not(base.config, trained_towers)


def _estimate_memory(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], placement: Placement) -> None:
    """Gives the placement the bytes that it needs, unless the base's size is unknown."""
    shape = shape_of(base.config)
    if not shape:
        return
    # 0.1.0 kept no record of a batch's precision, and chose it by the rough estimate.
    follows_rough_estimate = settings.intent.begun and settings.intent.begun.quant is None
    if not placement.cards or follows_rough_estimate:
        placement.needed = _rough_need(base, shape, placement)
        return
    plan = Plan(
        settings=settings,
        base=base,
        precision=placement.precision,
        cards=tuple(placement.cards),
        runner=placement.runner,
        context=choose_context(settings, base, Findings()),
    )
    need = _need_on_cards(plan, adapters, shape)
    with_images = need.for_text + need.images
    placement.needed = with_images if settings.intent.needs_images else need.for_text
    if placement.fits and with_images > placement.memory:
        placement.reasons["device"] += "; it has room for text, but perhaps not for images"


def _need_on_cards(plan: Plan, adapters: Sequence[Adapter], shape: Shape) -> MemoryNeed:
    config = replace(plan.runner_config(), adapters=tuple(adapters))
    if plan.runner == "fast" and shape.architecture:
        return fast_need(config, shape.architecture)
    return transformers_need(config, shape)


def _rough_need(base: Base, shape: Shape, placement: Placement) -> int:
    """Returns about how many bytes a short chat takes, from the model's size alone. That suffices for system memory."""
    stored = (base.config or {}).get("quantization_config")
    is_stored_in_four_bits = isinstance(stored, dict) and stored.get("bits") == 4
    quant = "nf4" if is_stored_in_four_bits else placement.precision.quant
    float_bytes = 4 if placement.precision.dtype == "fp32" else 2
    expert_quant = placement.precision.expert_quant
    return shape.memory(quant, float_bytes, maps_tables=placement.runner == "fast", expert_quant=expert_quant)
