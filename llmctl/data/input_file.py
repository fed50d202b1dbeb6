"""An input file, of whichever format, as a series of records."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, Protocol, Self

from llmctl.core.errors import LlmctlError, summary
from llmctl.core.reporter import SILENT, Reporter
from llmctl.data import arrow
from llmctl.data.columns import UNCHOSEN, Chosen
from llmctl.data.records import Record
from llmctl.data.text_file import TextFile
from llmctl.files.folders import shards_of

# A pattern for how each kind of compressed file starts, by the module that opens it.
_COMPRESSIONS = {"gzip": rb"\x1f\x8b", "lzma": rb"\xfd7zXZ", "bz2": rb"BZh\d(1AY&SY|\x17rE8P)"}
_FORMATS_FIX = "Name a JSONL, JSON, CSV, TSV, text, .xlsx, Parquet or Arrow file, or a folder that `datasets` saved."


class _FileFormat(Protocol):
    is_table: bool

    def records(self) -> Iterator[Record]: ...


class InputFile:
    """A file of rows, which can be read many times, one pass after another, without being held in memory."""

    def __init__(
        self,
        files: list[IO[bytes]],
        name: str,
        chosen: Chosen = UNCHOSEN,
        reporter: Reporter = SILENT,
        encoding: str | None = None,
    ) -> None:
        """Takes over open files. Only a `datasets` folder has several. With no `encoding`, a text's is detected."""
        self.name = name
        self.chosen = chosen
        self.encoding = encoding
        self.folder = Path(name).parent  # Where the images that its rows name are looked for.
        self._files = files
        self._kind = ""  # The format, as an error names it. It stays empty for plain text.
        self._stamp = self._current_stamp()
        with self._explaining_damage():
            self._format = self._open_format(files[0], reporter)
        self.is_table = self._format.is_table  # CSV, a workbook, Parquet or Arrow.

    @classmethod
    def open(
        cls, path: Path | IO[bytes], chosen: Chosen = UNCHOSEN, reporter: Reporter = SILENT, encoding: str | None = None
    ) -> Self:
        """Opens a file or a data set's folder, or reads all of a pipe."""
        with ExitStack() as on_error:
            if not isinstance(path, Path):
                files = [on_error.enter_context(_spooled(path))]
            elif path.is_file() or (path.is_dir() and shards_of(path)):
                files = [on_error.enter_context(each.open("rb")) for each in shards_of(path) or [path]]
            elif path.is_dir():
                raise LlmctlError(f"{path} is a folder.", _FORMATS_FIX)
            elif not path.exists():
                raise LlmctlError(f"{path} does not exist.", _FORMATS_FIX, code="file_not_found")
            else:
                with path.open("rb") as pipe:
                    files = [on_error.enter_context(_spooled(pipe))]
            source = cls(files, str(path) if isinstance(path, Path) else "stdin", chosen, reporter, encoding)
            on_error.pop_all()
        return source

    def records(self) -> Iterator[Record]:
        with self._explaining_damage():
            for record in self._format.records():
                self._check_unchanged()
                yield record
        self._check_unchanged()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for file in self._files:
            position = file.tell()  # It is restored, since a decompressor may be reading the file.
            file.seek(0)
            hashlib.file_digest(file, lambda: digest)  # type: ignore[call-overload]
            file.seek(position)
        return digest.hexdigest()

    def _open_format(self, file: IO[bytes], reporter: Reporter) -> _FileFormat:
        """Returns the reader for a file's format, which its first bytes show."""
        magic = file.read(16)
        file.seek(0)
        if magic.startswith(arrow.MAGICS) and b"\0" in magic + file.read(4096):
            self._kind = "Parquet" if magic.startswith(arrow.PARQUET) else "Arrow"
            return arrow.ArrowTable(self._files)
        file.seek(0)
        if magic.startswith(b"PK\x03\x04"):
            from llmctl.data.workbook import Workbook

            self._kind = "an Excel workbook"
            return Workbook(file, self.name, self.chosen, reporter)
        if module := next((name for name, start in _COMPRESSIONS.items() if re.match(start, magic)), None):
            self._kind = "compressed text"
            file = import_module(module).open(file)
        return TextFile(file, self.name, self.chosen, reporter, self.encoding)

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        """Turns any of the many exceptions that a format's library has for a damaged file into one clear error."""
        try:
            yield
        except Exception as error:
            if not self._kind or isinstance(error, LlmctlError | MemoryError | ImportError):
                raise
            self._check_unchanged()
            message = f"{self.name} cannot be read as {self._kind}: {summary(error)}."
            raise LlmctlError(message, "Copy or save it again.", code="damaged") from error

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._files[0].fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise LlmctlError(
                f"{self.name} changed while it was being read.",
                "Run it again once the file is final.",
                code="input_changed",
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for file in self._files:
            file.close()


def _spooled(pipe: IO[bytes]) -> IO[bytes]:
    """Copies a pipe into a temporary file, which can be read more than once."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the InputFile closes it)
    shutil.copyfileobj(pipe, file)
    file.seek(0)
    return file
