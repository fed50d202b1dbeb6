"""Opens files of tensors, whose tensors are then read one at a time as numpy arrays."""

import json
import math
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header, in so many bytes.
_ZIP_MAGIC = b"PK"


class _Stamp(NamedTuple):
    """A file's size and time, which show whether it has changed since its header was read."""

    size: int
    modified_ns: int


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet. `read` gives it in its stored dtype; bf16 is `ml_dtypes.bfloat16`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    read_rows: Callable[[int, int], np.ndarray] | None = None  # Reads rows start to stop, if the file allows that.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, index: int) -> "Tensor":
        """Returns the tensor at one index of the first axis, such as one expert of a stack, still unread."""

        def read() -> np.ndarray:
            return self.read_rows(index, index + 1)[0] if self.read_rows else self.read()[index].copy()

        return Tensor(self.shape[1:], self.dtype, read)

    def part(self, *where: slice) -> "Tensor":
        """Returns a slice of this tensor, still unread. `where` has a slice for each of the first axes."""
        shape = np.broadcast_to(0, self.shape)[where].shape
        return Tensor(shape, self.dtype, lambda: np.ascontiguousarray(self.read()[where]))

    def transposed(self) -> "Tensor":
        """Returns this tensor with its axes reversed, still unread."""
        return Tensor(self.shape[::-1], self.dtype, lambda: np.ascontiguousarray(self.read().T))


def open_tensors(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors file or a torch pickle, by name. Only a pickle imports torch."""
    check_is_data(path)
    return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors file, reading only its header. Raises LlmctlError if it is damaged or cut.

    The safetensors library is not used, since it keeps the file mapped: that counts as our memory, and locks the file
    on Windows.
    """
    with path.open("rb") as file:
        stamp = _stamp(file.fileno())
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + header_size
        if data_start > limits.TENSOR_HEADER_BYTES:
            raise _damaged_error(path)
        if data_start > stamp.size:
            raise _cut_off_error(path, stamp.size, data_start)
        header = file.read(header_size)
    tensors = {}
    data_end = data_start
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            shape = tuple(entry["shape"])
            dtype = _DTYPES[entry["dtype"]]
            start, stop = entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (start, stop, *shape)):
                raise _damaged_error(path)
            if stop - start != np.broadcast_to(np.empty((), dtype), shape).nbytes:  # numpy refuses an absurd shape.
                raise _damaged_error(path)
            location = (path, stamp, data_start + start, shape, dtype)
            tensors[name] = Tensor(shape, dtype, partial(_read, *location), partial(_read_rows, *location))
            data_end = max(data_end, data_start + stop)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged_error(path) from error
    if data_end > stamp.size:
        raise _cut_off_error(path, stamp.size, data_end)
    return tensors


def _read(path: Path, stamp: _Stamp, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Reads one array from an offset in a file. Raises LlmctlError if the file has changed since `stamp` was taken."""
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
    path: Path, stamp: _Stamp, offset: int, shape: tuple[int, ...], dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    """Reads the rows from `start` up to `stop` of the array that lies at an offset in a file."""
    skipped_bytes = start * math.prod(shape[1:]) * dtype.itemsize
    return _read(path, stamp, offset + skipped_bytes, (min(stop, shape[0]) - start, *shape[1:]), dtype)


def _stamp(descriptor: int) -> _Stamp:
    status = os.fstat(descriptor)
    return _Stamp(status.st_size, status.st_mtime_ns)


def _open_pickle(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a state dict that torch saved. No code in the pickle is run.

    The file's first bytes are checked before torch is imported, which takes seconds.
    """
    import pickle
    import warnings

    is_whole_zip = zipfile.is_zipfile(path)
    with path.open("rb") as file:
        magic = file.read(2)
    if magic == _ZIP_MAGIC and not is_whole_zip:
        raise LlmctlError(f"{path} is cut off.", _COPY_AGAIN, code="truncated")
    if magic != _ZIP_MAGIC and not magic.startswith(pickle.PROTO):
        raise _damaged_error(path)

    import torch

    is_mapped = is_whole_zip and path.stat().st_size > limits.UNMAPPED_PICKLE_BYTES
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError as error:
        message = f"{path} holds Python objects besides tensors, and opening those could run code."
        raise LlmctlError(message, "Save just the state dict, as safetensors.", code="unsafe_pickle") from error
    except Exception as error:  # A damaged pickle can fail in any way.
        raise _damaged_error(path) from error
    if isinstance(state, dict) and isinstance(state.get("model"), dict):  # A file to resume training from.
        state = state["model"]
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise LlmctlError(f"{path} is not a state dict of tensors.", "Name a file of weights.", code="damaged")
    return {str(name): _from_torch(value) for name, value in state.items()}


def _from_torch(value: Any) -> Tensor:
    """Wraps a torch tensor as a Tensor. It is read by way of its bytes, since torch cannot give bf16 to numpy."""
    import torch

    shape = tuple(value.shape)
    dtype = np.dtype(str(value.dtype).removeprefix("torch."))

    def read() -> np.ndarray:
        flat = value.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return flat.view(torch.uint8).numpy().view(dtype).reshape(shape)

    return Tensor(shape, dtype, read)


def _damaged_error(path: Path) -> LlmctlError:
    return LlmctlError(f"{path} is damaged, or is not a file of tensors.", _COPY_AGAIN, code="damaged")


def _cut_off_error(path: Path, size: int, needed: int) -> LlmctlError:
    message = f"{path} is cut off: it has {size:,} bytes and needs at least {needed:,}."
    return LlmctlError(message, _COPY_AGAIN, code="truncated")


def to_torch(array: np.ndarray) -> Any:
    """Returns a torch tensor that shares a numpy array's memory, even for bf16, which torch cannot take directly."""
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def floats(tensor: Tensor) -> np.ndarray:
    """Reads a tensor, and returns its values as float32."""
    return tensor.read().astype(np.float32, copy=False)
