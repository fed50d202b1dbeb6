"""LoRAs on stacked experts, which trainers have laid out in several ways that have the same number of values.

peft saves one A and one B for a whole stack. Each expert's rows of A lie together, and its columns of B are the number
of experts apart.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llmctl.adapters import keys
from llmctl.files.tensors import Tensor
from llmctl.models.names import stacked_experts


@dataclass(frozen=True)
class Stack:
    """The LoRA on one stacked weight of one layer's experts."""

    module: str  # Of the experts: "model.layers.0.mlp.experts".
    weight: str  # Its name in that module: "down_proj".
    down_key: str
    up_key: str
    count: int  # Of experts.
    rank: int


def stacks_of(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[Stack]:
    """Yields the stacks whose tensors agree with the config. The runners refuse any others by name."""
    adapted = keys.lora_ranks(tensors)
    for module in dict.fromkeys(filter(None, map(stacked_experts, adapted))):
        # peft wraps the module once for each weight that it targets, with the first innermost.
        wrappers = [wrapper for wrapper in (f"{module}.base_layer", module) if wrapper in adapted]
        weights = [
            weight
            for weight in ("gate_up_proj", "up_proj", "down_proj")
            if keys.is_listed(f"{module}.{weight}", config.get("target_parameters"))
        ]
        if len(weights) != len(wrappers):
            continue
        for wrapper, weight in zip(wrappers, weights, strict=True):
            down_key, up_key = (f"{keys.PREFIX}{wrapper}.lora_{factor}.weight" for factor in "AB")
            rank = keys.patterned(f"{module}.{weight}", config.get("rank_pattern"), config["r"])
            count, rest = divmod(adapted[wrapper], rank)
            if count and not rest and _fit_together(tensors.get(down_key), tensors.get(up_key)):
                yield Stack(module, weight, down_key, up_key, count, rank)


def _fit_together(down: Tensor | None, up: Tensor | None) -> bool:
    if down is None or up is None or len(down.shape) != 2 or len(up.shape) < 2:
        return False
    return up.size == up.shape[0] * down.shape[0]


def regrouped(stack: Stack, up: Tensor) -> Tensor:
    """Returns B in peft's order, given one that has each expert's columns together."""
    rows = up.shape[0]
    return _reordered(up, (rows, stack.count, stack.rank), (0, 2, 1), (rows, stack.rank * stack.count))


def in_todays_orientation(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], shape_of: Callable[[Stack], tuple[int, ...] | None]
) -> dict[str, Tensor]:
    """Returns the tensors, with A and B exchanged if they are of peft 0.18 or earlier, which added the transpose.

    `shape_of` gives the outputs and inputs of one of the base's experts. A square weight fits either way, so it
    follows the adapter's others.
    """
    stacks = list(stacks_of(config, tensors))

    def fits_only_transposed(stack: Stack) -> bool:
        saved = (tensors[stack.up_key].shape[0], tensors[stack.down_key].shape[1])
        return saved != shape_of(stack) and saved[::-1] == shape_of(stack)

    result = dict(tensors)
    if not any(map(fits_only_transposed, stacks)):
        return result
    for stack in stacks:
        down = tensors[stack.down_key]
        up = tensors[stack.up_key]
        joined, inputs = down.shape
        outputs = up.shape[0]
        result[stack.down_key] = _reordered(up, (outputs, stack.rank, stack.count), (2, 1, 0), (joined, outputs))
        result[stack.up_key] = _reordered(down, (stack.count, stack.rank, inputs), (2, 1, 0), (inputs, joined))
    return result


def _reordered(tensor: Tensor, unfolded: tuple[int, ...], axes: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    """Returns the tensor as it is once unfolded, given this order of axes, and folded into `shape`."""
    return Tensor(shape, tensor.dtype, partial(_read_reordered, tensor, unfolded, axes, shape))


def _read_reordered(
    tensor: Tensor, unfolded: tuple[int, ...], axes: tuple[int, ...], shape: tuple[int, ...]
) -> np.ndarray:
    return np.ascontiguousarray(tensor.read().reshape(unfolded).transpose(axes)).reshape(shape)
