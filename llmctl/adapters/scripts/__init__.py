"""Reads how an adapter was trained from the Python script or notebook that trained it. That is parsed, never run.

This module finds the script: `read_given` takes one that the user names, and `read_nearby` searches near a run. The
other modules are imported only once there is a script to read. It then goes through them in this order:

    source.py       parses the file. `project_files.py` opens the user's modules and settings that it refers to.
    python/         interprets the syntax tree with abstract values. It leaves calls of libraries to the next part.
    libraries/      stands in for the libraries that the script calls, and records a Training at each `train()`.
    analysis.py     makes the passes of the interpreter: with and without the defaults of the script's options.
    prompt.py       reads from a Training how its rows were prompted; `formats.py` makes a template of that.
    settings.py     reads its quantisation, RoPE scaling, loss and image size; `rows.py` finds its files of rows.
    head.py         reads the kind, the labels and the input of a classifier's or a reward model's head.
    record.py       turns all that into the facts of a TrainingRecord.
    matching.py     decides which script, and which of its trainings, made the run, and so how sure those facts are.

To support a new library call, write its stand-in in the module of `libraries/` for its subject, and list it in that
module's FUNCTIONS table, or add a branch to its object's `call_..._method` function. If it brings a new fact, read
that in `settings.py` or `prompt.py`, and store it in `record.py`. A value that is not certain must stay UNKNOWN.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from llmctl.adapters import find, trainer_configs
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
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

# A cache: it takes a key, the files that the record depends on, and a function that computes the record.
Cached = Callable[[object, list[Path], Callable[[], TrainingRecord]], TrainingRecord]


def is_script(file: Path) -> bool:
    """Return whether a file is named as a Python script or a notebook."""
    return file.suffix.lower() in SUFFIXES


def read_given(file: Path, adapter: Path | None) -> TrainingRecord:
    """Return the record of a script that the user names. Raise LlmctlError if it is not Python or trains nothing."""
    from llmctl.adapters.scripts import matching
    from llmctl.adapters.scripts.analysis import analyse_script
    from llmctl.adapters.scripts.python.heap import StepBudget

    try:
        script = analyse_script(Path(os.path.abspath(file)), StepBudget(limits.SCRIPT_STEPS))
    except OSError as error:
        raise unreadable(file, error) from error
    if not script.certain and not script.by_default:
        message = f"{shown(file)} starts no training that llmctl can find."
        if script.broken_cells:
            message += f" Its code cell {script.broken_cells[0]} is not valid Python."
        fix = "Give the script or notebook that calls trainer.train(), or the training rows."
        raise LlmctlError(message, fix, code="trains_nothing")
    run = matching.TrainedRun.of(adapter) if adapter else None
    return matching.record_for(script, run, "given")


def read_nearby(adapter: Path, cached: Cached | None = None) -> TrainingRecord:
    """Search near an adapter for the scripts that trained it, and return the facts that they agree on.

    The record is empty if there is no such script. With `cached`, they are read again only once one of them, or the
    adapter, has changed.
    """
    run = find.run_of(adapter)
    roots = (run, Path.cwd(), *run.parents[:2])
    files = list(islice(trainer_configs.files_near(roots, SUFFIXES, _USUAL_FOLDERS), limits.CONFIG_FILES))
    if not files:
        return TrainingRecord()
    if not cached:
        return _read_among(files, adapter)
    adapter_files = [file for file in children(find.folder_of(adapter)) if os.path.isfile(file)]
    record = cached(("scripts", str(adapter)), [*files, *adapter_files], lambda: _read_among(files, adapter))
    return _read_among(files, adapter) if _lacks_a_file(record) else record


def _lacks_a_file(record: TrainingRecord) -> bool:
    """Return whether a record names a file of rows that was not found. It may have been copied here since."""
    named = [rows for fact in (record.rows, record.validation) if fact for rows in fact.value]
    return any(not rows.path and rows.name.endswith(ROW_SUFFIXES) for rows in named)


def _read_among(files: list[Path], adapter: Path) -> TrainingRecord:
    """Return the facts from those of these files that trained the adapter. The record is empty if none did."""
    likely = _likely_scripts(files, find.run_of(adapter))
    if not likely:
        return TrainingRecord()
    from llmctl.adapters.scripts import matching

    return matching.record_of_best(likely, matching.TrainedRun.of(adapter), limits.SCRIPT_STEPS)


def _likely_scripts(files: list[Path], run: Path) -> list[Path]:
    """Return the files that are worth parsing: those that seem to train a LoRA, or to import a module that does.

    Their number is limited, so those that mention the run's folder come first.
    """
    contents = _read_within_limits(files)
    training = [file for file, data in contents.items() if _seems_to_train(data)]
    modules = [os.fsencode(file.stem) for file in training[: limits.PARSED_SCRIPTS] if file.suffix == ".py"]
    importing = [file for file, data in contents.items() if file not in training and _may_import(data, modules)]
    run_name = os.fsencode(run.name)
    ordered = sorted(training + importing, key=lambda file: run_name not in contents[file])
    return ordered[: limits.PARSED_SCRIPTS]


def _read_within_limits(files: list[Path]) -> dict[Path, bytes]:
    """Return the bytes of each readable file that fits both the limit for its kind and that for the whole search.

    Zero bytes are taken out, so that ASCII words can be found in UTF-16 files too.
    """
    contents = {}
    bytes_left = limits.SEARCHED_SCRIPT_BYTES
    for file in files:
        limit = limits.FOUND_SCRIPT_BYTES if file.suffix.lower() == ".py" else limits.FOUND_NOTEBOOK_BYTES
        with suppress(OSError):
            size = file.stat().st_size
            if size <= min(bytes_left, limit):
                bytes_left -= size
                contents[file] = file.read_bytes().replace(b"\0", b"")
    return contents


def _seems_to_train(data: bytes) -> bool:
    """Return whether a file's bytes hold a call that starts training, and a word such as "Trainer" or "lora"."""
    return any(call in data for call in _TRAINING_CALLS) and any(word in data for word in _TRAINING_WORDS)


def _may_import(data: bytes, modules: list[bytes]) -> bool:
    """Return whether a file's bytes hold what looks like an import of one of these modules."""
    return any(module + b" import " in data or b"import " + module in data for module in modules)
