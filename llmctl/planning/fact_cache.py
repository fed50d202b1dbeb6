"""Keeps facts that took time to find, so that later loads have them at once. All of them can be found again."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from llmctl import __version__
from llmctl.adapters import saved
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_json, replacing, shards_of
from llmctl.settings import cache_folder


def recall(key: str) -> TrainingRecord | None:
    """Returns what was kept under a key, or None if that is absent or damaged."""
    try:
        values = read_json(_file(key))
        problems = tuple(Problem(**problem) for problem in values["problems"])
        if values["checksum"] != digest(values["facts"]):
            return None
        return replace(saved.from_facts(values["facts"], is_intact=True), problems=problems)
    except (LlmctlError, OSError, KeyError, TypeError):
        return None


def keep(key: str, record: TrainingRecord) -> None:
    """Keeps a record under a key. A cache that cannot be written only costs time."""
    problems = [asdict(problem) for problem in record.problems]
    facts = saved.to_json(record)
    values = {"facts": facts, "checksum": digest(facts), "problems": problems}
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        with replacing(_file(key), syncs=False) as stream:
            stream.write(json.dumps(values).encode())


def cached(question: Any, files: Iterable[Path], find: Callable[[], TrainingRecord]) -> TrainingRecord:
    """Returns what `find` finds in these files. It runs again only for another question, or once a file changes."""
    # Facts name their files as seen from the working folder.
    key = digest(__version__, os.getcwd(), repr(question), stamps(files))
    record = recall(key)
    if record is None:
        record = find()
        keep(key, record)
    return record


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Returns the path, size and time of each file that exists, and of the shards of each data set's folder."""
    found = []
    for path in files:
        with suppress(OSError, LlmctlError):
            for file in shards_of(path) or [path]:
                status = file.stat()
                found.append((str(file), status.st_size, status.st_mtime_ns))
    return found


def forget_all() -> None:
    shutil.rmtree(_folder(), ignore_errors=True)


def _folder() -> Path:
    return cache_folder() / "facts"


def _file(key: str) -> Path:
    return _folder() / f"{key}.json"
