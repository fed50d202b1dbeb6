"""Converts a base's tensors to the kernels' layouts, one matrix at a time, on its first load."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np

from llmctl.core.precision import Precision
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Parameter, Projection
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.checkpoint import BLOCK, Checkpoint, FourBit
from llmctl.runners.fast.cpu.pack_file import Entry
from llmctl.runners.fast.cpu.quantise import quantise
from llmctl.runners.fast.cpu.tiles import PackedMatrix, pack_floats, pack_four_bit, pack_int8, padded

_ROUNDED = {"bf16": np.dtype(ml_dtypes.bfloat16), "fp16": np.dtype(np.float16)}


def convert(
    checkpoint: Checkpoint,
    architecture: Architecture,
    precision: Precision,
    processor: _kernels.Processor,
    advance: Callable[[int], None],
) -> Iterator[tuple[str, Entry]]:
    """Yields the entries of a pack file, and calls `advance` after each matrix."""
    yield EMBEDDING, {"values": _at_dtype(checkpoint.table(EMBEDDING), precision)}
    for parameter in architecture.find(Parameter):
        yield parameter.key, {"values": checkpoint.parameter(parameter)}
    for projection in (architecture.head, *architecture.projections):
        yield projection.name, vars(_pack(checkpoint, projection, processor))
        advance(1)


def pack_head(table: np.ndarray, precision: Precision) -> PackedMatrix:
    """Packs the head, in int8 if the base is quantised and the dtype is not fp32.

    Beside quantised layers, a head of floats would be a third of the memory that each token reads.
    """
    is_exact = precision.quant == "none" or precision.dtype == "fp32"
    return pack_floats(_at_dtype(table, precision)) if is_exact else pack_int8(table)


def _pack(checkpoint: Checkpoint, projection: Projection, processor: _kernels.Processor) -> PackedMatrix:
    """Packs a projection's modules as one matrix, quantised as they were in training."""
    precision = checkpoint.precision_of(next(iter(projection.modules)))

    def as_trained(module: str, rows: int) -> np.ndarray | FourBit:
        stored = checkpoint.linear(module, rows, projection.columns)
        if isinstance(stored, FourBit) or precision.quant == "int8" or not checkpoint.is_quantised(module):
            return stored
        return quantise(stored, precision, processor)

    parts = [as_trained(module, rows) for module, rows in projection.modules.items()]
    codes = [part for part in parts if isinstance(part, FourBit)]
    blocks_fit_tiles = projection.columns % BLOCK == 0 and all(part.block == BLOCK for part in codes)
    if len(codes) == len(parts) and blocks_fit_tiles:
        packed = pack_four_bit(codes, processor)
    else:
        # Codes that no tile can hold, in blocks that span rows or beside a skipped module, become their values.
        weight = _stack([part.dequantise() if isinstance(part, FourBit) else part for part in parts])
        if projection.name == HEAD:
            packed = pack_head(weight, precision)
        elif precision.quant == "int8" and all(map(checkpoint.is_quantised, projection.modules)):
            packed = pack_int8(weight)
        else:
            packed = pack_floats(_at_dtype(weight, precision))
    if not projection.has_bias:
        return packed
    biases = [checkpoint.read(f"{module}.bias", rows) for module, rows in projection.modules.items()]
    return replace(packed, bias=padded(np.concatenate(biases).astype(np.float32)))


def _stack(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _at_dtype(weight: np.ndarray, precision: Precision) -> np.ndarray:
    """Rounds a weight to the 16-bit type that was asked for, if any.

    Otherwise it stays as it was saved, since the kernels widen it without loss.
    """
    with np.errstate(over="ignore"):  # What overflows is reported when it reaches the logits.
        return weight.astype(_ROUNDED.get(precision.dtype, weight.dtype), copy=False)
