"""A file of named entries whose arrays are used in place, through a memory map.

The arrays come first, each on a 64-byte boundary; then a JSON index, which gives each array's checksum; then the
index's length and checksum, and the magic. safetensors would need every shape before the first array is written,
aligns to just 8 bytes, and cannot tell damage.
"""

import json
import mmap
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import ml_dtypes  # noqa: F401 (teaches numpy the name "bfloat16")
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

Entry = dict[str, Any]  # Arrays, and values that JSON can hold.

_MAGIC = b"llmctlpk"
_TRAILER = struct.Struct("<QQ8s")
_PIECE = 8 << 20


class Damaged(Exception):
    pass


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
    """Maps and checks the whole file. Little of the entry named `sparse` will be used, so it is not kept in memory."""
    index = _read_index(file)
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def is_whole(record: list[Any]) -> bool:
        name, _, _, _, offset, size, checksum = record
        digest = xxh3_64()
        for start in range(offset, offset + size, _PIECE):
            with memoryview(memory)[start : min(start + _PIECE, offset + size)] as piece:
                digest.update(piece)
                if name == sparse and hasattr(mmap, "MADV_DONTNEED"):
                    memory.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, len(piece))
        return digest.intdigest() == checksum

    # Checking also brings the pages in, which the first token would otherwise wait for.
    with ThreadPoolExecutor(threads) as pool:
        intact = all(record[4] + record[5] <= len(memory) for record in index["arrays"])
        intact = intact and all(list(pool.map(is_whole, index["arrays"])))
    if not intact:
        memory.close()  # Windows cannot replace a file that is mapped.
        raise Damaged
    entries: dict[str, Entry] = index["values"]
    for name, key, dtype, shape, offset, size, _ in index["arrays"]:
        entries[name][key] = np.frombuffer(memory, np.uint8, size, offset).view(dtype).reshape(shape)
    return entries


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
