"""The config that a trainer was given: one that the user names, or those that lie near a run."""

import os
import re
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from llmctl.adapters import find, saved, trainers
from llmctl.adapters.trainers.common import Config, is_on, read_values
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import as_path, children, read_text, shown

_YAML = (".yaml", ".yml")
_SETTING = re.compile(r'"(output_dir|model_name_or_path|finetuning_type|tuner_type|stage|facts)"\s*:')
_ROWS = re.compile(r"\s*(\[|{.*}\s*\n\s*{)")  # An array, or JSON lines.
_USUAL_FOLDERS = ("configs", "config", "conf", "examples", "recipes", "scripts")


def given_config(file: Path) -> Config | None:
    """None for a file that may hold rows instead."""
    config = Config({}, Path(os.path.abspath(file)), shown(file), "given")
    if file.suffix.lower() in _YAML:
        config = replace(config, values=read_values(file))
        if not trainers.reader_of(config.values):
            message = f"{file} is not a config of {', '.join(trainers.NAMES[:-1])} or {trainers.NAMES[-1]}."
            raise LlmctlError(message, "Give the file that training was started with, or its rows.", code="bad_config")
        return config
    if file.suffix.lower() == ".json" and file.stat().st_size <= limits.SETTINGS_FILE_BYTES:
        try:
            config = replace(config, values=read_values(file))
        except LlmctlError:
            if _SETTING.search(text := read_text(file)) and not _ROWS.match(text):  # A config that is broken.
                raise
    return config if _is_saved(config) or trainers.reader_of(config.values) else None


def read_config(config: Config, adapter: Path | None = None) -> TrainingRecord:
    if _is_saved(config):
        return saved.from_json(config.values, config.file)
    reader = trainers.reader_of(config.values)
    assert reader  # Only a recognised file becomes a Config here.
    run = find.run_of(adapter) if adapter and writes_to(config, adapter) else None
    return trainers.read_with(reader, replace(config, run=run and find.without_version(run)))


def _is_saved(config: Config) -> bool:
    return {"version", "facts"} <= config.values.keys()


def writes_to(config: Config, adapter: Path) -> bool:
    """Whether the config's output folder is this adapter's run."""
    written = config.text("output_dir")
    if not written:
        return False
    run = find.run_of(adapter)
    places = [os.path.realpath(place) for place in config.places(written)]
    if any(os.path.realpath(folder) in places for folder in (run, find.without_version(run))):
        return True
    # A run that was moved with its config inside keeps at least its name.
    return config.file.parent == run and as_path(written).name == run.name


def configs_of(adapter: Path) -> list[Config]:
    """The configs nearby that trained into this adapter's run."""
    name = find.without_version(Path(os.path.realpath(find.run_of(adapter)))).name
    names = {name, find.without_version(find.run_of(adapter)).name}
    return [config for config in configs_near(adapter, names) if _trains(config) and writes_to(config, adapter)]


def configs_near(adapter: Path, naming: set[str] | None = None) -> Iterator[Config]:
    """Those in the run, the working folder and their usual config folders. `naming` spares parsing most of them."""
    files = files_near((find.run_of(adapter), Path.cwd()), (*_YAML, ".json"), _USUAL_FOLDERS)
    for file in islice(files, limits.CONFIG_FILES):
        with suppress(LlmctlError, OSError):
            if file.stat().st_size > limits.FOUND_CONFIG_BYTES:
                continue
            if b"output_dir" not in file.read_bytes().replace(b"\0", b""):  # In any encoding, and far quicker.
                continue
            text = read_text(file)
            is_named = naming is None or "\\u" in text or any(name in text for name in naming)
            if is_named and trainers.reader_of(values := read_values(file)):
                yield Config(values, file, shown(file))


def files_near(roots: Iterable[Path], suffixes: Container[str], usual_folders: Container[str]) -> Iterator[Path]:
    """Yields the files with these suffixes in the roots, and then a few levels down in the roots' usual folders."""
    queue = deque((root, 0) for root in roots)
    seen: set[str] = set()
    while queue and len(seen) < limits.CONFIG_FOLDERS:
        folder, level = queue.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        for child in children(folder):
            if child.suffix.lower() in suffixes:
                yield from [child] if os.path.isfile(child) else []
            elif (0 < level < limits.CONFIG_DEPTH or (not level and child.name in usual_folders)) and child.is_dir():
                queue.append((child, level + 1))


def _trains(config: Config) -> bool:
    """LLaMA-Factory's configs for evaluation often write into the run that they test."""
    tests = any(is_on(value) for name, value in config.values.items() if re.fullmatch("do_(eval|predict)", str(name)))
    return is_on(config.get("do_train")) or not (tests and config.get("adapter_name_or_path"))
