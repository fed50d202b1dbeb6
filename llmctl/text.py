"""Bytes to text, for every file and pipe. JSON needs no such step, since its parser takes bytes."""

import io
import logging
import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NoReturn

from llmctl.errors import LlmctlError

Warn = Callable[[str], None]

_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# With what Windows calls "ANSI" for our users. Among more candidates, a short file is too often guessed wrong.
_GUESSED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "gb18030", "big5", "cp932", "cp1252")
_SAMPLE_BLOCKS, _BLOCK_BYTES = 8, 512
_ASCII = bytes(range(128))
_LONG_ASCII = re.compile(rb"(?<=[\t-~]{4})(?:[\t-~]{4})+(?=[\t-~]{4})")  # In fours, so that UTF-16 stays aligned.
_log = logging.getLogger(__name__)


def encoding_of(file: IO[bytes], name: object, warn: Warn = _log.warning) -> str:
    """The codec that reads a file. A guess is reported."""
    import chardet

    sample = _sample(file)
    found = chardet.detect(
        sample + b" ",
        max_bytes=len(sample) or 1,  # With a byte to spare, the sample may end inside a character.
        include_encodings=_CERTAIN + _GUESSED,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    if (encoding := found["encoding"]) is None:
        raise LlmctlError(f"{name} is not text, but {found['mime_type']}.", code="not_text")
    if encoding not in _CERTAIN:
        warn(f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, save it as UTF-8.")
    return "utf-8" if encoding == "ascii" else encoding  # A pipe may bring more than it has so far.


def decode(data: bytes, name: object, warn: Warn = _log.warning, errors: str = "strict") -> str:
    """The text of a whole file, with \\n for line ends."""
    try:
        return data.decode(encoding_of(io.BytesIO(data), name, warn), errors).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        message = f"{name} is damaged at byte {error.start}."
        raise LlmctlError(message, "Save it as UTF-8.", code="not_text") from None


def refuse_constant(name: str) -> NoReturn:
    """For a JSON parser's `parse_constant`: Python's reads NaN and Infinity, which JSON lacks."""
    raise ValueError(f"{name} is not JSON")


def is_utf8(path: Path) -> bool:
    """Whether a file is UTF-8 with no byte-order mark, which is all that transformers reads."""
    with path.open("rb") as file:
        return encoding_of(file, path) == "utf-8"


def _sample(file: IO[bytes]) -> bytes:
    """The first blocks that are not plain ASCII. Repeats and long ASCII runs would drown their few telling bytes."""
    blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
    telling = islice((block for block in blocks if not block.isascii() or b"\0" in block), _SAMPLE_BLOCKS)
    distinct: dict[bytes, bytes] = {}
    for line in io.BytesIO(b"".join(telling)):
        distinct.setdefault(line.translate(None, _ASCII) or line, line)
    return _LONG_ASCII.sub(b"", b"".join(distinct.values()))
