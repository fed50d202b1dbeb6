"""Finds and reads the config file that a trainer was started with: one that the user names, or one near a run."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from llmctl.adapters import find, saved, trainers
from llmctl.adapters.trainers.common import Config, is_on, read_values
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import FolderWalk, as_path, children, read_text, shown

_YAML = (".yaml", ".yml")
_CONFIG_KEY = re.compile(r'"(output_dir|model_name_or_path|finetuning_type|tuner_type|stage|facts)"\s*:')
_START_OF_ROWS = re.compile(r"\s*(\[|{.*}\s*\n\s*{)")  # An array, or JSON lines.
_USUAL_FOLDERS = ("configs", "config", "conf", "examples", "recipes", "scripts")


def given_config(file: Path) -> Config | None:
    """Returns the config in a file given with --trained-with, or None if the file may hold training rows instead.

    A config is a trainer's YAML or JSON, or an llmctl.json. Raises LlmctlError for YAML that is no known trainer's, and
    for a config that cannot be parsed.
    """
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
            text = read_text(file)
            is_broken_config = _CONFIG_KEY.search(text) and not _START_OF_ROWS.match(text)
            if is_broken_config:
                raise
    is_config = _is_llmctl_record(config) or trainers.reader_of(config.values)
    return config if is_config else None


def read_config(config: Config, adapter: Path | None = None) -> TrainingRecord:
    """Returns what a trainer's config, or an llmctl.json, says of training.

    If the config trained `adapter`, its paths are also looked for from the adapter's run, in case the project moved.
    """
    if _is_llmctl_record(config):
        return saved.from_json(config.values, config.file)
    reader = trainers.reader_of(config.values)
    assert reader  # Only a recognised file becomes a Config here.
    output_folder = None
    if adapter and writes_to(config, adapter):
        output_folder = find.without_version(find.run_of(adapter))
    return trainers.read_with(reader, replace(config, run=output_folder))


def _is_llmctl_record(config: Config) -> bool:
    """Returns whether a config is an llmctl.json, going by its keys, and not a trainer's own file."""
    return {"version", "facts"} <= config.values.keys()


def writes_to(config: Config, adapter: Path) -> bool:
    """Returns whether the output_dir in a trainer's config is the folder of this adapter's run."""
    output_dir = config.text("output_dir")
    if not output_dir:
        return False
    run = find.run_of(adapter)
    possible_outputs = [os.path.realpath(place) for place in config.places(output_dir)]
    if any(os.path.realpath(folder) in possible_outputs for folder in (run, find.without_version(run))):
        return True
    # A run that was moved with its config inside keeps at least its name.
    return config.file.parent == run and as_path(output_dir).name == run.name


def configs_of(adapter: Path, more_roots: Sequence[Path] = ()) -> list[Config]:
    """Returns the trainers' configs near an adapter that are for training, and whose output folder is its run."""
    run = find.run_of(adapter)
    # A config may name the run by a link to it, or by its real folder.
    run_names = {find.without_version(folder).name for folder in (run, Path(os.path.realpath(run)))}
    nearby = configs_near(adapter, run_names, more_roots)
    return [config for config in nearby if _is_for_training(config) and writes_to(config, adapter)]


def configs_near(adapter: Path, naming: set[str] | None = None, more_roots: Sequence[Path] = ()) -> Iterator[Config]:
    """Yields the trainers' configs in an adapter's run, in the working folder, and in their usual config folders.

    With `naming`, a file is parsed only if its text may hold one of those names. Unreadable files are passed over.
    Any `more_roots` are searched after the run and the working folder.
    """
    files = files_near((find.run_of(adapter), Path.cwd(), *more_roots), (*_YAML, ".json"), _USUAL_FOLDERS)
    for file in islice(files, limits.CONFIG_FILES):
        with suppress(LlmctlError, OSError):
            if file.stat().st_size > limits.FOUND_CONFIG_BYTES:
                continue
            # Without its zero bytes, even UTF-16 can be searched as ASCII, which is far quicker than decoding.
            if b"output_dir" not in file.read_bytes().replace(b"\0", b""):
                continue
            text = read_text(file)
            has_escapes = "\\u" in text  # These may spell any name.
            if naming is not None and not has_escapes and not any(name in text for name in naming):
                continue
            values = read_values(file)
            if trainers.reader_of(values):
                yield Config(values, file, shown(file))


def files_near(roots: Iterable[Path], suffixes: Container[str], usual_folders: Container[str]) -> Iterator[Path]:
    """Yields the files with these suffixes in the roots, and then a few levels down in the roots' usual folders."""
    walk = FolderWalk(roots, limits.CONFIG_FOLDERS)
    for folder, level in walk:
        for child in children(folder):
            if child.suffix.lower() in suffixes:
                if os.path.isfile(child):
                    yield child
                continue
            is_searched = child.name in usual_folders if level == 0 else level < limits.CONFIG_DEPTH
            if is_searched and child.is_dir():
                walk.add(child, level + 1)


def _is_for_training(config: Config) -> bool:
    """Returns whether a config trains, and does not just evaluate an existing adapter.

    LLaMA-Factory's configs for evaluation often write into the run that they test, so output_dir cannot tell.
    """
    if is_on(config.get("do_train")):
        return True
    evaluates = is_on(config.get("do_eval")) or is_on(config.get("do_predict"))
    return not (evaluates and config.get("adapter_name_or_path"))
