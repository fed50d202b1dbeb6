"""Paths as users type them, and the small files of model folders."""

import difflib
import errno
import json
import os
import re
import shlex
import shutil
import subprocess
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


def as_path(text: str) -> Path:
    """Backslashes count as separators everywhere, since settings and adapters travel from Windows."""
    text = os.path.expanduser(text)
    return Path(text if os.path.exists(text) else text.replace("\\", "/"))


def looks_like_hub_id(text: str) -> bool:
    """False for anything that could be a mistyped path, so that a typo never reaches the network."""
    is_file = text.endswith((".pth", ".pt", ".bin", ".safetensors", ".json", ".gguf"))
    return bool(_HUB_ID.fullmatch(text)) and not is_file and not os.path.exists(text.split("/")[0])


def shown(path: Path) -> str:
    """A path as the user would type it here."""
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
    """What a folder holds, by name; nothing if it cannot be listed."""
    try:
        return sorted(folder.iterdir())
    except (OSError, ValueError):
        return []


def close_paths(path: Path) -> list[str]:
    """Existing paths that differ from this one by a typo in some of its parts."""
    found = [Path(path.anchor)]
    for part in path.parts[1 if path.anchor else 0 :]:
        found = [match for folder in found for match in _close_children(folder, part)][:3]
    return [str(match) for match in found]


def _close_children(folder: Path, part: str) -> list[Path]:
    if os.path.exists(folder / part):
        return [folder / part]
    by_name = {child.name.casefold(): child for child in children(folder)}
    return [by_name[name] for name in difflib.get_close_matches(part.casefold(), by_name, cutoff=0.65)]


def not_found(kind: str, text: str, fix: str, also: Iterable[str] = ()) -> LlmctlError:
    close = [*close_paths(as_path(text)), *also][:3]
    hint = f"Did you mean {' or '.join(close)}?" if close else fix
    return LlmctlError(f"There is no {kind} at {text}.", hint, code=f"{kind}_not_found")


def unreadable(path: Path, error: OSError) -> LlmctlError:
    return LlmctlError(f"Cannot read {path}: {error.strerror}.", code="unreadable")


def check_is_data(path: Path) -> None:
    """Refuse what a failed save or a clone without Git LFS leaves in a file's place."""
    if not _read_bytes(path, 32):
        raise _empty(path)


def read_small(path: Path, *, most: int | None = None, may_be_empty: bool = False) -> bytes:
    """Returns the whole of a settings file, template or the like, which may have `most` bytes."""
    if os.path.isfile(path) and path.stat().st_size > (most or limits.SIDE_FILE_BYTES):
        raise LlmctlError(f"{path} is too large to be a settings file.", code="bad_config")
    data = _read_bytes(path)
    if not data and not may_be_empty:
        raise _empty(path)
    return data


def read_text(path: Path, *, most: int | None = None, may_be_empty: bool = False) -> str:
    """Returns the text of a small file, in whichever encoding it was saved. A damaged one is refused by line."""
    return decode(read_small(path, most=most, may_be_empty=may_be_empty), path)


def read_json(path: Path, code: str = "bad_config") -> dict[str, Any]:
    """Returns the object that a small file holds. `code` is that of the error if it holds none."""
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
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise unreadable(path, error) from error
    if data.startswith(b"version https://git-lfs"):
        message = f"{path} is a Git LFS pointer, not the file itself."
        raise LlmctlError(message, "Run `git lfs pull` in that repository.", code="lfs_pointer")
    return data


def _empty(path: Path) -> LlmctlError:
    return LlmctlError(f"{path} is empty.", "Copy or save it again, or use another checkpoint.", code="empty_file")


def check_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"the model needs {size_text(size)}, and the disk has {size_text(free)} free")


def shards_of(folder: Path) -> list[Path]:
    """The files of a data set, in order. There are none if the folder is not one."""
    if (index := folder / "dataset_dict.json").is_file():
        splits = [folder / Path(str(split)).name for split in read_json(index).get("splits") or ()]
        if len(splits) != 1:
            raise LlmctlError(f"{folder} holds {len(splits)} splits.", f"Name one: {some(map(str, splits))}.")
        folder = splits[0]
    listed = read_json(state).get("_data_files") if (state := folder / "state.json").is_file() else None
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    return [folder / Path(str(entry.get("filename"))).name for entry in entries]


@contextmanager
def replacing(path: Path, *, is_locked: bool = False, syncs: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` whole, or not at all. A lone writer reuses a draft that a kill left."""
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
