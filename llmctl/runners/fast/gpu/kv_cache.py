"""The KV cache: one preallocated pool with a slot for each token, so that any mix of lengths fills it exactly.

A slot is written once. Sequences therefore share a prefix by sharing its slots, and forking copies nothing.
"""

import numpy as np
import torch

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention

SPLIT = 64  # Attention takes keys in parts of so many, so any number that it is given is a multiple.
_NONE = np.empty(0, np.int64)


def whole_splits(tokens: int) -> int:
    return tokens + -tokens % SPLIT


def token_bytes(architecture: Architecture, dtype: torch.dtype) -> int:
    return sum(2 * block.kv_heads * block.head_size for block in _writers(architecture)) * dtype.itemsize


def _writers(architecture: Architecture) -> list[Attention]:
    return [block for block in architecture.find(Attention) if block.projected != "q"]


class Cache:
    def __init__(self, architecture: Architecture, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        """Slot 0 belongs to no sequence: the rows that pad a batch write there."""
        self.capacity = capacity
        self.size = size = whole_splits(capacity + 1)
        self.layers = {  # Keys, then values.
            block.kv_layer: torch.zeros(2, size, block.kv_heads, block.head_size, dtype=dtype, device=device)
            for block in _writers(architecture)
        }
        self._users = np.zeros(capacity + 1, np.int32)
        self._users[0] = 1
        self._slots: dict[int, np.ndarray] = {}

    @property
    def free_slots(self) -> np.ndarray:
        return np.flatnonzero(self._users == 0)

    def length(self, seq: int) -> int:
        return len(self._slots.get(seq, _NONE))

    def extend(self, seq: int, tokens: int) -> np.ndarray:
        """Makes room for more tokens. Returns all the sequence's slots, by position."""
        new = self.free_slots[:tokens]  # The lowest, so that a lone sequence can be read in place.
        if len(new) < tokens:
            raise MemoryError
        self._users[new] = 1
        self._slots[seq] = np.concatenate([self._slots.get(seq, _NONE), new])
        return self._slots[seq]

    def fork(self, source: int, seq: int, length: int) -> None:
        kept = self._slots[source][:length]
        self._users[kept] += 1
        self.free(seq)
        self._slots[seq] = kept

    def free(self, seq: int) -> None:
        self._users[self._slots.pop(seq, _NONE)] -= 1

    def contain_overflows(self, slots: int) -> None:
        """Move any NaN in the first slots from values to keys: a mask hides a key's, but 0 times a value's is NaN."""
        for layer in self.layers.values():
            keys, values = layer[:, :slots]
            bad = ~values.isfinite()
            keys.masked_fill_(bad, torch.nan)
            values.masked_fill_(bad, 0)
