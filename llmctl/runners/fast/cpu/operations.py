"""The decoder's operations for one step, as calls to the C kernels.

Like a GPU's, the calls are queued: an array that they return is filled only by `run`. Python between two calls would
find the CPU's caches emptied by the weights, and have to win back the GIL, while the other threads stood idle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Activation, Attention, DeltaNet, Experts, Mlp, Norm, Parameter, Projection, Table
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners.base import Work
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.batch import StepLayout
from llmctl.runners.fast.cpu.kv_cache import Pages
from llmctl.runners.fast.cpu.routing import route, sigmoid
from llmctl.runners.fast.cpu.states import CpuStates
from llmctl.runners.fast.cpu.weights import Variant, Weights
from llmctl.runners.sampler import needed_rows

T = TypeVar("T")
Spans = list[tuple[int, int, Variant]]  # Runs of rows, each with its adapter.

ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2}  # As csrc/kernels.h numbers them.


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
    """The decoder's `Operations` for one step on a CPU. Each queues kernel calls, which `run` carries out."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        processor: _kernels.Processor,
        pages: Pages,
        states: CpuStates | None,
        works: Sequence[Work],
        variants: list[Variant],
    ) -> None:
        self._weights = weights
        self._processor = processor
        self._states = states
        self._layout = StepLayout(architecture, works, pages, states)
        self._calls: list[_kernels.Call] = []
        self._spares: dict[int, list[np.ndarray]] = defaultdict(list)  # Arrays of dropped Buffers, by width.
        self._undoable: list[tuple[DeltaNet, Buffer, Buffer]] = []  # Inputs to copy for undoing, once they are filled.
        needed = set(needed_rows(works))
        self._wanted_places = [place for place, row in enumerate(self._layout.rows) if row in needed]
        self.wanted = [self._layout.rows[place] for place in self._wanted_places]
        self.assign_variants([variants[i] for i, _ in self._layout.rows])

    def assign_variants(self, variants: list[Variant]) -> None:
        """Sets the adapter of each row in the arrays to come."""
        self._variants = variants
        self._spares.clear()
        self._spans = _runs(variants)

    def embed(self, table: Table) -> Buffer:
        tokens = self._layout.tokens
        if table.name == EMBEDDING:
            rows = np.concatenate([variant.embed(tokens[begin:end]) for begin, end, variant in self._spans])
        else:
            rows = self._weights.tables[table.name](tokens).astype(np.float32)
        if table.scale != 1:
            rows *= np.float32(table.scale)
        if table.name == EMBEDDING:
            for places, run in self._layout.image_runs:
                rows[places] = run.embeddings
        return Buffer(rows)

    def deepstack(self, layer: int, width: int) -> Buffer:
        """Returns the images' features that are added to a layer's output, with zeros for the other tokens."""
        rows = np.zeros((len(self._variants), width), np.float32)
        for places, run in self._layout.image_runs:
            rows[places] = run.deepstack[layer]
        return Buffer(rows)

    def linear(
        self,
        weights: Projection,
        x: Buffer,
        *,
        norm: Norm | None = None,
        gated: Activation | None = None,
        add_to: Buffer | None = None,
    ) -> Buffer:
        if weights.name == HEAD:
            out = Buffer(np.empty((len(x.values), len(self._variants[0].embedding)), np.float32))
        else:
            out = add_to or self._buffer(weights.rows)
        self._queue_linear(weights.name, self._spans, x.values, out.values, norm, gated, adds=add_to is not None)
        return out

    def attention(self, block: Attention, qkv: Buffer) -> Buffer:
        out = self._buffer(block.output.columns)
        layout = self._layout
        if layout.rows:
            layer = self._weights.attentions[block]
            sequences = layout.sequences(block)
            page_offset = layout.pages.offsets[block.kv_layer]
            rope, scales = layout.rotation(block)
            self._calls.append(("attention", layer, sequences, page_offset, rope, scales, qkv.values, out.values))
        return out

    def delta_net(self, block: DeltaNet, qkvz: Buffer, gates: Buffer) -> Buffer:
        assert self._states
        out = self._buffer(block.output.columns)
        for segments in self._layout.rounds:
            self._calls.append(self._states.call(block, segments, qkvz.values, gates.values, out.values))
        if self._layout.undos:
            self._undoable.append((block, qkvz, gates))
        return out

    def experts(self, block: Experts, x: Buffer, norm: Norm) -> Buffer:
        """Adds the experts' result to x.

        Which calls to queue depends on the router's result, so this runs the queue twice: up to the router, and then
        the experts.
        """
        if not self._variants:
            return x
        scores = self.linear(block.router, x, norm=norm)
        self.run()
        chosen, shares = route(block, scores.values)
        # Each (token, expert) pair becomes a row of `inputs`. They lie by expert, and so within each by adapter.
        order = np.argsort(chosen, axis=None, kind="stable")
        rows = order // block.chosen
        inputs = x.values[rows]
        variants = [self._variants[row] for row in rows]
        outputs = np.empty_like(inputs)
        for begin, end, expert in _runs(chosen.ravel()[order].tolist()):
            spans = _runs(variants[begin:end])
            self._queue_mlp(block.routed[expert], spans, inputs[begin:end], outputs[begin:end], norm)
        shared = gate = None
        if block.shared and block.shared_gate:
            shared = self._buffer(x.values.shape[1])
            gate = self.linear(block.shared_gate, x, norm=norm)
            self._queue_mlp(block.shared, self._spans, x.values, shared.values, norm)
        self.run()
        # A term at a time, in the router's order, so that a token's sum does not depend on the batch.
        output_places = np.argsort(order).reshape(chosen.shape)  # [tokens, chosen]
        for places, share in zip(output_places.T, shares.T, strict=True):
            x.values += outputs[places] * share[:, None]
        if shared and gate:
            x.values += shared.values * sigmoid(gate.values)
        return x

    def add_norm(self, norm: Norm, x: Buffer, add_to: Buffer, scale: Parameter | float = 1) -> Buffer:
        factor = self._weights.parameters[scale.key].item() if isinstance(scale, Parameter) else scale
        shape = (x.values.size // norm.weight.shape[0], norm.weight.shape[0])
        self._calls.append(("add_norm", *shape, add_to.values, x.values, self._norm_weights(norm), norm.eps, factor))
        return add_to

    def add(self, x: Buffer, add_to: Buffer) -> Buffer:
        """Adds x in numpy, for which the queue has to run first. Only steps that read an image come here."""
        self.run()
        add_to.values += x.values
        return add_to

    def gate(self, activation: Activation, x: Buffer, inputs: Buffer, index: int) -> Buffer:
        runs = inputs.values.shape[1] // x.values.shape[1]
        self._calls.append(("gate", *x.values.shape, x.values, inputs.values, runs, index, ACTIVATIONS[activation]))
        return x

    def cap(self, x: Buffer, limit: float) -> Buffer:
        self._calls.append(("cap", *x.values.shape, x.values, limit))
        return x

    def narrow(self, *arrays: Buffer) -> tuple[Buffer, ...]:
        if len(self._wanted_places) == len(self._variants):
            return arrays
        self.run()
        self.assign_variants([self._variants[place] for place in self._wanted_places])
        self._layout.keep(self.wanted)
        return tuple(Buffer(array.values[self._wanted_places]) for array in arrays)

    def run(self) -> None:
        """Runs the queued calls, which fills every Buffer returned so far."""
        calls = tuple(self._calls)
        self._calls.clear()
        if self._variants:  # The middle of a prompt narrows to no tokens.
            _kernels.run(self._processor, calls)
        for block, qkvz, gates in self._undoable:
            for rows, undo in self._layout.undos:
                undo.inputs[block] = qkvz.values[rows].copy(), gates.values[rows].copy()
        self._undoable.clear()

    def _queue_mlp(self, mlp: Mlp, spans: Spans, x: np.ndarray, out: np.ndarray, norm: Norm) -> None:
        gate_up = np.empty((len(x), mlp.gate_up.rows), np.float32)
        self._queue_linear(mlp.gate_up.name, spans, x, gate_up, norm, None)
        self._queue_linear(mlp.down.name, spans, gate_up, out, None, mlp.activation)

    def _queue_linear(
        self,
        name: str,
        spans: Spans,
        x: np.ndarray,
        out: np.ndarray,
        norm: Norm | None,
        gated: Activation | None,
        *,
        adds: bool = False,
    ) -> None:
        matrix = self._variants[0].head if name == HEAD else self._weights.matrices[name]
        loras = tuple([(begin, end, variant.loras[name]) for begin, end, variant in spans if name in variant.loras])
        norm_weights = self._norm_weights(norm)
        eps = norm.eps if norm else 0
        self._calls.append(("linear", matrix, loras, len(x), x, out, norm_weights, eps, ACTIVATIONS[gated], adds))

    def _norm_weights(self, norm: Norm | None) -> np.ndarray | None:
        return self._weights.parameters[norm.weight.key] if norm else None

    def _buffer(self, width: int) -> Buffer:
        spares = self._spares[width]
        return Buffer(spares.pop() if spares else np.empty((len(self._variants), width), np.float32), spares)


def _runs(values: list[T]) -> list[tuple[int, int, T]]:
    """Returns (begin, end, value) for each run of equal values."""
    runs: list[tuple[int, int, T]] = []
    for value, run in groupby(values):
        begin = runs[-1][1] if runs else 0
        runs.append((begin, begin + len(list(run)), value))
    return runs
