"""An adapter as the fast decoder applies it: low-rank updates by module, and tables that replace the base's."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmctl.models.architecture import EMBEDDING, HEAD, Architecture
from llmctl.models.rope import Unsupported
from llmctl.plan import Adapter
from llmctl.tensors import Tensor

_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_magnitude_vector"
    r"|lora_embedding_[AB]|base_layer\.weight|weight)"
)
# Settings that the tensors already express, or that matter only in training. Any other may change the arithmetic.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("fan_in_fan_out", "ensure_weight_tying"),
}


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


def floats(tensor: Tensor) -> np.ndarray:
    return tensor.read().astype(np.float32, copy=False)


def read_updates(adapter: Adapter, architecture: Architecture) -> Updates:
    """Places every tensor, without reading any, or raises Unsupported."""
    config = adapter.config
    _check_config(adapter)
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in adapter.tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise Unsupported(f"it has no place for the tensor {key}")
        parts[match["module"]][match["part"]] = tensor
    embedding, head = _take_tables(parts, config, architecture)
    hidden = architecture.hidden_size
    shapes = {name: (rows, p.columns) for p in architecture.projections for name, rows in p.modules.items()}
    shapes[EMBEDDING] = (hidden, embedding.shape[0] if embedding else architecture.vocab_size)
    shapes[HEAD] = (head.shape[0] if head else architecture.vocab_size, hidden)
    low_rank = {name: _low_rank(name, found, shapes.get(name), config) for name, found in parts.items() if found}
    if config.get("ensure_weight_tying") and low_rank.keys() & {EMBEDDING, HEAD}:
        raise Unsupported("the adapter ties a LoRA on the embedding to the head")
    return Updates(low_rank, embedding, head)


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
        is_copy = any(name.endswith(saved) for saved in config.get("modules_to_save") or ())
        if not is_copy or config.get("ensure_weight_tying"):
            return table, table
    if len({tables[name].shape[0] if name in tables else architecture.vocab_size for name in (EMBEDDING, HEAD)}) > 1:
        raise Unsupported("the adapter resizes just one of the embedding and the head")
    return tables.get(EMBEDDING), tables.get(HEAD)


def _low_rank(name: str, parts: dict[str, Tensor], shape: tuple[int, int] | None, config: dict[str, Any]) -> LowRank:
    if name == EMBEDDING:
        down, up = parts.pop("lora_embedding_A", None), parts.pop("lora_embedding_B", None)
        bias = magnitude = None
    else:
        down, up = parts.pop("lora_A.weight", None), parts.pop("lora_B.weight", None)
        bias, magnitude = parts.pop("lora_B.bias", None), parts.pop("lora_magnitude_vector", None)
    if parts or not (shape and down and up) or bool(magnitude) != bool(config.get("use_dora")):
        raise Unsupported(f"it has no place for the adapter's tensors at {name}")
    rank = _setting(config.get("rank_pattern"), name, config.get("r", 8))
    vectors_fit = all(vector.shape == shape[:1] for vector in (bias, magnitude) if vector)
    if down.shape != (rank, shape[1]) or up.shape != (shape[0], rank) or not vectors_fit:
        raise Unsupported(f"the adapter's tensors at {name} do not fit the base")
    alpha = _setting(config.get("alpha_pattern"), name, config.get("lora_alpha", 8))
    return LowRank(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), bias, magnitude)


def _setting(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """As in peft, the first pattern that matches the end of the name, from a dot."""
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default)
