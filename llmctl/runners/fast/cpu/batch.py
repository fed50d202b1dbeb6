"""A step's tokens as the kernels need them: in which order, at which positions, and with which pages and states."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby, zip_longest

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention
from llmctl.models.rope import Rope
from llmctl.runners.base import ImageRun, Work
from llmctl.runners.fast import _kernels, images
from llmctl.runners.fast.cpu.kv_cache import Pages
from llmctl.runners.fast.cpu.states import CpuStates, Undo
from llmctl.runners.sampler import Row, needed_rows


class StepLayout:
    """The order of a step's tokens in the arrays, with their positions, KV pages and recurrent states."""

    def __init__(
        self, architecture: Architecture, works: Sequence[Work], pages: Pages, states: CpuStates | None
    ) -> None:
        """Makes room for the works in the caches."""
        self._works = works
        self.pages = pages
        # Tokens of one adapter lie together, so that its matrices are read once.
        order = sorted(range(len(works)), key=lambda i: works[i].adapter or "")
        self._starts = [pages.extend(work.seq, len(work.tokens), work.snapshots) for work in works]
        self._has_grids = architecture.has_position_axes and any(work.images for work in works)
        self.keep([(index, position) for index in order for position in range(len(works[index].tokens))])
        needed = set(needed_rows(works))
        self.wanted_places = [place for place, row in enumerate(self.rows) if row in needed]
        self.wanted = [self.rows[place] for place in self.wanted_places]  # The tokens whose logits are read.
        self.tokens: list[int] = []
        self.image_runs: list[tuple[slice, ImageRun]] = []  # Each with its rows in the arrays, before any `keep`.
        for i in order:
            first = len(self.tokens)
            self.image_runs += [(slice(first + run.start, first + run.stop), run) for run in works[i].image_runs]
            self.tokens += images.table_ids(works[i], architecture)
        self.rounds: list[_kernels.Segments] = []  # Round n has the nth segment of every sequence that has so many.
        self.undos: list[tuple[slice, Undo]] = []  # The rows of each undoable work, and where to keep its inputs.
        if states:
            self._extend_states(states, [works[i] for i in order])

    @property
    def shape(self) -> Hashable:
        """All of the layout that decides which kernel calls a step makes, apart from each token's adapter."""
        return len(self.rows), len(self.wanted), len(self.rounds), bool(self.undos), bool(self.image_runs)

    def keep(self, rows: list[Row]) -> None:
        """Records that the arrays hold just these tokens from now on, in this order."""
        self.rows = rows
        self._positions = np.array([self._starts[index] + position for index, position in rows], np.int64)
        self._sequences: dict[tuple[int, bool], _kernels.Sequences] = {}
        self._rotations: dict[tuple[Rope, float], tuple[np.ndarray, np.ndarray]] = {}

    def sequences(self, block: Attention) -> _kernels.Sequences:
        """Returns each run of consecutive tokens with the pages that it sees in a layer."""
        key = (block.window, block.images_see_ahead)
        if key not in self._sequences:
            self._sequences[key] = self._bind_sequences(*key)
        return self._sequences[key]

    def _bind_sequences(self, window: int, images_see_ahead: bool) -> _kernels.Sequences:
        def run_of(place: int) -> tuple[int, int, int | None]:
            """Returns what the tokens of one run share. An image whose tokens see ahead is a run of its own."""
            i, position = self.rows[place]
            image_runs = self._works[i].image_runs if images_see_ahead else ()
            image_start = next((run.start for run in image_runs if run.start <= position < run.stop), None)
            return i, position - place, image_start

        extents = []
        table = []
        for (i, _, image_start), run in groupby(range(len(self.rows)), run_of):
            places = list(run)
            start = int(self._positions[places[0]])
            extents.append((start, len(places), image_start is not None))
            table += self.pages.table(self._works[i].seq, window, start, start + len(places))
        layout = (self.pages.float_type, self.pages.page_bytes[window], window)
        return _kernels.sequences(*layout, tuple(extents), tuple(table))

    def rotation(self, block: Attention) -> tuple[np.ndarray, np.ndarray]:
        """Returns each token's row of the RoPE table, and the factor that its queries are multiplied by."""
        key = (block.rope, block.scale)
        if key not in self._rotations:
            is_long = np.array([self._works[i].is_long for i, _ in self.rows])
            scales = block.rope.query_scales(self._positions) * np.float32(block.scale)
            self._rotations[key] = block.rope.table(self._rope_positions(), is_long), scales
        return self._rotations[key]

    def _rope_positions(self) -> np.ndarray:
        """Returns the tokens' positions as `Rope.table` takes them: on three axes, if any image has a grid."""
        if not self._has_grids:
            return self._positions
        by_work = [
            images.grid_positions(work.images, start, start + len(work.tokens))
            for work, start in zip(self._works, self._starts, strict=True)
        ]
        return np.stack([by_work[i][:, position] for i, position in self.rows], axis=1)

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
