"""Finds the files of rows that a script names, on this machine."""

import glob
import os
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from llmctl.adapters.scripts.prompt import Columns
from llmctl.adapters.scripts.python.values import RowOrigin, RowSource
from llmctl.adapters.trainers.common import Config
from llmctl.bases.names import parts_of
from llmctl.core.training import RowFile
from llmctl.files.folders import ROW_SUFFIXES, children, shards_of

_NAMED_FILES = 256  # More sources than this, or more files for one pattern, are not looked for.
_PATH_CHARS = 1000
_MOVED_PATH_PARTS = 4  # How many parts at the end of another machine's path are looked for here.
_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")


def is_possible(written: str) -> bool:
    """Return whether a string can safely be given to the file system as a path.

    A script's strings may hold anything.
    """
    return len(written) <= _PATH_CHARS and written.isprintable()


def is_absolute(written: str) -> bool:
    """Return whether a path is absolute on the machine that the script ran on, be that Windows or Unix."""
    return bool(_ABSOLUTE.match(written))


def row_files(origin: RowOrigin, columns: Columns | None, script: Config) -> tuple[RowFile, ...]:
    """Return the files that rows come from. A source that is not on this machine, as on the Hub, gets no path."""
    found = [rows for source in origin.sources[:_NAMED_FILES] for rows in _files_of(source, script)]
    split = origin.split if len(found) == 1 else None  # A split of several files says nothing of any one.
    return tuple(replace(rows, columns=dict(columns or {}), split=split) for rows in found)


def _files_of(source: RowSource, script: Config) -> list[RowFile]:
    """Return the files that a pattern, a folder or a file's name stands for, or one with no path if none is found."""
    if is_possible(source.name) and "*" in source.name and "**" not in source.name:
        matches_by_place = (_glob(place) for place in script.places(source.name))
        paths = next(filter(None, matches_by_place), [])
    elif (path := find_path(source.name, script)) and os.path.isdir(path):
        paths = _files_of_split(path, source.split, script)
    else:
        paths = [path] if path and os.path.isfile(path) else []
    return [RowFile(name=source.name, path=path) for path in paths] or [RowFile(name=source.name)]


def _glob(pattern: Path) -> list[Path]:
    """Return the files that match a pattern. Only its last part may have a star, so at most one folder is listed."""
    names = islice(glob.iglob(pattern.name, root_dir=pattern.parent), _NAMED_FILES)
    return sorted(pattern.parent / name for name in names if os.path.isfile(pattern.parent / name))


def find_path(written: str, script: Config) -> Path | None:
    """Return where a path that the script names is now, or None if it is not found.

    An absolute one may be of another machine, such as Colab's. Its end is then looked for near the script.
    """
    if not is_possible(written):
        return None
    path = script.find(written)
    if path or not is_absolute(written):
        return path
    parts = parts_of(written)[-_MOVED_PATH_PARTS:]
    folders = (script.file.parent, script.file.parent.parent, Path.cwd())
    copies = (folder.joinpath(*parts[start:]) for start in range(len(parts)) for folder in folders)
    return next((copy for copy in copies if os.path.exists(copy)), None)


def _files_of_split(folder: Path, split: str | None, script: Config) -> list[Path]:
    """Return the files of one split of a data set that is a folder."""
    if split in (None, "train"):
        return [rows.path for rows in script.rows(str(folder)) if rows.path]
    if shards_of(folder / split):
        return [folder / split]
    inside = (*children(folder), *children(folder / "data"))
    return [file for file in inside if file.suffix in ROW_SUFFIXES and str(split) in file.name and os.path.isfile(file)]
