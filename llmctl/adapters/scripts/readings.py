"""Reads a script, as often as it takes to tell what is certain in it from what is only a default."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llmctl.adapters.scripts import prompt
from llmctl.adapters.scripts.libraries.reader import ScriptReader
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.prompt import Prompting
from llmctl.adapters.scripts.python.values import Dataset, TooLong
from llmctl.adapters.scripts.source import Cell, read_cells
from llmctl.errors import LlmctlError
from llmctl.folders import shown

OWN_MODULES = 16  # Of the user's own, that are read with a script that imports them.


@dataclass(frozen=True)
class Reading:
    """One training that a script starts, and how it prompts its rows."""

    training: Training
    prompting: Prompting
    validation_prompting: Prompting
    edits_token_ids: bool


@dataclass(frozen=True)
class Script:
    file: Path  # Absolute.
    certain: list[Reading]  # Whatever it was started with.
    by_default: list[Reading]  # If it was started with no arguments. Empty if it takes none.
    modules: list[Path]  # Of the user's own, that it imports.


class _Modules:
    """Finds the modules of the user's own that a script imports, beside it or one folder up."""

    def __init__(self) -> None:
        self.cells: dict[Path, list[Cell]] = {}
        self.find = cache(self._find)

    def _find(self, importer: Path, name: str) -> tuple[Path, list[Cell]] | None:
        parts = name.lstrip(".").split(".")
        folders = [importer.parent] if name.startswith(".") else [importer.parent, importer.parent.parent]
        candidates = [folder.joinpath(*parts[:-1], f"{parts[-1]}.py") for folder in folders]
        file = next((file for file in candidates if os.path.isfile(file) and file != importer), None)
        if not file or (file not in self.cells and len(self.cells) >= OWN_MODULES):
            return None
        if file not in self.cells:
            try:
                self.cells[file] = read_cells(file)
            except (LlmctlError, OSError):
                self.cells[file] = []
        return file, self.cells[file]


def read_script(file: Path) -> Script:
    """Reads a script. Raises LlmctlError if it is not Python or is past a limit, and OSError if it is unreadable."""
    cells = read_cells(file)
    modules = _Modules()
    try:
        certain, takes_input = _readings(file, cells, modules, uses_defaults=False)
        by_default = _readings(file, cells, modules, uses_defaults=True)[0] if takes_input else []
    except (TooLong, RecursionError) as error:
        message = f"{shown(file)} takes too long to follow."
        raise LlmctlError(message, "Give --quant, --template and --system instead.", code="bad_script") from error
    return Script(file, certain, by_default, list(modules.cells))


def _readings(file: Path, cells: list[Cell], modules: _Modules, *, uses_defaults: bool) -> tuple[list[Reading], bool]:
    """Returns the script's trainings, and whether it has a default for anything that it may be told."""
    reader = ScriptReader(modules.find, uses_defaults=uses_defaults, has_optional_columns=True)
    trainings = reader.read(file, cells)
    twins = trainings
    if trainings and reader.tested_optional_columns:
        other = ScriptReader(modules.find, uses_defaults=uses_defaults, has_optional_columns=False)
        twins = other.read(file, cells)
    if len(twins) != len(trainings):
        twins = [Training(None)] * len(trainings)

    def prompting(training: Training, rows: Dataset | None, twin: Training, twin_rows: Dataset | None) -> Prompting:
        if not rows or not twin_rows or reader.changed_columns & prompt.columns_in(rows.row):
            return Prompting()
        filled = prompt.prompting_of(training, rows.row)
        if reader.changed_columns and filled.columns is not None and "instruction" not in filled.columns:
            return Prompting()
        return filled if twin is training else prompt.for_all_rows(filled, prompt.prompting_of(twin, twin_rows.row))

    readings = [
        Reading(
            training,
            prompting(training, training.rows, twin, twin.rows),
            prompting(training, training.validation, twin, twin.validation),
            reader.edits_token_ids,
        )
        for training, twin in zip(trainings, twins, strict=True)
    ]
    return readings, reader.passed_over_defaults
