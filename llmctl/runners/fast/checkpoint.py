"""A base's tensors as training saw them: checked against the config, and quantised by bitsandbytes if they were."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from llmctl.bases.weights import open_weights
from llmctl.errors import LlmctlError
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Experts, Parameter, Table
from llmctl.models.names import EMBEDDING, HEAD, multimodal_names, text_name
from llmctl.plan import Base, Precision
from llmctl.tensors import Tensor

Lookup = Callable[[Sequence[int]], np.ndarray]  # From token ids to their rows of a table.

BLOCK = 64
_PACKED_STATE = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_QUANT_STATE = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_PACKED_STATE)
_VALUES_AT_ONCE = 1 << 19  # bitsandbytes makes several fp32 copies of what it is given; these stay in the CPU's cache.


@dataclass(frozen=True)
class FourBit:
    """bitsandbytes' codes: a weight is levels[code] * absmax[its block], counting blocks through the flat matrix."""

    shape: tuple[int, int]
    codes: np.ndarray  # Two to a byte, the first in the high nibble.
    absmax: np.ndarray  # After the round trip through double quantisation, if that is on.
    levels: np.ndarray
    block: int = BLOCK

    def dequantise(self) -> np.ndarray:
        size = self.shape[0] * self.shape[1]
        pairs = np.stack([np.repeat(self.levels, 16), np.tile(self.levels, 16)], axis=1)
        return (pairs[self.codes].ravel()[:size] * np.repeat(self.absmax, self.block)[:size]).reshape(self.shape)


class Checkpoint:
    def __init__(self, base: Base, architecture: Architecture, precision: Precision) -> None:
        self._name = base.resolved
        self._architecture = architecture
        self._precision = precision
        self._tensors = _by_text_name(open_weights(base))
        for block in architecture.find(Experts):
            self._unstack(block)
        self._is_multimodal = "text_config" in (base.config or {})

    def has(self, key: str) -> bool:
        return key in self._tensors

    def read(self, key: str, *shape: int) -> np.ndarray:
        return self._find(key, shape).read()

    def parameter(self, parameter: Parameter) -> np.ndarray:
        """In fp32, with its offset added."""
        return self.read(parameter.key, *parameter.shape).astype(np.float32) + np.float32(parameter.offset)

    def table(self, name: str) -> np.ndarray:
        """The embedding or the head. A tied model may have saved either."""
        if self._architecture.tied and f"{name}.weight" not in self._tensors:
            name = HEAD if name == EMBEDDING else EMBEDDING
        return self.read(f"{name}.weight", self._architecture.vocab_size, self._architecture.hidden_size)

    def rows(self, table: Table) -> Lookup:
        """Reads a table's rows from its file as they are needed, unless that is a pickle."""
        tensor = self._find(f"{table.name}.weight", (table.rows, table.width))
        if read_rows := tensor.read_rows:
            return lambda tokens: np.concatenate([read_rows(token, token + 1) for token in tokens])
        return partial(tensor.read().take, axis=0)

    def is_quantised(self, module: str) -> bool:
        if self._precision.prequantised:
            return f"{module}.weight.absmax" in self._tensors
        if module in self._architecture.bare_weights:
            return False
        patterns = (HEAD,) if self._precision.skip_modules is None else self._precision.skip_modules
        # The list was written for whichever class was trained.
        names = (module, *multimodal_names(module)) if self._is_multimodal else (module,)
        skipped = any(re.match(rf"(?:{p})(?:(?<=\.)|(?=\.|$))", n) or n.endswith(p) for p in patterns for n in names)
        return self._precision.quant != "none" and not skipped and not (module == HEAD and self._architecture.tied)

    def linear(self, module: str, rows: int, columns: int) -> np.ndarray | FourBit:
        """A module's 4-bit codes if it has them, else its floats."""
        if not self.is_quantised(module) or self._precision.quant == "int8":
            return self.table(HEAD) if module == HEAD else self.read(f"{module}.weight", rows, columns)
        if self._precision.prequantised:
            return self._stored_codes(f"{module}.weight", (rows, columns))
        return quantise(self.read(f"{module}.weight", rows, columns), self._precision)

    def _unstack(self, block: Experts) -> None:
        """Name each expert's weights, if they were saved stacked."""
        for stack, projections in block.stacks.items():
            if self.has(key := f"{block.name}.{stack}"):
                tensor = self._find(key, (len(projections), projections[0].rows, projections[0].columns))
                for n, projection in enumerate(projections):
                    self._tensors |= {f"{m}.weight": tensor.at(n).part(rows) for m, rows in projection.slices.items()}

    def _stored_codes(self, key: str, shape: tuple[int, int]) -> FourBit:
        functional = _bitsandbytes()
        names = (f"{key}.{part}" for part in _QUANT_STATE)
        parts = {name: to_torch(self._tensors[name].read()) for name in names if name in self._tensors}
        state = functional.QuantState.from_dict(parts, device="cpu")
        if tuple(state.shape) != shape:
            raise self._misfit(key, tuple(state.shape), shape)
        absmax = state.absmax
        if state.nested:
            absmax = functional.dequantize_blockwise(absmax, state.state2) + state.offset
        codes = self._tensors[key].read().view(np.uint8).ravel()
        return FourBit(shape, codes, absmax.float().numpy(), state.code.float().numpy(), state.blocksize)

    def _find(self, key: str, shape: tuple[int, ...]) -> Tensor:
        if key not in self._tensors:
            message = f"The weights of {self._name} lack {key}."
            raise LlmctlError(message, "Copy or download the whole model again.", code="base_weights_missing")
        if self._tensors[key].shape != shape:
            raise self._misfit(key, self._tensors[key].shape, shape)
        return self._tensors[key]

    def _misfit(self, key: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> LlmctlError:
        message = f"In {self._name}, {key} has the shape {list(found)}, but config.json implies {list(wanted)}."
        return LlmctlError(message, "Use the config.json that was saved with these weights.", code="bad_config")


def quantise(weight: np.ndarray, precision: Precision) -> FourBit:
    """What `quantize_4bit` gives for the whole matrix, taken in pieces, which is quicker and needs little memory."""
    import torch

    functional = _bitsandbytes()
    pieces = to_torch(weight).reshape(-1).split(_VALUES_AT_ONCE)
    # A piece for each thread: torch's own threads would wait for each other after every small operation.
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            results = list(pool.map(partial(functional.quantize_4bit, quant_type=precision.quant), pieces))
    finally:
        torch.set_num_threads(threads)
    absmax = torch.cat([state.absmax for _, state in results])
    if precision.double_quant:
        offset = absmax.mean()
        absmax = (
            functional.dequantize_blockwise(*functional.quantize_blockwise(absmax - offset, blocksize=256)) + offset
        )
    codes = torch.cat([codes.reshape(-1) for codes, _ in results])
    return FourBit((len(weight), weight.shape[1]), codes.numpy(), absmax.numpy(), results[0][1].code.numpy())


def to_torch(array: np.ndarray) -> Any:
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _bitsandbytes() -> Any:
    from llmctl.quiet import quiet_libraries

    quiet_libraries()
    from bitsandbytes import functional

    return functional


def _by_text_name(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefix = "model." if "norm.weight" in tensors else ""  # A model saved without its head has none.
    return {text_name(prefix + key): value for key, value in tensors.items()}
