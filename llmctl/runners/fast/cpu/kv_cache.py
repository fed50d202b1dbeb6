"""The KV cache: pages of 64 tokens for each sequence. Full pages never change, so sequences can share them.

Layers with the same window share pages. A page goes back once no later token can see it, unless a snapshot needs it.
"""

import mmap
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention
from llmctl.runners.fast.cpu.tiles import F32, TILE

PAGE = 64


@dataclass
class _Sequence:
    length: int = 0
    pages: dict[int, dict[int, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))  # By window and number.
    snapshots: Collection[int] = ()
    shared: int = 0  # Other sequences may hold this many of the first pages.


class Pages:
    def __init__(self, architecture: Architecture, float_type: int) -> None:
        self.float_type = float_type
        self.page_bytes: dict[int, int] = {}  # By window; 0 is none.
        self.offsets: dict[int, int] = {}  # Of each layer within its page.
        for block in architecture.find(Attention):
            if block.kv_layer not in self.offsets:
                width = -(-block.head_size // TILE) * TILE * (4 if float_type == F32 else 2)
                self.offsets[block.kv_layer] = self.page_bytes.get(block.window, 0)
                self.page_bytes[block.window] = self.offsets[block.kv_layer] + PAGE * block.kv_heads * 2 * width
        self.token_bytes = sum(self.page_bytes.values()) // PAGE
        self._sequences: dict[int, _Sequence] = {}

    def most_bytes(self, length: int, snapshots: int, step_tokens: int) -> int:
        """What a sequence can come to hold, but for the rest of its last page."""
        return sum(
            size * min(length, (window + 2 * PAGE) * (1 + snapshots) + step_tokens if window else length) // PAGE
            for window, size in self.page_bytes.items()
        )

    def extend(self, seq: int, tokens: int, snapshots: Collection[int]) -> int:
        """Makes room for more tokens, and returns their first position. They can all be taken back until the next."""
        held = self._sequences.get(seq) or self._sequences.setdefault(seq, _Sequence())
        start, held.snapshots = held.length, snapshots
        for window, size in self.page_bytes.items():
            pages = held.pages[window]
            if window:
                needed = {n for length in (start, *snapshots) for n in _seen(window, length, length)}
                pages = held.pages[window] = {n: page for n, page in pages.items() if n in needed}
            for number in range(_count(start), _count(start + tokens)):
                pages[number] = new_memory(size)
        held.length += tokens
        return start

    def table(self, seq: int, window: int, start: int, end: int) -> list[np.ndarray]:
        """The pages that the tokens from `start` to `end` see."""
        return [*map(self._sequences[seq].pages[window].__getitem__, _seen(window, start, end))]

    def snapshots(self, seq: int) -> Collection[int]:
        return self._sequences[seq].snapshots

    def holds(self, seq: int, length: int) -> bool:
        """Whether a sequence could go on from this length."""
        pages = self._sequences[seq].pages
        return all(n in pages[window] for window in pages if window for n in _seen(window, length, length))

    def fork(self, source: int, seq: int, length: int) -> None:
        """`seq` may be `source`, which truncates it."""
        held, full = self._sequences[source], length // PAGE
        copies_last = length % PAGE and (seq != source or full < held.shared)
        pages = {
            window: {n: page for n, page in own.items() if n < _count(length)} for window, own in held.pages.items()
        }
        for own in pages.values() if copies_last else ():
            last, own[full] = own[full], new_memory(len(own[full]))
            own[full][:] = last
        if seq != source:
            held.shared = max(held.shared, full)
        snapshots = [n for n in held.snapshots if n <= length]
        self._sequences[seq] = _Sequence(length, defaultdict(dict, pages), snapshots, min(held.shared, full))

    def free(self, seq: int) -> None:
        self._sequences.pop(seq, None)


def _count(length: int) -> int:
    return -(-length // PAGE)


def _seen(window: int, start: int, end: int) -> range:
    """The numbers of the pages, among the first `end` tokens', that a token at `start` or later sees."""
    return range(max(0, start + 1 - window) // PAGE if window else 0, _count(end))


def new_memory(size: int) -> np.ndarray:
    """Zeros. Mapped and not taken from the heap, so that they are aligned, and go back to the system when freed."""
    try:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    except OSError as error:
        raise MemoryError from error
