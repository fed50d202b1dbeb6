"""A tower's operations on a CPU.

Its products are of 16-bit integers, which are quicker than floats and closer than bf16. With --dtype fp32 they are of
floats, and numpy does the attention.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from llmctl.models.blocks import Projection
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.checkpoint import FourBit
from llmctl.runners.fast.cpu.quantise import quantise
from llmctl.runners.fast.cpu.runner import instruction_set
from llmctl.runners.fast.cpu.tiles import ACTIVATIONS, PackedMatrix, aligned_empty, pack_floats, pack_shorts, padded
from llmctl.runners.fast.cpu.weights import bind_fused
from llmctl.runners.fast.updates import LowRank, fuse
from llmctl.runners.tower.operations import NormWeights, StoredMatrix
from llmctl.runners.tower.parts import Activation, Linear, RowNorm

_KEY_BLOCK = 128  # As in csrc/kernels.h.


@dataclass(frozen=True)
class CpuLayer:
    """A linear layer in the kernels' layout."""

    packed: PackedMatrix
    matrix: _kernels.Matrix
    lora: _kernels.Lora | None = None


@dataclass(frozen=True)
class PackedKeys:
    """Some patches' keys and values in the kernels' layout."""

    heads: int
    head_size: int
    patches: int
    data: np.ndarray


@dataclass(frozen=True)
class ExactKeys:
    """Some patches' keys and values, each as [heads, patches, head size]."""

    keys: np.ndarray
    values: np.ndarray

    def attend(self, scaled_queries: np.ndarray) -> np.ndarray:
        """Returns the attention in fp32. It takes a head at a time, since a large image has many scores."""
        attended = []
        by_head = _by_head(scaled_queries, len(self.keys))
        for queries, keys, values in zip(by_head, self.keys, self.values, strict=True):
            scores = queries @ keys.T
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            attended.append(weights @ values / weights.sum(-1, keepdims=True))
        return np.hstack(attended)


class CpuTowerOperations:
    """TowerOperations on numpy arrays in fp32, with the C kernels."""

    slice_work = 8 * 10**9

    def __init__(self, config: RunnerConfig) -> None:
        self._precision = config.precision
        self._is_exact = config.precision.dtype == "fp32"
        self._processor = _kernels.processor(instruction_set(exact=self._is_exact), config.cpu_threads)

    def load_matrix(self, stored: StoredMatrix) -> CpuLayer:
        weight = stored.weight
        if stored.needs_quantising and not isinstance(weight, FourBit):
            weight = quantise(weight, self._precision, self._processor)
        values = weight.dequantise() if isinstance(weight, FourBit) else weight
        packed = pack_floats(values) if self._is_exact else pack_shorts(values, self._processor)
        if stored.bias is not None:
            packed = replace(packed, bias=padded(stored.bias.astype(np.float32)))
        return CpuLayer(packed, packed.bind())

    def add_lora(self, matrix: CpuLayer, linear: Linear, update: LowRank) -> CpuLayer:
        fused = fuse(Projection(linear.name, {linear.name: linear.rows}, linear.columns), {linear.name: update})
        return replace(matrix, lora=bind_fused(fused, matrix.packed, self._processor, exact=self._is_exact))

    def upload(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.float32)

    def empty(self, rows: int, columns: int, *, in_fp32: bool = False) -> np.ndarray:
        return aligned_empty((rows, columns), np.float32)

    def linear(self, matrix: CpuLayer, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        out = self.empty(len(x), matrix.packed.rows) if add_to is None else add_to
        spans = ((0, len(x), matrix.lora),) if matrix.lora else ()
        self._run("linear", matrix.matrix, spans, len(x), self.upload(x), out, None, 0, 0, add_to is not None)
        return out

    def norm(self, norm: RowNorm, weights: NormWeights, x: np.ndarray) -> np.ndarray:
        out = self.empty(*x.shape)
        self._run("norm", x.size // norm.size, norm.size, out, self.upload(x), weights.weight, weights.bias, norm.eps)
        return out

    def activate(self, activation: Activation, x: np.ndarray) -> np.ndarray:
        self._run("activate", *x.shape, x, ACTIVATIONS[activation])
        return x

    def rotate(self, x: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        _, sections, _, half = rotation.shape
        out = self.upload(x)
        self._run("rotate", *out.shape, out, rotation, sections, half)
        return out

    def keys_and_values(self, keys: np.ndarray, values: np.ndarray, heads: int) -> PackedKeys | ExactKeys:
        if self._is_exact:
            return ExactKeys(_by_head(keys, heads), _by_head(values, heads))
        patches, width = keys.shape
        head_size = width // heads
        words_in_block = _KEY_BLOCK + head_size + _KEY_BLOCK * head_size
        data = aligned_empty((heads, math.ceil(patches / _KEY_BLOCK), words_in_block), np.uint32)
        self._run("pack_keys", heads, head_size, patches, data, self.upload(keys), self.upload(values))
        return PackedKeys(heads, head_size, patches, data)

    def attend(self, queries: np.ndarray, seen: PackedKeys | ExactKeys, scale: float) -> np.ndarray:
        if isinstance(seen, ExactKeys):
            return seen.attend(queries * scale)
        shape = (seen.heads, seen.head_size, seen.patches)
        out = self.upload(queries)
        self._run("patch_attention", *shape, seen.data, len(out), out, scale, out)
        return out

    def for_decoder(self, x: np.ndarray) -> np.ndarray:
        return x

    def wait(self) -> None:
        """Does nothing, since each operation is done when it returns."""

    def _run(self, *call: object) -> None:
        _kernels.run(self._processor, (call,))


def _by_head(x: np.ndarray, heads: int) -> np.ndarray:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)
