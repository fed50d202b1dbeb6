"""Expands bitsandbytes' 4-bit codes to the values that they stand for, around a fault in its kernel for AVX-512.

That kernel assumes that each row begins a new block of codes. In bitsandbytes 0.50 it gives values that are 25% or
more off for a width such as SigLIP's 4,304.
"""

import copy
from typing import Any

import torch
from bitsandbytes import functional

from llmctl.core.precision import Precision

_VECTOR = 16  # That kernel takes only rows whose width is a multiple of this.


def is_misread(codes: torch.Tensor, state: Any) -> bool:
    """Returns whether bitsandbytes may expand these codes wrongly. `state` is their QuantState."""
    width = state.shape[-1]
    return codes.device.type == "cpu" and width % _VECTOR == 0 and width % state.blocksize != 0


def expand(codes: torch.Tensor, state: Any) -> torch.Tensor:
    """Returns the values that the codes stand for, in the shape and the dtype that `state` gives."""
    shape = state.shape
    if is_misread(codes, state):
        state = copy.copy(state)
        state.shape = torch.Size((shape.numel() // 2, 2))  # Blocks run across rows, so any width gives the same values.
    return functional.dequantize_4bit(codes, state).reshape(shape)


def rounded(weight: torch.Tensor, precision: Precision) -> torch.Tensor:
    """Quantises a weight as transformers does when it loads one, and returns the values that the codes stand for."""
    options = {"quant_type": precision.quant, "compress_statistics": precision.double_quant}
    return expand(*functional.quantize_4bit(weight, blocksize=64, **options))
