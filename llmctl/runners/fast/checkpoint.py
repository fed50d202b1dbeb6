"""A base's tensors, checked against the config, and which of them training saw quantised."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from llmctl.bases.base import Base
from llmctl.bases.weights import open_weights
from llmctl.core.errors import LlmctlError
from llmctl.core.precision import Precision
from llmctl.files.tensors import Tensor
from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Experts, Parameter, Table
from llmctl.models.names import EMBEDDING, HEAD, text_name
from llmctl.runners.quantised import quantisation_rule

Lookup = Callable[[Sequence[int]], np.ndarray]  # From token ids to their rows of a table.

BLOCK = 64  # Weights that share a scale.
NESTED_BLOCK = 256  # Scales that share a scale under double quantisation. bitsandbytes' matmul needs this number.


class Nested(NamedTuple):
    """Double-quantised scales: a scale is levels[code] * absmax[its block] + offset."""

    codes: np.ndarray
    absmax: np.ndarray
    levels: np.ndarray
    offset: float
    block: int


@dataclass(frozen=True)
class FourBit:
    """bitsandbytes' codes: a weight is levels[code] * absmax[its block], counting blocks through the flat matrix."""

    shape: tuple[int, int]
    codes: np.ndarray  # Two to a byte, the first in the high nibble.
    absmax: np.ndarray  # After the round trip through double quantisation, if that is on.
    levels: np.ndarray
    block: int = BLOCK
    nested: Nested | None = None  # How a checkpoint stored `absmax`.

    def dequantise(self) -> np.ndarray:
        size = self.shape[0] * self.shape[1]
        pairs = np.stack([np.repeat(self.levels, 16), np.tile(self.levels, 16)], axis=1)  # Each byte's two levels.
        unscaled = pairs[self.codes].ravel()[:size]
        scales = np.repeat(self.absmax, self.block)[:size]
        return (unscaled * scales).reshape(self.shape)


def check_readable(config: Mapping[str, Any], precision: Precision) -> None:
    """Raises Unsupported if the base's files are quantised in a way that Checkpoint cannot read."""
    if config.get("quantization_config") and not (precision.prequantised and precision.is_four_bit):
        raise Unsupported("the base's files are quantised, and not to bitsandbytes' 4 bits")


class WeightFiles:
    """Some of a base's tensors, by name. A missing or misshapen tensor raises LlmctlError."""

    def __init__(self, base: Base, tensors: dict[str, Tensor]) -> None:
        self._name = base.resolved
        self._tensors = tensors

    def has(self, key: str) -> bool:
        return key in self._tensors

    def read(self, key: str, *shape: int) -> np.ndarray:
        return self._find(key, shape).read()

    def _stored_codes(self, key: str, shape: tuple[int, int]) -> FourBit:
        """Reads a weight that bitsandbytes saved in 4 bits, and expands its scales if they are quantised too."""
        kind = "fp4" if self.has(f"{key}.quant_state.bitsandbytes__fp4") else "nf4"
        state = json.loads(self._find(f"{key}.quant_state.bitsandbytes__{kind}").read().tobytes())
        if tuple(state["shape"]) != shape:
            raise self._wrong_shape(key, tuple(state["shape"]), shape)
        absmax = self.read(f"{key}.absmax", math.ceil(shape[0] * shape[1] / state["blocksize"]))
        nested = None
        if block := state.get("nested_blocksize"):
            peaks = self.read(f"{key}.nested_absmax", math.ceil(len(absmax) / block))
            nested = Nested(absmax, peaks, self.read(f"{key}.nested_quant_map", 256), state["nested_offset"], block)
            absmax = nested.levels[absmax] * peaks.repeat(block)[: len(absmax)] + np.float32(nested.offset)
        codes = self._find(key).read().view(np.uint8).ravel()
        levels = self.read(f"{key}.quant_map", 16)
        return FourBit(shape, codes, absmax.astype(np.float32), levels.astype(np.float32), state["blocksize"], nested)

    def _find(self, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if key not in self._tensors:
            message = f"The weights of {self._name} lack {key}."
            raise LlmctlError(message, "Copy or download the whole model again.", code="base_weights_missing")
        if shape is not None and self._tensors[key].shape != shape:
            raise self._wrong_shape(key, self._tensors[key].shape, shape)
        return self._tensors[key]

    def _wrong_shape(self, key: str, actual: tuple[int, ...], wanted: tuple[int, ...]) -> LlmctlError:
        message = f"In {self._name}, {key} has the shape {list(actual)}, but config.json implies {list(wanted)}."
        return LlmctlError(message, "Use the config.json that was saved with these weights.", code="bad_config")


class Checkpoint(WeightFiles):
    """A base's weight files, read by text-only names."""

    def __init__(self, base: Base, architecture: Architecture, precision: Precision) -> None:
        super().__init__(base, _by_text_name(open_weights(base)))
        self._architecture = architecture
        self._precision = precision
        for block in architecture.find(Experts):
            self._unstack(block)
        self._is_quantised_at_load = quantisation_rule(base, architecture, precision)

    def parameter(self, parameter: Parameter) -> np.ndarray:
        """Returns a parameter in fp32, with its offset added."""
        return self.read(parameter.key, *parameter.shape).astype(np.float32) + np.float32(parameter.offset)

    def table(self, name: str) -> np.ndarray:
        return self.unread_table(name).read()

    def unread_table(self, name: str) -> Tensor:
        """Returns an embedding or the head, without reading it. A tied model may have saved either for both."""
        if self._architecture.tied and f"{name}.weight" not in self._tensors:
            name = {EMBEDDING: HEAD, HEAD: EMBEDDING}.get(name, name)
        same_shape = EMBEDDING if name == HEAD else name  # A tied architecture does not list the head.
        return self._find(f"{name}.weight", self._architecture.tensors[f"{same_shape}.weight"])

    def rows(self, table: Table) -> Lookup:
        """Returns a function that reads a table's rows from its file as needed. A pickle is read whole at once."""
        tensor = self.unread_table(table.name)
        if read_rows := tensor.read_rows:
            return lambda tokens: np.concatenate([read_rows(token, token + 1) for token in tokens])
        return partial(tensor.read().take, axis=0)

    def is_quantised(self, module: str) -> bool:
        """Returns whether a linear module is stored quantised, or is to be quantised as it loads."""
        if self._is_quantised_expert(module):
            return True
        if self._precision.prequantised:
            return self._is_stored_quantised(module)
        return self._is_quantised_at_load(module)

    def precision_of(self, module: str) -> Precision:
        """Returns the precision that a linear module is quantised to, if it is."""
        if self._is_quantised_expert(module):
            return replace(self._precision, quant=self._precision.expert_quant)
        return self._precision

    def _is_quantised_expert(self, module: str) -> bool:
        if self._precision.quantises_routers:  # Training took experts as any linear layer, so it may have skipped some.
            return False
        return self._precision.expert_quant != "none" and module in self._architecture.expert_weights

    def _is_stored_quantised(self, module: str) -> bool:
        return self._precision.prequantised and f"{module}.weight.absmax" in self._tensors

    def linear(self, module: str, rows: int, columns: int) -> np.ndarray | FourBit:
        """Returns a module's weight as it is stored: 4-bit codes, or floats."""
        if self._is_stored_quantised(module):
            return self._stored_codes(f"{module}.weight", (rows, columns))
        return self.table(HEAD) if module == HEAD else self.read(f"{module}.weight", rows, columns)

    def _unstack(self, block: Experts) -> None:
        """Gives each expert's weights their own names, if they were saved stacked."""
        for stack, projections in block.stacks.items():
            key = f"{block.name}.{stack}"
            if not self.has(key):
                continue
            tensor = self._find(key, (len(projections), projections[0].rows, projections[0].columns))
            for expert, projection in enumerate(projections):
                for module, rows in projection.slices.items():
                    self._tensors[f"{module}.weight"] = tensor.at(expert).part(rows)


def _by_text_name(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # A model that was saved without its head lacks this prefix.
    prefix = "model." if "embed_tokens.weight" in tensors else ""
    return {text_name(prefix + key): value for key, value in tensors.items()}
