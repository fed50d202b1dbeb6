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

def linear(
    processor: Processor,
    matrix: Matrix,
    spans: tuple[tuple[int, int, Lora], ...],
    tokens: int,
    x: ndarray,
    out: ndarray,
    norm: ndarray | None,
    eps: float,
    gated: bool,
    accumulate: bool,
    /,
) -> None: ...
def attention(
    processor: Processor,
    batch: Batch,
    layer: int,
    window: int,
    qkv: ndarray,
    out: ndarray,
    q_norm: ndarray | None,
    k_norm: ndarray | None,
    eps: float,
    /,
) -> None: ...
