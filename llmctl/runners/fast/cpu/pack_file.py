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

import ml_dtypes  # noqa: F401 (registers the dtype "bfloat16" with numpy)
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

Entry = dict[str, Any]  # Arrays, and values that JSON can hold.

_MAGIC = b"llmctlpk"
_TRAILER = struct.Struct("<QQ8s")
_READ_BYTES = 1 << 20
_ALIGNMENT = 64


class Damaged(Exception):
    """The file is cut short, or fails a checksum."""


class TableOnDisk:
    """A table whose rows are read as they are needed. Through a map, each would bring its neighbours into memory."""

    def __init__(self, file: IO[bytes], offset: int, shape: list[int], dtype: str) -> None:
        self._file = io.FileIO(os.dup(file.fileno()))
        weakref.finalize(self, self._file.close)
        self._offset = offset
        self._count, self._width = shape
        self._dtype = np.dtype(dtype)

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
    """Writes the entries one at a time, and then the index, which also holds `about`."""
    index: dict[str, Any] = {"about": about, "values": {}, "arrays": []}
    for name, entry in entries:
        array_keys = [key for key, value in entry.items() if isinstance(value, np.ndarray)]
        index["values"][name] = {key: value for key, value in entry.items() if key not in array_keys}
        index["arrays"] += [[name, key, *_write_array(file, entry[key])] for key in array_keys]
        del entry  # Or it would stay in memory while the next is made.
    text = json.dumps(index).encode()
    file.write(text + _TRAILER.pack(len(text), xxh3_64_intdigest(text), _MAGIC))
    file.flush()


def read_about(file: IO[bytes]) -> dict[str, Any]:
    return dict(_read_index(file)["about"])


def read(file: IO[bytes], threads: int, sparse: str) -> dict[str, Entry]:
    """Maps and checks the whole file, and returns its entries.

    Raises Damaged if a check fails. The entry named `sparse` holds one table, which comes back as a TableOnDisk.
    """
    index = _read_index(file)
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def is_intact(record: list[Any]) -> bool:
        name, _, _, _, offset, size, checksum = record
        if name == sparse:
            return _checksum_unmapped(file, offset, size) == checksum
        with memoryview(memory)[offset : offset + size] as data:
            return xxh3_64_intdigest(data) == checksum

    # Checking also brings the pages in, which the first token would otherwise wait for.
    with ThreadPoolExecutor(threads) as pool:
        intact = all(list(pool.map(is_intact, index["arrays"])))
    if not intact:
        memory.close()  # Windows cannot replace a file that is mapped.
        raise Damaged
    entries: dict[str, Entry] = index["values"]
    for name, key, dtype, shape, offset, size, _ in index["arrays"]:
        if name == sparse:
            entries[name][key] = TableOnDisk(file, offset, shape, dtype)
        else:
            entries[name][key] = np.frombuffer(memory, np.uint8, size, offset).view(dtype).reshape(shape)
    return entries


def _checksum_unmapped(file: IO[bytes], offset: int, size: int) -> int:
    digest = xxh3_64()
    file.seek(offset)
    for done in range(0, size, _READ_BYTES):
        digest.update(file.read(min(_READ_BYTES, size - done)))
    return digest.intdigest()


def _write_array(file: IO[bytes], array: np.ndarray) -> list[Any]:
    """Writes an array at the next boundary. Returns its dtype, shape, offset, size and checksum, for the index."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    data = np.ascontiguousarray(array).view(np.uint8).data
    file.write(data)
    return [array.dtype.name, array.shape, offset, array.nbytes, xxh3_64_intdigest(data)]


def _read_index(file: IO[bytes]) -> dict[str, Any]:
    end = file.seek(0, os.SEEK_END) - _TRAILER.size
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
