"""An adapter as the fast decoder applies it: low-rank updates by module, and tables that replace the base's."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from llmctl.adapters import experts, keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import OTHER_SENSES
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
    """y += scale * (up @ down @ x + bias), and then DoRA's rescaling of each row to its magnitude."""

    down: Tensor
    up: Tensor
    scale: float
    bias: Tensor | None = None
    magnitude: Tensor | None = None

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """`down` and `up` in fp32, with the scale in the second."""
        return floats(self.down), floats(self.up) * np.float32(self.scale)


@dataclass(frozen=True)
class Updates:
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
    downs, ups = [], []
    magnitude, bias = np.full(projection.rows, np.nan, np.float32), np.zeros(projection.rows, np.float32)
    for module, rows in projection.slices.items():
        if update := low_rank.get(module):
            down, up = update.factors()
            downs.append(down)
            ups.append((rows, up))
            magnitude[rows] = floats(update.magnitude) if update.magnitude else np.nan
            bias[rows] = update.scale * floats(update.bias) if update.bias else 0
    return Fused(np.concatenate(downs), ups, magnitude, bias)


def read_updates(adapter: Adapter, architecture: Architecture) -> Updates:
    """Places every tensor that text can reach, without reading any, or raises Unsupported."""
    config = adapter.config
    _check_config(adapter)
    blocks = {block.name: block for block in architecture.find(Experts)}
    tensors = experts.in_todays_orientation(config, adapter.tensors, partial(_shape_of_expert, blocks))
    saved = {name: found for name, found in keys.by_module(tensors).items() if not is_for_other_senses(name)}
    parts = defaultdict(dict, {text_name(name): found for name, found in saved.items()})
    if len(parts) < len(saved):
        raise Unsupported(f"{adapter.name} has tensors for one module under two names")
    embedding, head = _take_tables(parts, config, architecture)
    shapes = architecture.linears | {
        EMBEDDING: (architecture.hidden_size, embedding.shape[0] if embedding else architecture.vocab_size),
        HEAD: (head.shape[0] if head else architecture.vocab_size, architecture.hidden_size),
    }
    low_rank = {
        text_name(name): _low_rank(name, found, shapes.get(text_name(name)), config)
        for name, found in saved.items()
        if found and not stacked_experts(name)
    }
    for name in dict.fromkeys(filter(None, map(stacked_experts, saved))):
        low_rank |= _of_experts(name, saved, blocks.get(text_name(name)), config)
    if config.get("ensure_weight_tying") and low_rank.keys() & {EMBEDDING, HEAD}:
        raise Unsupported("the adapter ties a LoRA on the embedding to the head")
    return Updates(low_rank, embedding, head)


def is_for_other_senses(module: str) -> bool:
    return bool(OTHER_SENSES.search(f"{module}."))


def _check_config(adapter: Adapter) -> None:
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
    if len({tables[name].shape[0] if name in tables else architecture.vocab_size for name in (EMBEDDING, HEAD)}) > 1:
        raise Unsupported("the adapter resizes just one of the embedding and the head")
    return tables.get(EMBEDDING), tables.get(HEAD)


def _low_rank(name: str, parts: dict[str, Tensor], shape: tuple[int, int] | None, config: dict[str, Any]) -> LowRank:
    if text_name(name) == EMBEDDING:
        down, up = parts.pop("lora_embedding_A", None), parts.pop("lora_embedding_B", None)
        bias = magnitude = None
    else:
        down, up = (parts.pop(part, None) for part in _FACTORS)
        bias, magnitude = parts.pop("lora_B.bias", None), parts.pop("lora_magnitude_vector", None)
    if parts or not (shape and down and up) or bool(magnitude) != bool(config.get("use_dora")):
        raise Unsupported(f"it has no place for the adapter's tensors at {name}")
    if keys.is_listed(f"{name}.weight", config.get("target_parameters")):
        name = f"{name}.weight"  # As the patterns are then matched.
    rank = keys.patterned(name, config.get("rank_pattern"), config["r"])
    vectors_fit = all(vector.shape == shape[:1] for vector in (bias, magnitude) if vector)
    if down.shape != (rank, shape[1]) or up.shape != (shape[0], rank) or not vectors_fit:
        raise Unsupported(f"the adapter's tensors at {name} do not fit the base")
    return LowRank(down, up, keys.lora_scale(config, name), bias, magnitude)


def _shape_of_expert(blocks: dict[str, Experts], stack: experts.Stack) -> tuple[int, ...] | None:
    block = blocks.get(text_name(stack.module))
    projections = block.stacks.get(stack.weight) if block else None
    return (projections[0].rows, projections[0].columns) if projections else None


def _of_experts(
    name: str, saved: dict[str, dict[str, Tensor]], block: Experts | None, config: dict[str, Any]
) -> dict[str, LowRank]:
    """peft wraps the experts' module once for each stacked weight that it targets, with the first innermost."""
    wrappers = [saved[wrapper] for wrapper in (f"{name}.base_layer", name) if wrapper in saved]
    targets = config.get("target_parameters")
    stacks = {f"{name}.{stack}": projections for stack, projections in block.stacks.items()} if block else {}
    stacks = {stack: projections for stack, projections in stacks.items() if keys.is_listed(stack, targets)}
    if len(stacks) != len(wrappers) or any(parts.keys() != set(_FACTORS) for parts in wrappers):
        raise Unsupported(f"it has no place for the adapter's tensors at {name}")
    updates: dict[str, LowRank] = {}
    for (stack, projections), parts in zip(stacks.items(), wrappers, strict=True):
        rank, scale = keys.patterned(stack, config.get("rank_pattern"), config["r"]), keys.lora_scale(config, stack)
        factors = _unstacked(parts, len(projections), rank, projections[0], name)
        for projection, (down, up) in zip(projections, factors, strict=True):
            updates |= {module: LowRank(down, up.part(rows), scale) for module, rows in projection.slices.items()}
    return updates


def _unstacked(
    parts: dict[str, Tensor], count: int, rank: int, like: Projection, name: str
) -> list[tuple[Tensor, Tensor]]:
    """Each expert's `down` and `up`. Its rows of A lie together, and its columns of B are `count` apart."""
    a, b = (replace(parts[part], read=cache(parts[part].read)) for part in _FACTORS)
    if (a.shape, b.shape) != ((rank * count, like.columns), (like.rows, rank * count)):
        raise Unsupported(f"the adapter's tensors at {name} do not fit the base")
    return [(a.part(slice(n * rank, (n + 1) * rank)), b.part(slice(None), slice(n, None, count))) for n in range(count)]
