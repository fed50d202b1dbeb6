"""The decoder's operations for one step, as calls to the C kernels.

Like a GPU's, the calls are queued: an array that they return is filled only by `run`. Python between two calls would
find the CPU's caches emptied by the weights, and have to win back the GIL, while the other threads stood idle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Activation, Attention, Norm, Projection, Table
from llmctl.models.names import HEAD
from llmctl.runners.base import Work
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.kv_cache import Pages
from llmctl.runners.fast.cpu.weights import Variant, Weights
from llmctl.runners.sampler import needed_rows


class Buffer:
    """An operation's result. Its memory goes to a later result once the decoder has dropped it, and no sooner."""

    __slots__ = ("_spares", "values")

    def __init__(self, values: np.ndarray, spares: list[np.ndarray] | None = None) -> None:
        self.values = values
        self._spares = spares

    def __del__(self) -> None:
        if self._spares is not None:
            self._spares.append(self.values)


class CpuOperations:
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        processor: _kernels.Processor,
        pages: Pages,
        works: Sequence[Work],
        variants: list[Variant],
    ) -> None:
        self._architecture = architecture
        self._weights = weights
        self._processor = processor
        self._calls: list[_kernels.LinearCall | _kernels.AttentionCall] = []
        self._spares: dict[int, list[np.ndarray]] = defaultdict(list)  # By width.
        # Tokens of one adapter lie together, so that its matrices are read once.
        order = sorted(range(len(works)), key=lambda i: works[i].adapter or "")
        places = {row: n for n, row in enumerate((i, t) for i in order for t in range(len(works[i].tokens)))}
        self.wanted = sorted(set(needed_rows(works)), key=places.__getitem__)
        self._kept = [places[row] for row in self.wanted]
        self._tokens = [token for i in order for token in works[i].tokens]
        self._batch = self._extend(pages, [works[i] for i in order])
        self.assign([variants[i] for i, _ in places])

    def assign(self, variants: list[Variant]) -> None:
        """Give each row of the arrays to come its adapter."""
        self._variants = variants
        self._spares.clear()
        self._spans: list[tuple[int, int, Variant]] = []
        for variant, run in groupby(variants):
            begin = self._spans[-1][1] if self._spans else 0
            self._spans.append((begin, begin + len(list(run)), variant))

    def embed(self, table: Table) -> Buffer:
        return Buffer(np.concatenate([variant.embed(self._tokens[begin:end]) for begin, end, variant in self._spans]))

    def linear(
        self,
        weights: Projection,
        x: Buffer,
        *,
        norm: Norm | None = None,
        gated: Activation | None = None,
        add_to: Buffer | None = None,
    ) -> Buffer:
        name, tokens = weights.name, len(x.values)
        if name == HEAD:
            matrix = self._variants[0].head
            out = Buffer(np.empty((tokens, len(self._variants[0].embedding)), np.float32))
        else:
            matrix = self._weights.matrices[name]
            out = add_to or self._buffer(weights.rows)
        if tokens:
            spans = tuple([(begin, end, v.loras[name]) for begin, end, v in self._spans if name in v.loras])
            scales, eps = (self._weights.parameters[norm.weight.key], norm.eps) if norm else (None, 0)
            self._calls.append(
                (matrix, spans, tokens, x.values, out.values, scales, eps, bool(gated), add_to is not None)
            )
        return out

    def attention(self, block: Attention, qkv: Buffer) -> Buffer:
        out, eps = self._buffer(block.output.columns), block.query_norm.eps if block.query_norm else 0
        q_norm, k_norm = (
            self._weights.parameters[n.weight.key] if n else None for n in (block.query_norm, block.key_norm)
        )
        self._calls.append((self._batch, block.kv_layer, block.window, qkv.values, out.values, q_norm, k_norm, eps))
        return out

    def narrow(self, *arrays: Buffer) -> tuple[Buffer, ...]:
        if len(self._kept) == len(self._variants):
            return arrays
        self.run()
        self.assign([self._variants[place] for place in self._kept])
        return tuple(Buffer(array.values[self._kept]) for array in arrays)

    def run(self) -> None:
        calls, self._calls = tuple(self._calls), []
        _kernels.run(self._processor, calls)

    def _buffer(self, width: int) -> Buffer:
        spares = self._spares[width]
        return Buffer(spares.pop() if spares else np.empty((len(self._variants), width), np.float32), spares)

    def _extend(self, pages: Pages, works: list[Work]) -> _kernels.Batch:
        shape = self._architecture.find(Attention)[0]
        grown = [(*pages.extend(work.seq, len(work.tokens)), len(work.tokens)) for work in works]
        rope = shape.rope.table(np.concatenate([np.arange(start, start + count) for start, _, count in grown]))
        extents = tuple((start, count) for start, _, count in grown)
        table = tuple(page for _, held, _ in grown for page in held)
        sizes = (len(self._architecture.layers), shape.heads, shape.kv_heads, shape.head_size)
        return _kernels.batch(pages.float_type, *sizes, extents, table, rope)
