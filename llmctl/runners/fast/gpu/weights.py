"""The base's weights on the device, brought there one tensor at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from bitsandbytes import functional, matmul_4bit

from llmctl.core.reporter import Reporter
from llmctl.files.tensors import to_torch
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Parameter, Projection
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners.config import RunnerConfig
from llmctl.runners.device import DTYPES
from llmctl.runners.fast.checkpoint import BLOCK, NESTED_BLOCK, Checkpoint, FourBit

_WORTH_A_LAUNCH = 1 << 24  # Weights.


@dataclass(frozen=True, eq=False)
class Part:
    """Rows of a matrix: floats, or bitsandbytes' codes with their QuantState."""

    values: torch.Tensor
    state: Any = None
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.state is None:
            return torch.nn.functional.linear(x, self.values, self.bias)
        return matmul_4bit(x, self.values, self.state, bias=self.bias)

    def dense(self) -> torch.Tensor:
        if self.state is None:
            return self.values
        return functional.dequantize_4bit(self.values, self.state).reshape(self.state.shape)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A projection. It has one part unless its modules are stored in different ways, or are large."""

    parts: tuple[Part, ...]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return joined([part(x) for part in self.parts], -1)

    def dense(self) -> torch.Tensor:
        return joined([part.dense() for part in self.parts])

    def bias(self) -> torch.Tensor | None:
        biases = [part.bias for part in self.parts if part.bias is not None]
        return joined(biases) if biases else None


class Weights:
    def __init__(self, runner_config: RunnerConfig, architecture: Architecture, reporter: Reporter) -> None:
        self.architecture = architecture
        self.device = torch.device(runner_config.device)
        self.dtype = DTYPES[runner_config.precision.dtype]
        self._precision = runner_config.precision
        checkpoint = Checkpoint(runner_config.base, architecture, runner_config.precision)
        self.embedding = self.upload(checkpoint.table(EMBEDDING))
        self.parameters = {p.key: self.upload(checkpoint.parameter(p)) for p in architecture.find(Parameter)}
        for net in architecture.find(DeltaNet):  # These stay in fp32.
            own = (net.convolution, net.decay, net.decay_bias, net.norm.weight)
            self.parameters |= {p.key: torch.from_numpy(checkpoint.parameter(p)).to(self.device) for p in own}
        per_layer = architecture.layer_embedding  # Half of such a model, and so left on the disk.
        self.layer_rows = checkpoint.rows(per_layer.table) if per_layer else None
        self.ropes = list(dict.fromkeys(block.rope for block in architecture.find(Attention)))
        self.head_norms = {block: self._head_norms(block) for block in architecture.find(Attention) if block.query_norm}
        self.matrices = {HEAD: self._head(checkpoint)}
        with reporter.task("Loading weights", len(architecture.projections), "matrices") as advance:
            for projection in architecture.projections:
                self.matrices[projection.name] = self._matrix(checkpoint, projection)
                advance(1)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Rounded first, so that an fp32 table never takes its full size on the card."""
        return to_torch(array).to(self.dtype).to(self.device)

    def _head_norms(self, block: Attention) -> torch.Tensor:
        """[query heads + key heads, head size], so that one product scales both."""
        norms = ((block.query_norm, block.heads), (block.key_norm, block.kv_heads))
        return torch.cat([self.parameters[norm.weight.key].expand(heads, -1) for norm, heads in norms if norm])

    def _head(self, checkpoint: Checkpoint) -> Matrix:
        if not self.architecture.tied:
            return self._matrix(checkpoint, self.architecture.head)
        if checkpoint.has(f"{HEAD}.weight") and checkpoint.has(f"{EMBEDDING}.weight"):
            head = self.upload(checkpoint.table(HEAD))
            if not torch.equal(head, self.embedding):  # transformers then unties them too.
                return Matrix((Part(head),))
        return Matrix((Part(self.embedding),))

    def _matrix(self, checkpoint: Checkpoint, projection: Projection) -> Matrix:
        parts = []
        for module, rows in projection.modules.items():
            bias = self.upload(checkpoint.read(f"{module}.bias", rows)) if projection.has_bias else None
            parts.append(Part(*self._module(checkpoint, module, (rows, projection.columns)), bias))
        return _fused(parts)

    def _module(self, checkpoint: Checkpoint, module: str, shape: tuple[int, int]) -> tuple[torch.Tensor, Any]:
        if checkpoint.is_quantised(module) and not self._precision.prequantised:
            return self._quantise(checkpoint.read(f"{module}.weight", *shape))
        stored = checkpoint.linear(module, *shape)
        if not isinstance(stored, FourBit):
            return self.upload(stored), None
        return self._send(stored.codes).view(-1, 1), self._stored_state(stored)

    def _stored_state(self, stored: FourBit) -> Any:
        kind, nested = self._precision.quant, stored.nested
        if not nested or nested.block != NESTED_BLOCK:
            return _state(self._send(stored.absmax), stored.shape, stored.block, kind)
        peaks, levels, offset = (
            self._send(np.asarray(x, np.float32)) for x in (nested.absmax, nested.levels, nested.offset)
        )
        inner = functional.QuantState(peaks, code=levels, blocksize=nested.block, dtype=torch.float32)
        return _state(self._send(nested.codes), stored.shape, stored.block, kind, offset=offset, state2=inner)

    def _quantise(self, weight: np.ndarray) -> tuple[torch.Tensor, Any]:
        """With the kernel that training used."""
        kind, twice = self._precision.quant, self._precision.double_quant
        values = to_torch(weight).to(self.device)
        codes, state = functional.quantize_4bit(values, blocksize=BLOCK, quant_type=kind, compress_statistics=twice)
        return codes.view(-1, 1), _state(
            state.absmax, weight.shape, BLOCK, kind, offset=state.offset, state2=state.state2
        )

    def _send(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def _state(absmax: torch.Tensor, shape: tuple[int, ...], block: int, kind: str, **nested: Any) -> Any:
    return functional.QuantState(
        absmax, torch.Size(shape), blocksize=block, quant_type=kind, dtype=torch.float32, **nested
    )


def _fused(parts: list[Part]) -> Matrix:
    """Codes can be laid end to end if each module ends on a whole block.

    Doubly quantised scales cannot, since each module has its own offset. Expanding them adds 9% to what is read,
    which costs a small module less than its launch would.
    """
    apart, states = Matrix(tuple(parts)), [part.state for part in parts if part.state is not None]
    if len(parts) == 1 or (states and all(s.nested and s.shape.numel() >= _WORTH_A_LAUNCH for s in states)):
        return apart
    state = None
    if states:
        block, columns = states[0].blocksize, states[0].shape[1]
        if len(states) < len(parts) or any(s.blocksize != block or s.shape.numel() % block for s in states):
            return apart
        scales = [
            functional.dequantize_blockwise(s.absmax, s.state2) + s.offset if s.nested else s.absmax for s in states
        ]
        state = _state(joined(scales).float(), (sum(s.shape[0] for s in states), columns), block, states[0].quant_type)
    return Matrix((Part(joined([part.values for part in parts]), state, apart.bias()),))


def joined(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """torch.cat, without the copy when there is just one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
