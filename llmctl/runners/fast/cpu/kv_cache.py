"""The KV cache: pages of 64 tokens for each sequence. Full pages never change, so sequences can share them.

Layers with the same window share pages. A page goes back once no later token can see it, unless a snapshot needs it.
"""

import mmap
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention
from llmctl.runners.fast.cpu.tiles import F32, TILE, tile_count

PAGE = 64


@dataclass
class _SequencePages:
    length: int = 0
    # The pages by window, and then by their number within the sequence.
    pages: dict[int, dict[int, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))
    snapshots: Collection[int] = ()
    shared: int = 0  # Other sequences may hold this many of the first pages.


class Pages:
    """The KV cache of every sequence. A page holds PAGE tokens' keys and values for all layers of one window."""

    def __init__(self, architecture: Architecture, float_type: int) -> None:
        self.float_type = float_type
        self.page_bytes: dict[int, int] = {}  # By window; 0 stands for full attention.
        self.offsets: dict[int, int] = {}  # Where each layer starts within its page, in bytes.
        for block in architecture.find(Attention):
            if block.kv_layer not in self.offsets:
                float_bytes = 4 if float_type == F32 else 2
                head_bytes = tile_count(block.head_size) * TILE * float_bytes
                layer_bytes = PAGE * block.kv_heads * 2 * head_bytes  # Keys and values.
                offset = self.page_bytes.get(block.window, 0)
                self.offsets[block.kv_layer] = offset
                self.page_bytes[block.window] = offset + layer_bytes
        self.token_bytes = sum(self.page_bytes.values()) // PAGE
        self._sequences: dict[int, _SequencePages] = {}

    def most_bytes(self, length: int, snapshots: int, step_tokens: int) -> int:
        """Returns the most bytes that a sequence of this length can hold, apart from the rest of its last page."""
        total = 0
        for window, size in self.page_bytes.items():
            tokens = length
            if window:
                # The end and each snapshot keep a window, which may reach into a page on either side.
                tokens = min(length, (window + 2 * PAGE) * (1 + snapshots) + step_tokens)
            total += size * tokens // PAGE
        return total

    def extend(self, seq: int, tokens: int, snapshots: Collection[int]) -> int:
        """Makes room for more tokens, and returns the first one's position.

        Pages that have left the window are dropped first, so the new tokens can be taken back until the next call.
        """
        if seq not in self._sequences:
            self._sequences[seq] = _SequencePages()
        sequence = self._sequences[seq]
        sequence.snapshots = snapshots
        start = sequence.length
        for window, size in self.page_bytes.items():
            pages = sequence.pages[window]
            if window:
                needed = {n for length in (start, *snapshots) for n in _visible_pages(window, length, length)}
                pages = sequence.pages[window] = {n: page for n, page in pages.items() if n in needed}
            for number in range(_page_count(start), _page_count(start + tokens)):
                pages[number] = new_memory(size)
        sequence.length += tokens
        return start

    def table(self, seq: int, window: int, start: int, end: int) -> list[np.ndarray]:
        """Returns the pages that the tokens from `start` to `end` see."""
        return [*map(self._sequences[seq].pages[window].__getitem__, _visible_pages(window, start, end))]

    def snapshots(self, seq: int) -> Collection[int]:
        return self._sequences[seq].snapshots

    def holds(self, seq: int, length: int) -> bool:
        """Returns whether a sequence still has the pages to go on from this length."""
        pages = self._sequences[seq].pages
        return all(n in pages[window] for window in pages if window for n in _visible_pages(window, length, length))

    def fork(self, source: int, seq: int, length: int) -> None:
        """Starts `seq` with the first `length` tokens of `source`. If both are the same sequence, it is truncated."""
        original = self._sequences[source]
        full_pages = length // PAGE
        page_count = _page_count(length)
        pages = {
            window: {n: page for n, page in window_pages.items() if n < page_count}
            for window, window_pages in original.pages.items()
        }
        # A page that is only partly full will be written again, so no other sequence may hold it.
        last_is_shared = seq != source or full_pages < original.shared
        if length % PAGE and last_is_shared:
            for window_pages in pages.values():
                shared_page = window_pages[full_pages]
                window_pages[full_pages] = new_memory(len(shared_page))
                window_pages[full_pages][:] = shared_page
        if seq != source:
            original.shared = max(original.shared, full_pages)
        snapshots = [n for n in original.snapshots if n <= length]
        shared = min(original.shared, full_pages)
        self._sequences[seq] = _SequencePages(length, defaultdict(dict, pages), snapshots, shared)

    @contextmanager
    def restoring(self, seq: int) -> Iterator[None]:
        """Takes back the tokens that a sequence gains in the block. They are written past its own, so none is lost."""
        original = self._sequences[seq]
        pages = {window: dict(window_pages) for window, window_pages in original.pages.items()}
        self._sequences[seq] = replace(original, pages=defaultdict(dict, pages))
        try:
            yield
        finally:
            self._sequences[seq] = original

    def free(self, seq: int) -> None:
        self._sequences.pop(seq, None)


def _page_count(length: int) -> int:
    return -(-length // PAGE)


def _visible_pages(window: int, start: int, end: int) -> range:
    """Returns the numbers of the pages, among the first `end` tokens', that a token at `start` or later sees."""
    first_visible = max(0, start + 1 - window) if window else 0
    return range(first_visible // PAGE, _page_count(end))


def new_memory(size: int) -> np.ndarray:
    """Returns `size` zero bytes.

    They are mapped and not taken from the heap, so that they are aligned, and go back to the system when freed.
    """
    try:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    except OSError as error:
        raise MemoryError from error
