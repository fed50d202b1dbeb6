"""The decoder's operations for one step, as calls to the C kernels.

Like a GPU's, the calls are queued: an array that they return is filled only by `run`. Python between two calls would
find the CPU's caches emptied by the weights, and have to win back the GIL, while the other threads stood idle.
As with a CUDA graph, a step's calls can also be recorded, and replayed for later steps of the same shape.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from llmctl.models.blocks import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Mlp,
    Norm,
    Parameter,
    Projection,
    Recurrent,
    ShortConvolution,
    Table,
)
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.batch import StepLayout
from llmctl.runners.fast.cpu.routing import route, sigmoid
from llmctl.runners.fast.cpu.states import CpuStates
from llmctl.runners.fast.cpu.tiles import ACTIVATIONS
from llmctl.runners.fast.cpu.weights import Variant, Weights

T = TypeVar("T")
Spans = list[tuple[int, int, Variant]]  # Runs of rows, each with its adapter.
if TYPE_CHECKING:  # A call that depends on a step's positions and caches is made from its layout when it runs.
    Queued = _kernels.Call | _kernels.CheckedCall | Callable[[StepLayout], _kernels.Call]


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
        weights: Weights,
        processor: _kernels.Processor,
        states: CpuStates | None,
        layout: StepLayout,
        variants: list[Variant],
    ) -> None:
        """`variants` has the adapter of each row in the arrays to come."""
        self._weights = weights
        self._processor = processor
        self._states = states
        self._layout = layout
        self._calls: list[Queued] = []
        self._spares: dict[int, list[np.ndarray]] = defaultdict(list)  # Arrays of dropped Buffers, by width.
        self._embedded: list[tuple[Table, np.ndarray]] = []  # The arrays that `embed` has filled.
        self._undoable: list[tuple[Recurrent, tuple[Buffer, ...]]] = []  # Inputs to copy for undoing, once filled.
        self.has_run = False
        self._assign_variants(variants)

    def _assign_variants(self, variants: list[Variant]) -> None:
        self._variants = variants
        self._spares.clear()
        self._spans = _runs(variants)

    def embed(self, table: Table) -> Buffer:
        rows = self._look_up(table)
        self._embedded.append((table, rows))
        return Buffer(rows)

    def _look_up(self, table: Table) -> np.ndarray:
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
        return rows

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
        layer = self._weights.attentions[block]
        page_offset = self._layout.pages.offsets[block.kv_layer]
        arrays = (qkv.values, out.values)

        def call(layout: StepLayout) -> _kernels.Call:
            return "attention", layer, layout.sequences(block), page_offset, *layout.rotation(block), *arrays

        if self._layout.rows:
            self._calls.append(call)
        return out

    def delta_net(self, block: DeltaNet, qkvz: Buffer, gates: Buffer) -> Buffer:
        return self._recur(block, qkvz, gates)

    def short_convolution(self, block: ShortConvolution, bcx: Buffer) -> Buffer:
        return self._recur(block, bcx)

    def _recur(self, block: Recurrent, *inputs: Buffer) -> Buffer:
        """Queues a recurrent block's call for each round of segments."""
        states = self._states
        assert states
        out = self._buffer(block.output.columns)
        arrays = [buffer.values for buffer in (*inputs, out)]

        def call(number: int, layout: StepLayout) -> _kernels.Call:
            return states.call(block, layout.rounds[number], *arrays)

        self._calls += [partial(call, number) for number in range(len(self._layout.rounds))]
        if self._layout.undos:
            self._undoable.append((block, inputs))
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
        places = self._layout.wanted_places
        if len(places) == len(self._variants):
            return arrays
        self.run()
        self._assign_variants([self._variants[place] for place in places])
        self._layout.keep(self._layout.wanted)
        return tuple(Buffer(array.values[places]) for array in arrays)

    def run(self) -> None:
        """Runs the queued calls, which fills every Buffer returned so far, and empties the queue."""
        self._run_queue()
        self._calls.clear()
        self._undoable.clear()
        self.has_run = True

    def record(self) -> None:
        """Runs the queued calls, and keeps them for `replay`. They must be all of a step's: none `has_run`."""
        self._calls = [_kernels.checked(call) if isinstance(call, tuple) else call for call in self._calls]
        self._run_queue()
        del self._layout  # Or its sequences' pages could not be freed.

    def replay(self, layout: StepLayout) -> None:
        """Runs the recorded calls for another step of the same `shape`, which fills the same Buffers again."""
        self._layout = layout
        for table, rows in self._embedded:
            rows[:] = self._look_up(table)
        self._run_queue()
        del self._layout

    def _run_queue(self) -> None:
        layout = self._layout
        if self._variants:  # The middle of a prompt narrows to no tokens.
            _kernels.run(self._processor, tuple([call(layout) if callable(call) else call for call in self._calls]))
        for block, inputs in self._undoable:
            for rows, undo in layout.undos:
                undo.inputs[block] = [buffer.values[rows].copy() for buffer in inputs]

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
