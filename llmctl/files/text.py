"""Turns bytes into text, for every file and pipe. JSON needs no such step, since its parser takes bytes."""

import io
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, NoReturn

from llmctl.core import limits
from llmctl.core.errors import LlmctlError

Warn = Callable[[str], None]

_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# These include the code pages that Windows calls "ANSI" for most of llmctl's users. Among more candidates, a short
# file is too often guessed wrong.
_GUESSED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "gb18030", "big5", "cp932", "cp1252")
_RARER = ("cp949", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp874")
_AMPLE_BYTES = 100  # With so many bytes of evidence, the rarer code pages are candidates too.
# A word with bytes beyond ASCII. In East Asian code pages, the second byte of a character may be an ASCII one.
_WORD = re.compile(rb"[A-Za-z]{0,3}(?:[\x80-\xff][0-9@-~]?)+[a-z]{0,3}")
_WORDS_READ = 2000
_START_BYTES = 4096
_BLOCK_BYTES = 64 << 10
# So much of a file in a code page may be valid UTF-8 by chance: a few short words, and a share of the rest.
_CHANCE_BYTES = 24
_CHANCE_SHARE = 0.1
_STRAY_SHARE = 0.1  # With no more invalid words than this, a file is UTF-8, however few distinct words it has.
_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())


def encoding_of(file: IO[bytes], name: object, warn: Warn = _log.warning) -> str:
    """Names the codec that reads a file, and warns if that is a guess. Raises LlmctlError for a binary file."""
    import chardet

    evidence = _evidence(file)
    detection = chardet.detect(
        evidence + b" ",
        max_bytes=len(evidence) or 1,  # With a byte to spare, the evidence may end inside a character.
        include_encodings=_CERTAIN + _GUESSED + (_RARER if len(evidence) >= _AMPLE_BYTES else ()),
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding = detection["encoding"]
    if encoding is None:
        raise LlmctlError(f"{name} is not text, but {detection['mime_type']}.", code="not_text")
    if encoding not in _CERTAIN:
        warn(f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, save it as UTF-8.")
    return "utf-8" if encoding == "ascii" else encoding


def decode(data: bytes, name: object, warn: Warn = _log.warning, encoding: str | None = None) -> str:
    """Returns the text of a whole file, with \\n for line ends. Raises LlmctlError that names a damaged line."""
    encoding = encoding or encoding_of(io.BytesIO(data), name, warn)
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        message = f"{name}, line {line}, has bytes that are not {encoding} text."
        raise LlmctlError(message, "Mend that line, and save it as UTF-8.", code="not_text") from None


def refuse_constant(name: str) -> NoReturn:
    """Raises ValueError for NaN or Infinity, which JSON lacks and Python's parser reads.

    Pass it as `parse_constant`.
    """
    raise ValueError(f"{name} is not JSON")


def is_utf8(path: Path) -> bool:
    """Returns whether a file is UTF-8 with no byte-order mark, which is all that transformers reads."""
    data = path.read_bytes()
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return json.detect_encoding(data) == "utf-8"


def _evidence(file: IO[bytes]) -> bytes:
    """Returns the part of a file that tells its encoding: the first words beyond ASCII, each once.

    Given all of it, chardet goes by the English around those words. It takes a table with Chinese labels for
    Windows-1252, and likewise a UTF-8 file with one stray byte.
    """
    start = file.read(_START_BYTES)
    if b"\0" in start:  # UTF-16, UTF-32 or no text at all, none of which can be cut into words.
        return start
    file.seek(0)
    word_counts = Counter(islice(_words(file), _WORDS_READ))
    all_words = b"".join(word_counts)
    utf8_words = b"".join(map(_utf8_part, word_counts))
    valid_by_chance = min(len(all_words) / 2, _CHANCE_BYTES + _CHANCE_SHARE * len(all_words))
    invalid_words = sum(count for word, count in word_counts.items() if _utf8_part(word) != word)
    has_few_strays = invalid_words <= _STRAY_SHARE * word_counts.total()
    return utf8_words if len(utf8_words) > valid_by_chance or has_few_strays else all_words


def _words(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the words that have bytes beyond ASCII, each with a space after it."""
    while block := file.read(_BLOCK_BYTES) + file.readline(limits.MIB):
        for match in () if block.isascii() else _WORD.finditer(block):
            # A word at the very end may have been cut short, which a space would hide.
            yield match[0] + b" " if match.end() < len(block) else match[0]


def _utf8_part(word: bytes) -> bytes:
    """Returns a word without its stray bytes, or nothing if they are over a quarter of its bytes beyond ASCII."""
    kept = word.decode("utf-8", "ignore").encode()
    strays = len(word) - len(kept)
    return kept if 4 * strays <= sum(byte > 127 for byte in word) else b""
