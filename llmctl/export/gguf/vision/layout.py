"""Maps the parts of a tower to the tensors of an mmproj file, which llama.cpp wants renamed and reshaped, and back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from llmctl.export.merged_tower import MergedTower
from llmctl.export.merged_weights import FLOAT
from llmctl.files.tensors import Tensor
from llmctl.runners.tower.parts import Block, Linear, RowNorm

View = Callable[[np.ndarray], np.ndarray]  # Cuts, reshapes or transposes an array without copying it.


@dataclass(frozen=True, eq=False)
class TowerPlace:
    """One tensor of the file: its name, and the tower's tensor that it holds all or a part of."""

    name: str
    key: str
    view: View = np.atleast_1d
    offset: float = 0  # Is added to the tower's values.
    is_exact: bool = True  # It is kept in fp32. Only the matrices of linear layers are not.
    is_bound: bool = False  # It may be infinite. The file then has the largest finite value, as llama.cpp would assume.

    def tensor(self, tower: MergedTower) -> Tensor:
        """Returns this tensor as the file holds it."""
        source = tower.tensors[self.key]
        shape = self.view(np.empty(source.shape, bool)).shape
        return Tensor(shape, FLOAT, lambda: self._to_file(source.read()))

    def _to_file(self, values: np.ndarray) -> np.ndarray:
        if self.is_bound:
            values = np.nan_to_num(values, nan=np.nan)
        return self.view(values) + np.float32(self.offset)


def tower_from_file(written: Mapping[TowerPlace, Tensor], like: MergedTower) -> MergedTower:
    """Returns the tower that a file's tensors hold. It reverses `TowerPlace.tensor`."""
    places_by_key = defaultdict(list)
    for place in written:
        places_by_key[place.key].append(place)

    def read(key: str) -> np.ndarray:
        values = np.full(like.tensors[key].shape, np.nan, FLOAT)  # What the file lacks must not pass a check.
        for place in places_by_key[key]:
            place.view(values)[...] = written[place].read() - np.float32(place.offset)
        return values

    tensors = {key: Tensor(tensor.shape, FLOAT, partial(read, key)) for key, tensor in like.tensors.items()}
    return MergedTower(like.network, tensors)


def linear_places(name: str, linear: Linear, rows: slice = slice(None)) -> Iterator[TowerPlace]:
    """Yields the weight of some rows of a linear layer, and its bias and bounds if it has any."""

    def cut(values: np.ndarray) -> np.ndarray:
        return values[rows]

    yield TowerPlace(f"{name}.weight", linear.weight_key, cut, is_exact=linear.stored_as != "linear")
    if linear.has_bias:
        yield TowerPlace(f"{name}.bias", f"{linear.name}.bias", cut)
    for side, bounds in (("input", linear.input_bounds), ("output", linear.output_bounds)):
        if bounds:
            yield TowerPlace(f"{name}.{side}_min", bounds.least.key, is_bound=True)
            yield TowerPlace(f"{name}.{side}_max", bounds.greatest.key, is_bound=True)


def norm_places(name: str, norm: RowNorm | None) -> Iterator[TowerPlace]:
    if norm and norm.name:
        yield TowerPlace(f"{name}.weight", f"{norm.name}.weight", offset=norm.offset)
        if norm.kind == "layer":
            yield TowerPlace(f"{name}.bias", f"{norm.name}.bias")


def patch_places(linear: Linear, kernels: Sequence[View]) -> Iterator[TowerPlace]:
    """Yields the embedding of patches as convolutions. Each view makes one, as [width, channels, height, width]."""
    for index, kernel in enumerate(kernels):
        suffix = f".{index}" if index else ""
        yield TowerPlace(f"v.patch_embd.weight{suffix}", linear.weight_key, kernel)
    if linear.has_bias:
        yield TowerPlace("v.patch_embd.bias", f"{linear.name}.bias")


def block_places(blocks: Sequence[Block], *, keeps_qkv_fused: bool = False) -> Iterator[TowerPlace]:
    for layer, block in enumerate(blocks):
        prefix = f"v.blk.{layer}"
        if keeps_qkv_fused:
            yield from linear_places(f"{prefix}.attn_qkv", block.qkv[0])
        else:
            yield from _separate_qkv_places(prefix, block)
        linears = {"attn_out": block.output, "ffn_gate": block.mlp.gate, "ffn_up": block.mlp.up}
        linears["ffn_down"] = block.mlp.down
        for name, linear in linears.items():
            if linear:
                yield from linear_places(f"{prefix}.{name}", linear)
        norms = {
            "ln1": block.attention_norm,
            "ln2": block.mlp_norm,
            "attn_post_norm": block.after_attention,
            "ffn_post_norm": block.after_mlp,
            **dict(zip(("attn_q_norm", "attn_k_norm"), block.qkv_norms, strict=False)),
        }
        for name, norm in norms.items():
            yield from norm_places(f"{prefix}.{name}", norm)


def _separate_qkv_places(prefix: str, block: Block) -> Iterator[TowerPlace]:
    is_fused = len(block.qkv) == 1
    for index, letter in enumerate("qkv"):
        name = f"{prefix}.attn_{letter}"
        if is_fused:
            yield from linear_places(name, block.qkv[0], slice(index * block.width, (index + 1) * block.width))
        else:
            yield from linear_places(name, block.qkv[index])
