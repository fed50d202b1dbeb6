"""The C kernels. csrc/kernels.h gives the layouts. Arrays are C-contiguous; a wrong size raises ValueError."""

from typing import Any, NewType

from numpy import ndarray

Processor = NewType("Processor", object)
Matrix = NewType("Matrix", object)
Lora = NewType("Lora", object)
Attention = NewType("Attention", object)
Sequences = NewType("Sequences", object)
DeltaNet = NewType("DeltaNet", object)
Segments = NewType("Segments", object)

class CheckedCall: ...

def version() -> str:
    """Returns the version of this interface that was compiled."""

def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU can run, best first."""

def processor(instruction_set: str, threads: int, /) -> Processor:
    """Returns a thread pool that runs the kernels, for one caller at a time."""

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
def attention(
    heads: int,
    kv_heads: int,
    head_size: int,
    rope_size: int,
    projected: int,
    gated: bool,
    normalises_values: bool,
    query_norm: ndarray | None,
    key_norm: ndarray | None,
    eps: float,
    score_cap: float = 0,
    /,
) -> Attention: ...
def sequences(
    type: int, page_bytes: int, window: int, extents: tuple[tuple[int, ...], ...], pages: tuple[ndarray, ...], /
) -> Sequences:
    """Binds a step's sequences to their KV pages.

    An extent is a sequence's (position, new tokens), and optionally whether each of those also sees the later ones.
    Each extent takes the next of `pages`, as many as it sees.
    """

def delta_net(
    offset: int,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    taps: int,
    convolution: ndarray,
    decay: ndarray,
    decay_bias: ndarray,
    norm: ndarray,
    eps: float,
    /,
) -> DeltaNet: ...
def segments(state_bytes: int, rows: int, segments: tuple[tuple[int, int, ndarray, ndarray], ...], /) -> Segments:
    """Binds runs of tokens to their recurrent states.

    A segment is (first row, tokens, the state to read, the state to write). No two may be of one sequence.
    """

# An operation's name, and its arguments:
#   "linear", matrix, spans of (first token, end, lora), tokens, x, out, norm, eps, activation, accumulate
#   "attention", attention, sequences, offset in a page, rope, scales, qkv, out
#   "delta_net", delta_net, segments, qkvz, gates, out
#   "short_convolution", offset in a state, taps, channels, weights, segments, bcx, out
#   "add_norm", rows, width, out, x, weight, eps, scale
#   "gate", rows, width, out, x, how many runs of `width` a row of x has, which to take, activation
#   "cap", rows, width, out, limit
#   "quantise", rows, columns, codes, absmax, type, weights, bounds, code_pairs
#   "tile_codes", rows, columns, codes, absmax, pair_squares, tiles, squares
#   "coarsen", matrix, codes, block_scales
#   "narrow", rows, columns, values, scale, tiles
#   "norm", rows, width, out, x, weight, bias (None for an RMS norm), eps
#   "activate", rows, width, out, activation
#   "rotate", rows, width, out, rope, sections in a head, half of a section's size
#   "pack_shorts", rows, columns, type, weights, tiles, row_scales, squares
#   "pack_keys", heads, head_size, patches, packed, keys, values
#   "patch_attention", heads, head_size, patches, packed, query_count, queries, scale, out
#   "block_masses", count, logits, peak, temperature, floor, masses
Call = tuple[Any, ...]

def checked(call: Call, /) -> CheckedCall:
    """Checks a call once, so that `run` need not check it each time."""

def run(processor: Processor, calls: tuple[Call | CheckedCall, ...], /) -> None:
    """Checks every call, and then runs them in order without the GIL."""
