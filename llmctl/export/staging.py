"""Stages a command's output in a hidden folder, so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from llmctl.core.errors import LlmctlError

_SUFFIXES = {"export": "exporting", "merge": "merging"}


@contextmanager
def staging_dir(output: Path, command: Literal["export", "merge"]) -> Iterator[Path]:
    """Yields an empty folder that is hidden beside `output`, and removes it afterwards.

    A lock keeps out a second run with the same output. What a killed run left is cleared.
    """
    hidden = output.with_name(f".{output.name}.{_SUFFIXES[command]}")
    lock = FileLock(hidden / "lock")
    folder = hidden / "work"
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.release()
            shutil.rmtree(hidden, ignore_errors=True)
    except Timeout as error:
        fix = "Wait for it, or choose another name."
        raise LlmctlError(f"Another {command} is writing {output}.", fix, code="output_locked") from error
    except OSError as error:
        raise LlmctlError(f"Cannot write {output}: {error.strerror or error}.", code="unwritable") from error


def flush(folder: Path) -> None:
    """Forces a folder's files onto the disk. Call it before renaming them, so that a power cut leaves none empty."""
    for file in filter(Path.is_file, folder.iterdir()):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def refuse_existing(output: Path, fix: str) -> None:
    if os.path.lexists(output):
        raise LlmctlError(f"{output} already exists.", fix, code="exists")
