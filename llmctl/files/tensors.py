"""Tensors on disk, read one at a time as numpy arrays."""

import json
import math
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import check_is_data, unreadable

_DTYPES = {
    name: np.dtype(kind)
    for name, kind in {
        "F64": "f8", "F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1",
        "U64": "u8", "U32": "u4", "U16": "u2", "U8": "u1", "BOOL": "?",
    }.items()
}  # fmt: skip
_COPY_AGAIN = "Copy or download it again, or use another checkpoint."


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet. `read` gives it in its stored dtype; bf16 is `ml_dtypes.bfloat16`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    read_rows: Callable[[int, int], np.ndarray] | None = None  # From start to stop, if the file allows it.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, index: int) -> "Tensor":
        """One of a stack."""

        def read() -> np.ndarray:
            return self.read_rows(index, index + 1)[0] if self.read_rows else self.read()[index].copy()

        return Tensor(self.shape[1:], self.dtype, read)

    def part(self, *where: slice) -> "Tensor":
        shape = np.broadcast_to(0, self.shape)[where].shape
        return Tensor(shape, self.dtype, lambda: np.ascontiguousarray(self.read()[where]))

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], self.dtype, lambda: np.ascontiguousarray(self.read().T))


def open_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file or a torch pickle. Only a pickle imports torch."""
    check_is_data(path)
    return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    # The safetensors library keeps the file mapped, which counts as our memory and locks it on Windows.
    with path.open("rb") as file:
        stamp = _stamp(file.fileno())
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > limits.TENSOR_HEADER_BYTES:
            raise _damaged(path)
        if start > stamp[0]:
            raise _cut_off(path, stamp[0], start)
        header = file.read(start - 8)
    tensors, end = {}, start
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            shape, dtype, (first, last) = tuple(entry["shape"]), _DTYPES[entry["dtype"]], entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (first, last, *shape)):
                raise _damaged(path)
            if last - first != np.broadcast_to(np.empty((), dtype), shape).nbytes:  # numpy refuses an absurd shape.
                raise _damaged(path)
            place = (path, stamp, start + first, shape, dtype)
            tensors[name] = Tensor(shape, dtype, partial(_read, *place), partial(_read_rows, *place))
            end = max(end, start + last)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path) from error
    if end > stamp[0]:
        raise _cut_off(path, stamp[0], end)
    return tensors


def _read(path: Path, stamp: tuple[int, int], offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        with path.open("rb") as file:
            data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
            file.seek(offset)
            # Checked afterwards, since a trainer may begin to save in the middle of the read.
            if file.readinto(data.data) != len(data) or _stamp(file.fileno()) != stamp:
                message = f"{path} changed while it was being loaded."
                raise LlmctlError(message, "Try again once it is saved.", code="file_changed")
    except OSError as error:
        raise unreadable(path, error) from error
    return data.view(dtype).reshape(shape)


def _read_rows(
    path: Path, stamp: tuple[int, int], offset: int, shape: tuple[int, ...], dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    skipped = start * math.prod(shape[1:]) * dtype.itemsize
    return _read(path, stamp, offset + skipped, (min(stop, shape[0]) - start, *shape[1:]), dtype)


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _open_pickle(path: Path) -> dict[str, Tensor]:
    import pickle
    import warnings

    whole_zip = zipfile.is_zipfile(path)
    with path.open("rb") as file:
        magic = file.read(2)
    if magic == b"PK" and not whole_zip:
        raise LlmctlError(f"{path} is cut off.", _COPY_AGAIN, code="truncated")
    if magic != b"PK" and not magic.startswith(pickle.PROTO):
        raise _damaged(path)

    import torch

    mapped = whole_zip and path.stat().st_size > limits.UNMAPPED_PICKLE_BYTES
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        message = f"{path} holds Python objects besides tensors, and opening those could run code."
        raise LlmctlError(message, "Save just the state dict, as safetensors.", code="unsafe_pickle") from error
    except Exception as error:  # A damaged pickle can fail in any way.
        raise _damaged(path) from error
    if isinstance(state, dict) and isinstance(state.get("model"), dict):  # A file to resume training from.
        state = state["model"]
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise LlmctlError(f"{path} is not a state dict of tensors.", "Name a file of weights.", code="damaged")
    return {str(name): _from_torch(value) for name, value in state.items()}


def _from_torch(value: Any) -> Tensor:
    import torch

    shape, dtype = tuple(value.shape), np.dtype(str(value.dtype).removeprefix("torch."))

    def read() -> np.ndarray:
        flat = value.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return flat.view(torch.uint8).numpy().view(dtype).reshape(shape)

    return Tensor(shape, dtype, read)


def _damaged(path: Path) -> LlmctlError:
    return LlmctlError(f"{path} is damaged, or is not a file of tensors.", _COPY_AGAIN, code="damaged")


def _cut_off(path: Path, size: int, needed: int) -> LlmctlError:
    message = f"{path} is cut off: it has {size:,} bytes and needs at least {needed:,}."
    return LlmctlError(message, _COPY_AGAIN, code="truncated")


def to_torch(array: np.ndarray) -> Any:
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def floats(tensor: Tensor) -> np.ndarray:
    return tensor.read().astype(np.float32, copy=False)
