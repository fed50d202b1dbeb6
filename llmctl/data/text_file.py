"""Reads records from text, compressed or not, in whichever encoding and layout it was saved."""

import codecs
import io
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.data import headers, records, tables
from llmctl.data.columns import Chosen
from llmctl.data.records import Record
from llmctl.files.folders import COMPRESSED_SUFFIXES
from llmctl.files.text import encoding_of

_BINARY_FIX = "Unpack it if it is an archive. Save a table as .xlsx, Parquet, JSONL or CSV."
_HEAD_CHARS = limits.MIB
_MARK_DAMAGE = "llmctl.mark_damage"  # Python's own surrogateescape fails on damaged UTF-16.
codecs.register_error(_MARK_DAMAGE, lambda error: (records.DAMAGE, error.end))


class TextFile:
    """A text that holds JSONL, a JSON document, a table or plain lines. Its start shows which."""

    def __init__(self, file: IO[bytes], name: str, chosen: Chosen, reporter: Reporter, encoding: str | None) -> None:
        self._name = name
        try:
            encoding = encoding or encoding_of(file, name, lambda guess: reporter.warn(f"{guess} Or pass --encoding."))
        except LlmctlError as error:
            raise LlmctlError(error.message, _BINARY_FIX, code=error.code) from None
        self._text = io.TextIOWrapper(file, encoding, errors=_MARK_DAMAGE)
        head = self._read(_HEAD_CHARS)
        suffix = _suffix(name)
        self._is_fenced = records.is_fenced(head)
        self._json = records.json_layout(records.unfenced(head), suffix)
        self._header = None if self._json else tables.find_header(head, name, suffix, chosen)
        self.is_table = self._header is not None
        if self._header:
            headers.check_header(self._header, name, chosen)
        if self._json == "document" and _is_longer(file, limits.JSON_DOCUMENT_BYTES):
            most = limits.JSON_DOCUMENT_BYTES // limits.MIB
            raise LlmctlError(
                f"{name} is one JSON document of more than {most} MiB.", "Save it as JSONL.", code="file_too_large"
            )

    def records(self) -> Iterator[Record]:
        self._text.seek(0)
        if self._json == "document":
            return records.from_document(self._document, self._name)
        if self._header:
            return tables.from_table(self._text, self._header, self._name)
        return records.from_lines(self._text, is_json=bool(self._json), skips_fences=self._is_fenced)

    @cached_property
    def _document(self) -> str:
        """The whole text of a JSON document. It has to be held whole, so every pass shares one reading of it."""
        return records.unfenced(self._read())

    def _read(self, size: int = -1) -> str:
        """Reads from the start of the text, less any byte-order mark."""
        self._text.seek(0)
        try:
            return self._text.read(size).removeprefix("\ufeff")
        except UnicodeError as error:  # As from utf-16, for a file with no mark.
            message = f"{self._name} cannot be read as {self._text.encoding}: {error}."
            raise LlmctlError(message, "Give another --encoding, or leave it out.", code="not_text") from None


def _suffix(name: str) -> str:
    """Returns the suffix of what a file holds: ".csv" for "a.CSV.gz"."""
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def _is_longer(file: IO[bytes], size: int) -> bool:
    """Returns whether a file has more than `size` bytes. If it is compressed, only seeking there can tell."""
    file.seek(size)
    return bool(file.read(1))
