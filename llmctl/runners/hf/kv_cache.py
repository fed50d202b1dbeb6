"""The KV cache of the batched path.

Sequences of about one length share a cache: for each layer a [rows, heads, width, head size] tensor of keys and one of
values. A step writes only its new tokens, and attends to all of a cache's decoding sequences in place, in one call.
A sequence is copied only when it moves to a cache of twice the width, or into the row of a sequence that has left.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import torch

NARROWEST = 128
SLACK = 2.5  # The most memory taken for each unit used: a row is at least half full, and a cache grows by a quarter.
_SHRINK_AT = 1.5  # A cache shrinks once it has this many rows for each sequence.

CacheKey = tuple[Hashable, int]  # The model whose keys and values a cache holds, and the cache's width.


class BatchKVCache:
    """The keys and values of sequences of up to `width` tokens, a row each."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.seqs: list[int] = []  # By row, with no gaps.
        self.tensors: dict[int, torch.Tensor] = {}  # Keys at 2 * layer, values after them.

    def tensor(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """Returns one layer's keys or values, with a row for each sequence.

        Each tensor is made or grown only here, so that growing needs spare memory for one layer at a time.
        """
        if index not in self.tensors:
            self.tensors[index] = like.new_zeros(0, like.shape[1], self.width, like.shape[3])
        if len(self.tensors[index]) < len(self.seqs):
            self._resize(index)
        return self.tensors[index]

    def _resize(self, index: int) -> None:
        old = self.tensors[index]
        rows = len(self.seqs)
        new = old.new_zeros(rows + rows // 4, *old.shape[1:])
        new[: min(rows, len(old))] = old[:rows]
        self.tensors[index] = new

    def remove(self, row: int) -> None:
        """Removes a row's sequence, and moves the last sequence into its place."""
        last = len(self.seqs) - 1
        self.seqs[row] = self.seqs[last]
        self.seqs.pop()
        for index, tensor in self.tensors.items():
            if last < len(tensor):
                tensor[row] = tensor[last]
                tensor[last] = 0  # A mask does not hide a NaN from the row's next owner.
            elif row < len(tensor):
                tensor[row] = 0
            if self.seqs and len(tensor) > _SHRINK_AT * len(self.seqs):
                with suppress(RuntimeError):  # With no memory to shrink into, it stays as it is.
                    self._resize(index)

    def line_up(self, seqs: Sequence[int]) -> slice:
        """Brings sequences into adjacent rows, and returns those. Nothing moves while the same ones decode."""
        rows = [self.seqs.index(seq) for seq in seqs]
        if max(rows) - min(rows) < len(rows):
            return slice(min(rows), max(rows) + 1)
        gaps = [row for row in range(len(rows)) if row not in rows]
        strays = [row for row in rows if row >= len(rows)]
        tensors = [self.tensor(index, tensor) for index, tensor in self.tensors.items()]
        for gap, stray in zip(gaps, strays, strict=True):
            # All memory is taken before anything moves, so that running out of it leaves the cache whole.
            spares = {(each.shape, each.dtype, each.device): torch.empty_like(each[0]) for each in tensors}
            for tensor in tensors:
                spare = spares[tensor.shape, tensor.dtype, tensor.device].copy_(tensor[gap])
                tensor[gap] = tensor[stray]
                tensor[stray] = spare
            self.seqs[gap], self.seqs[stray] = self.seqs[stray], self.seqs[gap]
        return slice(0, len(rows))


class KVCacheManager:
    """Keeps each sequence in the narrowest cache that holds it."""

    def __init__(self) -> None:
        self._caches: dict[CacheKey, BatchKVCache] = {}
        self._keys: dict[int, CacheKey] = {}  # By sequence.

    def cache_of(self, seq: int) -> BatchKVCache:
        return self._caches[self._keys[seq]]

    def reserve(self, seq: int, model: Hashable, length: int, source: int | None = None) -> None:
        """Gives `seq` a row that is wide enough for `length` tokens, and copies its own or `source`'s tokens there."""
        width = max(NARROWEST, 1 << (length - 1).bit_length())  # A power of two.
        key = (model, width)
        if self._keys.get(seq) == key:
            return
        if source is None:
            source = seq
        origin = self.cache_of(source) if source in self._keys else None
        kv = self._caches.setdefault(key, BatchKVCache(width))
        kv.seqs.append(seq)
        try:
            if origin:
                source_row = origin.seqs.index(source)
                new_row = len(kv.seqs) - 1
                kept = min(length, origin.width)
                for index, tensor in list(origin.tensors.items()):
                    kv.tensor(index, tensor)[new_row, :, :kept] = tensor[source_row, :, :kept]
        except BaseException:
            self._remove_row(seq, key)
            raise
        self.free(seq)
        self._keys[seq] = key

    def free(self, seq: int) -> None:
        if seq in self._keys:
            self._remove_row(seq, self._keys.pop(seq))

    def _remove_row(self, seq: int, key: CacheKey) -> None:
        kv = self._caches[key]
        if len(kv.seqs) == 1:
            del self._caches[key]
        else:
            kv.remove(kv.seqs.index(seq))
