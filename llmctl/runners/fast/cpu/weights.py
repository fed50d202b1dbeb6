"""The base's weights and each adapter's, bound to the kernels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from llmctl.core.precision import Precision
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, Parameter
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.checkpoint import Lookup
from llmctl.runners.fast.cpu.convert import pack_head
from llmctl.runners.fast.cpu.pack_file import Entry, TableOnDisk
from llmctl.runners.fast.cpu.tiles import F16, F32, TILE, PackedMatrix, interleave, narrow, padded, tile_count
from llmctl.runners.fast.updates import Fused, Updates, fuse

_SCALED_EXPONENT = 10  # A LoRA's values are scaled to lie just below 2 ** this.


@dataclass(frozen=True, eq=False)
class Variant:
    """The weights that differ between adapters. The bare base is a variant with no updates."""

    embedding: np.ndarray | TableOnDisk
    head: _kernels.Matrix
    packed_head: PackedMatrix  # What `head` is bound to.
    loras: dict[str, _kernels.Lora] = field(default_factory=dict)  # By projection.
    embedding_lora: tuple[np.ndarray, np.ndarray] | None = None  # [r, vocabulary] and [hidden, r].

    def embed(self, tokens: list[int]) -> np.ndarray:
        rows = self.embedding[tokens].astype(np.float32)
        if self.embedding_lora:
            downs, ups = self.embedding_lora
            # Term by term, since a matrix product may round differently for another number of tokens.
            for down, up in zip(downs[:, tokens], ups.T, strict=True):
                rows += down[:, None] * up
        return rows


class Weights:
    """The base's packed weights, bound to the kernels. `adapt` makes each adapter's Variant of them."""

    def __init__(self, architecture: Architecture, entries: dict[str, Entry], precision: Precision) -> None:
        self._architecture = architecture
        self._precision = precision
        projections = (architecture.head, *architecture.projections)
        self.packed = {projection.name: PackedMatrix(**entries[projection.name]) for projection in projections}
        self.matrices = {name: packed.bind() for name, packed in self.packed.items()}
        self.parameters: dict[str, np.ndarray] = {
            parameter.key: entries[parameter.key]["values"] for parameter in architecture.find(Parameter)
        }
        self.attentions = {block: self._bind_attention(block) for block in architecture.find(Attention)}
        self.tables: dict[str, Lookup] = {}  # Every table but the token embedding, which is in each Variant.
        self.base = Variant(entries[EMBEDDING]["values"], self.matrices[HEAD], self.packed[HEAD])

    def adapt(self, updates: Updates, processor: _kernels.Processor) -> Variant:
        packed = dict(self.packed)
        variant = self.base
        if updates.embedding:
            variant = replace(variant, embedding=updates.embedding.read())
        if updates.head:
            packed[HEAD] = pack_head(updates.head.read(), self._precision)
            variant = replace(variant, head=packed[HEAD].bind(), packed_head=packed[HEAD])
        if EMBEDDING in updates.low_rank:
            variant = replace(variant, embedding_lora=updates.low_rank[EMBEDDING].factors())
        head = replace(self._architecture.head, modules={HEAD: packed[HEAD].rows})
        exact = self._precision.dtype == "fp32"
        loras = {}
        for projection in (head, *self._architecture.projections):
            if projection.modules.keys() & updates.low_rank.keys():
                fused = fuse(projection, updates.low_rank)
                loras[projection.name] = bind_fused(fused, packed[projection.name], processor, exact=exact)
        return replace(variant, loras=loras)

    def _bind_attention(self, block: Attention) -> _kernels.Attention:
        sizes = (block.heads, block.kv_heads, block.head_size, block.rope.size, len(block.projected))
        query_norm = self.parameters[block.query_norm.weight.key] if block.query_norm else None
        key_norm = self.parameters[block.key_norm.weight.key] if block.key_norm else None
        eps = block.query_norm.eps if block.query_norm else 0
        norms = (block.normalises_values, query_norm, key_norm, eps)
        return _kernels.attention(*sizes, block.gated, *norms, block.score_cap)


def bind_fused(fused: Fused, packed: PackedMatrix, processor: _kernels.Processor, *, exact: bool) -> _kernels.Lora:
    """Returns a projection's LoRAs in the kernels' layout, with DoRA's factors for the matrix `packed`."""
    magnitude = _dora_factors(fused, packed, processor) if fused.has_dora else None
    bias = None
    if fused.bias.any():  # The kernel adds this in place of the base's bias.
        base_bias = 0 if packed.bias is None else packed.bias
        bias = padded(fused.bias) + base_bias
    return bind_lora(processor, packed.rows, fused.down, fused.ups, magnitude, bias, exact=exact)


def bind_lora(
    processor: _kernels.Processor,
    rows: int,
    down: np.ndarray,
    ups: list[tuple[slice, np.ndarray]],
    magnitude: np.ndarray | None,
    bias: np.ndarray | None,
    *,
    exact: bool,
) -> _kernels.Lora:
    """Returns a LoRA in the kernels' layout, in fp32 if `exact` and otherwise in fp16.

    Each of `ups` gives its rows of the output, and reads the next rows of `down`. Together they lie along the diagonal
    of a matrix that is mostly zeros, of which only a band is kept.
    """
    starts, rank = _band_starts(rows, len(down), ups)
    down_tiles, down_scale = _scaled_tiles(processor, down, exact)
    up_tiles, up_scale = _scaled_tiles(processor, _fill_band(ups, starts, rank), exact)
    scales = padded(np.full(len(down), down_scale * up_scale, np.float32))
    shape = (rows, down.shape[1], len(down), rank)
    return _kernels.lora(F32 if exact else F16, *shape, down_tiles, scales, up_tiles, starts, magnitude, bias)


def _band_starts(rows: int, down_rows: int, ups: list[tuple[slice, np.ndarray]]) -> tuple[np.ndarray, int]:
    """Returns the first row of `down` that each tile of the output reads (-1 for none), and the band's width."""
    starts = np.full(tile_count(rows), down_rows, np.int32)
    ends = np.zeros(tile_count(rows), np.int32)
    down_row = 0
    for output_rows, up in ups:
        tiles = slice(output_rows.start // TILE, tile_count(output_rows.stop))
        starts[tiles] = np.minimum(starts[tiles], down_row)
        down_row += up.shape[1]
        ends[tiles] = down_row
    rank = int((ends - starts).max())
    starts = np.minimum(starts, down_rows - rank)  # No band may run past the end of `down`.
    return np.where(ends > 0, starts, -1).astype(np.int32), rank


def _fill_band(ups: list[tuple[slice, np.ndarray]], starts: np.ndarray, rank: int) -> np.ndarray:
    """Returns [whole tiles of rows, rank], in which column c of a tile multiplies row starts[tile] + c of `down`."""
    band = np.zeros((len(starts) * TILE, rank), np.float32)
    down_row = 0
    for output_rows, up in ups:
        first_row = output_rows.start
        first_tile = first_row // TILE
        # A tile that this module shares with another may start at another row of `down`.
        module_starts = starts[first_tile : tile_count(output_rows.stop)]
        changing_tiles = first_tile + 1 + np.flatnonzero(np.diff(module_starts))
        for begin, end in pairwise([first_row, *changing_tiles * TILE, output_rows.stop]):
            column = down_row - starts[begin // TILE]
            band[begin:end, column : column + up.shape[1]] = up[begin - first_row : end - first_row]
        down_row += up.shape[1]
    return band


def _scaled_tiles(processor: _kernels.Processor, values: np.ndarray, exact: bool) -> tuple[np.ndarray, float]:
    """Returns the tiles of values / scale, and the scale.

    The scale is a power of two that brings the values well inside fp16's range, where it keeps more digits than bf16.
    """
    largest = max(values.max(), -values.min(), 1e-20)
    _, exponent = np.frexp(largest)
    scale = 2.0 ** (int(exponent) - _SCALED_EXPONENT)
    if exact:
        return interleave(values * np.float32(1 / scale)), scale
    return narrow(values, 1 / scale, processor), scale


def _dora_factors(fused: Fused, packed: PackedMatrix, processor: _kernels.Processor) -> np.ndarray:
    """Returns magnitude / |W + BA| for each row, from |W|² + 2 W·BA + |BA|², so that W is never unpacked."""
    factors = np.ones_like(packed.squares)
    down_row = 0
    for rows, up in fused.ups:
        down = fused.down[down_row : down_row + up.shape[1]]
        down_row += up.shape[1]
        base_times_down = _multiply(processor, packed, down).T[rows]  # [rows, r]
        added_squares = (up * (2 * base_times_down + up @ (down @ down.T))).sum(-1)
        factors[rows] = fused.magnitude[rows] / np.sqrt(np.maximum(packed.squares[rows] + added_squares, 1e-30))
    return factors


def _multiply(processor: _kernels.Processor, packed: PackedMatrix, x: np.ndarray) -> np.ndarray:
    """Returns x @ W.T for a packed matrix W, without its bias."""
    out = np.empty((len(x), packed.rows), np.float32)
    matrix = replace(packed, bias=None).bind()
    _kernels.run(processor, (("linear", matrix, (), len(x), np.ascontiguousarray(x), out, None, 0, 0, False),))
    return out
