"""The draft model: a 4-bit copy of unquantised weights, which reads about a quarter of their bytes to guess a token.

It shares everything else with the real model: the embedding, the norms, the LoRAs and the KV cache. It is rounded from
the packed weights in the time of about ten steps, so it is never stored.
"""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from llmctl.core import limits
from llmctl.models.names import HEAD
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.tiles import aligned_empty, coarse_bytes, coarsen
from llmctl.runners.fast.cpu.weights import Variant, Weights

_SLICES = 16  # It is built in about this many parts, between steps.


def fits(weights: Weights, free_memory: int) -> bool:
    """Returns whether the memory that was free before the weights were loaded holds them and their draft model."""
    matrices = weights.packed.values()
    real_bytes = sum(matrix.data.nbytes for matrix in matrices)
    draft_bytes = sum(map(coarse_bytes, matrices))
    return real_bytes + draft_bytes + limits.DRAFT_MODEL_SPARE_BYTES <= free_memory


class DraftModel:
    """The 4-bit copy of a base's matrices, and of the heads that adapters bring."""

    def __init__(self, real: Weights, processor: _kernels.Processor) -> None:
        self._real = real
        self._processor = processor
        self._to_build = deque(real.packed)
        self._free_memory: np.ndarray | None = None  # What is left of the one array that holds all the matrices.
        self._variants: WeakKeyDictionary[Variant, Variant] = WeakKeyDictionary()
        self.weights = copy.copy(real)
        self.weights.matrices = {}

    def build_slice(self) -> bool:
        """Rounds the next few matrices, and returns whether all are done."""
        packed = self._real.packed
        if self._free_memory is None:  # So large an array gets huge pages, which are quicker to fill and to read.
            self._free_memory = aligned_empty((sum(map(coarse_bytes, packed.values())),), np.uint8)
        bytes_left = sum(matrix.data.nbytes for matrix in packed.values()) / _SLICES
        while self._to_build and bytes_left > 0:
            name = self._to_build[0]
            self.weights.matrices[name] = coarsen(packed[name], self._processor, self._free_memory).bind()
            self._free_memory = self._free_memory[coarse_bytes(packed[name]) :]
            bytes_left -= packed[name].data.nbytes
            self._to_build.popleft()
        return not self._to_build

    def variant(self, real: Variant) -> Variant:
        """Returns an adapter's variant of the draft model, which has a 4-bit head."""
        if real not in self._variants:
            has_own_head = real.packed_head is not self._real.base.packed_head
            head = coarsen(real.packed_head, self._processor).bind() if has_own_head else self.weights.matrices[HEAD]
            self._variants[real] = replace(real, head=head)
        return self._variants[real]
