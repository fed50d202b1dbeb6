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
_CHANGES = {
    "input": "another input file",
    "options": "other options",
    "engine": "another model or other settings",
    "images": "other images",
}


def encode_line(value: Any) -> bytes:
    """Half of a character cannot be UTF-8, but its backslash form is a JSON escape."""
    return (json.dumps(value, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def _refusal(message: str, cause: str) -> LlmctlError:
    return LlmctlError(message, _FIX, code="cannot_resume", subcode=cause)


class Output:
    """Checks and extends a batch's output. Use it inside `locked()`. The disk is untouched before `writing()`."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self._real = path.resolve()
        self._state = self._real.with_name(self._real.name + ".resume")
        self._overwrite = overwrite
        self._kept = 0  # Bytes of whole lines.
        self._synced = 0.0

    @property
    def resumes(self) -> bool:
        return not self._overwrite and self._real.is_file() and self._real.stat().st_size > 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self._real.with_name(self._real.name + ".lock"), timeout=0)
        try:
            self._real.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise LlmctlError(f"Another run is writing {self.path}.", "Wait for it, or pass -o.") from None
        except OSError as error:
            raise LlmctlError(f"Cannot write {self.path}: {error.strerror}.", "Name another file with -o.") from error
        try:
            yield
        finally:
            with suppress(OSError):  # While it is held, so that nobody else can have taken it.
                os.unlink(lock.lock_file)
            lock.release()

    def check(self, key: str, *accepted: str | None) -> None:
        """Refuse to add to lines whose "input", "images", "options" or "engine" had none of these digests."""
        if not self.resumes:
            return
        if self._origin().get(key) not in accepted:
            raise _refusal(
                f"{self.path} was written with {_CHANGES[key]}, so this run cannot add to it.", f"other_{key}"
            )

    def check_reading(self, earlier_options: list[str]) -> None:
        """Refuse to add to lines whose "options" had one of the digests that earlier readings of the file give."""
        if self.resumes and self._origin().get("options") in earlier_options:
            message = (
                f"{self.path} was begun by an earlier llmctl, which made other prompts or settings of these rows, "
                "so this run cannot add to it."
            )
            raise _refusal(message, "other_reading")

    def begun(self, demands: Demands) -> Begun | None:
        """Returns how the engine ran when this output was begun, or None if it is to be written afresh."""
        if not self.resumes:
            return None
        origin = self._origin()
        texts = {key: str(origin[key]) for key in ("quant", "runner", "dtype") if origin.get(key)}
        facts = origin["facts"] if isinstance(origin.get("facts"), dict) else None
        return Begun(fingerprint=str(origin.get("engine")), demands=demands, facts=facts, **texts)  # type: ignore[arg-type]

    def _origin(self) -> dict[str, Any]:
        try:
            state = json.loads(self._state.read_bytes())
        except (OSError, ValueError):
            state = None
        if not isinstance(state, dict):
            raise _refusal(f"{self.path} exists, and there is no record of the run that wrote it.", "no_record")
        if state.get("version") != VERSION:
            raise _refusal(f"{self.path} was started by another version of llmctl.", "other_version")
        return state

    def finished_lines(self) -> Iterator[dict[str, Any]]:
        """What an earlier run wrote, but for a last line that it left unfinished."""
        if not self.resumes:
            return
        self._kept = 0
        with self._real.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError):
                    value = None
                if not isinstance(value, dict):
                    raise self.edited(number)
                self._kept += len(line)
                yield value

    def replace_lines(self, lines: Iterable[bytes]) -> None:
        """Put these in the finished lines' place, all at once or not at all."""
        with self._explained(), replacing(self._real, is_locked=True) as file:
            size = sum(map(file.write, lines))
        self._kept = size

    def edited(self, line: int) -> LlmctlError:
        message = (
            f"Line {line} of {self.path} is not what this run would have there: "
            "it was edited, or an earlier llmctl read its row differently."
        )
        return _refusal(message, "other_line")

    @contextmanager
    def writing(self, **origin: Any) -> Iterator["Output"]:
        """Drop whatever follows the finished lines, and take more."""
        with self._explained():
            self._file: IO[bytes] = self._real.open("ab", buffering=0)
        with self._file:
            with self._explained():
                self._file.truncate(self._kept)
                os.fsync(self._file.fileno())  # Old lines must be gone before the record says that they are new.
                if not self._kept:
                    self._record(origin)
            yield self
            with self._explained():
                os.fsync(self._file.fileno())

    def write(self, line: bytes) -> None:
        with self._explained():
            rest = memoryview(line)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except BaseException:
                with suppress(OSError):
                    self._file.truncate(self._kept)
                raise
            self._kept += len(line)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def _record(self, origin: dict[str, Any]) -> None:
        """Needs no atomic write: while the output is empty, the record is never read."""
        with self._state.open("wb") as file:
            file.write(encode_line({"version": VERSION} | origin))
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "The finished rows are kept: mend that, and run the command again (without --overwrite) to resume."
            raise LlmctlError(f"Cannot write {self.path}: {error.strerror}.", fix) from error
