"""What recurrent layers keep of each sequence: one array, which every token changes.

The kernel reads one array and writes another, or the same. So nothing is ever copied: a snapshot is an array that is
not written again, and a fork shares its source's until either takes a step.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import DeltaNet, Recurrent
from llmctl.runners.base import Work
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.kv_cache import new_memory
from llmctl.runners.fast.cpu.tiles import TILE, tile_count

Segment = tuple[int, int, np.ndarray, np.ndarray]  # The first row, the tokens, the state before, and the state after.


@dataclass
class Undo:
    """What is needed to take back part of a step: the state before it, and each block's inputs to run again."""

    start: int
    state: np.ndarray
    inputs: dict[Recurrent, list[np.ndarray]] = field(default_factory=dict)


@dataclass
class _SequenceState:
    length: int
    state: np.ndarray
    owns_state: bool = False  # No snapshot, fork or undo holds `state`, so a step may overwrite it.
    snapshots: dict[int, np.ndarray] = field(default_factory=dict)  # By length.
    undo: Undo | None = None


class CpuStates:
    """The recurrent state of every sequence, with its snapshots."""

    def __init__(
        self, architecture: Architecture, parameters: dict[str, np.ndarray], processor: _kernels.Processor
    ) -> None:
        self._processor = processor
        self._blocks: dict[Recurrent, _kernels.Call] = {}  # How each block's calls begin.
        floats = 0
        for block in architecture.find(Recurrent):
            self._blocks[block] = _bind(block, floats, parameters)
            floats += tile_count(block.state_size + _padding(block)) * TILE
        self.state_bytes = 4 * floats
        self._empty = new_memory(self.state_bytes or 1)
        self._spares: deque[np.ndarray] = deque(maxlen=2)  # New memory takes several times as long to fill.
        self._sequences: dict[int, _SequenceState] = {}

    def extend(self, work: Work, first_row: int) -> tuple[list[Segment], Undo | None]:
        """Advances a sequence by a work's tokens, which start at `first_row` of the step's arrays.

        Returns those tokens in segments that end at the snapshots, and, if the work is undoable, the Undo in which to
        keep their inputs.
        """
        sequence = self._sequences.setdefault(work.seq, _SequenceState(0, self._empty))
        start = sequence.length
        sequence.snapshots = {length: state for length, state in sequence.snapshots.items() if length in work.snapshots}
        sequence.undo = None
        if work.undoable:
            sequence.undo = Undo(start, sequence.state)
            sequence.owns_state = False
        segments = []
        for begin, stop in pairwise([start, *work.stops(start)]):
            before = sequence.state
            if not sequence.owns_state:
                sequence.state = self._new_state()
            is_snapshot = stop in work.snapshots
            if is_snapshot:
                sequence.snapshots[stop] = sequence.state
            sequence.owns_state = not is_snapshot
            segments.append((first_row + begin - start, stop - begin, before, sequence.state))
        sequence.length = start + len(work.tokens)
        return segments, sequence.undo

    def call(self, block: Recurrent, segments: _kernels.Segments, *arrays: np.ndarray) -> _kernels.Call:
        """Returns the kernel call that runs a block over some segments. `arrays` are its inputs, and its output."""
        return *self._blocks[block], segments, *arrays

    def holds(self, seq: int, length: int) -> bool:
        """Returns whether a sequence's state at this length is kept, or can be replayed from the last step's Undo."""
        sequence = self._sequences[seq]
        earliest = sequence.undo.start if sequence.undo else sequence.length
        return length in sequence.snapshots or earliest <= length <= sequence.length

    def fork(self, source: int, seq: int, length: int) -> None:
        """Starts `seq` from the state of `source` at `length`. If both are the same sequence, it is truncated."""
        original = self._sequences[source]
        snapshots = {n: state for n, state in original.snapshots.items() if n <= length}
        if length in snapshots:
            state = snapshots[length]
            owns_state = False
        elif length == original.length:
            state = original.state
            owns_state = original.owns_state and seq == source
            original.owns_state = False
        else:
            assert original.undo and self.holds(source, length)
            replayed_tokens = length - original.undo.start
            state = self._replay(original.undo, replayed_tokens)
            owns_state = replayed_tokens > 0
        self._sequences[seq] = _SequenceState(length, state, owns_state, snapshots)

    @contextmanager
    def restoring(self, seq: int) -> Iterator[None]:
        """Takes back the tokens that a sequence gains in the block. They are written to a state of their own."""
        original = self._sequences[seq]
        self._sequences[seq] = _SequenceState(original.length, original.state)
        try:
            yield
        finally:
            self._sequences[seq] = original

    def free(self, seq: int) -> None:
        self._sequences.pop(seq, None)

    def _replay(self, undo: Undo, tokens: int) -> np.ndarray:
        """Returns the state after a step's first `tokens`.

        That takes one pass over the state, none over the weights.
        """
        if not tokens:
            return undo.state
        state = self._new_state()
        segments = _kernels.segments(self.state_bytes, tokens, ((0, tokens, undo.state, state),))
        calls = []
        for block, inputs in undo.inputs.items():
            unused_output = np.empty((tokens, block.output.columns), np.float32)
            calls.append(self.call(block, segments, *(array[:tokens] for array in inputs), unused_output))
        _kernels.run(self._processor, tuple(calls))
        return state

    def _new_state(self) -> np.ndarray:
        """Returns an array to write a state into. Its memory goes back to the spares once nothing holds it."""
        memory = self._spares.pop() if self._spares else new_memory(self.state_bytes)
        state = memory.view()
        weakref.finalize(state, self._spares.append, memory)
        return state


def _padding(block: Recurrent) -> int:
    """Returns the floats that the kernel adds to a block's state, to make the rows of its matrices whole tiles."""
    return block.value_heads * block.key_size * (-block.value_size % TILE) if isinstance(block, DeltaNet) else 0


def _bind(block: Recurrent, offset: int, parameters: dict[str, np.ndarray]) -> _kernels.Call:
    """Returns the start of a block's kernel calls. `offset` is where its part of a state begins, in floats."""
    by_tap = np.ascontiguousarray(parameters[block.convolution.key][:, 0].T)
    if not isinstance(block, DeltaNet):
        return "short_convolution", offset, *by_tap.shape, by_tap
    sizes = (block.key_heads, block.value_heads, block.key_size, block.value_size, len(by_tap))
    vectors = (parameters[block.decay.key], parameters[block.decay_bias.key], parameters[block.norm.weight.key])
    return "delta_net", _kernels.delta_net(offset, *sizes, by_tap, *vectors, block.norm.eps)
