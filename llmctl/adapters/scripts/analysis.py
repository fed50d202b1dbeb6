"""Interprets a script as often as it takes to tell what is certain in it from what is only a default."""

from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.adapters.scripts.libraries.reader import ScriptReader
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.project_files import ProjectFiles
from llmctl.adapters.scripts.prompt import ScriptPrompt, for_all_rows, prompt_of
from llmctl.adapters.scripts.python.heap import StepBudget
from llmctl.adapters.scripts.python.values import Assumptions, Dataset, LimitExceeded
from llmctl.adapters.scripts.source import read_cells
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import shown


@dataclass(frozen=True)
class PromptedTraining:
    """One training that a script starts, and how it prompts its training rows and its validation rows."""

    training: Training
    prompt: ScriptPrompt
    validation_prompt: ScriptPrompt


@dataclass(frozen=True)
class AnalysedScript:
    """The trainings that were found in a script."""

    file: Path  # Absolute.
    certain: list[PromptedTraining]  # What holds whatever arguments the script was started with.
    by_default: list[PromptedTraining]  # What holds if it was given none. Empty if it takes none.
    project_files: list[Path]  # The other files that were read with it.
    broken_cells: list[int]  # The numbers of a notebook's code cells that are not Python.


def analyse_script(file: Path, budget: StepBudget) -> AnalysedScript:
    """Interpret a script, and return the trainings that it starts.

    Raises LlmctlError if it is not Python or is past a limit, and OSError if it is unreadable.
    """
    cells = read_cells(file)
    project_files = ProjectFiles(file)

    def interpret(assumptions: Assumptions) -> ScriptReader:
        """Make one pass over the script."""
        reader = ScriptReader(project_files, assumptions, budget)
        reader.read(file, cells)
        return reader

    def trainings_of(reader: ScriptReader) -> list[PromptedTraining]:
        """Return a pass's trainings with their prompts. If those hang on optional columns, that takes another pass."""
        if not reader.trainings or not reader.tested_optional_columns:
            return _with_prompts(reader.trainings, reader.trainings)
        with_empty_columns = interpret(replace(reader.assumptions, has_optional_columns=False))
        return _with_prompts(reader.trainings, with_empty_columns.trainings)

    try:
        first_pass = interpret(Assumptions())
        certain = trainings_of(first_pass)
        by_default = []
        if first_pass.has_unused_defaults:
            by_default = trainings_of(interpret(Assumptions(uses_defaults=True)))
    except (LimitExceeded, RecursionError) as error:
        message = f"{shown(file)} takes too long to follow."
        raise LlmctlError(message, "Give --quant, --template and --system instead.", code="bad_script") from error
    broken = [number for number, cell in enumerate(cells, 1) if cell.is_broken]
    return AnalysedScript(file, certain, by_default, project_files.files, broken)


def _with_prompts(when_filled: list[Training], when_empty: list[Training]) -> list[PromptedTraining]:
    """Return each training with how it prompts its rows.

    The two lists hold the same trainings: as they are when a row's optional columns are filled, and when those are
    empty. If their numbers differ they cannot be paired, and nothing is known of their prompts.
    """
    if len(when_empty) != len(when_filled):
        return [PromptedTraining(training, ScriptPrompt(), ScriptPrompt()) for training in when_filled]
    return [
        PromptedTraining(
            filled,
            prompt=_prompt_of_all_rows(filled, filled.rows, empty, empty.rows),
            validation_prompt=_prompt_of_all_rows(filled, filled.validation, empty, empty.validation),
        )
        for filled, empty in zip(when_filled, when_empty, strict=True)
    ]


def _prompt_of_all_rows(
    filled: Training, filled_rows: Dataset | None, empty: Training, empty_rows: Dataset | None
) -> ScriptPrompt:
    """Return how one data set is prompted, from the pass with its optional columns filled and that with them empty."""
    if not filled_rows or not empty_rows:
        return ScriptPrompt()
    prompt = prompt_of(filled, filled_rows.row)
    if empty is filled:  # The script never looks at such columns, so there was only one pass.
        return prompt
    return for_all_rows(prompt, prompt_of(empty, empty_rows.row))
