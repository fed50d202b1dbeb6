"""A tower's operations in torch, for a card.

Products run in the model's dtype. The residual and the norms stay in fp32, since they can pass fp16's range.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llmctl.files.tensors import floats, to_torch
from llmctl.runners.config import RunnerConfig
from llmctl.runners.device import DTYPES, send
from llmctl.runners.fast.checkpoint import FourBit
from llmctl.runners.fast.gpu.weights import MatrixPart, quantise_on, upload_codes
from llmctl.runners.fast.updates import LowRank
from llmctl.runners.tower.operations import NormWeights, StoredMatrix
from llmctl.runners.tower.parts import Activation, Linear, RowNorm

_HEAD_SIZE_UNIT = 8  # SDPA's fused kernels take only heads whose size is a multiple of this.


@dataclass(frozen=True)
class GpuLayer:
    """A linear layer, which computes row_factors * (base(x) + up @ down @ x) + bias."""

    base: MatrixPart
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None
    row_factors: Tensor | None = None  # DoRA's.


class GpuTowerOperations:
    """TowerOperations in torch. Quantised weights stay bitsandbytes' codes."""

    slice_work = 500 * 10**9

    def __init__(self, config: RunnerConfig) -> None:
        self._precision = config.precision
        self._device = torch.device(config.device)
        self._dtype = DTYPES[config.precision.dtype]

    def load_matrix(self, stored: StoredMatrix) -> GpuLayer:
        if isinstance(stored.weight, FourBit):
            base = MatrixPart(*upload_codes(self._device, stored.weight, self._precision))
        elif stored.needs_quantising:
            base = MatrixPart(*quantise_on(self._device, stored.weight, self._precision))
        else:
            base = MatrixPart(self._upload_weights(stored.weight))
        return GpuLayer(base, None if stored.bias is None else self._upload_weights(stored.bias))

    def add_lora(self, matrix: GpuLayer, linear: Linear, update: LowRank) -> GpuLayer:
        down, up = map(self.upload, update.factors())
        layer = replace(matrix, down=down.to(self._dtype), up=up.to(self._dtype))
        if update.magnitude:
            lengths = (matrix.base.dense().float() + up @ down).norm(dim=1)
            layer = replace(layer, row_factors=self.upload(floats(update.magnitude)) / lengths)
        if update.bias:
            bias = self._upload_weights(update.scale * floats(update.bias))
            layer = replace(layer, bias=bias if matrix.bias is None else bias + matrix.bias)
        return layer

    def upload(self, values: np.ndarray) -> Tensor:
        return send(np.array(values, np.float32), self._device)

    def empty(self, rows: int, columns: int, *, in_fp32: bool = False) -> Tensor:
        return torch.empty(rows, columns, dtype=torch.float32 if in_fp32 else self._dtype, device=self._device)

    def linear(self, matrix: GpuLayer, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        x = x.to(self._dtype)
        out = matrix.base(x)
        if matrix.down is not None and matrix.up is not None:
            out.addmm_(x @ matrix.down.T, matrix.up.T)
        if matrix.row_factors is not None:
            out *= matrix.row_factors
        if matrix.bias is not None:
            out += matrix.bias
        return out if add_to is None else add_to.add_(out)

    def norm(self, norm: RowNorm, weights: NormWeights, x: Tensor) -> Tensor:
        groups = x.float().reshape(-1, norm.size)
        if norm.kind == "layer":
            normed = functional.layer_norm(groups, (norm.size,), weights.weight, weights.bias, norm.eps)
        else:
            normed = functional.rms_norm(groups, (norm.size,), weights.weight, norm.eps)
        return normed.view(x.shape)

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        if activation == "silu":
            return functional.silu(x)
        return functional.gelu(x, approximate="tanh" if activation == "gelu" else "none")

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        rows, sections, _, half = rotation.shape
        first, second = x.reshape(rows, -1, sections, 2, half).unbind(3)
        cosines, sines = rotation[:, None].unbind(3)
        return torch.stack([first * cosines - second * sines, second * cosines + first * sines], 3).flatten(1)

    def keys_and_values(self, keys: Tensor, values: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        return _by_head(keys.to(self._dtype), heads), _by_head(values.to(self._dtype), heads)

    def attend(self, queries: Tensor, seen: tuple[Tensor, Tensor], scale: float) -> Tensor:
        keys, values = seen
        heads = keys.shape[1]
        by_head = _by_head(queries.to(self._dtype), heads)
        attended = functional.scaled_dot_product_attention(by_head, keys, values, scale=scale)
        head_size = queries.shape[1] // heads
        return attended[0, :, :, :head_size].transpose(0, 1).flatten(1)

    def for_decoder(self, x: Tensor) -> Tensor:
        return x.to(self._dtype)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _upload_weights(self, values: np.ndarray) -> Tensor:
        return to_torch(values).to(self._dtype).to(self._device)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """Returns [patches, width] as [1, heads, patches, head size], with each head padded to a size that SDPA fuses."""
    split = x.unflatten(1, (heads, -1))
    if missing := -split.shape[-1] % _HEAD_SIZE_UNIT:
        split = functional.pad(split, (0, missing))
    return split.transpose(0, 1)[None]
