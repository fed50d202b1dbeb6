"""Reorders LoRAs on stacked experts, which trainers have laid out in several ways with the same number of values.

A mixture of experts may keep one weight of all a layer's experts in a single tensor: a stack. peft saves one A ("down")
and one B ("up") for a whole stack. Each expert's rows of A lie together, and its columns of B are the number of experts
apart.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llmctl.adapters import find, keys
from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import read_json, read_text
from llmctl.files.tensors import Tensor
from llmctl.models.names import MIXTRAL_PROJECTIONS, stacked_experts, target_name

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class Stack:
    """The LoRA on one stacked weight of one layer's experts."""

    module: str  # The module that holds the experts, such as "model.layers.0.mlp.experts".
    weight: str  # The weight's name in that module, such as "down_proj".
    down_key: str  # The key of lora_A.
    up_key: str  # The key of lora_B.
    count: int  # The number of experts.
    rank: int  # The rank of each expert's LoRA.


def had_linear_experts(adapter: Adapter) -> bool:
    """Returns whether training held each expert in linear layers of its own, as transformers 4 does, and not in stacks.

    The adapter's keys show that if it adapts experts. Otherwise its model card may name the release of transformers,
    or its config lacks the version that peft has recorded since before transformers 5.
    """
    if adapter.format != "peft" or adapter.config.get("target_parameters"):
        return False
    if names_single_experts(adapter.tensors):
        return True
    with suppress(LlmctlError, OSError):
        if release := re.search(r"^- Transformers:? (\d+)\.", read_text(find.run_of(adapter.path) / "README.md"), re.M):
            return int(release[1]) < 5
    with suppress(LlmctlError, OSError):
        return "peft_version" not in read_json(find.folder_of(adapter.path) / find.CONFIG)
    return False


def names_single_experts(names: Iterable[str]) -> bool:
    """Returns whether any of these keys or modules lies in one expert, and not in a stack."""
    return any(map(_ONE_EXPERT.search, names))


def ready_to_stack(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a LoRA on single experts in a form that peft stacks rightly, and that makes the same update.

    peft joins each expert's gate and up into one LoRA of twice the rank and alpha. Doubling would change rsLoRA's
    scale, which is therefore put into alpha. peft also needs all three projections, so an untrained one gets zeros.
    """
    zeros = {key: tensor for key, tensor in _zero_loras(tensors) if key not in tensors}
    result = dict(config)
    completed = {**tensors, **zeros}
    if zeros:
        targets = {target_name(module) for module in keys.adapted_modules(config, completed)}
        # Mixtral's router has another name in transformers 5, as its experts do.
        result = keys.with_exact_targets(config, {name.replace(".block_sparse_moe.", ".mlp.") for name in targets})
    if config.get("use_rslora"):
        ranks = {module: rank for module, rank in keys.lora_ranks(tensors).items() if not _ONE_EXPERT.search(module)}
        result["use_rslora"] = False
        result["lora_alpha"] = keys.lora_scale(config) * config["r"]
        result["alpha_pattern"] = {module: keys.lora_scale(config, module) * rank for module, rank in ranks.items()}
    return result, completed


def _zero_loras(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields the keys and tensors of a LoRA of zeros on all projections of each expert whose gate or up is adapted."""
    for module, parts in keys.by_module(tensors).items():
        if not _ONE_EXPERT.search(module) or parts.keys() != {"lora_A.weight", "lora_B.weight"}:
            continue
        expert, _, projection = module.rpartition(".")
        gate, down, up = MIXTRAL_PROJECTIONS if projection in MIXTRAL_PROJECTIONS else MIXTRAL_PROJECTIONS.values()
        if projection not in (gate, up):
            continue
        rank, hidden = parts["lora_A.weight"].shape
        width = parts["lora_B.weight"].shape[0]
        dtype = parts["lora_A.weight"].dtype
        for name, inputs, outputs in (gate, hidden, width), (up, hidden, width), (down, width, hidden):
            for part, shape in ("lora_A", (rank, inputs)), ("lora_B", (outputs, rank)):
                zeros = Tensor(shape, dtype, partial(np.zeros, shape, dtype))
                yield f"{keys.PREFIX}{expert}.{name}.{part}.weight", zeros


def stacks_of(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[Stack]:
    """Yields a Stack for each LoRA on stacked experts whose tensors agree with the config.

    Those that disagree are skipped here, since the runners refuse them by name.
    """
    rows_of_a = keys.lora_ranks(tensors)  # For a stack, these are the rank times the number of experts.
    expert_modules = dict.fromkeys(filter(None, map(stacked_experts, rows_of_a)))
    for module in expert_modules:
        # peft wraps the module once for each weight that it targets, with the first innermost.
        wrappers = [wrapper for wrapper in (f"{module}.base_layer", module) if wrapper in rows_of_a]
        weights = [
            weight
            for weight in ("gate_up_proj", "up_proj", "down_proj")
            if keys.is_listed(f"{module}.{weight}", config.get("target_parameters"))
        ]
        if len(weights) != len(wrappers):
            continue
        for wrapper, weight in zip(wrappers, weights, strict=True):
            down_key = f"{keys.PREFIX}{wrapper}.lora_A.weight"
            up_key = f"{keys.PREFIX}{wrapper}.lora_B.weight"
            rank = keys.patterned(f"{module}.{weight}", config.get("rank_pattern"), config["r"])
            expert_count, spare_rows = divmod(rows_of_a[wrapper], rank)
            if expert_count and not spare_rows and _fit_together(tensors.get(down_key), tensors.get(up_key)):
                yield Stack(module, weight, down_key, up_key, expert_count, rank)


def _fit_together(down: Tensor | None, up: Tensor | None) -> bool:
    """Returns whether A and B both exist, and each row of B has one value for each row of A."""
    if down is None or up is None or len(down.shape) != 2 or len(up.shape) < 2:
        return False
    return up.size == up.shape[0] * down.shape[0]


def regrouped(stack: Stack, up: Tensor) -> Tensor:
    """Returns a stack's B matrix in peft's order of columns, given a B in which each expert's columns lie together."""
    rows = up.shape[0]
    return _reordered(up, (rows, stack.count, stack.rank), (0, 2, 1), (rows, stack.rank * stack.count))


def in_todays_orientation(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], shape_of: Callable[[Stack], tuple[int, ...] | None]
) -> dict[str, Tensor]:
    """Returns the tensors with each stack's A and B exchanged and transposed, if peft 0.18 or earlier saved them.

    Those versions added the transpose of today's update, which shows in the shapes. `shape_of` gives the outputs and
    inputs of one of the base's experts. A square weight fits either way, so all stacks are turned if any needs it.
    """
    stacks = list(stacks_of(config, tensors))

    def fits_only_transposed(stack: Stack) -> bool:
        """Returns whether the stack's B @ A has the shape of the base's weight only once it is transposed."""
        update_shape = (tensors[stack.up_key].shape[0], tensors[stack.down_key].shape[1])
        return update_shape != shape_of(stack) and update_shape[::-1] == shape_of(stack)

    result = dict(tensors)
    if not any(map(fits_only_transposed, stacks)):
        return result
    for stack in stacks:
        down = tensors[stack.down_key]
        up = tensors[stack.up_key]
        all_ranks, inputs = down.shape
        outputs = up.shape[0]
        result[stack.down_key] = _reordered(up, (outputs, stack.rank, stack.count), (2, 1, 0), (all_ranks, outputs))
        result[stack.up_key] = _reordered(down, (stack.count, stack.rank, inputs), (2, 1, 0), (inputs, all_ranks))
    return result


def _reordered(tensor: Tensor, unfolded: tuple[int, ...], axes: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    """Returns a lazy tensor that is `tensor` reshaped to `unfolded`, transposed by `axes`, and reshaped to `shape`."""
    return Tensor(shape, tensor.dtype, partial(_read_reordered, tensor, unfolded, axes, shape))


def _read_reordered(
    tensor: Tensor, unfolded: tuple[int, ...], axes: tuple[int, ...], shape: tuple[int, ...]
) -> np.ndarray:
    """Reads a tensor, reshapes it to `unfolded`, transposes it by `axes`, and returns it contiguous in `shape`."""
    return np.ascontiguousarray(tensor.read().reshape(unfolded).transpose(axes)).reshape(shape)
