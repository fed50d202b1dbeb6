"""Finds tokens that a model's head cannot tell apart, because training never moved their rows from each other."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from llmctl.files.tensors import Tensor
from llmctl.settings import cache_folder

# Two rows count as equal within this share of a trained row's length. SmolLM2-135M's <|im_end|> is 1.5% from its
# spare tokens, and 14% once the model is tuned to chat.
_NEAR_SHARE = 0.03
_SAMPLE_ROWS = 16
_SCAN_ROWS = 4096


def tokens_with_same_row(token: int, head: Tensor) -> list[int]:
    """Returns the other tokens whose rows in the output head are all but equal to this token's row.

    Spare tokens lie beside the token or at the table's end, so reading a few rows there clears a sound head. Any other
    head is scanned whole, and the result is cached. A head that cannot be read by rows gives nothing.
    """
    vocab_size = head.shape[0]
    read_rows = head.read_rows
    if read_rows is None or not 0 <= token < vocab_size:
        return []

    def rows(start: int, count: int) -> np.ndarray:
        return read_rows(max(start, 0), start + count).astype(np.float32)

    token_row = rows(token, 1)
    trained_lengths = np.sort(np.linalg.norm(rows(vocab_size // 4, _SAMPLE_ROWS), axis=1))
    median_length = trained_lengths[len(trained_lengths) // 2]  # np.median would import numpy.ma, on every start.
    radius = _NEAR_SHARE * median_length

    def near_tokens(start: int, count: int) -> list[int]:
        distances = np.linalg.norm(rows(start, count) - token_row, axis=1)
        token_ids = np.flatnonzero(distances < radius) + max(start, 0)
        return [other for other in token_ids.tolist() if other != token]

    def scan_all() -> list[int]:
        return [other for start in range(0, vocab_size, _SCAN_ROWS) for other in near_tokens(start, _SCAN_ROWS)]

    sampled = near_tokens(token - _SAMPLE_ROWS, 2 * _SAMPLE_ROWS + 1)
    sampled += near_tokens(vocab_size - _SAMPLE_ROWS, _SAMPLE_ROWS)
    if not sampled:
        return []
    key = xxhash.xxh3_128_hexdigest(repr((token, head.shape, float(radius), sampled)).encode() + token_row.tobytes())
    return _cached_scan(key, scan_all)


def forget_all() -> None:
    """Deletes every cached scan, for `llmctl cache clear`."""
    shutil.rmtree(_scans_folder(), ignore_errors=True)


def _scans_folder() -> Path:
    return cache_folder() / "untrained-tokens"


def _cached_scan(key: str, scan: Callable[[], list[int]]) -> list[int]:
    """Returns the token ids that are cached under `key`, or else runs `scan` and caches its result.

    A cache file that is damaged, or cannot be written, only costs time.
    """
    path = _scans_folder() / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        return [int(token) for token in json.loads(path.read_bytes())]
    tokens = scan()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(tokens), encoding="utf-8")
    return tokens
