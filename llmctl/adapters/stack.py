"""Joins LoRAs that were trained one on top of another into one LoRA, whose update is the sum of theirs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import rewriting_init
from llmctl.files.tensors import Tensor, floats

_DOWN = "lora_A.weight"
_UP = "lora_B.weight"
_WHOLE = {"weight", "bias"}  # The parts of a module that was saved whole.
_MAGNITUDE = "lora_magnitude_vector"
# With any of these settings, a LoRA does something other than add B @ A to a module's weight.
_OTHER_ARITHMETIC = ("target_parameters", "layer_replication", "alora_invocation_tokens", "use_bdlora", "use_qalora")


@dataclass(frozen=True)
class _Update:
    """What one LoRA adds to one module's weight: scale * up @ down."""

    down: Tensor
    up: Tensor
    scale: float


class NotStackable(Exception):
    """The sum of these adapters is no LoRA. The text says why."""


def stacked(earlier: Sequence[Adapter], last: Adapter) -> Adapter:
    """Returns one LoRA that has the effect of `last` together with the `earlier` adapters merged into its base.

    Each module's matrices are joined along the rank, with the scales folded into B. Raises NotStackable.
    """
    adapters = (*earlier, last)
    for adapter in adapters:
        _check_stackable(adapter, is_last=adapter is last)
    updates, other_parts = _collect_by_module(adapters)
    for module in updates:
        if "weight" in other_parts[module]:
            raise NotStackable(f"one saves {module} whole, and a later one adapts it")
        if last.config.get("use_dora") and _MAGNITUDE not in other_parts[module]:
            raise NotStackable(f"{last.name} is a DoRA that leaves out {module}, which an earlier one adapts")

    # Giving every module the largest rank spares the config a pattern for each.
    rank = max(sum(update.down.shape[0] for update in module_updates) for module_updates in updates.values())
    tensors = {
        f"{keys.PREFIX}{module}.{part}": tensor
        for module, parts in other_parts.items()
        for part, tensor in parts.items()
    }
    for module, module_updates in updates.items():
        tensors |= _joined_matrices(module, module_updates, rank)

    saved_whole = sorted({name for adapter in adapters for name in adapter.config.get("modules_to_save") or ()})
    config = keys.with_exact_targets(last.config, updates)
    config |= {"r": rank, "lora_alpha": rank, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    config["modules_to_save"] = saved_whole or None
    digest = xxhash.xxh3_128("".join(adapter.digest for adapter in adapters).encode()).hexdigest()
    return replace(last, config=config, tensors=tensors, digest=digest)


def _collect_by_module(adapters: Sequence[Adapter]) -> tuple[dict[str, list[_Update]], dict[str, dict[str, Tensor]]]:
    """Returns each module's LoRA updates in the order of training, and the latest of each of its other tensors."""
    updates: dict[str, list[_Update]] = {}
    other_parts: dict[str, dict[str, Tensor]] = {}
    for adapter in adapters:
        for module, parts in keys.by_module(adapter.tensors).items():
            if "weight" in parts:  # A weight that was saved whole already holds all the earlier updates.
                updates.pop(module, None)
            if _DOWN in parts:
                scale = keys.lora_scale(adapter.config, module)
                updates.setdefault(module, []).append(_Update(parts[_DOWN], parts[_UP], scale))
            other_parts.setdefault(module, {}).update(
                (part, tensor) for part, tensor in parts.items() if part not in (_DOWN, _UP)
            )
    return updates, other_parts


def _joined_matrices(module: str, updates: list[_Update], rank: int) -> dict[str, Tensor]:
    """Returns, by key, the lazy A and B of this rank whose product is the sum of one module's updates."""
    weight_shapes = {(update.up.shape[0], update.down.shape[1]) for update in updates}
    if len(weight_shapes) > 1:
        raise NotStackable(f"their sizes for {module} differ")
    outputs, inputs = weight_shapes.pop()
    float32 = np.dtype(np.float32)
    return {
        f"{keys.PREFIX}{module}.{_DOWN}": Tensor((rank, inputs), float32, partial(_read_joined_down, updates, rank)),
        f"{keys.PREFIX}{module}.{_UP}": Tensor((outputs, rank), float32, partial(_read_joined_up, updates, rank)),
    }


def _check_stackable(adapter: Adapter, is_last: bool) -> None:
    """Raises NotStackable unless the adapter is a plain LoRA, with or without modules that were saved whole."""
    config = adapter.config
    if config.get("peft_type") != "LORA" or rewriting_init(config) or any(map(config.get, _OTHER_ARITHMETIC)):
        raise NotStackable(f"{adapter.name} is not a plain LoRA")
    allowed_parts = {_DOWN, _UP, *_WHOLE}
    if is_last:  # DoRA rescales the sum of everything under it, so it can only be on top.
        allowed_parts.add(_MAGNITUDE)
    for module, parts in keys.by_module(adapter.tensors).items():
        if extra_parts := parts.keys() - allowed_parts:
            raise NotStackable(f"{adapter.name} has {module}.{min(extra_parts)}")


def _read_joined_down(updates: list[_Update], rank: int) -> np.ndarray:
    """Reads the updates' A matrices, and returns them one below another, padded with zeros to `rank` rows."""
    return _stack_rows([floats(update.down) for update in updates], rank)


def _read_joined_up(updates: list[_Update], rank: int) -> np.ndarray:
    """Reads the updates' B matrices, and returns them scaled and side by side, padded with zeros to `rank` columns."""
    transposed = [floats(update.up).T * np.float32(update.scale) for update in updates]
    return np.ascontiguousarray(_stack_rows(transposed, rank).T)


def _stack_rows(matrices: list[np.ndarray], rows: int) -> np.ndarray:
    """Returns the matrices one below another, followed by enough rows of zeros to make `rows` in all."""
    joined = np.concatenate(matrices)
    return np.pad(joined, ((0, rows - len(joined)), (0, 0)))
