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
from llmctl.runners.fast.cpu.states import States, Undo
from llmctl.runners.sampler import Row


class Batch:
    def __init__(self, works: Sequence[Work], pages: Pages, states: States | None) -> None:
        """Makes room for the works in the caches."""
        self._works, self.pages = works, pages
        # Tokens of one adapter lie together, so that its matrices are read once.
        order = sorted(range(len(works)), key=lambda i: works[i].adapter or "")
        self._starts = [pages.extend(work.seq, len(work.tokens), work.snapshots) for work in works]
        self.keep([(i, t) for i in order for t in range(len(works[i].tokens))])
        self.tokens = [token for i in order for token in works[i].tokens]
        self.rounds: list[_kernels.Segments] = []  # Each has the next segment of every sequence that has one more.
        self.undos: list[tuple[slice, Undo]] = []
        if states:
            self._extend(states, [works[i] for i in order])

    def keep(self, rows: list[Row]) -> None:
        """From now on, the arrays hold these tokens."""
        self.rows = rows
        self._positions = np.array([self._starts[i] + t for i, t in rows], np.int64)
        self._sequences: dict[int, _kernels.Sequences] = {}
        self._rotations: dict[tuple[Rope, float], tuple[np.ndarray, np.ndarray]] = {}

    def sequences(self, window: int) -> _kernels.Sequences:
        """Each run of tokens that follow each other, with the pages that it sees."""
        if window not in self._sequences:
            extents, table = [], []
            for (i, _), run in groupby(enumerate(self.rows), key=lambda item: (item[1][0], item[1][1] - item[0])):
                places = [place for place, _ in run]
                start = int(self._positions[places[0]])
                extents.append((start, len(places)))
                table += self.pages.table(self._works[i].seq, window, start, start + len(places))
            layout = (self.pages.float_type, self.pages.page_bytes[window], window)
            self._sequences[window] = _kernels.sequences(*layout, tuple(extents), tuple(table))
        return self._sequences[window]

    def rotation(self, block: Attention) -> tuple[np.ndarray, np.ndarray]:
        """Each token's row of the RoPE table, and what its queries are multiplied by."""
        if (key := (block.rope, block.scale)) not in self._rotations:
            is_long = np.array([self._works[i].is_long for i, _ in self.rows])
            scales = block.rope.query_scales(self._positions) * np.float32(block.scale)
            self._rotations[key] = block.rope.table(self._positions, is_long), scales
        return self._rotations[key]

    def _extend(self, states: States, works: list[Work]) -> None:
        first, cuts = 0, []
        for work in works:
            segments, undo = states.extend(work, first)
            cuts.append(segments)
            if undo:
                self.undos.append((slice(first, first + len(work.tokens)), undo))
            first += len(work.tokens)
        self.rounds = [_kernels.segments(states.state_bytes, first, tuple(filter(None, r))) for r in zip_longest(*cuts)]
