"""Finds the files of the rows that a script names."""

import glob
import os
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from llmctl.adapters.scripts.prompt import Columns
from llmctl.adapters.scripts.python.values import Origin, Source
from llmctl.adapters.trainers.common import Config
from llmctl.bases.names import parts_of
from llmctl.core.training import RowFile
from llmctl.files.folders import ROW_SUFFIXES, children, shards_of

_NAMED_FILES = 256  # More sources than this, or more files for one pattern, are not looked for.
_PATH_CHARS = 1000
_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")


def is_possible(written: str) -> bool:
    """Whether the system can be asked about a path. A script's strings may hold anything."""
    return len(written) <= _PATH_CHARS and written.isprintable()


def is_absolute(written: str) -> bool:
    """Whether a path is absolute on the machine that the script ran on, which may be of another kind."""
    return bool(_ABSOLUTE.match(written))


def rows_of(origin: Origin, columns: Columns | None, script: Config) -> tuple[RowFile, ...]:
    """Returns each file of rows. One that is not on this machine, such as a data set on the Hub, has no path."""
    found = [rows for source in origin.sources[:_NAMED_FILES] for rows in _files(source, script)]
    split = origin.split if len(found) == 1 else None
    return tuple(replace(rows, columns=dict(columns or {}), split=split) for rows in found)


def _files(source: Source, script: Config) -> list[RowFile]:
    if is_possible(source.name) and "*" in source.name and "**" not in source.name:
        paths = next(filter(None, (_matches(place) for place in script.places(source.name))), [])
    elif (path := find_path(source.name, script)) and os.path.isdir(path):
        paths = _split_in(path, source.split, script)
    else:
        paths = [path] if path and os.path.isfile(path) else []
    return [RowFile(name=source.name, path=path) for path in paths] or [RowFile(name=source.name)]


def _matches(pattern: Path) -> list[Path]:
    """Only a file's own name may have a star, so that one folder is listed at most."""
    names = islice(glob.iglob(pattern.name, root_dir=pattern.parent), _NAMED_FILES)
    return sorted(pattern.parent / name for name in names if os.path.isfile(pattern.parent / name))


def find_path(written: str, script: Config) -> Path | None:
    """Returns where a path of the script's is now. An absolute one may be of another machine, such as Colab's."""
    if not is_possible(written):
        return None
    if (path := script.find(written)) or not is_absolute(written):
        return path
    parts = parts_of(written)[-4:]
    folders = (script.file.parent, script.file.parent.parent, Path.cwd())
    copies = (folder.joinpath(*parts[start:]) for start in range(len(parts)) for folder in folders)
    return next((copy for copy in copies if os.path.exists(copy)), None)


def _split_in(folder: Path, split: str | None, script: Config) -> list[Path]:
    """Returns the files of one split of a data set that is a folder."""
    if split in (None, "train"):
        return [rows.path for rows in script.rows(str(folder)) if rows.path]
    if shards_of(folder / split):
        return [folder / split]
    inside = (*children(folder), *children(folder / "data"))
    return [file for file in inside if file.suffix in ROW_SUFFIXES and str(split) in file.name and os.path.isfile(file)]
