"""The KV cache: one preallocated pool with a slot for each token, so that any mix of lengths fills it exactly.

A slot is written once. Sequences therefore share a prefix by sharing its slots, and forking copies nothing.
"""

import numpy as np
import torch

from llmctl.models.architecture import Architecture
from llmctl.runners.budget import caching_layers

SPLIT = 64  # Attention takes keys in parts of this many, so any number of keys that it is given is a multiple.
_NO_SLOTS = np.empty(0, np.int64)


def whole_splits(tokens: int) -> int:
    """Returns `tokens`, rounded up to a multiple of SPLIT."""
    return tokens + -tokens % SPLIT


class KvPool:
    """The keys and values of all sequences. Slot 0 belongs to no sequence: the rows that pad a batch write there."""

    def __init__(self, architecture: Architecture, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity = capacity
        self.size = whole_splits(capacity + 1)
        self.layers = {  # Keys, then values.
            block.kv_layer: torch.zeros(2, self.size, block.kv_heads, block.head_size, dtype=dtype, device=device)
            for block in caching_layers(architecture)
        }
        self._users = np.zeros(capacity + 1, np.int32)  # How many sequences hold each slot.
        self._users[0] = 1
        self._slots: dict[int, np.ndarray] = {}  # By sequence.

    @property
    def free_slots(self) -> np.ndarray:
        return np.flatnonzero(self._users == 0)

    def length(self, seq: int) -> int:
        return len(self._slots.get(seq, _NO_SLOTS))

    def extend(self, seq: int, tokens: int) -> np.ndarray:
        """Makes room for more tokens. Returns all the sequence's slots, by position."""
        new = self.free_slots[:tokens]  # The lowest, so that a lone sequence can be read in place.
        if len(new) < tokens:
            raise MemoryError
        self._users[new] = 1
        self._slots[seq] = np.concatenate([self._slots.get(seq, _NO_SLOTS), new])
        return self._slots[seq]

    def fork(self, source: int, seq: int, length: int) -> None:
        kept = self._slots[source][:length]
        self._users[kept] += 1
        self.free(seq)
        self._slots[seq] = kept

    def free(self, seq: int) -> None:
        self._users[self._slots.pop(seq, _NO_SLOTS)] -= 1

    def contain_overflows(self, slots: int) -> None:
        """Moves any NaN in the first `slots` slots from the values to the keys.

        A mask hides another sequence's NaN in a key, but not in a value, since 0 times NaN is NaN.
        """
        for layer in self.layers.values():
            keys, values = layer[:, :slots]
            overflowed = ~values.isfinite()
            keys.masked_fill_(overflowed, torch.nan)
            values.masked_fill_(overflowed, 0)
