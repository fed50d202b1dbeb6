"""Output that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from llmctl.core.errors import LlmctlError


@contextmanager
def workshop(output: Path, command: str) -> Iterator[Path]:
    """An empty folder, hidden beside `output`, that is gone afterwards. A killed run's is cleared."""
    hidden = output.with_name(f".{output.name}.{command.removesuffix('e')}ing")
    lock, folder = FileLock(hidden / "lock"), hidden / "work"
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
        raise LlmctlError(f"Another {command} is writing {output}.", "Wait for it, or choose another name.") from error
    except OSError as error:
        raise LlmctlError(f"Cannot write {output}: {error.strerror or error}.", code="unwritable") from error


def flush(folder: Path) -> None:
    """Before its files take their names, so that a power cut leaves none that is hollow."""
    for file in filter(Path.is_file, folder.iterdir()):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def refuse_existing(output: Path, fix: str) -> None:
    if os.path.lexists(output):
        raise LlmctlError(f"{output} already exists.", fix, code="exists")
