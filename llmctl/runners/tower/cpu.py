"""A tower's operations on a CPU."""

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
from llmctl.runners.fast.cpu.tiles import PackedMatrix, pack_floats, padded
from llmctl.runners.fast.cpu.weights import bind_fused
from llmctl.runners.fast.updates import LowRank, fuse
from llmctl.runners.tower.operations import NormWeights, Rotation, StoredMatrix
from llmctl.runners.tower.parts import Activation, Linear, RowNorm


@dataclass(frozen=True)
class CpuLayer:
    """A linear layer in the kernels' layout."""

    packed: PackedMatrix
    matrix: _kernels.Matrix
    lora: _kernels.Lora | None = None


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
        packed = pack_floats(weight.dequantise() if isinstance(weight, FourBit) else weight)
        if stored.bias is not None:
            packed = replace(packed, bias=padded(stored.bias.astype(np.float32)))
        return CpuLayer(packed, packed.bind())

    def add_lora(self, matrix: CpuLayer, linear: Linear, update: LowRank) -> CpuLayer:
        fused = fuse(Projection(linear.name, {linear.name: linear.rows}, linear.columns), {linear.name: update})
        return replace(matrix, lora=bind_fused(fused, matrix.packed, self._processor, exact=self._is_exact))

    def upload(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.float32)

    def empty(self, rows: int, columns: int) -> np.ndarray:
        return np.empty((rows, columns), np.float32)

    def linear(self, matrix: CpuLayer, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        out = self.empty(len(x), matrix.packed.rows) if add_to is None else add_to
        spans = ((0, len(x), matrix.lora),) if matrix.lora else ()
        self._run("linear", matrix.matrix, spans, len(x), self.upload(x), out, None, 0, 0, add_to is not None)
        return out

    def norm(self, norm: RowNorm, weights: NormWeights, x: np.ndarray) -> np.ndarray:
        groups = x.reshape(-1, norm.size)
        if norm.kind == "layer":
            groups = groups - groups.mean(-1, keepdims=True)
        normed = groups / np.sqrt(np.square(groups).mean(-1, keepdims=True) + norm.eps) * weights.weight
        if weights.bias is not None:
            normed += weights.bias
        return normed.reshape(x.shape)

    def activate(self, activation: Activation, x: np.ndarray) -> np.ndarray:
        if activation == "silu":
            return x * (1 + np.tanh(x / 2)) / 2
        if activation == "gelu":
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
        return x * (1 + np.vectorize(math.erf, "f")(x / math.sqrt(2))) / 2

    def rotate(self, x: np.ndarray, rotation: Rotation) -> np.ndarray:
        rows, sections, half = rotation.cosines.shape
        first, second = np.moveaxis(x.reshape(rows, -1, sections, 2, half), 3, 0)
        cosines = rotation.cosines[:, None]
        sines = rotation.sines[:, None]
        return np.stack([first * cosines - second * sines, second * cosines + first * sines], 3).reshape(x.shape)

    def keys_and_values(self, keys: np.ndarray, values: np.ndarray, heads: int) -> tuple[np.ndarray, np.ndarray]:
        return _by_head(keys, heads), _by_head(values, heads)

    def attend(self, queries: np.ndarray, seen: tuple[np.ndarray, np.ndarray], scale: float) -> np.ndarray:
        keys, values = seen
        scores = _by_head(queries * scale, len(keys)) @ keys.swapaxes(1, 2)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(queries.shape)

    def for_decoder(self, x: np.ndarray) -> np.ndarray:
        return x

    def wait(self) -> None:
        """Does nothing, since each operation is done when it returns."""

    def _run(self, *call: object) -> None:
        _kernels.run(self._processor, (call,))


def _by_head(x: np.ndarray, heads: int) -> np.ndarray:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)
