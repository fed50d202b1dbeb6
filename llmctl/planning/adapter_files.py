"""Reads the adapters that the settings name: their configs, their tensors and the records of their training."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.listing import recorded_base
from llmctl.adapters.progress import read_progress
from llmctl.adapters.read import read_adapter, recorded_config
from llmctl.bases import names
from llmctl.core.errors import LlmctlError, Problem, as_problem
from llmctl.core.reporter import Reporter
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import shown
from llmctl.planning import selection
from llmctl.planning.findings import Findings
from llmctl.planning.training import Records
from llmctl.settings.intent import LoadSettings


@dataclass
class AdapterFiles:
    """An adapter as read from disk, with what its files say of its training. It is not yet fitted to a base."""

    adapter: Adapter
    written_config: dict[str, Any]  # adapter_config.json exactly as the trainer wrote it.
    record: TrainingRecord
    problems: list[Problem]  # The faults of its config and weights.

    @classmethod
    def read(cls, name: str, path: Path, record: TrainingRecord) -> "AdapterFiles":
        """Reads the config and tensors of the adapter at `path`, and pairs them with its training record."""
        reading = read_adapter(name, path.absolute())
        return cls(reading.adapter, recorded_config(path), record, reading.problems)

    @property
    def base_name(self) -> str | None:
        """The id or path of the base that it was trained on: from adapter_config.json, or else from the record."""
        if name := recorded_base(self.written_config):
            return name
        return self.record.base.value if self.record.base else None


def read_adapters(
    settings: LoadSettings, findings: Findings, reporter: Reporter
) -> tuple[list[AdapterFiles], TrainingRecord]:
    """Reads every adapter that the settings name. One that cannot be found is left out, and becomes an error.

    Also returns the training record of the bare base, which is empty unless the base runs with no adapter.
    """
    paths = _locate_adapters(settings, findings, reporter)
    records = Records(settings, {named.name: path for named, path in paths.items()})
    adapters = []
    for named, path in paths.items():
        files = AdapterFiles.read(named.name, path, records.for_adapter(named.name, path))
        with findings.about_adapter(named.name):
            findings.add(*_problems_in_files(files, named.source, settings))
        adapters.append(files)
    bare_record = TrainingRecord() if settings.adapters else records.for_bare_base()
    findings.add(*records.problems, *bare_record.problems)
    return adapters, bare_record


def _locate_adapters(
    settings: LoadSettings, findings: Findings, reporter: Reporter
) -> dict[selection.NamedAdapter, Path]:
    """Returns where each --adapter is on this machine, downloading those on the Hub. Adds an error for any other."""
    paths = {}
    for named in selection.name_adapters(settings.adapters):
        try:
            paths[named] = selection.find_adapter(named.source, reporter)
        except LlmctlError as error:
            problem = as_problem(error)
            if settings.intent.origin:  # The user typed no flag, and may not know of the variable or file.
                problem = replace(problem, message=f"{problem.message} It is named in {settings.intent.origin}.")
            findings.add(problem)
    return paths


def _problems_in_files(files: AdapterFiles, typed_source: str, settings: LoadSettings) -> list[Problem]:
    """Returns the problems of one adapter's files and of its run. `typed_source` is its --adapter value."""
    path = files.adapter.path
    adapter_problems = files.problems + checkpoint_notes(path, typed_source)
    run_problems = list(files.record.problems)
    is_obvious_which_adapter = len(settings.adapters) == 1 and selection.is_named(settings)
    if not is_obvious_which_adapter:
        adapter_problems = [_prefixed_with_path(problem, path) for problem in adapter_problems]
        run_problems = [_prefixed_with_path(problem, find.run_of(path)) for problem in run_problems]
    return adapter_problems + run_problems + _check_given_config_base(files)


def _prefixed_with_path(problem: Problem, path: Path) -> Problem:
    """Returns the problem with the path before its message, unless the message mentions that folder already."""
    if path.name in problem.message:
        return problem
    return replace(problem, message=f"{shown(path)}: {problem.message}")


def checkpoint_notes(path: Path, typed_source: str) -> list[Problem]:
    """Returns notes for a user who named a run and got its last checkpoint: that it is unfinished, or not the best.

    A user who named the checkpoint itself, in `typed_source`, gets no note.
    """
    checkpoint = find.step_folder(path).name
    if not find.is_checkpoint(path) or checkpoint in typed_source:
        return []
    progress = read_progress(path)
    notes = []
    if not progress.finished:
        message = f"Training is unfinished: {checkpoint} is at step {progress.step} of {progress.max_steps}."
        notes.append(Problem("note", "unfinished", message))
    if progress.best and progress.best.name != checkpoint:
        message = f"{checkpoint} is the last checkpoint, but training found {progress.best.name} the best."
        fix = f"For that one, give --adapter {shown(progress.best)}"
        notes.append(Problem("note", "best_checkpoint", message, fix))
    return notes


def _check_given_config_base(files: AdapterFiles) -> list[Problem]:
    """Warns if the config of --trained-with names another base than adapter_config.json does.

    Such a config belongs to another training, or was edited since.
    """
    written_base = recorded_base(files.written_config)
    given_base = files.record.base
    if not written_base or not given_base or given_base.status != "given" or given_base.saved:
        return []
    if names.same_model(written_base, given_base.value):
        return []
    message = (
        f"{given_base.source} trains on {given_base.value}, but {files.adapter.name} was trained on {written_base}."
    )
    return [Problem("warning", "other_config", message, "Check that it is the config of this training.")]
