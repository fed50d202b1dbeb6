"""Matrices in the layouts that csrc/kernels.h describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from llmctl.runners.fast import _kernels
from llmctl.runners.fast.checkpoint import BLOCK, FourBit

TILE = 16
F32, F16, BF16, INT8, INT4 = range(5)
FLOAT_TYPES = {np.dtype(np.float32): F32, np.dtype(np.float16): F16, np.dtype(ml_dtypes.bfloat16): BF16}
_ROWS_AT_ONCE = 256  # Keeps the temporaries small, whatever the matrix.


@dataclass(frozen=True)
class Packed:
    """Every array but `levels` starts with the rows or their tiles."""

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


def pack_floats(weight: np.ndarray) -> Packed:
    """Lossless."""
    dtype = weight.dtype if weight.dtype in FLOAT_TYPES else np.dtype(np.float32)

    def pack(rows: slice) -> Sequence[np.ndarray]:
        piece = weight[rows].astype(dtype, copy=False)
        words = piece if FLOAT_TYPES[dtype] != BF16 else np.ascontiguousarray(padded(piece, 2, axis=1)).view(np.uint32)
        return interleave(words), padded(np.ones(len(piece), np.float32)), _squares(piece.astype(np.float32))

    return Packed(FLOAT_TYPES[dtype], len(weight), weight.shape[1], *_in_pieces(len(weight), pack))


def pack_int8(weight: np.ndarray) -> Packed:
    def pack(rows: slice) -> Sequence[np.ndarray]:
        piece = weight[rows].astype(np.float32)
        blocks = padded(piece, BLOCK, axis=1).reshape(len(piece), -1, BLOCK)
        absmax = np.abs(blocks).max(-1)
        codes = np.rint(blocks * (127 / np.maximum(absmax, 1e-30))[..., None]).astype(np.int8)
        row_scales, block_scales = _split_scales(absmax / 127)
        return interleave(codes.reshape(len(piece), -1).view(np.uint32)), row_scales, _squares(piece), block_scales

    return Packed(INT8, len(weight), weight.shape[1], *_in_pieces(len(weight), pack))


def pack_four_bit(parts: Sequence[FourBit], processor: _kernels.Processor) -> Packed:
    """Stacks matrices whose blocks of 64 lie within rows. The codes are moved, never changed."""
    rows, columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
    codes = np.concatenate([part.codes for part in parts])
    absmax = np.concatenate([part.absmax for part in parts]).reshape(rows, -1)
    pair_squares = np.add.outer(parts[0].levels ** 2, parts[0].levels ** 2)
    data, squares = np.zeros((-(-rows // TILE), columns // 8, TILE), np.uint32), np.empty(rows, np.float32)
    _kernels.run(processor, (("tile_codes", rows, columns, codes, absmax, pair_squares, data, squares),))
    levels, unit = _integer_levels(tuple(parts[0].levels.tolist()))
    row_scales, block_scales = _split_scales(absmax * unit)
    return Packed(INT4, rows, columns, data, row_scales, padded(squares), block_scales, levels)


def interleave(rows: np.ndarray) -> np.ndarray:
    """[rows, n] to [tiles, n, TILE], as unsigned integers: Python's buffers have no bf16."""
    rows = padded(rows.view(f"u{rows.itemsize}"))
    return np.ascontiguousarray(rows.reshape(-1, TILE, rows.shape[1]).transpose(0, 2, 1))


def narrow(rows: np.ndarray, scale: float, processor: _kernels.Processor) -> np.ndarray:
    """As `interleave`, of fp32 rows scaled and rounded to fp16."""
    tiles = np.empty((-(-len(rows) // TILE), rows.shape[1], TILE), np.uint16)
    _kernels.run(processor, (("narrow", *rows.shape, np.ascontiguousarray(rows), scale, tiles),))
    return tiles


def padded(array: np.ndarray, unit: int = TILE, axis: int = 0) -> np.ndarray:
    missing = -array.shape[axis] % unit
    return np.pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)]) if missing else array


def _in_pieces(rows: int, pack: Callable[[slice], Sequence[np.ndarray]]) -> list[np.ndarray]:
    pieces = [pack(slice(start, start + _ROWS_AT_ONCE)) for start in range(0, rows, _ROWS_AT_ONCE)]
    return [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]


def _squares(rows: np.ndarray) -> np.ndarray:
    return padded(np.einsum("ij,ij->i", rows, rows))


def _split_scales(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A factor for each row, and under it fp16 factors of at most 1, so that no scale is out of fp16's range."""
    row_scales = np.maximum(np.abs(scales).max(-1), 1e-30).astype(np.float32)
    return padded(row_scales), interleave((scales / row_scales[:, None]).astype(np.float16))


@cache
def _integer_levels(levels: tuple[float, ...]) -> tuple[np.ndarray, float]:
    """The 16 levels as int8 multiples of the unit that moves them least."""
    exact, counts = np.array(levels), np.arange(64, 127.4, 0.01)[:, None]
    best = float(counts[np.square(np.rint(exact * counts) / counts - exact).sum(-1).argmin(), 0])
    return np.rint(exact * best).astype(np.int8), 1 / best
