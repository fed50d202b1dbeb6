"""What bitsandbytes' `quantize_4bit` gives on a CPU, bit for bit, without it or torch."""

from __future__ import annotations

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
    """For quantising, which gives the same codes in every instruction set."""
    return _kernels.processor(_kernels.instruction_sets()[0], threads)


def quantise(weight: np.ndarray, precision: Precision, processor: _kernels.Processor) -> FourBit:
    levels, (rows, columns) = _LEVELS[precision.quant], weight.shape
    order = levels.argsort(kind="stable").astype(np.uint8)
    weight = np.ascontiguousarray(weight, weight.dtype if weight.dtype in FLOAT_TYPES else np.float32)
    codes, absmax = np.empty(-(-weight.size // 2), np.uint8), np.empty(-(-weight.size // BLOCK), np.float32)
    given = FLOAT_TYPES[weight.dtype], weight.view(np.uint8), _midpoints(levels[order]), order[:, None] << 4 | order
    _kernels.run(processor, (("quantise", rows, columns, codes, absmax, *given),))
    return FourBit((rows, columns), codes, _through_eight_bits(absmax) if precision.double_quant else absmax, levels)


@np.errstate(all="ignore")  # A weight that is not finite is reported when it reaches the logits.
def _through_eight_bits(absmax: np.ndarray) -> np.ndarray:
    offset = _sum(absmax) / np.float32(len(absmax))
    blocks = padded(absmax - offset, NESTED_BLOCK).reshape(-1, NESTED_BLOCK)
    peaks = np.abs(blocks).max(-1, keepdims=True)
    bins = (np.clip(blocks * (1 / peaks), -1, 1) + 1) * np.float32(_LAST_BIN / 2) + 0.5
    return (_level_in_bin().take(bins.astype(np.uint16)) * peaks).ravel()[: len(absmax)] + offset


@cache
def _level_in_bin() -> np.ndarray:
    """bitsandbytes cuts [-1, 1] into bins, and takes the level of its 8-bit "dynamic" type that is nearest to each."""
    decades = [_midpoints(_linspace(2**n + 1)) * np.float32(10.0 ** (n - 6)) for n in range(7)]
    levels = np.sort(np.concatenate([*decades, *map(np.negative, decades), [0, 1]], dtype=np.float32))
    return levels[_midpoints(levels).searchsorted(np.arange(_LAST_BIN + 1, dtype=np.float32) * 2 / _LAST_BIN - 1)]


def _linspace(count: int) -> np.ndarray:
    """From 0.1 to 1, rounded as torch's is: each half is counted from its own end."""
    start, places = np.float32(0.1), np.arange(count)
    step = (1 - start) / np.float32(count - 1)
    return np.where(places < count // 2, start + step * places, 1 - step * places[::-1]).astype(np.float32)


def _midpoints(values: np.ndarray) -> np.ndarray:
    return (values[:-1] + values[1:]) / 2


def _sum(values: np.ndarray) -> np.ndarray:
    """In the order of torch's on one x86 thread: four vectors of eight lanes, through a cascade of partial sums."""
    vectors, loose = _in_groups(values, 8)
    rows, spare = _in_groups(vectors, 4)
    width, sums = 1 << max(4, (len(rows) - 1).bit_length() // 4), []
    for _ in range(3):
        groups, rest = _in_groups(rows, width)
        sums.append(_in_order(rest))
        rows = _in_order(groups.swapaxes(0, 1))
    first, *others = _in_order(np.stack([*sums, _in_order(rows)]))
    return _in_order(np.concatenate([loose, _in_order(np.stack([first, *spare, *others]))]))


def _in_groups(array: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """And what is left over."""
    count = len(array) // size
    return array[: count * size].reshape(count, size, *array.shape[1:]), array[count * size :]


def _in_order(terms: np.ndarray) -> np.ndarray:
    return sum(terms, np.zeros(terms.shape[1:], np.float32))
