"""A file of named entries whose arrays are used in place, through a memory map.

The arrays come first, each on a 64-byte boundary; then a JSON index, which gives each array's checksum; then the
index's length and checksum, and the magic. safetensors would need every shape before the first array is written,
aligns to just 8 bytes, and cannot tell damage.
"""

import io
import json
import mmap
import os
import struct
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import ml_dtypes  # noqa: F401 (teaches numpy the name "bfloat16")
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

Entry = dict[str, Any]  # Arrays, and values that JSON can hold.

_MAGIC = b"llmctlpk"
_TRAILER = struct.Struct("<QQ8s")
_PIECE = 1 << 20


class Damaged(Exception):
    pass


class Rows:
    """A table whose rows are read as they are needed. Through a map, each would bring its neighbours into memory."""

    def __init__(self, file: IO[bytes], offset: int, shape: list[int], dtype: str) -> None:
        self._file = io.FileIO(os.dup(file.fileno()))
        weakref.finalize(self, self._file.close)
        self._offset, (self._count, self._width), self._dtype = offset, shape, np.dtype(dtype)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: list[int]) -> np.ndarray:
        rows = np.empty((len(indices), self._width), self._dtype)
        for index, row in zip(indices, rows.view(np.uint8), strict=True):
            self._file.seek(self._offset + index * len(row))
            if self._file.readinto(row.data) != len(row):
                raise Damaged
        return rows


def write(file: IO[bytes], about: dict[str, Any], entries: Iterable[tuple[str, Entry]]) -> None:
    index: dict[str, Any] = {"about": about, "values": {}, "arrays": []}
    for name, entry in entries:
        index["values"][name] = {key: value for key, value in entry.items() if not isinstance(value, np.ndarray)}
        index["arrays"] += [[name, key, *_put(file, entry[key])] for key in entry if key not in index["values"][name]]
        del entry  # Or it would stay in memory while the next is made.
    text = json.dumps(index).encode()
    file.write(text + _TRAILER.pack(len(text), xxh3_64_intdigest(text), _MAGIC))
    file.flush()


def read_about(file: IO[bytes]) -> dict[str, Any]:
    return dict(_read_index(file)["about"])


def read(file: IO[bytes], threads: int, sparse: str) -> dict[str, Entry]:
    """Maps and checks the whole file. The entry named `sparse` holds one table, which comes back as Rows."""
    index = _read_index(file)
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def is_whole(record: list[Any]) -> bool:
        name, _, _, _, offset, size, checksum = record
        if name == sparse:
            return _checksum_unmapped(file, offset, size) == checksum
        with memoryview(memory)[offset : offset + size] as data:
            return xxh3_64_intdigest(data) == checksum

    # Checking also brings the pages in, which the first token would otherwise wait for.
    with ThreadPoolExecutor(threads) as pool:
        intact = all(list(pool.map(is_whole, index["arrays"])))
    if not intact:
        memory.close()  # Windows cannot replace a file that is mapped.
        raise Damaged
    entries: dict[str, Entry] = index["values"]
    for name, key, dtype, shape, offset, size, _ in index["arrays"]:
        if name == sparse:
            entries[name][key] = Rows(file, offset, shape, dtype)
        else:
            entries[name][key] = np.frombuffer(memory, np.uint8, size, offset).view(dtype).reshape(shape)
    return entries


def _checksum_unmapped(file: IO[bytes], offset: int, size: int) -> int:
    digest = xxh3_64()
    file.seek(offset)
    for done in range(0, size, _PIECE):
        digest.update(file.read(min(_PIECE, size - done)))
    return digest.intdigest()


def _put(file: IO[bytes], array: np.ndarray) -> list[Any]:
    file.write(bytes(-file.tell() % 64))
    offset, data = file.tell(), np.ascontiguousarray(array).view(np.uint8).data
    file.write(data)
    return [array.dtype.name, array.shape, offset, array.nbytes, xxh3_64_intdigest(data)]


def _read_index(file: IO[bytes]) -> dict[str, Any]:
    end = file.seek(0, 2) - _TRAILER.size
    if end < 0:
        raise Damaged
    file.seek(end)
    length, checksum, magic = _TRAILER.unpack(file.read(_TRAILER.size))
    if magic != _MAGIC or length > end:
        raise Damaged
    file.seek(end - length)
    text = file.read(length)
    if xxh3_64_intdigest(text) != checksum:
        raise Damaged
    return dict(json.loads(text))
