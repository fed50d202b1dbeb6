"""Tells whether two folders hold the same model, by their weights: a base and its instruct version share all else."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from llmctl.bases.weights import listed_weights
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import read_json
from llmctl.files.tensors import Tensor, open_tensors

# What saving a model again as bf16 or as fp16 can change a weight by.
_RELATIVE_ROUNDING = 2**-8
_ABSOLUTE_ROUNDING = 1e-7


def same_weights(one: Path, other: Path) -> bool | None:
    """Returns whether two model folders have the same weights, or None if their files cannot tell.

    Only the first row of each matrix that both have is compared, whatever its dtype and file.
    """
    if one.samefile(other):
        return True
    with suppress(LlmctlError, OSError):  # A file that cannot be read is for the load to report.
        matrices = _matrices(one)
        other_matrices = _matrices(other)
        if shared := matrices.keys() & other_matrices.keys():
            return all(_first_rows_match(matrices[name], other_matrices[name]) for name in shared)
    return None


def _matrices(folder: Path) -> dict[str, Tensor]:
    """Returns a model's two-dimensional weights by name, unread.

    The result is empty for a model that is stored quantised, or as a pickle, which would take torch to read.
    """
    files = listed_weights(folder)
    if any(file.suffix != ".safetensors" for file in files):
        return {}
    if not {"quantization_config", "quantization"}.isdisjoint(read_json(folder / "config.json")):
        return {}
    tensors = {name: tensor for file in files for name, tensor in open_tensors(file).items()}
    return {name: tensor for name, tensor in tensors.items() if len(tensor.shape) == 2 and tensor.size}


def _first_rows_match(one: Tensor, other: Tensor) -> bool:
    """Returns whether two matrices have the same first row, but for rounding.

    Their numbers of rows may differ, since a vocabulary can be padded.
    """
    if one.shape[1] != other.shape[1]:
        return False
    first, second = (tensor.at(0).read().astype(np.float32) for tensor in (one, other))
    return np.allclose(first, second, rtol=_RELATIVE_ROUNDING, atol=_ABSOLUTE_ROUNDING)
