"""Where a model runs: the device, the runner and the dtype."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from llmctl.adapters.adapter import Adapter
from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.precision import Dtype, Precision
from llmctl.core.wording import size_text
from llmctl.models.shape import shape_of
from llmctl.plan import Plan
from llmctl.planning import cards as nvidia
from llmctl.runners.fast.support import has_kernels, why_not
from llmctl.settings import check_device
from llmctl.settings.intent import LoadSettings
from llmctl.system import hardware
from llmctl.system.hardware import Gpu

NO_KERNELS = Problem(
    "warning",
    "no_kernels",
    "llmctl was installed without its compiled kernels, so it is slower on the CPU.",
    "Install a C compiler, then reinstall.",
)


@dataclass
class Placement:
    precision: Precision
    device: str = "cpu"
    runner: Literal["fast", "transformers"] = "transformers"
    needed: int | None = None  # Bytes, roughly.
    memory: int = 0  # What the model may take: the cards' free memory, or all of the system's.
    cards: list[Gpu] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return self.needed is None or self.needed <= self.memory


def place(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], precision: Precision) -> Placement:
    check_device(settings.device)
    placement = Placement(replace(precision, dtype=settings.dtype), memory=hardware.total_memory())
    cards = _usable_cards(settings.device, placement)
    if cards:
        placement.needed = memory_needed(base, placement.precision)
        cards = _choose_cards(cards, placement)
    elif settings.device != "auto":
        placement.device = settings.device
    _choose_runner(settings, base, adapters, placement)
    if settings.device != "auto":
        placement.reasons["device"] = "set by --device"
    elif not cards:
        if placement.runner != "fast" and hardware.has_mps():
            placement.device = "mps"
        placement.reasons["device"] = "no CUDA device is usable"
    _choose_dtype(cards, placement)
    placement.needed = memory_needed(base, placement.precision, maps_tables=placement.runner == "fast")
    return placement


def memory_needed(base: Base, precision: Precision, *, maps_tables: bool = False) -> int | None:
    shape, config = shape_of(base.config), base.config or {}
    stored = config.get("quantization_config")
    quant = "nf4" if isinstance(stored, dict) and stored.get("bits") == 4 else precision.quant
    return shape.memory(quant, 4 if precision.dtype == "fp32" else 2, maps_tables=maps_tables) if shape else None


def too_large(settings: LoadSettings, placement: Placement) -> Problem:
    needed, room = placement.needed or 0, size_text(placement.memory)
    has = f"room for {room} beside CUDA itself" if placement.cards else room
    fixes = ["close the programs that use the card"] if needed <= nvidia.room(placement.cards, if_idle=True) else []
    if placement.precision.quant not in ("none", "int8"):
        fixes.append("use a smaller base or another device")
    else:
        fixes.append("start the batch again with --overwrite" if settings.intent.begun else "use --quant nf4")
    fix = ", or ".join(fixes)
    message = f"The model needs about {size_text(needed)}, and {placement.device} has {has}."
    return Problem("warning", "too_large", message, f"{fix[0].upper()}{fix[1:]}.")


def _usable_cards(device: str, placement: Placement) -> list[Gpu]:
    def fault(code: str, message: str, fix: str) -> list[Gpu]:
        placement.problems.append(Problem("warning" if device == "auto" else "error", code, message, fix))
        return []

    if device == "mps" and not hardware.has_mps():
        return fault("no_device", "--device mps needs a Mac with Apple silicon.", "Use --device cpu.")
    if device in ("cpu", "mps") or (device != "auto" and hardware.torch_build() == "hip"):
        return []
    found = hardware.gpus()
    if device != "auto" and not found:
        return fault("no_device", f"--device {device} needs an NVIDIA GPU, and none was found.", "Use --device cpu.")
    named = [card for card in found if ":" not in device or card.index == int(device[5:])]
    if found and not named:
        choices = ", ".join(f"cuda:{card.index}" for card in found)
        return fault("no_device", f"There is no {device}.", f"This machine has {choices}.")
    usable = [card for card in named if not nvidia.misfit(card)]
    # A card that drives the display may be old, and a compute card beside it too new.
    largest = max(named, key=lambda card: card.total_memory, default=None)
    if largest and (problem := nvidia.misfit(largest)):
        if not usable:
            return fault(problem.code, problem.message, problem.fix or "")
        placement.problems.append(problem)
    return usable


def _choose_cards(cards: list[Gpu], placement: Placement) -> list[Gpu]:
    cards = placement.cards = nvidia.choose(cards, placement.needed or 0)
    placement.memory = nvidia.room(cards)
    if len(cards) == 1:
        placement.device = f"cuda:{cards[0].index}"
        placement.reasons["device"] = f"{cards[0].name}, with {size_text(cards[0].free_memory)} free"
    else:
        placement.device = "cuda"
        placement.reasons["device"] = f"spread over {len(cards)} cards, since it fits on none alone"
    return cards


def _choose_runner(settings: LoadSettings, base: Base, adapters: Sequence[Adapter], placement: Placement) -> None:
    if settings.runner == "transformers":
        placement.reasons["runner"] = "set by --runner"
    elif settings.runner == "auto" and settings.intent.only_images:
        placement.reasons["runner"] = "every prompt has an image"
    elif settings.runner == "auto" and placement.device != "cpu" and not placement.cards:
        placement.reasons["runner"] = "the default on a GPU that is not NVIDIA's"
    elif base.config is None:
        placement.reasons["runner"] = "it depends on the base's config"
    elif obstacle := why_not(base.config, adapters, placement.precision, placement.device):
        placement.reasons["runner"] = f"not the fast runner: {obstacle}"
        if settings.runner == "fast":
            message = f"The fast runner cannot run this: {obstacle}."
            placement.problems.append(Problem("error", "runner", message, "Use --runner transformers."))
        elif placement.device == "cpu" and not has_kernels():
            placement.problems.append(NO_KERNELS)
    else:
        placement.runner = "fast"
        placement.reasons["runner"] = (
            "set by --runner" if settings.runner == "fast" else "it supports all of this model"
        )


def transformers_dtype(plan: Plan) -> Dtype:
    placement = Placement(plan.precision, plan.device)
    _choose_dtype(list(plan.cards), placement)
    return placement.precision.dtype


def _choose_dtype(cards: list[Gpu], placement: Placement) -> None:
    dtype, lacking = placement.precision.dtype, [card for card in cards if not card.has_bf16]
    if dtype != "auto":
        reason = "set by --dtype"
        if dtype == "bf16" and lacking:
            placement.problems.append(
                Problem("error", "no_bf16", f"The {lacking[0].name} has no bf16.", "Use --dtype fp16.")
            )
    elif lacking:
        dtype, reason = "fp16", f"the {lacking[0].name} has no bf16"
    elif placement.device == "mps":
        dtype, reason = "fp16", "Apple's GPUs are quickest at it"
    elif placement.device != "cpu":
        dtype, reason = "bf16", "the GPU is quick at it"
    elif placement.runner == "fast":
        reason = "the fast runner sums in fp32, and keeps the KV cache and LoRA weights in 16 bits"
    elif hardware.cpu_has_bf16():
        dtype, reason = "bf16", "this CPU is quick at it"
    else:
        dtype, reason = "fp32", "this CPU is slow at bf16"
    placement.precision = replace(placement.precision, dtype=dtype)
    placement.reasons["dtype"] = reason
