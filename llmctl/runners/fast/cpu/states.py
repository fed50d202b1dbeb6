"""What recurrent layers keep of each sequence: one array, which every token changes.

The kernel reads one array and writes another, or the same. So nothing is ever copied: a snapshot is an array that is
not written again, and a fork shares its source's until either takes a step.
"""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import DeltaNet
from llmctl.runners.base import Work
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.kv_cache import new_memory
from llmctl.runners.fast.cpu.tiles import TILE

Segment = tuple[int, int, np.ndarray, np.ndarray]  # The first row, the tokens, the state before, and the state after.


@dataclass
class Undo:
    """The way back into a step: the state before it, and what its tokens gave each block, to be run again."""

    start: int
    state: np.ndarray
    inputs: dict[DeltaNet, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)


@dataclass
class _Sequence:
    length: int
    state: np.ndarray
    owns_state: bool = False  # Nothing else needs it as it is.
    snapshots: dict[int, np.ndarray] = field(default_factory=dict)  # By length.
    undo: Undo | None = None


class States:
    def __init__(
        self, architecture: Architecture, parameters: dict[str, np.ndarray], processor: _kernels.Processor
    ) -> None:
        self._processor = processor
        self._blocks: dict[DeltaNet, _kernels.DeltaNet] = {}
        floats = 0
        for block in architecture.find(DeltaNet):
            self._blocks[block] = _bind(block, floats, parameters)
            padding = block.value_heads * block.key_size * (-block.value_size % TILE)
            floats += -(-(block.state_size + padding) // TILE) * TILE
        self.state_bytes = 4 * floats
        self._empty = new_memory(self.state_bytes or 1)
        self._spares: deque[np.ndarray] = deque(maxlen=2)  # New memory takes several times as long to fill.
        self._sequences: dict[int, _Sequence] = {}

    def extend(self, work: Work, first_row: int) -> tuple[list[Segment], Undo | None]:
        """The work's tokens, cut at its snapshots; and, if it is undoable, where to keep their inputs."""
        held = self._sequences.setdefault(work.seq, _Sequence(0, self._empty))
        start, end = held.length, held.length + len(work.tokens)
        held.snapshots = {length: state for length, state in held.snapshots.items() if length in work.snapshots}
        held.undo = Undo(start, held.state) if work.undoable else None
        held.owns_state &= not work.undoable
        segments = []
        for begin, stop in pairwise([start, *work.stops(start)]):
            before, held.state = held.state, held.state if held.owns_state else self._new_state()
            held.owns_state = stop not in work.snapshots
            if not held.owns_state:
                held.snapshots[stop] = held.state
            segments.append((first_row + begin - start, stop - begin, before, held.state))
        held.length = end
        return segments, held.undo

    def call(
        self, block: DeltaNet, segments: _kernels.Segments, qkvz: np.ndarray, gates: np.ndarray, out: np.ndarray
    ) -> _kernels.Call:
        return "delta_net", self._blocks[block], segments, qkvz, gates, out

    def holds(self, seq: int, length: int) -> bool:
        """Whether a sequence could go on from this length."""
        held = self._sequences[seq]
        return length in held.snapshots or (held.undo.start if held.undo else held.length) <= length <= held.length

    def fork(self, source: int, seq: int, length: int) -> None:
        """`seq` may be `source`, which truncates it."""
        held = self._sequences[source]
        snapshots = {n: state for n, state in held.snapshots.items() if n <= length}
        if length in snapshots:
            state, owns_state = snapshots[length], False
        elif length == held.length:
            state, owns_state = held.state, held.owns_state and seq == source
            held.owns_state = False
        else:
            assert held.undo and self.holds(source, length)
            state, owns_state = self._replay(held.undo, length - held.undo.start), length > held.undo.start
        self._sequences[seq] = _Sequence(length, state, owns_state, snapshots)

    def free(self, seq: int) -> None:
        self._sequences.pop(seq, None)

    def _replay(self, undo: Undo, tokens: int) -> np.ndarray:
        """One pass over the state, and none over the weights."""
        if not tokens:
            return undo.state
        state = self._new_state()
        segments = _kernels.segments(self.state_bytes, tokens, ((0, tokens, undo.state, state),))
        calls = (
            self.call(block, segments, qkvz[:tokens], gates[:tokens], np.empty((tokens, block.output.columns), "f4"))
            for block, (qkvz, gates) in undo.inputs.items()
        )
        _kernels.run(self._processor, tuple(calls))
        return state

    def _new_state(self) -> np.ndarray:
        memory = self._spares.pop() if self._spares else new_memory(self.state_bytes)
        state = memory.view()
        weakref.finalize(state, self._spares.append, memory)
        return state


def _bind(block: DeltaNet, offset: int, parameters: dict[str, np.ndarray]) -> _kernels.DeltaNet:
    by_tap = np.ascontiguousarray(parameters[block.convolution.key][:, 0].T)
    sizes = (block.key_heads, block.value_heads, block.key_size, block.value_size, len(by_tap))
    vectors = (parameters[block.decay.key], parameters[block.decay_bias.key], parameters[block.norm.weight.key])
    return _kernels.delta_net(offset, *sizes, by_tap, *vectors, block.norm.eps)
