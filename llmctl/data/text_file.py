"""Records from text, compressed or not, in whichever encoding and layout it was saved."""

import codecs
import io
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO

from llmctl import limits
from llmctl.data import records, tables
from llmctl.data.columns import Chosen
from llmctl.data.records import Record
from llmctl.errors import LlmctlError
from llmctl.folders import COMPRESSED_SUFFIXES
from llmctl.reporter import Reporter
from llmctl.text import encoding_of

_BINARY_FIX = "Unpack it if it is an archive. Save a table as .xlsx, Parquet, JSONL or CSV."
_HEAD_CHARS = limits.MIB
# Half a character stands for bad bytes, and spoils just its row. surrogateescape fails on damaged UTF-16.
_MARK_DAMAGE = "llmctl.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))


class TextFile:
    def __init__(self, file: IO[bytes], name: str, chosen: Chosen, reporter: Reporter) -> None:
        self._name = name
        try:
            self._text = io.TextIOWrapper(file, encoding_of(file, name, reporter.warn), errors=_MARK_DAMAGE)
        except LlmctlError as error:
            raise LlmctlError(error.message, _BINARY_FIX, code=error.code) from None
        self._text.seek(0)
        head, path = self._text.read(_HEAD_CHARS), Path(name.lower())
        suffix = (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix
        self._json = records.json_layout(head, suffix)
        self._header = None if self._json else tables.find_header(head, name, suffix, chosen)
        if self._json == "document" and _is_longer(file, limits.JSON_DOCUMENT_BYTES):
            most = limits.JSON_DOCUMENT_BYTES // limits.MIB
            raise LlmctlError(f"{name} is one JSON document of more than {most} MiB.", "Save it as JSONL.")

    def records(self) -> Iterator[Record]:
        self._text.seek(0)
        if self._json == "document":
            return records.from_document(self._document, self._name)
        if self._header:
            return tables.from_table(self._text, self._header, self._name)
        return records.from_lines(self._text, is_json=bool(self._json))

    @cached_property
    def _document(self) -> str:
        """A JSON document has to be held whole, so every pass shares one reading of it."""
        return self._text.read()


def _is_longer(file: IO[bytes], size: int) -> bool:
    """A compressed file's length is known only by going there."""
    file.seek(size)
    return bool(file.read(1))
