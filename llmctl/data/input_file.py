"""An input file, in whichever encoding and layout it was saved, as a series of records."""

import codecs
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Self

from llmctl import limits
from llmctl.data import records, tables
from llmctl.data.records import Record
from llmctl.errors import LlmctlError
from llmctl.reporter import SILENT, Reporter
from llmctl.text import encoding_of

_BINARY_FIX = "Unpack it if it is compressed. Save an Excel, Parquet or Arrow table as JSONL or CSV."
_HEAD_CHARS = limits.MIB
# Half a character stands for bad bytes, and spoils just its row. surrogateescape fails on damaged UTF-16.
_MARK_DAMAGE = "llmctl.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))


class InputFile:
    """Can be read many times, one pass after another, without being held in memory."""

    def __init__(self, file: IO[bytes], name: str, prompt_field: str | None = None, reporter: Reporter = SILENT):
        self.name = name
        self.prompt_field = prompt_field
        self._file = file
        self._stamp = self._current_stamp()
        try:
            self._text = io.TextIOWrapper(file, encoding_of(file, name, reporter.warn), errors=_MARK_DAMAGE)
        except LlmctlError as error:
            raise LlmctlError(error.message, _BINARY_FIX, code=error.code) from None
        self._text.seek(0)
        head = self._text.read(_HEAD_CHARS)
        suffix = Path(name).suffix.lower()
        self._json = records.json_layout(head, suffix)
        self._header = None if self._json else tables.find_header(head, name, prompt_field)
        if self._json == "document" and self._stamp[0] > limits.JSON_DOCUMENT_BYTES:
            size = limits.JSON_DOCUMENT_BYTES // limits.MIB
            raise LlmctlError(f"{name} is one JSON document of more than {size} MiB.", "Save it as JSONL.")

    @classmethod
    def open(cls, path: Path | IO[bytes], prompt_field: str | None = None, reporter: Reporter = SILENT) -> Self:
        """Open a file, or take all of a pipe."""
        if not isinstance(path, Path):
            file, name = _spooled(path), "stdin"
        elif not path.exists() or path.is_dir():
            cause = "is a folder" if path.is_dir() else "does not exist"
            raise LlmctlError(f"{path} {cause}.", "Name a JSONL, JSON, CSV, TSV or text file.")
        elif path.is_file():
            file, name = path.open("rb"), str(path)
        else:
            with path.open("rb") as pipe:
                file, name = _spooled(pipe), str(path)
        try:
            return cls(file, name, prompt_field, reporter)
        except BaseException:
            file.close()
            raise

    def records(self) -> Iterator[Record]:
        self._text.seek(0)
        if self._json == "document":
            found = records.from_document(self._document, self.name)
        elif self._json == "lines":
            found = records.from_lines(self._text, is_json=True)
        elif self._header:
            found = tables.from_table(self._text, self._header, self.name)
        else:
            found = records.from_lines(self._text, is_json=False)
        for record in found:
            self._check_unchanged()
            yield record
        self._check_unchanged()

    @cached_property
    def _document(self) -> str:
        """A JSON document has to be held whole, so every pass shares one reading of it."""
        return self._text.read()

    def digest(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise LlmctlError(f"{self.name} changed while it was being read.", "Run it again once the file is final.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._text.close()


def _spooled(pipe: IO[bytes]) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the InputFile closes it)
    shutil.copyfileobj(pipe, file)
    file.seek(0)
    return file
