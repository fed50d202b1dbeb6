"""The KV cache: a list of pages for each sequence. Full pages never change, so sequences can share them."""

import mmap
from dataclasses import dataclass, field

import numpy as np

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention
from llmctl.runners.fast.cpu.tiles import F32, TILE

PAGE = 64


@dataclass
class _Sequence:
    length: int = 0
    pages: list[np.ndarray] = field(default_factory=list)


class Pages:
    def __init__(self, architecture: Architecture, float_type: int) -> None:
        block = architecture.find(Attention)[0]
        width = -(-block.head_size // TILE) * TILE
        self.float_type = float_type
        self.token_bytes = len(architecture.layers) * block.kv_heads * 2 * width * (4 if float_type == F32 else 2)
        self._sequences: dict[int, _Sequence] = {}

    def extend(self, seq: int, tokens: int) -> tuple[int, list[np.ndarray]]:
        """Makes room for more tokens. Returns their first position, and all the sequence's pages."""
        held = self._sequences.setdefault(seq, _Sequence())
        while len(held.pages) * PAGE < held.length + tokens:
            held.pages.append(self._new_page())
        held.length += tokens
        return held.length - tokens, held.pages

    def fork(self, source: int, seq: int, length: int) -> None:
        pages = self._sequences[source].pages
        kept = pages[: length // PAGE]
        if length % PAGE:
            kept.append(self._new_page())
            kept[-1][:] = pages[length // PAGE]
        self._sequences[seq] = _Sequence(length, kept)

    def free(self, seq: int) -> None:
        self._sequences.pop(seq, None)

    def _new_page(self) -> np.ndarray:
        """Mapped and not taken from the heap, so that it is aligned, and goes back to the system when it is freed."""
        try:
            return np.frombuffer(mmap.mmap(-1, PAGE * self.token_bytes, access=mmap.ACCESS_COPY), np.uint8)
        except OSError as error:
            raise MemoryError from error
