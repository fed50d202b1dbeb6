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
from llmctl.runners.fast.cpu.pack_file import Entry, Rows
from llmctl.runners.fast.cpu.tiles import F16, F32, TILE, Packed, interleave, narrow, padded
from llmctl.runners.fast.updates import Fused, Updates, fuse


@dataclass(frozen=True, eq=False)
class Variant:
    """What differs between adapters. The bare base is one with no updates."""

    embedding: np.ndarray | Rows
    head: _kernels.Matrix
    loras: dict[str, _kernels.Lora] = field(default_factory=dict)  # By projection.
    embedding_lora: tuple[np.ndarray, np.ndarray] | None = None  # [r, vocabulary] and [hidden, r].

    def embed(self, tokens: list[int]) -> np.ndarray:
        rows = self.embedding[tokens].astype(np.float32)
        if self.embedding_lora:
            # Term by term, since a matrix product may round differently for another number of tokens.
            for down, up in zip(self.embedding_lora[0][:, tokens], self.embedding_lora[1].T, strict=True):
                rows += down[:, None] * up
        return rows


class Weights:
    def __init__(self, architecture: Architecture, entries: dict[str, Entry], precision: Precision) -> None:
        self._architecture = architecture
        self._precision = precision
        self._packed = {p.name: Packed(**entries[p.name]) for p in (architecture.head, *architecture.projections)}
        self.matrices = {name: packed.bind() for name, packed in self._packed.items()}
        self.parameters: dict[str, np.ndarray] = {p.key: entries[p.key]["values"] for p in architecture.find(Parameter)}
        self.attentions = {block: self._bind_attention(block) for block in architecture.find(Attention)}
        self.tables: dict[str, Lookup] = {}  # All but the embedding.
        self.base = Variant(entries[EMBEDDING]["values"], self.matrices[HEAD])

    def adapt(self, updates: Updates, processor: _kernels.Processor) -> Variant:
        packed, variant = dict(self._packed), self.base
        if updates.embedding:
            variant = replace(variant, embedding=updates.embedding.read())
        if updates.head:
            packed[HEAD] = pack_head(updates.head.read(), self._precision)
            variant = replace(variant, head=packed[HEAD].bind())
        if EMBEDDING in updates.low_rank:
            variant = replace(variant, embedding_lora=updates.low_rank[EMBEDDING].factors())
        head = replace(self._architecture.head, modules={HEAD: packed[HEAD].rows})
        loras = {
            projection.name: self._bind(fuse(projection, updates.low_rank), packed[projection.name], processor)
            for projection in (head, *self._architecture.projections)
            if projection.modules.keys() & updates.low_rank.keys()
        }
        return replace(variant, loras=loras)

    def _bind_attention(self, block: Attention) -> _kernels.Attention:
        sizes = (block.heads, block.kv_heads, block.head_size, block.rope.size, len(block.projected))
        queries, keys = (self.parameters[n.weight.key] if n else None for n in (block.query_norm, block.key_norm))
        eps = block.query_norm.eps if block.query_norm else 0
        return _kernels.attention(*sizes, block.gated, block.normalises_values, queries, keys, eps)

    def _bind(self, fused: Fused, packed: Packed, processor: _kernels.Processor) -> _kernels.Lora:
        magnitude = _dora_factors(fused, packed, processor) if fused.has_dora else None
        bias = padded(fused.bias) + (0 if packed.bias is None else packed.bias) if fused.bias.any() else None
        exact = self._precision.dtype == "fp32"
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
    """Each of `ups` gives its rows of the output, and reads the next rows of `down`."""
    tiles, first = -(-rows // TILE), 0
    starts, ends = np.full(tiles, len(down), np.int32), np.zeros(tiles, np.int32)
    for where, up in ups:
        touched = slice(where.start // TILE, -(-where.stop // TILE))
        starts[touched], ends[touched] = np.minimum(starts[touched], first), first + up.shape[1]
        first += up.shape[1]
    rank = int((ends - starts).max())
    starts = np.where(ends > 0, np.minimum(starts, len(down) - rank), -1).astype(np.int32)
    banded, first = np.zeros((tiles * TILE, rank), np.float32), 0
    for where, up in ups:
        own = starts[where.start // TILE : -(-where.stop // TILE)]
        # A tile that it shares with another module may start at another row of `down`.
        cuts = [where.start, *(where.start // TILE + 1 + np.flatnonzero(np.diff(own))) * TILE, where.stop]
        for begin, end in pairwise(cuts):
            column = first - starts[begin // TILE]
            banded[begin:end, column : column + up.shape[1]] = up[begin - where.start : end - where.start]
        first += up.shape[1]
    (down_tiles, down_scale), (up_tiles, up_scale) = (_tiled(processor, each, exact) for each in (down, banded))
    scales = padded(np.full(len(down), down_scale * up_scale, np.float32))
    shape = (rows, down.shape[1], len(down), rank)
    return _kernels.lora(F32 if exact else F16, *shape, down_tiles, scales, up_tiles, starts, magnitude, bias)


def _tiled(processor: _kernels.Processor, values: np.ndarray, exact: bool) -> tuple[np.ndarray, float]:
    """Scaled by a power of two into the middle of fp16's range, where it keeps more digits than bf16."""
    scale = 2.0 ** (int(np.frexp(max(values.max(), -values.min(), 1e-20))[1]) - 10)
    return interleave(values * np.float32(1 / scale)) if exact else narrow(values, 1 / scale, processor), scale


def _dora_factors(fused: Fused, packed: Packed, processor: _kernels.Processor) -> np.ndarray:
    """magnitude / |W + BA| for each row, from |W|² + 2 W·BA + |BA|², so that W is never unpacked."""
    result, first = np.ones_like(packed.squares), 0
    for rows, up in fused.ups:
        down, first = fused.down[first : first + up.shape[1]], first + up.shape[1]
        added = up * (2 * _multiply(processor, packed, down).T[rows] + up @ (down @ down.T))
        result[rows] = fused.magnitude[rows] / np.sqrt(np.maximum(packed.squares[rows] + added.sum(-1), 1e-30))
    return result


def _multiply(processor: _kernels.Processor, packed: Packed, x: np.ndarray) -> np.ndarray:
    out = np.empty((len(x), packed.rows), np.float32)
    matrix = replace(packed, bias=None).bind()
    _kernels.run(processor, (("linear", matrix, (), len(x), np.ascontiguousarray(x), out, None, 0, 0, False),))
    return out
