"""What recurrent layers keep of each sequence: slots of one preallocated pool.

A prefill reads one slot and writes another. A decode step updates the pool's first slots in place, one for each row of
its batch, so a state is copied only when its sequence joins the batch or leaves it. A snapshot is a slot that is not
given back, and a fork shares its source's slots until it moves on.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Recurrent
from llmctl.runners.base import Work
from llmctl.runners.budget import state_shapes


class Segment(NamedTuple):
    """A run of a prompt's tokens, with the slots of the states before and after it."""

    tokens: int
    before: int
    after: int


class StatePool:
    """Holds `count` states, and after them the state of an empty sequence, which is never changed."""

    def __init__(self, architecture: Architecture, count: int, device: torch.device) -> None:
        self.count = count
        self._empty_slot = count
        blocks = architecture.find(Recurrent)
        self._layer_numbers = {block: number for number, block in enumerate(blocks)}
        # A model's recurrent layers have one shape, so that a few copies move a state in all of them.
        shapes = state_shapes(blocks[0]) if blocks else ()
        self._tensors = [torch.zeros(len(blocks), count + 1, *shape, device=device) for shape in shapes]
        self._slots: dict[int, dict[int, int]] = {}  # By sequence, and then by its length at that state.

    def view(self, block: Recurrent, first_slot: int, slots: int = 1) -> list[torch.Tensor]:
        """Returns one layer's part of some neighbouring slots, as `state_shapes` lists them."""
        layer = self._layer_numbers[block]
        return [tensor[layer, first_slot : first_slot + slots] for tensor in self._tensors]

    def begin_prefill(self, works: Sequence[Work]) -> list[list[Segment]]:
        """Returns each work's tokens, cut at its snapshots. No segment writes a slot that another work reads."""
        if not self._tensors:
            return [[Segment(len(work.tokens), self._empty_slot, self._empty_slot)] for work in works]
        self._drop_unneeded(works)
        free = self._free_slots()
        segments = [self._cut(work, free) for work in works]
        self._drop_unneeded(works)
        return segments

    def begin_decode(self, works: Sequence[Work], rows: int) -> list[Work]:
        """Moves the works' states into the first slots, and returns the works in the order of those slots.

        `rows` is the size of the padded batch. A padding row reads the slot of its number, and leaves it as it is.
        """
        if not self._tensors:
            return list(works)
        if rows > self.count:
            raise MemoryError
        self._drop_unneeded(works)
        in_place = self._already_in_place(works)
        placed = {work.seq for work in in_place.values()}
        arriving = iter([work for work in works if work.seq not in placed])
        ordered = [in_place.get(row) or next(arriving) for row in range(len(works))]
        self._vacate(set(range(len(works))) - in_place.keys(), len(works))
        for row, work in enumerate(ordered):
            length, slot = self._newest(work.seq)
            if slot != row:
                self._copy(slot, row)
            self._slots[work.seq][length + 1] = row
        self._drop_unneeded(works)
        return ordered

    def reusable(self, seq: int, length: int) -> int:
        """Returns the longest start of a sequence, up to `length` tokens, whose state is kept."""
        if not self._tensors:
            return length
        return max((kept for kept in self._slots[seq] if kept <= length), default=0)

    def fork(self, source: int, seq: int, length: int) -> None:
        if self._tensors:
            self._slots[seq] = {kept: slot for kept, slot in self._slots[source].items() if kept <= length}

    def free(self, seq: int) -> None:
        self._slots.pop(seq, None)

    def _newest(self, seq: int) -> tuple[int, int]:
        """Returns a sequence's length, and the slot of its state at that length."""
        return max(self._slots[seq].items())

    def _users(self) -> Counter[int]:
        """Returns the number of sequences that hold each slot."""
        return Counter(slot for slots in self._slots.values() for slot in slots.values())

    def _free_slots(self) -> list[int]:
        """Returns the free slots in order. Take the last, since decode steps need the first."""
        users = self._users()
        return [slot for slot in range(self.count) if not users[slot]]

    def _drop_unneeded(self, works: Sequence[Work]) -> None:
        """Leaves each work's sequence its newest state and its snapshots. A new sequence gets the empty state."""
        for work in works:
            slots = self._slots.get(work.seq) or {0: self._empty_slot}
            needed = {max(slots), *work.snapshots}
            self._slots[work.seq] = {length: slot for length, slot in slots.items() if length in needed}

    def _cut(self, work: Work, free: list[int]) -> list[Segment]:
        """Returns a work's segments, taking a slot from `free` for the state after each."""
        slots = self._slots[work.seq]
        start = max(slots)
        stops = work.stops(start)
        if len(stops) > len(free):
            raise MemoryError
        slots |= {stop: free.pop() for stop in stops}
        return [Segment(stop - begin, slots[begin], slots[stop]) for begin, stop in pairwise([start, *stops])]

    def _already_in_place(self, works: Sequence[Work]) -> dict[int, Work]:
        """Returns, by slot, the works whose state lies in a row of this batch and may be overwritten there."""
        users = self._users()
        in_place = {}
        for work in works:
            length, slot = self._newest(work.seq)
            is_needed_later = users[slot] > 1 or length in work.snapshots
            if slot < len(works) and not is_needed_later:
                in_place[slot] = work
        return in_place

    def _vacate(self, slots: set[int], batch_size: int) -> None:
        """Moves any states in these slots to free slots past the batch's."""
        occupied = slots & self._users().keys()
        if not occupied:
            return
        free = [slot for slot in self._free_slots() if slot >= batch_size]
        if len(occupied) > len(free):
            raise MemoryError
        moves = {slot: free.pop() for slot in occupied}
        for source, target in moves.items():
            self._copy(source, target)
        for seq, held in self._slots.items():
            self._slots[seq] = {length: moves.get(slot, slot) for length, slot in held.items()}

    def _copy(self, source: int, target: int) -> None:
        for tensor in self._tensors:
            tensor[:, target].copy_(tensor[:, source])
