"""Tokens that a model's head cannot tell apart, because training never moved their rows away from each other."""

import json
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import xxhash

from llmctl.files.tensors import Tensor
from llmctl.settings import cache_folder

# Of a trained row's length. SmolLM2-135M's <|im_end|> is 1.5% from its spare tokens, and 14% once tuned to chat.
_NEAR = 0.03
_SAMPLE_ROWS = 16
_SCAN_ROWS = 4096


def twins_of(token: int, head: Tensor) -> list[int]:
    """The other tokens whose rows are all but equal to this one's.

    Spare tokens lie beside it or at the table's end, so a few rows clear a sound head. Any other is scanned once.
    """
    size, read_rows = head.shape[0], head.read_rows
    if read_rows is None or not 0 <= token < size:
        return []

    def rows(start: int, count: int) -> np.ndarray:
        return read_rows(max(start, 0), start + count).astype(np.float32)

    own = rows(token, 1)
    norms = np.sort(np.linalg.norm(rows(size // 4, _SAMPLE_ROWS), axis=1))
    radius = _NEAR * norms[len(norms) // 2]  # np.median would import numpy.ma, on every start.

    def near(start: int, count: int) -> list[int]:
        found = np.flatnonzero(np.linalg.norm(rows(start, count) - own, axis=1) < radius) + max(start, 0)
        return [other for other in found.tolist() if other != token]

    if not (seen := near(token - _SAMPLE_ROWS, 2 * _SAMPLE_ROWS + 1) + near(size - _SAMPLE_ROWS, _SAMPLE_ROWS)):
        return []
    key = xxhash.xxh3_128_hexdigest(repr((token, head.shape, float(radius), seen)).encode() + own.tobytes())
    return _cached(key, lambda: [other for start in range(0, size, _SCAN_ROWS) for other in near(start, _SCAN_ROWS)])


def _cached(key: str, scan: Callable[[], list[int]]) -> list[int]:
    """A file that is damaged, or cannot be written, only costs time."""
    path = cache_folder() / "untrained-tokens" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        return [int(token) for token in json.loads(path.read_bytes())]
    tokens = scan()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(tokens), encoding="utf-8")
    return tokens
