"""What recurrent layers keep of each sequence: a slot of one preallocated pool.

A step reads one slot and writes another, so that a graph's check may run it twice. A snapshot is thus a slot that is
not given back, and a fork shares its source's.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import DeltaNet
from llmctl.runners.base import Work

_PADDING, _EMPTY = 0, 1  # The slot of the rows that pad a batch, and the one that is never written.
RESERVED = 2


class Segment(NamedTuple):
    tokens: int
    before: int
    after: int


def state_bytes(architecture: Architecture) -> int:
    return 4 * sum(block.state_size for block in architecture.find(DeltaNet))


class States:
    def __init__(self, architecture: Architecture, count: int, device: torch.device) -> None:
        self.count = count
        blocks = architecture.find(DeltaNet)
        self.layers = {block: torch.zeros(count + RESERVED, block.state_size, device=device) for block in blocks}
        self._slots: dict[int, dict[int, int]] = {}  # By sequence and length.

    def extend(self, works: Sequence[Work]) -> list[list[Segment]]:
        """Each work's tokens, cut at its snapshots. A slot that one of them reads is written by none."""
        if not self.layers:
            return [[Segment(len(work.tokens), _PADDING, _PADDING)] for work in works]
        for work in works:
            self._keep_needed(work)
        held = {slot for slots in self._slots.values() for slot in slots.values()}
        free = [slot for slot in range(RESERVED, RESERVED + self.count) if slot not in held]
        cuts = [self._cut(work, free) for work in works]
        for work in works:
            self._keep_needed(work)
        return cuts

    def reusable(self, seq: int, length: int) -> int:
        return max((n for n in self._slots[seq] if n <= length), default=0) if self.layers else length

    def fork(self, source: int, seq: int, length: int) -> None:
        if self.layers:
            self._slots[seq] = {n: slot for n, slot in self._slots[source].items() if n <= length}

    def free(self, seq: int) -> None:
        self._slots.pop(seq, None)

    def _keep_needed(self, work: Work) -> None:
        slots = self._slots.get(work.seq) or {0: _EMPTY}
        self._slots[work.seq] = {n: slot for n, slot in slots.items() if n == max(slots) or n in work.snapshots}

    def _cut(self, work: Work, free: list[int]) -> list[Segment]:
        slots = self._slots[work.seq]
        stops = work.stops(start := max(slots))
        if len(stops) > len(free):
            raise MemoryError
        slots |= {stop: free.pop() for stop in stops}
        return [Segment(stop - begin, slots[begin], slots[stop]) for begin, stop in pairwise([start, *stops])]
