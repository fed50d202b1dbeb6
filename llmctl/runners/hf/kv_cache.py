"""The KV cache of the batched path.

Sequences of about one length share a cache: for each layer a [rows, heads, width, head size] tensor of keys and one of
values. A step writes only its new tokens, and attends to all of a cache's decoding sequences in place, in one call.
A sequence is copied only when it outgrows its cache, which halves in frequency each time, or when a neighbour leaves.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import torch

NARROWEST = 128
SLACK = 2.5  # A row is at least half full, and a cache grows by a quarter.


class BatchKVCache:
    """The keys and values of sequences of up to `width` tokens, a row each."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.seqs: list[int] = []  # By row, with no gaps.
        self.tensors: dict[int, torch.Tensor] = {}  # Keys at 2 * layer, values after them.

    def tensor(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """One layer's keys or values. Made or grown on first use, so growing needs spare memory for one layer only."""
        if index not in self.tensors:
            self.tensors[index] = like.new_zeros(0, like.shape[1], self.width, like.shape[3])
        if len(self.tensors[index]) < len(self.seqs):
            self._resize(index)
        return self.tensors[index]

    def _resize(self, index: int) -> None:
        old, rows = self.tensors[index], len(self.seqs)
        new = old.new_zeros(rows + rows // 4, *old.shape[1:])
        new[: min(rows, len(old))] = old[:rows]
        self.tensors[index] = new

    def remove(self, row: int) -> None:
        last = len(self.seqs) - 1
        self.seqs[row] = self.seqs[last]
        self.seqs.pop()
        for index, tensor in self.tensors.items():
            if last < len(tensor):
                tensor[row] = tensor[last]
                tensor[last] = 0  # A mask does not hide a NaN from the row's next owner.
            elif row < len(tensor):
                tensor[row] = 0
            if len(tensor) > 1.5 * last > 0:
                with suppress(RuntimeError):  # With no memory to shrink into, it stays as it is.
                    self._resize(index)

    def line_up(self, seqs: Sequence[int]) -> slice:
        """Bring sequences into adjacent rows. Nothing moves while the same ones keep decoding."""
        rows = [self.seqs.index(seq) for seq in seqs]
        if max(rows) - min(rows) < len(rows):
            return slice(min(rows), max(rows) + 1)
        gaps = [row for row in range(len(rows)) if row not in rows]
        strays = [row for row in rows if row >= len(rows)]
        tensors = [self.tensor(index, tensor) for index, tensor in self.tensors.items()]
        for gap, stray in zip(gaps, strays, strict=True):
            spares = {(t.shape, t.dtype, t.device): torch.empty_like(t[0]) for t in tensors}  # Before anything moves.
            for tensor in tensors:
                spare = spares[tensor.shape, tensor.dtype, tensor.device].copy_(tensor[gap])
                tensor[gap] = tensor[stray]
                tensor[stray] = spare
            self.seqs[gap], self.seqs[stray] = self.seqs[stray], self.seqs[gap]
        return slice(0, len(rows))


class KVCacheManager:
    """Keeps each sequence in the narrowest cache that holds it."""

    def __init__(self) -> None:
        self._caches: dict[tuple[Hashable, int], BatchKVCache] = {}
        self._homes: dict[int, tuple[Hashable, int]] = {}

    def of(self, seq: int) -> BatchKVCache:
        return self._caches[self._homes[seq]]

    def reserve(self, seq: int, group: Hashable, length: int, source: int | None = None) -> None:
        """Give `seq` a row of the right width for `length` tokens, holding those that it, or `source`, has."""
        home = (group, max(NARROWEST, 1 << (length - 1).bit_length()))
        if self._homes.get(seq) == home:
            return
        source = seq if source is None else source
        origin = self.of(source) if source in self._homes else None
        kv = self._caches.setdefault(home, BatchKVCache(home[1]))
        kv.seqs.append(seq)
        try:
            if origin:
                row, kept = origin.seqs.index(source), min(length, origin.width)
                for index, tensor in list(origin.tensors.items()):
                    kv.tensor(index, tensor)[len(kv.seqs) - 1, :, :kept] = tensor[row, :, :kept]
        except BaseException:
            self._leave(seq, home)
            raise
        self.free(seq)
        self._homes[seq] = home

    def free(self, seq: int) -> None:
        if seq in self._homes:
            self._leave(seq, self._homes.pop(seq))

    def _leave(self, seq: int, home: tuple[Hashable, int]) -> None:
        kv = self._caches[home]
        if len(kv.seqs) == 1:
            del self._caches[home]
        else:
            kv.remove(kv.seqs.index(seq))
