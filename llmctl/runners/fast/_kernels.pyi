"""The C kernels. csrc/kernels.h gives the layouts. Arrays are C-contiguous; a wrong size raises ValueError."""

from typing import NewType

from numpy import ndarray

Processor = NewType("Processor", object)
Matrix = NewType("Matrix", object)
Lora = NewType("Lora", object)
Batch = NewType("Batch", object)

def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""

def processor(instruction_set: str, threads: int, /) -> Processor:
    """A thread pool, for one caller at a time."""

def matrix(
    type: int,
    rows: int,
    columns: int,
    data: ndarray,
    row_scales: ndarray,
    block_scales: ndarray | None,
    levels: ndarray | None,
    bias: ndarray | None,
    /,
) -> Matrix: ...
def lora(
    type: int,
    rows: int,
    columns: int,
    down_rows: int,
    rank: int,
    down: ndarray,
    down_scales: ndarray,
    up: ndarray,
    starts: ndarray,
    magnitude: ndarray | None,
    bias: ndarray | None,
    /,
) -> Lora: ...
def batch(
    type: int,
    layers: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    extents: tuple[tuple[int, int], ...],
    pages: tuple[ndarray, ...],
    rope: ndarray,
    /,
) -> Batch:
    """An extent is a sequence's (position, new tokens). Each takes the next pages that it needs."""

# matrix, spans of (first token, end, lora), tokens, x, out, norm, eps, gated, accumulate
LinearCall = tuple[Matrix, tuple[tuple[int, int, Lora], ...], int, ndarray, ndarray, ndarray | None, float, bool, bool]
# batch, layer, window, qkv, out, query norm, key norm, eps
AttentionCall = tuple[Batch, int, int, ndarray, ndarray, ndarray | None, ndarray | None, float]

def run(processor: Processor, calls: tuple[LinearCall | AttentionCall, ...], /) -> None:
    """Checks every call, and then runs them in order without the GIL."""
