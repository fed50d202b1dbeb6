"""Where each of a model's tensors lies in the file, and how llama.cpp wants it changed. Both ways."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gguf
import numpy as np

from llmctl.export.gguf.kinds import Kind, query_factor
from llmctl.export.merged_weights import FLOAT, Merged, by_rows
from llmctl.files.tensors import Tensor
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Experts, Parameter, Table
from llmctl.models.names import EMBEDDING, HEAD

_EXPERT = re.compile(r"(?<=\.experts)\.\d+")
_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


@dataclass(frozen=True, eq=False)
class Place:
    name: str
    shape: tuple[int, ...]
    keys: tuple[str, ...]  # The model's tensor, or each expert's.
    rows: np.ndarray | None = None  # The order in which they are written.
    columns: np.ndarray | None = None
    factor: float = 1
    is_log: bool = False  # The model has log(-value).
    is_exact: bool = False  # llama.cpp takes it only in fp32.
    is_table: bool = False

    def tensor(self, model: Merged) -> Tensor:
        """As the file has it."""
        parts = [model.tensors.get(key) or model.head for key in self.keys]
        if self.is_table:
            return parts[0]
        if len(self.shape) == 3:
            return by_rows(self.shape, lambda start, stop: np.stack([part.read() for part in parts[start:stop]]))
        return Tensor(self.shape, FLOAT, lambda: self._written(parts[0].read()))

    def originals(self, written: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """The model's tensors, from the file's."""
        if self.is_table:
            return {self.keys[0]: written}
        if len(self.shape) == 3:
            return {key: written.at(n) for n, key in enumerate(self.keys)}
        shape = shapes[self.keys[0]]
        return {self.keys[0]: Tensor(shape, FLOAT, lambda: self._restored(written.read()).reshape(shape))}

    def _written(self, values: np.ndarray) -> np.ndarray:
        values = _ordered(values.reshape(self.shape), self.rows, self.columns)
        if self.is_log:
            return -np.exp(values)
        return values if self.factor == 1 else values * np.float32(self.factor)

    def _restored(self, values: np.ndarray) -> np.ndarray:
        values = _ordered(values, *(None if order is None else order.argsort() for order in (self.rows, self.columns)))
        if self.is_log:
            return np.log(-values)
        return values if self.factor == 1 else values / np.float32(self.factor)


def _ordered(values: np.ndarray, rows: np.ndarray | None, columns: np.ndarray | None) -> np.ndarray:
    values = values if rows is None else values[rows]
    return values if columns is None else values.take(columns, axis=1)


def lay_out(kind: Kind, architecture: Architecture) -> list[Place]:
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind.name], len(architecture.layers))
    shapes, groups = dict(architecture.tensors), defaultdict(list)
    if kind.needs_head:
        shapes[f"{HEAD}.weight"] = shapes[f"{EMBEDDING}.weight"]
    for key in shapes:
        groups[_EXPERT.sub("", key)].append(key)
    changes, places = _changes(kind, architecture), []
    for group, keys in groups.items():
        spelled = group.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        shape = shapes[keys[0]] if group in shapes else (len(keys), *shapes[keys[0]])
        name = names.get_name(spelled, (".weight", ".bias"))
        assert name, group
        place = Place(name, shape, tuple(keys), is_exact=len(shape) == 1)
        places.append(replace(place, **changes[group]))
    return sorted(places, key=lambda place: int(place.name.split(".")[1]) if place.name.startswith("blk.") else -1)


def _changes(kind: Kind, architecture: Architecture) -> dict[str, dict[str, Any]]:
    changes: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in (*(table.name for table in architecture.find(Table)), HEAD):
        changes[f"{name}.weight"]["is_table"] = True
    for parameter in architecture.find(Parameter):
        changes[parameter.key]["is_exact"] = True
    for mixture in architecture.find(Experts):
        changes[f"{next(iter(mixture.router.modules))}.weight"]["is_exact"] = True
        for module in mixture.shared_gate.modules if mixture.shared_gate else ():
            changes[f"{module}.weight"] |= {"is_exact": True, "shape": (architecture.hidden_size,)}
    for block in architecture.find(Attention):
        if block.query_norm:
            changes[block.query_norm.weight.key]["factor"] = query_factor(kind, architecture, block)
        for module, rows in list(block.qkv.modules.items())[: 2 * kind.pairs_neighbours]:
            order = np.arange(rows).reshape(-1, 2, block.head_size // 2).swapaxes(1, 2).ravel()
            changes[f"{module}.weight"]["rows"] = changes[f"{module}.bias"]["rows"] = order
    for net in architecture.find(DeltaNet):
        for key, change in _delta_net_changes(net).items():
            changes[key] |= change
    return changes


def _delta_net_changes(block: DeltaNet) -> dict[str, dict[str, Any]]:
    """The value heads that share a key head lie together in transformers, and take turns in llama.cpp."""

    def order(size: int, start: int = 0) -> np.ndarray:
        heads = np.arange(block.value_heads * size).reshape(block.key_heads, -1, size).swapaxes(0, 1)
        return np.concatenate([np.arange(start), start + heads.ravel()])

    of_values = partial(order, block.value_size)
    (qkv, z), (b, a), (out,) = (p.modules for p in (block.qkvz, block.gates, block.output))
    channels, (width, _, taps) = of_values(2 * block.key_heads * block.key_size), block.convolution.shape
    return {
        f"{qkv}.weight": {"rows": channels},
        f"{z}.weight": {"rows": of_values()},
        f"{out}.weight": {"columns": of_values()},
        block.convolution.key: {"rows": channels, "shape": (width, taps)},
        block.decay.key: {"rows": order(1), "is_log": True},
        **{key: {"rows": order(1)} for key in (f"{b}.weight", f"{a}.weight", block.decay_bias.key)},
    }
