"""Whether two folders hold the same model. A base and its instruct twin differ in nothing but their weights."""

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
    """Compares the first row of every matrix, whatever its dtype and file. Returns None if the files cannot tell."""
    if one.samefile(other):
        return True
    with suppress(LlmctlError, OSError):  # A file that cannot be read is for the load to report.
        ours = _matrices(one)
        theirs = _matrices(other)
        if shared := ours.keys() & theirs.keys():
            return all(_start_alike(ours[name], theirs[name]) for name in shared)
    return None


def _matrices(folder: Path) -> dict[str, Tensor]:
    """Returns none for a model that is stored quantised, or as a pickle, which would take torch to read."""
    files = listed_weights(folder)
    if any(file.suffix != ".safetensors" for file in files):
        return {}
    if not {"quantization_config", "quantization"}.isdisjoint(read_json(folder / "config.json")):
        return {}
    tensors = {name: tensor for file in files for name, tensor in open_tensors(file).items()}
    return {name: tensor for name, tensor in tensors.items() if len(tensor.shape) == 2 and tensor.size}


def _start_alike(one: Tensor, other: Tensor) -> bool:
    """The number of rows may differ, since a vocabulary can be padded."""
    if one.shape[1] != other.shape[1]:
        return False
    first, second = (tensor.at(0).read().astype(np.float32) for tensor in (one, other))
    return np.allclose(first, second, rtol=_RELATIVE_ROUNDING, atol=_ABSOLUTE_ROUNDING)
