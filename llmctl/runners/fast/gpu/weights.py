"""The base's weights on the device, brought there one tensor at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from bitsandbytes import functional, matmul_4bit

from llmctl.core import limits
from llmctl.core.precision import Precision
from llmctl.core.reporter import Reporter
from llmctl.files.tensors import to_torch
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Parameter, Projection, Recurrent
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners import four_bit
from llmctl.runners.config import RunnerConfig
from llmctl.runners.device import DTYPES
from llmctl.runners.fast.checkpoint import BLOCK, NESTED_BLOCK, Checkpoint, FourBit


@dataclass(frozen=True, eq=False)
class MatrixPart:
    """Rows of a matrix: floats, or bitsandbytes' codes with their QuantState."""

    values: torch.Tensor
    state: Any = None
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.state is None:
            return torch.nn.functional.linear(x, self.values, self.bias)
        return matmul_4bit(x, self.values, self.state, bias=self.bias)

    def dense(self) -> torch.Tensor:
        """Returns the rows as floats. Codes are expanded to fp32."""
        if self.state is None:
            return self.values
        return four_bit.expand(self.values, self.state)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A projection's weights. They are one part, unless its modules are stored in different ways or are large."""

    parts: tuple[MatrixPart, ...]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return joined([part(x) for part in self.parts], -1)

    def bias(self) -> torch.Tensor | None:
        biases = [part.bias for part in self.parts if part.bias is not None]
        return joined(biases) if biases else None


class GpuWeights:
    """All of the base that the decoder reads.

    A step reads only its own tokens' rows of an embedding. So the embedding stays in host memory unless it is also the
    head, and a per-layer embedding, which is half of such a model, stays on disk.
    """

    def __init__(self, runner_config: RunnerConfig, architecture: Architecture, reporter: Reporter) -> None:
        self.architecture = architecture
        self.device = torch.device(runner_config.device)
        self.dtype = DTYPES[runner_config.precision.dtype]
        self._precision = runner_config.precision
        checkpoint = Checkpoint(runner_config.base, architecture, runner_config.precision)
        self.embedding, head = self._load_embedding_and_head(checkpoint)
        self.parameters = self._load_parameters(checkpoint)
        per_layer = architecture.layer_embedding
        self.layer_rows = checkpoint.rows(per_layer.table) if per_layer else None
        attentions = architecture.find(Attention)
        self.ropes = list(dict.fromkeys(block.rope for block in attentions))
        self.head_norms = {block: self._stack_head_norms(block) for block in attentions if block.query_norm}
        self.matrices = {HEAD: head}
        with reporter.task("Loading weights", len(architecture.projections), "matrices") as advance:
            for projection in architecture.projections:
                self.matrices[projection.name] = self._load_matrix(checkpoint, projection)
                advance(1)

    def on_host(self, array: np.ndarray) -> torch.Tensor:
        """Returns an array as a tensor of the model's dtype, in host memory."""
        return to_torch(array).to(self.dtype)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Returns an array on the device. It is rounded first, so an fp32 table never takes its full size there."""
        return self.on_host(array).to(self.device)

    def _load_embedding_and_head(self, checkpoint: Checkpoint) -> tuple[torch.Tensor, Matrix]:
        embedding = self.on_host(checkpoint.table(EMBEDDING))
        if not self.architecture.tied:
            return embedding, self._load_matrix(checkpoint, self.architecture.head)
        if checkpoint.has(f"{HEAD}.weight") and checkpoint.has(f"{EMBEDDING}.weight"):
            head = self.on_host(checkpoint.table(HEAD))
            if not torch.equal(head, embedding):  # transformers then unties them too.
                return embedding, Matrix((MatrixPart(head.to(self.device)),))
        shared = embedding.to(self.device)
        return shared, Matrix((MatrixPart(shared),))

    def _load_parameters(self, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
        """Returns the small tensors by key. Those of recurrent layers stay in fp32."""
        in_fp32 = {
            parameter
            for block in self.architecture.find(DeltaNet)
            for parameter in (block.decay, block.decay_bias, block.norm.weight)
        }
        in_fp32 |= {block.convolution for block in self.architecture.find(Recurrent)}
        loaded = {}
        for parameter in self.architecture.find(Parameter):
            values = checkpoint.parameter(parameter)
            loaded[parameter.key] = to_torch(values).to(self.device) if parameter in in_fp32 else self.upload(values)
        return loaded

    def _stack_head_norms(self, block: Attention) -> torch.Tensor:
        """Returns the weights of the query and key norms as [query heads + key heads, head size], for one product."""
        norms = ((block.query_norm, block.heads), (block.key_norm, block.kv_heads))
        return torch.cat([self.parameters[norm.weight.key].expand(heads, -1) for norm, heads in norms if norm])

    def _load_matrix(self, checkpoint: Checkpoint, projection: Projection) -> Matrix:
        parts = []
        for module, rows in projection.modules.items():
            bias = self.upload(checkpoint.read(f"{module}.bias", rows)) if projection.has_bias else None
            values, state = self._load_module(checkpoint, module, (rows, projection.columns))
            parts.append(MatrixPart(values, state, bias))
        return _fuse_parts(parts)

    def _load_module(self, checkpoint: Checkpoint, module: str, shape: tuple[int, int]) -> tuple[torch.Tensor, Any]:
        """Returns a module's floats and None, or its codes and their QuantState."""
        if checkpoint.is_quantised(module) and not self._precision.prequantised:
            return quantise_on(self.device, checkpoint.read(f"{module}.weight", *shape), self._precision)
        stored = checkpoint.linear(module, *shape)
        if not isinstance(stored, FourBit):
            return self.upload(stored), None
        return upload_codes(self.device, stored, self._precision)


def upload_codes(device: torch.device, stored: FourBit, precision: Precision) -> tuple[torch.Tensor, Any]:
    """Returns a stored 4-bit matrix on the device, as bitsandbytes' codes and their QuantState."""

    def send(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device)

    codes = send(stored.codes).view(-1, 1)
    nested = stored.nested
    if not nested or nested.block != NESTED_BLOCK:
        return codes, _quant_state(send(stored.absmax), stored.shape, stored.block, precision.quant)
    peaks, levels, offset = (send(np.asarray(x, np.float32)) for x in (nested.absmax, nested.levels, nested.offset))
    inner = functional.QuantState(peaks, code=levels, blocksize=nested.block, dtype=torch.float32)
    return codes, _quant_state(
        send(nested.codes), stored.shape, stored.block, precision.quant, offset=offset, state2=inner
    )


def quantise_on(device: torch.device, weight: np.ndarray, precision: Precision) -> tuple[torch.Tensor, Any]:
    """Quantises a matrix on the device with the kernel that training used, and returns its codes and QuantState."""
    values = to_torch(weight).to(device)
    codes, state = functional.quantize_4bit(
        values, blocksize=BLOCK, quant_type=precision.quant, compress_statistics=precision.double_quant
    )
    state = _quant_state(state.absmax, weight.shape, BLOCK, precision.quant, offset=state.offset, state2=state.state2)
    return codes.view(-1, 1), state


def _quant_state(absmax: torch.Tensor, shape: tuple[int, ...], block: int, kind: str, **nested: Any) -> Any:
    return functional.QuantState(
        absmax, torch.Size(shape), blocksize=block, quant_type=kind, dtype=torch.float32, **nested
    )


def _fuse_parts(parts: list[MatrixPart]) -> Matrix:
    """Returns a matrix of one part, which takes one launch, if the parts can be joined and that is worth it."""
    apart = Matrix(tuple(parts))
    states = [part.state for part in parts if part.state is not None]
    if len(parts) == 1 or (states and not _should_fuse_codes(states, len(parts))):
        return apart
    values = joined([part.values for part in parts])
    return Matrix((MatrixPart(values, _fuse_states(states) if states else None, apart.bias()),))


def _should_fuse_codes(states: list[Any], part_count: int) -> bool:
    """Returns whether to lay the parts' codes end to end, which needs each part to be quantised in whole blocks.

    Large modules stay apart for two reasons. A prefill expands a whole part at once, which takes working memory. And
    doubly quantised scales must be expanded to be joined, which adds 9% to what is read.
    """
    block = states[0].blocksize
    has_whole_blocks = all(state.blocksize == block and state.shape.numel() % block == 0 for state in states)
    is_better_apart = all(state.shape.numel() >= limits.GPU_UNFUSED_WEIGHTS for state in states)
    return len(states) == part_count and has_whole_blocks and not is_better_apart


def _fuse_states(states: list[Any]) -> Any:
    """Returns the QuantState of codes that are laid end to end, with plain fp32 scales."""
    scales = [
        functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        for state in states
    ]
    first = states[0]
    shape = (sum(state.shape[0] for state in states), first.shape[1])
    return _quant_state(joined(scales).float(), shape, first.blocksize, first.quant_type)


def joined(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """Concatenates tensors as torch.cat does, without the copy when there is just one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
