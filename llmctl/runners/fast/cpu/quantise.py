"""Quantises weights as bitsandbytes' `quantize_4bit` does on a CPU, bit for bit, without bitsandbytes or torch."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from llmctl.core.precision import Precision
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.checkpoint import BLOCK, NESTED_BLOCK, FourBit
from llmctl.runners.fast.cpu.tiles import FLOAT_TYPES, padded

# fmt: off
_LEVELS: dict[str, np.ndarray] = {
    "nf4": np.array([
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ], np.float32),
    "fp4": np.array([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3], np.float32) / 12,
}
# fmt: on
_LAST_BIN = 65535


def fastest_processor(threads: int) -> _kernels.Processor:
    """Returns a processor with the CPU's best instruction set. Quantising gives the same codes in every set."""
    return _kernels.processor(_kernels.instruction_sets()[0], threads)


def quantise(weight: np.ndarray, precision: Precision, processor: _kernels.Processor) -> FourBit:
    """Returns a matrix's NF4 or FP4 codes, with a scale for each block."""
    rows, columns = weight.shape
    weight = np.ascontiguousarray(weight, weight.dtype if weight.dtype in FLOAT_TYPES else np.float32)
    levels = _LEVELS[precision.quant]
    # The kernel ranks each weight among the sorted levels, and looks up the byte for each two ranks.
    code_by_rank = levels.argsort(kind="stable").astype(np.uint8)
    bounds = _midpoints(levels[code_by_rank])
    code_pairs = code_by_rank[:, None] << 4 | code_by_rank
    codes = np.empty(math.ceil(weight.size / 2), np.uint8)
    absmax = np.empty(math.ceil(weight.size / BLOCK), np.float32)
    float_type = FLOAT_TYPES[weight.dtype]
    call = ("quantise", rows, columns, codes, absmax, float_type, weight.view(np.uint8), bounds, code_pairs)
    _kernels.run(processor, (call,))
    if precision.double_quant:
        absmax = _double_quantise(absmax)
    return FourBit((rows, columns), codes, absmax, levels)


@np.errstate(all="ignore")  # A weight that is not finite is reported when it reaches the logits.
def _double_quantise(absmax: np.ndarray) -> np.ndarray:
    """Returns the scales as they come back from being quantised to 8 bits around their mean."""
    offset = _sum_as_torch(absmax) / np.float32(len(absmax))
    blocks = padded(absmax - offset, NESTED_BLOCK).reshape(-1, NESTED_BLOCK)
    peaks = np.abs(blocks).max(-1, keepdims=True)
    bins = (np.clip(blocks * (1 / peaks), -1, 1) + 1) * np.float32(_LAST_BIN / 2) + 0.5
    return (_level_in_bin().take(bins.astype(np.uint16)) * peaks).ravel()[: len(absmax)] + offset


@cache
def _level_in_bin() -> np.ndarray:
    """Returns the 8-bit level for each of the bins that bitsandbytes cuts [-1, 1] into.

    It is the nearest level of the "dynamic" type, which has both signs of 2**n levels in the nth of seven decades, and
    0 and 1.
    """
    decades = [_midpoints(_linspace_as_torch(2**n + 1)) * np.float32(10.0 ** (n - 6)) for n in range(7)]
    levels = np.sort(np.concatenate([*decades, *map(np.negative, decades), [0, 1]], dtype=np.float32))
    bin_centres = np.arange(_LAST_BIN + 1, dtype=np.float32) * 2 / _LAST_BIN - 1
    return levels[_midpoints(levels).searchsorted(bin_centres)]


def _linspace_as_torch(count: int) -> np.ndarray:
    """Returns `count` even steps from 0.1 to 1, rounded as torch's are: each half is counted from its own end."""
    start = np.float32(0.1)
    places = np.arange(count)
    step = (1 - start) / np.float32(count - 1)
    return np.where(places < count // 2, start + step * places, 1 - step * places[::-1]).astype(np.float32)


def _midpoints(values: np.ndarray) -> np.ndarray:
    return (values[:-1] + values[1:]) / 2


def _sum_as_torch(values: np.ndarray) -> np.ndarray:
    """Returns the fp32 sum, added in the order that torch uses on one x86 thread, and so with the same rounding.

    torch adds rows of four vectors of eight lanes, through a cascade of partial sums.
    """
    vectors, leftover_values = _split_into_groups(values, 8)
    rows, leftover_vectors = _split_into_groups(vectors, 4)
    group_size = 1 << max(4, (len(rows) - 1).bit_length() // 4)
    partial_sums = []
    for _ in range(3):  # At each level of the cascade, every whole group becomes one row of the next.
        groups, leftover_rows = _split_into_groups(rows, group_size)
        partial_sums.append(_sum_in_order(leftover_rows))
        rows = _sum_in_order(groups.swapaxes(0, 1))
    first_vector, *other_vectors = _sum_in_order(np.stack([*partial_sums, _sum_in_order(rows)]))
    lanes = _sum_in_order(np.stack([first_vector, *leftover_vectors, *other_vectors]))
    return _sum_in_order(np.concatenate([leftover_values, lanes]))


def _split_into_groups(array: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the array's whole groups of `size` items, as [groups, size, ...], and the items that are left over."""
    count = len(array) // size
    return array[: count * size].reshape(count, size, *array.shape[1:]), array[count * size :]


def _sum_in_order(terms: np.ndarray) -> np.ndarray:
    """Adds along the first axis, from first to last. numpy's own sum may add in pairs, which rounds differently."""
    return sum(terms, np.zeros(terms.shape[1:], np.float32))
