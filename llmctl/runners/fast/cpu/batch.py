"""A step's tokens as the kernels need them: in which order, at which positions, and with which pages and states."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, zip_longest

import numpy as np

from llmctl.models.blocks import Attention
from llmctl.models.rope import Rope
from llmctl.runners.base import Work
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.kv_cache import Pages
from llmctl.runners.fast.cpu.states import CpuStates, Undo
from llmctl.runners.sampler import Row


class StepLayout:
    """The order of a step's tokens in the arrays, with their positions, KV pages and recurrent states."""

    def __init__(self, works: Sequence[Work], pages: Pages, states: CpuStates | None) -> None:
        """Makes room for the works in the caches."""
        self._works = works
        self.pages = pages
        # Tokens of one adapter lie together, so that its matrices are read once.
        order = sorted(range(len(works)), key=lambda i: works[i].adapter or "")
        self._starts = [pages.extend(work.seq, len(work.tokens), work.snapshots) for work in works]
        self.keep([(index, position) for index in order for position in range(len(works[index].tokens))])
        self.tokens = [token for i in order for token in works[i].tokens]
        self.rounds: list[_kernels.Segments] = []  # Round n has the nth segment of every sequence that has so many.
        self.undos: list[tuple[slice, Undo]] = []  # The rows of each undoable work, and where to keep its inputs.
        if states:
            self._extend_states(states, [works[i] for i in order])

    def keep(self, rows: list[Row]) -> None:
        """Records that the arrays hold just these tokens from now on, in this order."""
        self.rows = rows
        self._positions = np.array([self._starts[index] + position for index, position in rows], np.int64)
        self._sequences: dict[int, _kernels.Sequences] = {}
        self._rotations: dict[tuple[Rope, float], tuple[np.ndarray, np.ndarray]] = {}

    def sequences(self, window: int) -> _kernels.Sequences:
        """Returns each run of consecutive tokens with the pages that it sees, for the layers that have this window."""
        if window not in self._sequences:
            extents = []
            table = []
            # An item is (place in the arrays, (work, position)). Within a run, position - place stays the same.
            for (i, _), run in groupby(enumerate(self.rows), key=lambda item: (item[1][0], item[1][1] - item[0])):
                places = [place for place, _ in run]
                start = int(self._positions[places[0]])
                extents.append((start, len(places)))
                table += self.pages.table(self._works[i].seq, window, start, start + len(places))
            layout = (self.pages.float_type, self.pages.page_bytes[window], window)
            self._sequences[window] = _kernels.sequences(*layout, tuple(extents), tuple(table))
        return self._sequences[window]

    def rotation(self, block: Attention) -> tuple[np.ndarray, np.ndarray]:
        """Returns each token's row of the RoPE table, and the factor that its queries are multiplied by."""
        key = (block.rope, block.scale)
        if key not in self._rotations:
            is_long = np.array([self._works[i].is_long for i, _ in self.rows])
            scales = block.rope.query_scales(self._positions) * np.float32(block.scale)
            self._rotations[key] = block.rope.table(self._positions, is_long), scales
        return self._rotations[key]

    def _extend_states(self, states: CpuStates, works: list[Work]) -> None:
        """Advances each work's recurrent state, and fills in `rounds` and `undos`."""
        row = 0
        segments_by_work = []
        for work in works:
            segments, undo = states.extend(work, row)
            segments_by_work.append(segments)
            if undo:
                self.undos.append((slice(row, row + len(work.tokens)), undo))
            row += len(work.tokens)
        for nth_segments in zip_longest(*segments_by_work):
            present = tuple(filter(None, nth_segments))
            self.rounds.append(_kernels.segments(states.state_bytes, row, present))
