"""Handles paths as users type them, reads the small files of model folders, and writes files whole."""

import difflib
import errno
import json
import os
import re
import shlex
import shutil
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import size_text, some
from llmctl.files.text import decode

ROW_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow")  # Those that trainers read too.
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w][\w.-]*)?", re.ASCII)
_MOST_SUGGESTIONS = 3
_LEAST_SIMILARITY = 0.65  # A name that is less like the typed one, by difflib's ratio, is not suggested.
_LFS_POINTER = b"version https://git-lfs"


def as_path(text: str) -> Path:
    """Returns the Path for text that a user typed or a config holds, with ~ expanded.

    Backslashes count as separators on every system, since settings and adapters travel from Windows.
    """
    text = os.path.expanduser(text)
    return Path(text if os.path.exists(text) else text.replace("\\", "/"))


def looks_like_hub_id(text: str) -> bool:
    """Returns whether text has the form of a Hub id and cannot be a mistyped path, which must not reach the Hub."""
    is_file = text.endswith((".pth", ".pt", ".bin", ".safetensors", ".json", ".gguf"))
    return bool(_HUB_ID.fullmatch(text)) and not is_file and not os.path.exists(text.split("/")[0])


def shown(path: Path) -> str:
    """Returns a path as the user would type it: relative if it lies under the working folder, or else absolute."""
    absolute = Path(os.path.abspath(path))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)


def command_line(words: list[str]) -> str:
    """Returns a command with its words quoted for this system's shell."""
    return " ".join(map(quoted_for_cmd, words)) if os.name == "nt" else shlex.join(words)


def quoted_for_cmd(word: str) -> str:
    """Quotes a word for Windows' shell, which also gives a meaning to the characters of a marker such as <|user|>."""
    if re.search(r"[<>|&^()]", word) and not re.search(r"[ \t]", word):
        return '"' + subprocess.list2cmdline([f" {word}"])[2:]  # The space makes it add the quotes.
    return subprocess.list2cmdline([word])


def children(folder: Path) -> list[Path]:
    """Returns the paths in a folder, sorted by name, or nothing if the folder cannot be listed."""
    try:
        return sorted(folder.iterdir())
    except (OSError, ValueError):
        return []


class FolderWalk:
    """A breadth-first walk over folders, which yields each with its level below the roots.

    The caller chooses the subfolders to enter. No folder is visited twice, even by way of a link, and the walk ends
    once `most_folders` have been visited or skipped.
    """

    def __init__(self, roots: Iterable[Path], most_folders: int) -> None:
        self._queue = deque((root, 0) for root in roots)
        self._seen: set[str] = set()
        self._most_folders = most_folders

    def __iter__(self) -> Iterator[tuple[Path, int]]:
        while self._queue and len(self._seen) < self._most_folders:
            folder, level = self._queue.popleft()
            real_path = os.path.realpath(folder)
            if real_path not in self._seen:
                self._seen.add(real_path)
                yield folder, level

    def add(self, folder: Path, level: int) -> None:
        """Queues a folder, to be visited after those that are already waiting."""
        self._queue.append((folder, level))

    def skip(self, folders: Iterable[Path]) -> None:
        """Keeps these folders, and any links to them, from being visited."""
        self._seen.update(map(os.path.realpath, folders))


def close_paths(path: Path) -> list[str]:
    """Returns a few existing paths that differ from this one by a typo in some of its parts."""
    matches = [Path(path.anchor)]
    for part in path.parts[1:] if path.anchor else path.parts:
        matches = [match for folder in matches for match in _close_children(folder, part)][:_MOST_SUGGESTIONS]
    return [str(match) for match in matches]


def _close_children(folder: Path, part: str) -> list[Path]:
    """Returns a folder's child of exactly this name if it exists, or else the children with similar names."""
    if os.path.exists(folder / part):
        return [folder / part]
    by_name = {child.name.casefold(): child for child in children(folder)}
    return [by_name[name] for name in difflib.get_close_matches(part.casefold(), by_name, cutoff=_LEAST_SIMILARITY)]


def not_found(kind: str, text: str, fix: str, also: Iterable[str] = ()) -> LlmctlError:
    """Returns the error for a path to some `kind` of thing, such as "model", that does not exist.

    It suggests similar paths and the names in `also`. If there is nothing to suggest, it gives `fix`.
    """
    suggestions = [*close_paths(as_path(text)), *also][:_MOST_SUGGESTIONS]
    hint = f"Did you mean {' or '.join(suggestions)}?" if suggestions else fix
    return LlmctlError(f"There is no {kind} at {text}.", hint, code=f"{kind}_not_found")


def unreadable(path: Path, error: OSError) -> LlmctlError:
    """Returns the error to show the user for an OSError that was raised on reading a file."""
    return LlmctlError(f"Cannot read {path}: {error.strerror}.", code="unreadable")


def check_is_data(path: Path) -> None:
    """Raises LlmctlError for what a failed save or a clone without Git LFS leaves: an empty file, or a pointer."""
    if not _read_bytes(path, len(_LFS_POINTER)):
        raise _empty_file_error(path)


def read_small(path: Path, *, most: int | None = None, may_be_empty: bool = False) -> bytes:
    """Returns the bytes of a settings file, template or the like. Raises LlmctlError if it has more than `most`."""
    if os.path.isfile(path) and path.stat().st_size > (most or limits.SIDE_FILE_BYTES):
        raise LlmctlError(f"{path} is too large to be a settings file.", code="bad_config")
    data = _read_bytes(path)
    if not data and not may_be_empty:
        raise _empty_file_error(path)
    return data


def read_text(path: Path, *, most: int | None = None, may_be_empty: bool = False) -> str:
    """Returns the text of a small file, in whichever encoding it was saved. A damaged one is refused by line."""
    return decode(read_small(path, most=most, may_be_empty=may_be_empty), path)


def read_json(path: Path, code: str = "bad_config") -> dict[str, Any]:
    """Returns the JSON object that a small file holds. Raises LlmctlError, with this `code` if it holds no object."""
    return json_object(read_small(path), path, code)


def json_object(data: bytes, path: Path, code: str) -> dict[str, Any]:
    """Parses the bytes of a file that must hold a JSON object."""
    fix = "Mend it, or copy it again."
    try:
        value = json.loads(data)
    except UnicodeDecodeError as error:
        raise LlmctlError(f"{path} is not Unicode text.", "Save it as UTF-8.", code=code) from error
    except (ValueError, RecursionError) as error:
        raise LlmctlError(f"{path} is not valid JSON: {error}.", fix, code=code) from error
    if not isinstance(value, dict):
        raise LlmctlError(f"{path} does not hold a JSON object.", fix, code=code)
    return value


def _read_bytes(path: Path, size: int = -1) -> bytes:
    """Returns a file's bytes, or the first `size`. Raises LlmctlError if it is unreadable or a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise unreadable(path, error) from error
    if data.startswith(_LFS_POINTER):
        message = f"{path} is a Git LFS pointer, not the file itself."
        raise LlmctlError(message, "Run `git lfs pull` in that repository.", code="lfs_pointer")
    return data


def _empty_file_error(path: Path) -> LlmctlError:
    return LlmctlError(f"{path} is empty.", "Copy or save it again, or use another checkpoint.", code="empty_file")


def check_room(folder: Path, size: int) -> None:
    """Raises the OSError of a full disk if there is no room in `folder` for a model of `size` bytes."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise OSError(errno.ENOSPC, f"the model needs {size_text(size)}, and the disk has {size_text(free)} free")


def shards_of(folder: Path) -> list[Path]:
    """Returns the files of a data set that `datasets` saved to this folder, in order, or nothing for any other path.

    Raises LlmctlError if the folder holds a data set with several splits, since the user must then name one.
    """
    split_index = folder / "dataset_dict.json"
    if split_index.is_file():
        splits = [folder / Path(str(split)).name for split in read_json(split_index).get("splits") or ()]
        if len(splits) != 1:
            raise LlmctlError(
                f"{folder} holds {len(splits)} splits.", f"Name one: {some(map(str, splits))}.", code="several_splits"
            )
        folder = splits[0]
    state_file = folder / "state.json"
    entries = read_json(state_file).get("_data_files") if state_file.is_file() else None
    if not isinstance(entries, list):
        return []
    return [folder / Path(str(entry.get("filename"))).name for entry in entries if isinstance(entry, dict)]


@contextmanager
def replacing(path: Path, *, is_locked: bool = False, syncs: bool = True) -> Iterator[IO[bytes]]:
    """Opens a draft to write, which takes the place of `path` if the block ends well, and is deleted otherwise.

    `is_locked` says that the caller is the only writer. The draft then has a fixed name, so one that a killed process
    left is reused. `syncs` makes sure that the bytes are on the disk before the draft is renamed.
    """
    draft = path.with_name(f"{path.name}.part" if is_locked else f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("wb") as file:
            yield file
            if syncs:
                file.flush()
                os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing_whole(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that the user named, to be written whole or not at all. Raises LlmctlError that names it."""
    is_stream = path.exists() and not path.is_file()  # A pipe or a device, which must not be replaced.
    try:
        with path.open("wb") if is_stream else replacing(path.resolve()) as file:
            yield file
    except OSError as error:
        fix = None if is_stream or not path.exists() else "The earlier file is as it was."
        raise LlmctlError(f"Cannot write {path}: {error.strerror}.", fix, code="unwritable") from error
