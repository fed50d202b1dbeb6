"""An input file, in whichever encoding and layout it was saved, as a series of records."""

import codecs
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from llmctl import limits
from llmctl.data import records, tables
from llmctl.data.records import Record
from llmctl.errors import LlmctlError
from llmctl.reporter import SILENT, Reporter

_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_BINARY = {
    b"PK\x03\x04": "an Excel or zip",
    b"\xd0\xcf\x11\xe0": "an Excel",
    b"PAR1": "a Parquet",
    b"\x1f\x8b": "a gzip",
}
_SAMPLE_BYTES = 64 * 1024
_HEAD_CHARS = limits.MIB
# Half a character stands for bad bytes, and spoils just its row. surrogateescape fails on damaged UTF-16.
_MARK_DAMAGE = "llmctl.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))


class Source:
    """Can be read many times, one pass after another, without being held in memory."""

    def __init__(self, file: IO[bytes], name: str, prompt_field: str | None = None, reporter: Reporter = SILENT):
        self.name = name
        self.prompt_field = prompt_field
        self._file = file
        self._stamp = self._current_stamp()
        self._text = io.TextIOWrapper(file, encoding_of(file, name, reporter), errors=_MARK_DAMAGE)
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
            found = records.from_document(self._text.read(), self.name)
        elif self._json == "lines":
            found = records.from_json_lines(self._text)
        elif self._header:
            found = tables.from_table(self._text, self._header, self.name)
        else:
            found = records.from_text(self._text)
        for record in found:
            self._check_unchanged()
            yield record
        self._check_unchanged()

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


def encoding_of(file: IO[bytes], name: str, reporter: Reporter = SILENT) -> str:
    """The encoding that a byte-order mark names, else UTF-8, else a guess that is reported."""
    file.seek(0)
    start = file.read(_SAMPLE_BYTES)
    for magic, kind in _BINARY.items():
        if start.startswith(magic):
            raise LlmctlError(f"{name} is {kind} file.", "Save it as JSONL or CSV.")
    for bom, encoding in _BOMS.items():
        if start.startswith(bom):
            return encoding
    wide = start.count(0) * 20 > len(start) and start[:8].count(0) > 0
    sample = start if wide else _not_utf8(file)
    if not sample:
        return "utf-8"
    from charset_normalizer import from_bytes

    # Among more candidates than these, a short file is too often guessed wrong.
    match = from_bytes(sample, cp_isolation=["utf_16_le", "utf_16_be"] if wide else ["gb18030", "cp1252"]).best()
    if match is None:
        raise LlmctlError(f"{name} is not text in UTF-8, UTF-16, GB18030 or Windows-1252.", "Save it as UTF-8.")
    reporter.warn(f"{name} is not UTF-8, and was read as {match.encoding}. If that is wrong, save it as UTF-8.")
    return match.encoding


def _not_utf8(file: IO[bytes]) -> bytes:
    """Lines that are not UTF-8, if they hold most of the bytes beyond ASCII. A few damaged ones are bad rows."""
    file.seek(0)
    balance, bad, size = 0, [], 0
    while size < _SAMPLE_BYTES and (line := file.readline(4 * limits.ROW_CHARS)):
        if not line.isascii():
            size += len(line)
            weight = len(line) - len(line.decode("ascii", "ignore"))
            try:
                codecs.getincrementaldecoder("utf-8")().decode(line)  # Lets a cut-off last character pass.
                balance += weight
            except UnicodeDecodeError:
                bad.append(line)
                balance -= weight
    return b"".join(bad) if balance <= 0 else b""


def _spooled(pipe: IO[bytes]) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the Source closes it)
    shutil.copyfileobj(pipe, file)
    file.flush()
    return file
