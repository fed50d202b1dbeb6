"""Maps a model's tensors to those of a GGUF file, which llama.cpp wants renamed and reordered, and back again."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gguf
import numpy as np

from llmctl.export.gguf.kinds import Kind, query_factor
from llmctl.export.merged_weights import FLOAT, MergedModel, by_rows
from llmctl.files.tensors import Tensor
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Experts, Parameter, ShortConvolution, Table
from llmctl.models.names import EMBEDDING, HEAD

_EXPERT = re.compile(r"(?<=\.experts)\.\d+")
_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


@dataclass(frozen=True, eq=False)
class Place:
    """One tensor of the file: its name, the model's tensors that it holds, and how their values are changed."""

    name: str
    shape: tuple[int, ...]
    keys: tuple[str, ...]  # The key of the model's tensor, or of each expert's.
    rows: np.ndarray | None = None  # The order in which the rows are written, if it is not the model's.
    columns: np.ndarray | None = None
    factor: float = 1
    is_log: bool = False  # The model has log(-value).
    is_exact: bool = False  # llama.cpp takes it only in fp32.
    is_table: bool = False

    @property
    def _stacks_experts(self) -> bool:
        return len(self.shape) == 3

    def tensor(self, model: MergedModel) -> Tensor:
        """Returns this tensor as the file holds it."""
        # Only a tied head has no tensor of its own.
        parts = [model.tensors.get(key) or model.head for key in self.keys]
        if self.is_table:
            return parts[0]
        if self._stacks_experts:
            return by_rows(self.shape, lambda start, stop: np.stack([part.read() for part in parts[start:stop]]))
        return Tensor(self.shape, FLOAT, lambda: self._to_file(parts[0].read()))

    def originals(self, written: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """Returns the model's tensors by their keys, from the file's tensor. It reverses `tensor`."""
        if self.is_table:
            return {self.keys[0]: written}
        if self._stacks_experts:
            return {key: written.at(expert) for expert, key in enumerate(self.keys)}
        shape = shapes[self.keys[0]]
        return {self.keys[0]: Tensor(shape, FLOAT, lambda: self._from_file(written.read()).reshape(shape))}

    def _to_file(self, values: np.ndarray) -> np.ndarray:
        values = _reorder(values.reshape(self.shape), self.rows, self.columns)
        if self.is_log:
            return -np.exp(values)
        return values if self.factor == 1 else values * np.float32(self.factor)

    def _from_file(self, values: np.ndarray) -> np.ndarray:
        values = _reorder(values, _inverse(self.rows), _inverse(self.columns))
        if self.is_log:
            return np.log(-values)
        return values if self.factor == 1 else values / np.float32(self.factor)


def _inverse(order: np.ndarray | None) -> np.ndarray | None:
    return None if order is None else order.argsort()


def _reorder(values: np.ndarray, rows: np.ndarray | None, columns: np.ndarray | None) -> np.ndarray:
    values = values if rows is None else values[rows]
    return values if columns is None else values.take(columns, axis=1)


def lay_out(kind: Kind, architecture: Architecture) -> list[Place]:
    """Returns the file's tensors in the order that they are written: layer by layer, after those of no layer."""
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind.name], len(architecture.layers))
    shapes = dict(architecture.tensors)
    if kind.needs_head:
        shapes[f"{HEAD}.weight"] = shapes[f"{EMBEDDING}.weight"]
    groups = defaultdict(list)  # The same tensor of all a layer's experts is one tensor in the file.
    for key in shapes:
        groups[_EXPERT.sub("", key)].append(key)
    overrides = _place_overrides(kind, architecture)
    places = []
    for group, keys in groups.items():
        key_in_map = group.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        name = names.get_name(key_in_map, (".weight", ".bias"))
        assert name, group
        shape = shapes[keys[0]] if group in shapes else (len(keys), *shapes[keys[0]])
        place = Place(name, shape, tuple(keys), is_exact=len(shape) == 1)
        places.append(replace(place, **overrides[group]))
    return sorted(places, key=_layer_number)


def _layer_number(place: Place) -> int:
    return int(place.name.split(".")[1]) if place.name.startswith("blk.") else -1


def _place_overrides(kind: Kind, architecture: Architecture) -> dict[str, dict[str, Any]]:
    """Returns, by a tensor's key, the fields of its Place that are not at their defaults."""
    overrides: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in (*(table.name for table in architecture.find(Table)), HEAD):
        overrides[f"{name}.weight"]["is_table"] = True
    for parameter in architecture.find(Parameter):
        overrides[parameter.key]["is_exact"] = True
    for mixture in architecture.find(Experts):
        overrides[f"{next(iter(mixture.router.modules))}.weight"]["is_exact"] = True
        if mixture.shared_gate:
            for module in mixture.shared_gate.modules:
                overrides[f"{module}.weight"] |= {"is_exact": True, "shape": (architecture.hidden_size,)}
    for block in architecture.find(Attention):
        # A norm on the queries would undo a factor on their projection.
        query_module = next(iter(block.qkv.modules))
        last_query_weight = block.query_norm.weight.key if block.query_norm else f"{query_module}.weight"
        overrides[last_query_weight]["factor"] = query_factor(kind, architecture, block)
        if not kind.pairs_neighbours:
            continue
        # The two halves of each query and key head are interleaved, so that RoPE's partners are neighbours.
        for module, rows in list(block.qkv.modules.items())[:2]:
            order = np.arange(rows).reshape(-1, 2, block.head_size // 2).swapaxes(1, 2).ravel()
            overrides[f"{module}.weight"]["rows"] = overrides[f"{module}.bias"]["rows"] = order
    for mixer in architecture.find(ShortConvolution):
        channels, _, taps = mixer.convolution.shape
        overrides[mixer.convolution.key]["shape"] = (channels, taps)
    for net in architecture.find(DeltaNet):
        for key, override in _delta_net_overrides(net).items():
            overrides[key] |= override
    return overrides


def _delta_net_overrides(block: DeltaNet) -> dict[str, dict[str, Any]]:
    """Returns the overrides that reorder a Gated DeltaNet's value heads.

    The value heads that share a key head lie together in transformers, and take turns in llama.cpp.
    """

    def order(size: int, start: int = 0) -> np.ndarray:
        """Returns the new order of rows, `size` to a value head, after `start` rows that stay in place."""
        heads = np.arange(block.value_heads * size).reshape(block.key_heads, -1, size).swapaxes(0, 1)
        return np.concatenate([np.arange(start), start + heads.ravel()])

    value_order = partial(order, block.value_size)
    qkv, z = block.qkvz.modules
    b, a = block.gates.modules
    (out,) = block.output.modules
    channels = value_order(start=2 * block.key_heads * block.key_size)  # The queries and keys come first.
    width, _, taps = block.convolution.shape
    return {
        f"{qkv}.weight": {"rows": channels},
        f"{z}.weight": {"rows": value_order()},
        f"{out}.weight": {"columns": value_order()},
        block.convolution.key: {"rows": channels, "shape": (width, taps)},
        block.decay.key: {"rows": order(1), "is_log": True},
        **{key: {"rows": order(1)} for key in (f"{b}.weight", f"{a}.weight", block.decay_bias.key)},
    }
