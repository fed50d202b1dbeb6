"""An adapter as the fast decoder applies it: low-rank updates by module, and tables that replace the base's."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from llmctl.adapters import experts, keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import TOWER_KEYS
from llmctl.files.tensors import Tensor, floats
from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Experts, Projection
from llmctl.models.names import EMBEDDING, HEAD, stacked_experts, text_name

# Settings that the tensors already express, or that matter only in training. Any other may change the arithmetic.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("fan_in_fan_out", "ensure_weight_tying", "target_parameters"),
}
_FACTORS = ("lora_A.weight", "lora_B.weight")


@dataclass(frozen=True)
class LowRank:
    """One module's LoRA: y += scale * (up @ down @ x + bias). DoRA then rescales each row to its magnitude."""

    down: Tensor
    up: Tensor
    scale: float
    bias: Tensor | None = None
    magnitude: Tensor | None = None

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `down` and `up` in fp32, with `up` multiplied by the scale."""
        return floats(self.down), floats(self.up) * np.float32(self.scale)


@dataclass(frozen=True)
class Updates:
    """All that an adapter changes: its LoRAs, and the embedding and the head if it replaces them."""

    low_rank: dict[str, LowRank] = field(default_factory=dict)  # By module. The embedding's `down` is [r, vocabulary].
    embedding: Tensor | None = None
    head: Tensor | None = None


@dataclass(frozen=True)
class Fused:
    """The updates of a projection's modules as one: their `down`s stacked, and their `up`s along a diagonal."""

    down: np.ndarray
    ups: list[tuple[slice, np.ndarray]]  # Each gives these rows of the output, and reads the next rows of `down`.
    magnitude: np.ndarray  # DoRA's, for each row; NaN where there is none.
    bias: np.ndarray

    @property
    def has_dora(self) -> bool:
        return not np.isnan(self.magnitude).all()


def fuse(projection: Projection, low_rank: dict[str, LowRank]) -> Fused:
    """Joins the LoRAs of a projection's modules, of which at least one must have a LoRA."""
    downs = []
    ups = []
    magnitude = np.full(projection.rows, np.nan, np.float32)
    bias = np.zeros(projection.rows, np.float32)
    for module, rows in projection.slices.items():
        if update := low_rank.get(module):
            down, up = update.factors()
            downs.append(down)
            ups.append((rows, up))
            magnitude[rows] = floats(update.magnitude) if update.magnitude else np.nan
            bias[rows] = update.scale * floats(update.bias) if update.bias else 0
    return Fused(np.concatenate(downs), ups, magnitude, bias)


def read_updates(adapter: Adapter, architecture: Architecture) -> Updates:
    """Returns an adapter's updates to the text model, without reading any tensor.

    Raises Unsupported if a tensor or a setting has no place in the fast decoder.
    """
    config = adapter.config
    check_config(adapter)
    blocks = {block.name: block for block in architecture.find(Experts)}
    tensors = experts.in_todays_orientation(config, adapter.tensors, partial(_shape_of_expert, blocks))
    # Each module's tensors, by its saved name and by its text-only name. Both hold the same inner dicts, from which
    # the `_take` functions remove what they place.
    saved = {name: parts for name, parts in keys.by_module(tensors).items() if not _is_in_tower(name)}
    by_text_name = defaultdict(dict, {text_name(name): parts for name, parts in saved.items()})
    if len(by_text_name) < len(saved):
        raise Unsupported(f"{adapter.name} has tensors for one module under two names")
    embedding, head = _take_tables(by_text_name, config, architecture)
    shapes = architecture.linears | {
        EMBEDDING: (architecture.hidden_size, embedding.shape[0] if embedding else architecture.vocab_size),
        HEAD: (head.shape[0] if head else architecture.vocab_size, architecture.hidden_size),
    }
    low_rank = {
        text_name(name): take_low_rank(name, parts, shapes.get(text_name(name)), config)
        for name, parts in saved.items()
        if parts and not stacked_experts(name)
    }
    expert_modules = dict.fromkeys(filter(None, map(stacked_experts, saved)))
    for name in expert_modules:
        low_rank |= _expert_updates(name, saved, blocks.get(text_name(name)), config)
    if config.get("ensure_weight_tying") and low_rank.keys() & {EMBEDDING, HEAD}:
        raise Unsupported("the adapter ties a LoRA on the embedding to the head")
    return Updates(low_rank, embedding, head)


def _is_in_tower(module: str) -> bool:
    """Returns whether a module belongs to the vision or audio part of a model, which text never reaches."""
    return bool(TOWER_KEYS.search(f"{module}."))


def check_config(adapter: Adapter) -> None:
    config = adapter.config
    if config.get("peft_type") != "LORA":
        raise Unsupported(f"it runs the LoRA family, and {adapter.name} is {config.get('peft_type')}")
    if adapter.rewrites_base:
        raise Unsupported(f"{adapter.name} rewrites its base's weights")
    if others := [key for key, value in config.items() if value and key not in _UNDERSTOOD]:
        raise Unsupported(f"{adapter.name} sets {', '.join(others)}")


def _take_tables(
    parts: dict[str, dict[str, Tensor]], config: dict[str, Any], architecture: Architecture
) -> tuple[Tensor | None, Tensor | None]:
    """Removes the saved embedding and head from `parts`, and returns them. None stands for the base's table."""
    tables: dict[str, Tensor] = {}
    for name in (EMBEDDING, HEAD):
        part = "weight" if "weight" in parts[name] else "base_layer.weight"
        if table := parts[name].pop(part, None):
            if table.shape[1:] != (architecture.hidden_size,):
                raise Unsupported(f"the saved {name} does not fit the base")
            tables[name] = table
    if architecture.tied and len(tables) == 1:
        # peft trains a copy of a module that it saves. Any other table was the base's own, which both ends share.
        [(name, table)] = tables.items()
        is_copy = any(name.endswith(text_name(saved)) for saved in config.get("modules_to_save") or ())
        if not is_copy or config.get("ensure_weight_tying"):
            return table, table
    row_counts = {tables[name].shape[0] if name in tables else architecture.vocab_size for name in (EMBEDDING, HEAD)}
    if len(row_counts) > 1:
        raise Unsupported("the adapter resizes just one of the embedding and the head")
    return tables.get(EMBEDDING), tables.get(HEAD)


def take_low_rank(
    name: str, parts: dict[str, Tensor], shape: tuple[int, int] | None, config: dict[str, Any]
) -> LowRank:
    """Removes a module's LoRA from its `parts`, checks it against the module's [out, in] `shape`, and returns it."""
    if text_name(name) == EMBEDDING:
        down = parts.pop("lora_embedding_A", None)
        up = parts.pop("lora_embedding_B", None)
        bias = magnitude = None
    else:
        down, up = (parts.pop(part, None) for part in _FACTORS)
        bias = parts.pop("lora_B.bias", None)
        magnitude = parts.pop("lora_magnitude_vector", None)
    has_leftovers = bool(parts)
    agrees_on_dora = bool(magnitude) == bool(config.get("use_dora"))
    if has_leftovers or not agrees_on_dora or not (shape and down and up):
        raise Unsupported(f"it has no place for the adapter's tensors at {name}")
    if keys.is_listed(f"{name}.weight", config.get("target_parameters")):
        name = f"{name}.weight"  # peft matches rank_pattern and alpha_pattern against the parameter's name.
    rank = keys.patterned(name, config.get("rank_pattern"), config["r"])
    vectors_fit = all(vector.shape == shape[:1] for vector in (bias, magnitude) if vector)
    if down.shape != (rank, shape[1]) or up.shape != (shape[0], rank) or not vectors_fit:
        raise Unsupported(f"the adapter's tensors at {name} do not fit the base")
    return LowRank(down, up, keys.lora_scale(config, name), bias, magnitude)


def _shape_of_expert(blocks: dict[str, Experts], stack: experts.Stack) -> tuple[int, ...] | None:
    """Returns [out, in] of one expert's part of a stacked weight, or None if the model has no such weight."""
    block = blocks.get(text_name(stack.module))
    projections = block.stacks.get(stack.weight) if block else None
    return (projections[0].rows, projections[0].columns) if projections else None


def _expert_updates(
    name: str, saved: dict[str, dict[str, Tensor]], block: Experts | None, config: dict[str, Any]
) -> dict[str, LowRank]:
    """Returns a LoRA for each expert's modules, from the LoRAs on the stacked weights of the module `name`.

    peft wraps that module once for each stacked weight that it targets, with the first weight innermost.
    """
    wrappers = [saved[wrapper] for wrapper in (f"{name}.base_layer", name) if wrapper in saved]
    targets = config.get("target_parameters")
    stacks = {f"{name}.{stack}": projections for stack, projections in block.stacks.items()} if block else {}
    stacks = {stack: projections for stack, projections in stacks.items() if keys.is_listed(stack, targets)}
    if len(stacks) != len(wrappers) or any(parts.keys() != set(_FACTORS) for parts in wrappers):
        raise Unsupported(f"it has no place for the adapter's tensors at {name}")
    updates: dict[str, LowRank] = {}
    for (stack, projections), parts in zip(stacks.items(), wrappers, strict=True):
        rank = keys.patterned(stack, config.get("rank_pattern"), config["r"])
        scale = keys.lora_scale(config, stack)
        factors = _unstack_factors(parts, len(projections), rank, projections[0], name)
        for projection, (down, up) in zip(projections, factors, strict=True):
            updates |= {module: LowRank(down, up.part(rows), scale) for module, rows in projection.slices.items()}
    return updates


def _unstack_factors(
    parts: dict[str, Tensor], count: int, rank: int, projection: Projection, name: str
) -> list[tuple[Tensor, Tensor]]:
    """Returns `down` and `up` for each of `count` experts, whose weights have the shape of `projection`.

    An expert's rows of A lie together, and its columns of B are `count` apart.
    """
    a, b = (replace(parts[part], read=cache(parts[part].read)) for part in _FACTORS)
    if (a.shape, b.shape) != ((rank * count, projection.columns), (projection.rows, rank * count)):
        raise Unsupported(f"the adapter's tensors at {name} do not fit the base")
    downs = [a.part(slice(expert * rank, (expert + 1) * rank)) for expert in range(count)]
    ups = [b.part(slice(None), slice(expert, None, count)) for expert in range(count)]
    return list(zip(downs, ups, strict=True))
