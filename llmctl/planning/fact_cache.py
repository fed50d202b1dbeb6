"""Keeps facts that took time to find, so that later loads have them at once. All of them can be found again."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from llmctl import __version__
from llmctl.adapters import saved
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_json, replacing, shards_of
from llmctl.settings import cache_folder

_PACKAGE = Path(__file__).parents[1]


def recall(key: str) -> TrainingRecord | None:
    """Returns the record that was kept under a key, or None if it is absent or damaged."""
    try:
        values = read_json(_file_for(key))
        problems = tuple(Problem(**problem) for problem in values["problems"])
        if values["checksum"] != digest(values["facts"]):
            return None
        return replace(saved.from_facts(values["facts"], is_intact=True), problems=problems)
    except (LlmctlError, OSError, KeyError, TypeError):
        return None


def keep(key: str, record: TrainingRecord) -> None:
    """Writes a record to the cache under a key. Failure is ignored, since it only costs time later."""
    problems = [asdict(problem) for problem in record.problems]
    facts = saved.to_json(record)
    values = {"facts": facts, "checksum": digest(facts), "problems": problems}
    with suppress(OSError):
        _facts_folder().mkdir(parents=True, exist_ok=True)
        with replacing(_file_for(key), syncs=False) as stream:
            stream.write(json.dumps(values).encode())


def cached(question: Any, files: Iterable[Path], find: Callable[[], TrainingRecord]) -> TrainingRecord:
    """Returns the record that `find` reads from these files, from the cache if it was read before.

    `question` is any value whose `repr` covers everything else that the result depends on. `find` runs again only for
    another question, or once a file or llmctl's own code changes.
    """
    # The working folder is in the key because facts name their files relative to it.
    key = digest(code_stamp(), os.getcwd(), repr(question), stamps(files))
    record = recall(key)
    if record is None:
        record = find()
        keep(key, record)
    return record


@cache
def code_stamp() -> str:
    """Returns a digest that changes with llmctl's code, which may then find what it did not before.

    A version would miss a fix from git. The files are not read, since that would slow a warm start.
    """
    file_stamps = []
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        with suppress(OSError):
            statuses = [os.stat(os.path.join(folder, name)) for name in names if name.endswith(".py")]
            file_stamps += [(status.st_size, status.st_mtime_ns) for status in statuses]
    return digest(__version__, sorted(file_stamps))


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Returns the path, size and modification time of each file, by which a change to it is noticed.

    A data set's folder stands for its shards. A file that does not exist is left out.
    """
    file_stamps = []
    for path in files:
        with suppress(OSError, LlmctlError):
            for file in shards_of(path) or [path]:
                status = file.stat()
                file_stamps.append((str(file), status.st_size, status.st_mtime_ns))
    return file_stamps


def forget_all() -> None:
    """Deletes every cached record, for `llmctl cache clear`."""
    shutil.rmtree(_facts_folder(), ignore_errors=True)


def _facts_folder() -> Path:
    return cache_folder() / "facts"


def _file_for(key: str) -> Path:
    return _facts_folder() / f"{key}.json"
