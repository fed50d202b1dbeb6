"""The output file: one writer at a time, whole lines in input order, and a record of what they were made from.

The lines are their own log of progress. The record beside them is written once, before the first line, so
there is no moment at which the two could disagree.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from llmctl.core.errors import LlmctlError
from llmctl.files.folders import replacing
from llmctl.settings.begun import Begun, Demands

VERSION = 1
_SYNC_SECONDS = 1.0
_FIX = "Pass --overwrite to start again, or -o to write elsewhere."


def encode_line(value: Any) -> bytes:
    """Returns a value as a line of JSONL.

    Half of a character cannot be written in UTF-8, so it is written with a backslash, which is a valid JSON escape.
    """
    return (json.dumps(value, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def cannot_resume(message: str, subcode: str) -> LlmctlError:
    """Returns the error for an output that this run must not add to. `subcode` says why."""
    return LlmctlError(message, _FIX, code="cannot_resume", subcode=subcode)


class Output:
    """A batch's output file. Use it inside `locked()`. Its lines change only in `writing()` and `replace_lines()`."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self._real_path = path.resolve()
        self._origin_path = self._real_path.with_name(self._real_path.name + ".resume")
        self._overwrite = overwrite
        self._finished_bytes = 0  # The size of the whole lines that the file has.
        self._synced_at = 0.0

    @property
    def resumes(self) -> bool:
        """Whether the file has an earlier run's lines, which this run is to add to."""
        return not self._overwrite and self._real_path.is_file() and self._real_path.stat().st_size > 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs from writing the file. Raises LlmctlError if one is doing so."""
        lock = FileLock(self._real_path.with_name(self._real_path.name + ".lock"), timeout=0)
        try:
            self._real_path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise LlmctlError(f"Another run is writing {self.path}.", "Wait for it, or pass -o.") from None
        except OSError as error:
            raise LlmctlError(f"Cannot write {self.path}: {error.strerror}.", "Name another file with -o.") from error
        try:
            yield
        finally:
            with suppress(OSError):  # The lock's file is removed while it is held, so nobody else has it.
                os.unlink(lock.lock_file)
            lock.release()

    def begun(self, demands: Demands) -> Begun | None:
        """Returns how the engine ran when this output was begun, or None if it is to be written afresh."""
        if not self.resumes:
            return None
        origin = self.stored_origin()
        texts = {key: str(origin[key]) for key in ("quant", "runner", "dtype") if origin.get(key)}
        facts = origin["facts"] if isinstance(origin.get("facts"), dict) else None
        return Begun(fingerprint=str(origin.get("engine")), demands=demands, facts=facts, **texts)  # type: ignore[arg-type]

    def stored_origin(self) -> dict[str, Any]:
        """Returns what the `.resume` file says. Raises LlmctlError if that is missing or cannot be used."""
        try:
            origin = json.loads(self._origin_path.read_bytes())
        except (OSError, ValueError):
            origin = None
        if not isinstance(origin, dict):
            raise cannot_resume(f"{self.path} exists, and there is no record of the run that wrote it.", "no_record")
        if origin.get("version") != VERSION:
            raise cannot_resume(f"{self.path} was started by another version of llmctl.", "other_version")
        return origin

    def finished_lines(self) -> Iterator[dict[str, Any]]:
        """Yields the lines that an earlier run wrote, except for a last line that it left unfinished."""
        if not self.resumes:
            return
        self._finished_bytes = 0
        with self._real_path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError):
                    value = None
                if not isinstance(value, dict):
                    raise self.edited_error(number)
                self._finished_bytes += len(line)
                yield value

    def replace_lines(self, lines: Iterable[bytes]) -> None:
        """Replaces the finished lines with these, all at once or not at all."""
        with self._explaining_os_errors(), replacing(self._real_path, is_locked=True) as file:
            size = sum(map(file.write, lines))
        self._finished_bytes = size

    def edited_error(self, line: int) -> LlmctlError:
        message = (
            f"Line {line} of {self.path} is not what this run would have there: "
            "it was edited, or an earlier llmctl read its row differently."
        )
        return cannot_resume(message, "other_line")

    @contextmanager
    def writing(self, origin: dict[str, Any]) -> Iterator[None]:
        """Opens the file for `write`, and drops all after its finished lines. An empty file gets this `origin`."""
        with self._explaining_os_errors():
            self._file: IO[bytes] = self._real_path.open("ab", buffering=0)
        with self._file:
            with self._explaining_os_errors():
                self._file.truncate(self._finished_bytes)
                os.fsync(self._file.fileno())  # Old lines must be gone before the record says that they are new.
                if not self._finished_bytes:
                    self._store_origin(origin)
            yield
            with self._explaining_os_errors():
                os.fsync(self._file.fileno())

    def write(self, line: bytes) -> None:
        """Appends a line whole, or leaves the file as it was."""
        with self._explaining_os_errors():
            rest = memoryview(line)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except BaseException:
                with suppress(OSError):
                    self._file.truncate(self._finished_bytes)
                raise
            self._finished_bytes += len(line)
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()

    def _store_origin(self, origin: dict[str, Any]) -> None:
        """Writes the `.resume` file. That need not be atomic, since it is never read while the output is empty."""
        with self._origin_path.open("wb") as file:
            file.write(encode_line({"version": VERSION} | origin))
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "The finished rows are kept: mend that, and run the command again (without --overwrite) to resume."
            raise LlmctlError(f"Cannot write {self.path}: {error.strerror}.", fix) from error
