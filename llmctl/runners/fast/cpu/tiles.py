"""Matrices in the layouts that csrc/kernels.h describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import ml_dtypes
import numpy as np

from llmctl.runners.fast import _kernels
from llmctl.runners.fast.checkpoint import BLOCK, FourBit

TILE = 16  # Rows that the kernels compute together.
F32, F16, BF16, INT8, INT4, INT16 = range(6)  # As csrc/kernels.h numbers them.
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "exact_gelu": 3}  # Likewise.
FLOAT_TYPES = {np.dtype(np.float32): F32, np.dtype(np.float16): F16, np.dtype(ml_dtypes.bfloat16): BF16}
# The mean of the weights that csrc/coarsen.h gives each code, in 127ths of their block's scale.
DRAFT_LEVELS = np.array([-125, -100, -80, -63, -48, -35, -22, -11, 0, 11, 22, 35, 48, 63, 80, 104], np.int8)
_CACHE_LINE = 64  # In bytes.
_ROWS_AT_ONCE = 256  # Keeps the temporaries small, whatever the matrix.


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix in the kernels' layout. The first axis of every array but `levels` is the rows, or their tiles."""

    type: int
    rows: int
    columns: int
    data: np.ndarray
    row_scales: np.ndarray
    squares: np.ndarray  # Each row's squared length, for DoRA.
    block_scales: np.ndarray | None = None
    levels: np.ndarray | None = None
    bias: np.ndarray | None = None

    def bind(self) -> _kernels.Matrix:
        arrays = (self.data, self.row_scales, self.block_scales, self.levels, self.bias)
        return _kernels.matrix(self.type, self.rows, self.columns, *arrays)


def pack_floats(weight: np.ndarray) -> PackedMatrix:
    """Packs a matrix without loss, in its own float type if the kernels read that type, and otherwise in fp32."""
    dtype = weight.dtype if weight.dtype in FLOAT_TYPES else np.dtype(np.float32)

    def pack(rows: slice) -> Sequence[np.ndarray]:
        piece = weight[rows].astype(dtype, copy=False)
        words = piece
        if FLOAT_TYPES[dtype] == BF16:  # The kernels read bf16 two columns at a time.
            words = np.ascontiguousarray(padded(piece, 2, axis=1)).view(np.uint32)
        row_scales = padded(np.ones(len(piece), np.float32))
        return interleave(words), row_scales, _squared_lengths(piece.astype(np.float32))

    return PackedMatrix(FLOAT_TYPES[dtype], len(weight), weight.shape[1], *_in_pieces(len(weight), pack))


def pack_int8(weight: np.ndarray) -> PackedMatrix:
    """Quantises a matrix to int8, with a scale for each block of a row, and packs it."""

    def pack(rows: slice) -> Sequence[np.ndarray]:
        piece = weight[rows].astype(np.float32)
        blocks = padded(piece, BLOCK, axis=1).reshape(len(piece), -1, BLOCK)
        absmax = np.abs(blocks).max(-1)
        codes = np.rint(blocks * (127 / np.maximum(absmax, 1e-30))[..., None]).astype(np.int8)
        row_scales, block_scales = _split_scales(absmax / 127)
        words = codes.reshape(len(piece), -1).view(np.uint32)
        return interleave(words), row_scales, _squared_lengths(piece), block_scales

    return PackedMatrix(INT8, len(weight), weight.shape[1], *_in_pieces(len(weight), pack))


def pack_shorts(weight: np.ndarray, processor: _kernels.Processor) -> PackedMatrix:
    """Rounds a matrix to 16-bit integers, with a scale for each row, and packs it. csrc/shorts.h says why."""
    rows, columns = weight.shape
    weight = np.ascontiguousarray(weight, weight.dtype if weight.dtype in FLOAT_TYPES else np.float32)
    data = aligned_empty((tile_count(rows), math.ceil(columns / 2), TILE), np.uint32)  # A word holds two columns.
    row_scales, squares = np.empty((2, tile_count(rows) * TILE), np.float32)
    call = ("pack_shorts", rows, columns, FLOAT_TYPES[weight.dtype], weight.view(np.uint8), data, row_scales, squares)
    _kernels.run(processor, (call,))
    return PackedMatrix(INT16, rows, columns, data, row_scales, squares)


def pack_four_bit(parts: Sequence[FourBit], processor: _kernels.Processor) -> PackedMatrix:
    """Stacks matrices whose blocks of 64 lie within rows. The codes are moved, never changed."""
    rows = sum(part.shape[0] for part in parts)
    columns = parts[0].shape[1]
    codes = np.concatenate([part.codes for part in parts])
    absmax = np.concatenate([part.absmax for part in parts]).reshape(rows, -1)
    pair_squares = np.add.outer(parts[0].levels ** 2, parts[0].levels ** 2)
    data = np.zeros((tile_count(rows), columns // 8, TILE), np.uint32)  # A word holds 8 codes.
    squares = np.empty(rows, np.float32)
    _kernels.run(processor, (("tile_codes", rows, columns, codes, absmax, pair_squares, data, squares),))
    levels, unit = _integer_levels(tuple(parts[0].levels.tolist()))
    row_scales, block_scales = _split_scales(absmax * unit)
    return PackedMatrix(INT4, rows, columns, data, row_scales, padded(squares), block_scales, levels)


def coarse_bytes(packed: PackedMatrix) -> int:
    """Returns how much memory `coarsen` needs for a matrix, in whole cache lines."""
    blocks = tile_count(packed.rows) * math.ceil(packed.columns / BLOCK)
    size = blocks * TILE * (BLOCK // 2 + 2)  # Each row of a block has its codes, and a scale in fp16.
    return math.ceil(size / _CACHE_LINE) * _CACHE_LINE


def coarsen(packed: PackedMatrix, processor: _kernels.Processor, memory: np.ndarray | None = None) -> PackedMatrix:
    """Returns a 4-bit copy of a packed matrix of floats. It is quickly made, and its codes are not bitsandbytes'.

    The copy is written to the start of the bytes `memory`, if they are given.
    """
    memory = aligned_empty((coarse_bytes(packed),), np.uint8) if memory is None else memory
    scale_count = tile_count(packed.rows) * TILE * math.ceil(packed.columns / BLOCK)
    codes, rest = np.split(memory, [scale_count * BLOCK // 2])
    block_scales = rest[: 2 * scale_count]
    _kernels.run(processor, (("coarsen", packed.bind(), codes, block_scales),))
    row_scales = packed.row_scales / np.float32(127)
    return replace(packed, type=INT4, data=codes, row_scales=row_scales, block_scales=block_scales, levels=DRAFT_LEVELS)


def interleave(rows: np.ndarray) -> np.ndarray:
    """Rearranges [rows, n] to [tiles, n, TILE], as unsigned integers, since Python's buffers have no bf16."""
    rows = padded(rows.view(f"u{rows.itemsize}"))
    return np.ascontiguousarray(rows.reshape(-1, TILE, rows.shape[1]).transpose(0, 2, 1))


def narrow(rows: np.ndarray, scale: float, processor: _kernels.Processor) -> np.ndarray:
    """Scales fp32 rows and rounds them to fp16, and returns them in the layout of `interleave`."""
    tiles = np.empty((tile_count(len(rows)), rows.shape[1], TILE), np.uint16)
    _kernels.run(processor, (("narrow", *rows.shape, np.ascontiguousarray(rows), scale, tiles),))
    return tiles


def aligned_empty(shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    """Returns an unfilled array that starts on a cache line, so that no vector of a tile lies across two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def tile_count(rows: int) -> int:
    """Returns the number of tiles that hold so many rows."""
    return math.ceil(rows / TILE)


def padded(array: np.ndarray, unit: int = TILE, axis: int = 0) -> np.ndarray:
    """Returns the array with zeros added along an axis, up to a multiple of `unit`."""
    missing = -array.shape[axis] % unit
    if not missing:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, missing)
    return np.pad(array, widths)


def _in_pieces(rows: int, pack: Callable[[slice], Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Calls `pack` on a few rows at a time, and joins each of the arrays that it returns."""
    pieces = [pack(slice(start, start + _ROWS_AT_ONCE)) for start in range(0, rows, _ROWS_AT_ONCE)]
    return [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return padded(np.einsum("ij,ij->i", rows, rows))


def _split_scales(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits block scales into an fp32 factor for each row, and tiled fp16 factors for its blocks.

    The latter are at most 1, so that no scale is out of fp16's range.
    """
    row_scales = np.maximum(np.abs(scales).max(-1), 1e-30).astype(np.float32)
    return padded(row_scales), interleave((scales / row_scales[:, None]).astype(np.float16))


@cache
def _integer_levels(levels: tuple[float, ...]) -> tuple[np.ndarray, float]:
    """Returns the 16 levels as int8 multiples of a unit, and that unit, which is chosen to move them least."""
    exact = np.array(levels)
    # The largest level is 1. Larger integers would cost csrc/avx2_bundles.h more precision than they gain.
    multipliers = np.arange(64, 100, 0.01)[:, None]
    errors = np.square(np.rint(exact * multipliers) / multipliers - exact).sum(-1)
    best = float(multipliers[errors.argmin(), 0])
    return np.rint(exact * best).astype(np.int8), 1 / best
