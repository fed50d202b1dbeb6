"""Packed weights on disk: built once for each base and precision, and memory-mapped from then on."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from llmctl.bases.weights import weight_files
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.wording import counted, size_text
from llmctl.files.folders import replacing
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Parameter
from llmctl.models.names import EMBEDDING
from llmctl.prompts.tokenizer import building_aside
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.checkpoint import Checkpoint
from llmctl.runners.fast.cpu import pack_file
from llmctl.runners.fast.cpu.pack_file import Damaged, Entry
from llmctl.settings import cache_folder, cache_limit

FORMAT = 3  # Raise it when a layout or the conversion changes. Older files are then rebuilt.
SLOW_TO_PACK = 100_000_000  # Parameters. From here on, the tokenizer is built meanwhile.
SIZE_VARIABLE = "LLMCTL_CACHE_GB"


@dataclass(frozen=True)
class CachedWeights:
    """One file of the weight cache."""

    path: Path
    size: int
    built: float
    used: float  # When it was last loaded.
    base: str | None  # None for a file that is damaged or half written.
    quant: str | None
    expert_quant: str = "none"


def open_packed(runner_config: RunnerConfig, architecture: Architecture, reporter: Reporter) -> dict[str, Entry]:
    """Returns the base's packed weights from the cache, and packs them first if they are not there.

    If the cache cannot be written, they are packed into a temporary file.
    """
    path = _pack_path(runner_config, architecture)

    def read(file: IO[bytes]) -> dict[str, Entry]:
        _mark_in_use(file)
        entries = pack_file.read(file, runner_config.cpu_threads, sparse=EMBEDDING)
        with suppress(OSError):
            _use_stamp(path).touch()
        return entries

    write = partial(_write_pack, runner_config, architecture, reporter)

    with suppress(OSError, Damaged), path.open("rb") as file:
        return read(file)
    limit = size_limit()
    try:
        entries = _build(path, write, read, reporter)
    except OSError as error:
        reporter.warn(f"{_cannot_write(path.parent, error)} Each start will pack them again: set LLMCTL_CACHE.")
    else:
        _trim(limit, path, reporter)
        return entries
    try:
        with tempfile.TemporaryFile() as scratch:
            write(scratch)
            return read(scratch)
    except OSError as error:
        fix = "Free some space, point LLMCTL_CACHE at another disk, or use --runner transformers."
        raise LlmctlError(_cannot_write(Path(tempfile.gettempdir()), error), fix, code="cache_unwritable") from error


def _write_pack(runner_config: RunnerConfig, architecture: Architecture, reporter: Reporter, file: IO[bytes]) -> None:
    """Converts the base's weights into a pack file, and shows the progress."""
    from llmctl.runners.fast.cpu.convert import convert
    from llmctl.runners.fast.cpu.quantise import fastest_processor

    precision = runner_config.precision
    processor = fastest_processor(runner_config.cpu_threads)
    checkpoint = Checkpoint(runner_config.base, architecture, precision)
    label = "Packing the weights" if precision.quant == "none" else f"Quantising to {precision.quant}"
    default_tokenizer = next(iter(runner_config.tokenizers.values()), None)
    tokenizer = default_tokenizer if architecture.parameters >= SLOW_TO_PACK else None
    with (
        reporter.task(f"{label} (first load only)", len(architecture.projections) + 1) as advance,
        building_aside(tokenizer) if tokenizer else nullcontext(),
    ):
        about = {"format": FORMAT, "base": runner_config.base.resolved, "quant": precision.quant}
        about["expert_quant"] = precision.expert_quant
        pack_file.write(file, about, convert(checkpoint, architecture, precision, processor, advance))


def size_limit() -> int:
    """Returns how many bytes of packed weights are kept."""
    fix = "Give a number of gigabytes, such as 50."
    return cache_limit(SIZE_VARIABLE, 1e9, limits.WEIGHT_CACHE_BYTES, fix)


def list_packed() -> list[CachedWeights]:
    """Returns the files of the weight cache, the most recently built first."""
    items = []
    for path in [*_folder().glob("*.pack"), *_folder().glob("*.part")]:
        about: dict[str, Any] = {}
        with suppress(FileNotFoundError), path.open("rb") as file:
            with suppress(Damaged):
                about = pack_file.read_about(file)
            status = os.fstat(file.fileno())
            used = status.st_mtime
            with suppress(OSError):
                used = max(used, _use_stamp(path).stat().st_mtime)
            contents = (about.get("base"), about.get("quant"), about.get("expert_quant", "none"))
            items.append(CachedWeights(path, status.st_size, status.st_mtime, used, *contents))
    return sorted(items, key=lambda item: -item.built)


def remove_packed(item: CachedWeights) -> None:
    """Deletes a file from the cache. A running model keeps its map; a file that is being built is refused."""
    from filelock import FileLock, Timeout

    try:
        with FileLock(_lock_path(item.path), timeout=0):
            item.path.unlink(missing_ok=True)
            _use_stamp(item.path).unlink(missing_ok=True)
    except Timeout as error:
        raise LlmctlError(f"{item.path} is being built by another llmctl.", "Try again once it has loaded.") from error
    except OSError as error:
        raise LlmctlError(f"Cannot remove {item.path}: {error.strerror}.", "Stop any llmctl that uses it.") from error


def _trim(limit: int, just_built: Path, reporter: Reporter) -> None:
    """Removes the files that were used longest ago, until the rest fit the limit. One that is in use stays."""
    try:
        items = sorted(list_packed(), key=lambda item: item.used)
    except OSError:  # Another user's file, perhaps. The load does not depend on this.
        return
    excess = sum(item.size for item in items) - limit
    removed = []
    for item in items:
        if excess <= 0:
            break
        with suppress(LlmctlError, OSError):  # It is being built; or, on Windows, it is mapped.
            if item.path != just_built and not _is_in_use(item.path):
                remove_packed(item)
                excess -= item.size
                removed.append(item)
    if removed:
        freed = f"{counted(len(removed), 'file')} ({size_text(sum(item.size for item in removed))})"
        reporter.note(f"The weight cache holds {size_text(limit)}, so it dropped {freed}. {SIZE_VARIABLE} raises that.")


def _mark_in_use(file: IO[bytes]) -> None:
    """Takes a shared lock, which the memory map inherits and so holds until the model is closed or its process ends."""
    if sys.platform != "win32":  # Windows itself refuses to delete a mapped file.
        import fcntl

        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_SH)


def _is_in_use(path: Path) -> bool:
    """Returns whether a process holds the lock of `_mark_in_use` on a file."""
    if sys.platform != "win32":
        import fcntl

        with path.open("r+b") as file:  # On NFS an exclusive lock needs a writable file.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def _build(
    path: Path,
    write: Callable[[IO[bytes]], None],
    read: Callable[[IO[bytes]], dict[str, Entry]],
    reporter: Reporter,
) -> dict[str, Entry]:
    """Writes the pack file under its lock and reads it, unless another process has written it meanwhile."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(_lock_path(path))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        with reporter.task("Waiting for another llmctl, which is packing the same weights"):
            lock.acquire()
    try:
        try:
            with suppress(FileNotFoundError), path.open("rb") as file:
                return read(file)
        except Damaged:
            reporter.warn("The cached weights are damaged, and will be rebuilt.")
        _write_replacing_outdated(path, write)
        with path.open("rb") as file:
            return read(file)
    finally:
        lock.release()


def _write_replacing_outdated(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    """Writes a pack file, after deleting those of the same base and precision."""
    for outdated in path.parent.glob(f"{_lock_path(path).stem}-*"):
        with suppress(OSError):  # On Windows, one that is still mapped stays until the next build.
            outdated.unlink()
    with replacing(path, is_locked=True, syncs=False) as file:  # What a power cut leaves fails its checksums.
        write(file)


def _pack_path(runner_config: RunnerConfig, architecture: Architecture) -> Path:
    """Returns `<which base and precision>-<which state of its files>.pack`. A new state replaces the old one."""
    files = weight_files(runner_config.base)
    precision = runner_config.precision
    experts = () if precision.expert_quant == "none" else (precision.expert_quant,)
    routers = ("routers",) if precision.quantises_routers else ()
    identity = ([str(file.absolute().parent.resolve() / file.name) for file in files], precision, *experts, *routers)
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    shapes = (architecture.head, architecture.projections, architecture.find(Parameter), architecture.tied)
    return _folder() / f"{_digest(identity)}-{_digest((FORMAT, stamps, shapes))}.pack"


def _lock_path(path: Path) -> Path:
    return path.with_name(path.name.split("-")[0] + ".lock")


def _use_stamp(path: Path) -> Path:
    """Returns the path of an empty file that each load touches.

    A pack's own access time will not do: it also changes when the pack is listed, or it never changes.
    """
    return _lock_path(path).with_suffix(".used")


def _folder() -> Path:
    return cache_folder() / "weights"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _cannot_write(folder: Path, error: OSError) -> str:
    return f"Cannot write the packed weights to {folder}: {error.strerror or error}."
