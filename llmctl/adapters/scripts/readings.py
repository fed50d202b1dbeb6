"""Reads a script, as often as it takes to tell what is certain in it from what is only a default."""

from dataclasses import dataclass
from pathlib import Path

from llmctl.adapters.scripts import prompt
from llmctl.adapters.scripts.libraries.reader import ScriptReader
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.neighbours import Neighbours
from llmctl.adapters.scripts.prompt import Prompting
from llmctl.adapters.scripts.python.memory import Budget
from llmctl.adapters.scripts.python.values import Assumptions, Dataset, TooLong
from llmctl.adapters.scripts.source import read_cells
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import shown


@dataclass(frozen=True)
class Reading:
    """One training that a script starts, and how it prompts its rows."""

    training: Training
    prompting: Prompting
    validation_prompting: Prompting


@dataclass(frozen=True)
class Script:
    file: Path  # Absolute.
    certain: list[Reading]  # Whatever it was started with.
    by_default: list[Reading]  # If it was started with no arguments. Empty if it takes none.
    neighbours: list[Path]  # The other files that were read with it.
    broken_cells: list[int]  # The numbers of a notebook's code cells that are not Python.


def read_script(file: Path, budget: Budget) -> Script:
    """Reads a script. Raises LlmctlError if it is not Python or is past a limit, and OSError if it is unreadable."""
    cells = read_cells(file)
    neighbours = Neighbours(file)

    def read(assumptions: Assumptions) -> ScriptReader:
        reader = ScriptReader(neighbours, assumptions, budget)
        reader.read(file, cells)
        return reader

    def with_promptings(reader: ScriptReader) -> list[Reading]:
        if not reader.trainings or not reader.tested_optional_columns:
            return _readings(reader.trainings, reader.trainings)
        without = read(Assumptions(uses_defaults=reader.assumptions.uses_defaults, has_optional_columns=False))
        return _readings(reader.trainings, without.trainings)

    try:
        first = read(Assumptions())
        certain = with_promptings(first)
        by_default = with_promptings(read(Assumptions(uses_defaults=True))) if first.passed_over_defaults else []
    except (TooLong, RecursionError) as error:
        message = f"{shown(file)} takes too long to follow."
        raise LlmctlError(message, "Give --quant, --template and --system instead.", code="bad_script") from error
    broken = [number for number, cell in enumerate(cells, 1) if cell.is_broken]
    return Script(file, certain, by_default, neighbours.files, broken)


def _readings(trainings: list[Training], twins: list[Training]) -> list[Reading]:
    """`twins` are the same trainings, for rows whose optional columns are empty."""
    if len(twins) != len(trainings):
        return [Reading(training, Prompting(), Prompting()) for training in trainings]
    return [
        Reading(
            training,
            _prompting(training, training.rows, twin, twin.rows),
            _prompting(training, training.validation, twin, twin.validation),
        )
        for training, twin in zip(trainings, twins, strict=True)
    ]


def _prompting(training: Training, rows: Dataset | None, twin: Training, twin_rows: Dataset | None) -> Prompting:
    if not rows or not twin_rows:
        return Prompting()
    filled = prompt.prompting_of(training, rows.row)
    return filled if twin is training else prompt.for_all_rows(filled, prompt.prompting_of(twin, twin_rows.row))
