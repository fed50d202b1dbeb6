"""Reads how an adapter was trained from the Python script or notebook that trained it. That is parsed, never run.

`source` parses a file. `python/` works out its values, and `libraries/` knows the functions that it calls. `prompt`,
`settings` and `rows` read a training off those values, `record` makes facts of them, and `tie` matches script and run.
Those are imported only once there is a script to read.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from llmctl.adapters import find, trainer_configs
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Status as Status
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import ROW_SUFFIXES, children, shown, unreadable

SUFFIXES = (".py", ".ipynb")

_USUAL_FOLDERS = (
    "src",
    "scripts",
    "notebooks",
    "nb",
    "code",
    "examples",
    "train",
    "training",
    "finetune",
    "finetuning",
)
_TRAINING_CALLS = (b".train(", b".backward(", b"unsloth_train(")
_TRAINING_WORDS = (b"Trainer", b"peft", b"lora", b"Lora", b"LoRA")

Cached = Callable[[object, list[Path], Callable[[], TrainingRecord]], TrainingRecord]  # As planning's fact cache.


def is_script(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def read_given(file: Path, adapter: Path | None) -> TrainingRecord:
    """Returns the record of a script that the user names. Raises LlmctlError if it is not Python or trains nothing."""
    from llmctl.adapters.scripts import tie
    from llmctl.adapters.scripts.python.memory import Budget
    from llmctl.adapters.scripts.readings import read_script

    try:
        script = read_script(Path(os.path.abspath(file)), Budget(limits.SCRIPT_STEPS))
    except OSError as error:
        raise unreadable(file, error) from error
    if not script.certain and not script.by_default:
        message = f"{shown(file)} starts no training that llmctl can find."
        if script.broken_cells:
            message += f" Its code cell {script.broken_cells[0]} is not valid Python."
        fix = "Give the script or notebook that calls trainer.train(), or the training rows."
        raise LlmctlError(message, fix, code="trains_nothing")
    return tie.record_for(script, tie.Run.of(adapter) if adapter else None, "given")


def read_nearby(adapter: Path, cached: Cached | None = None) -> TrainingRecord:
    """Returns what the scripts near a run that trained it agree on. The record is empty if there is none.

    With `cached`, they are read again only once one of them, or the adapter, has changed.
    """
    run = find.run_of(adapter)
    roots = (run, Path.cwd(), *run.parents[:2])
    files = list(islice(trainer_configs.files_near(roots, SUFFIXES, _USUAL_FOLDERS), limits.CONFIG_FILES))
    if not files:
        return TrainingRecord()
    if not cached:
        return _read_among(files, adapter)
    own = [file for file in children(find.folder_of(adapter)) if os.path.isfile(file)]
    record = cached(("scripts", str(adapter)), [*files, *own], lambda: _read_among(files, adapter))
    return _read_among(files, adapter) if _lacks_a_file(record) else record


def _lacks_a_file(record: TrainingRecord) -> bool:
    """Whether a file of rows was not found. It may have been copied here since."""
    named = [rows for fact in (record.rows, record.validation) if fact for rows in fact.value]
    return any(not rows.path and rows.name.endswith(ROW_SUFFIXES) for rows in named)


def _read_among(files: list[Path], adapter: Path) -> TrainingRecord:
    likely = _likely_scripts(files, find.run_of(adapter))
    if not likely:
        return TrainingRecord()
    from llmctl.adapters.scripts import tie

    return tie.record_of_best(likely, tie.Run.of(adapter), limits.SCRIPT_STEPS)


def _likely_scripts(files: list[Path], run: Path) -> list[Path]:
    """Returns those that seem to train a LoRA, or to import one that does. Those that name the run come first."""
    contents = dict(_contents(files))
    found = [file for file, data in contents.items() if _seems_to_train(data)]
    modules = [os.fsencode(file.stem) for file in found[: limits.PARSED_SCRIPTS] if file.suffix == ".py"]
    found += [file for file, data in contents.items() if file not in found and _may_import(data, modules)]
    name = os.fsencode(run.name)
    return sorted(found, key=lambda file: name not in contents[file])[: limits.PARSED_SCRIPTS]


def _contents(files: list[Path]) -> Iterator[tuple[Path, bytes]]:
    bytes_left = limits.SEARCHED_SCRIPT_BYTES
    for file in files:
        with suppress(OSError):
            size = file.stat().st_size
            if size <= min(
                bytes_left, limits.FOUND_SCRIPT_BYTES if file.suffix.lower() == ".py" else limits.FOUND_NOTEBOOK_BYTES
            ):
                bytes_left -= size
                yield file, file.read_bytes().replace(b"\0", b"")  # In any encoding.


def _seems_to_train(data: bytes) -> bool:
    return any(call in data for call in _TRAINING_CALLS) and any(word in data for word in _TRAINING_WORDS)


def _may_import(data: bytes, modules: list[bytes]) -> bool:
    return any(module + b" import " in data or b"import " + module in data for module in modules)
