"""How each adapter was trained: from --trained-with, llmctl.json, the run's own files, and a config found nearby."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl import limits
from llmctl.adapters import configs, find, saved, trainers
from llmctl.adapters.read import recorded_config
from llmctl.adapters.record import read_record
from llmctl.adapters.trainers import axolotl, trl, unsloth
from llmctl.adapters.trainers.common import Config
from llmctl.errors import LlmctlError, Problem, as_problem
from llmctl.facts import Fact, Status
from llmctl.folders import as_path, not_found, shards_of, shown
from llmctl.plan import Rows, TrainingRecord
from llmctl.planning.choice import NAMED


@dataclass(frozen=True)
class _Given:
    """A file of --trained-with."""

    owner: str | None  # The adapter's name, in NAME=FILE.
    file: Path
    config: Config | None  # None for rows.

    def is_for(self, name: str, adapter: Path) -> bool:
        return self.owner == name if self.owner else bool(self.config and configs.writes_to(self.config, adapter))


class Records:
    """Gives each adapter of a load its record. `adapters` are those named at the start, by name."""

    def __init__(self, trained_with: Sequence[str], adapters: Mapping[str, Path]) -> None:
        self.problems: list[Problem] = []
        self._adapters = adapters
        self._given: list[_Given] = []
        self._nearby: dict[Path, TrainingRecord] = {}  # By run, since compare loads many checkpoints of one.
        self._read: dict[str, TrainingRecord] = {}
        for text in trained_with:
            try:
                self._given.append(_given(text, adapters))
            except LlmctlError as error:
                self.problems.append(as_problem(error))

    def of(self, name: str, adapter: Path) -> TrainingRecord:
        files = self._files_for(name, adapter)
        own = read_record(adapter, recorded_config(adapter))
        try:
            kept, outdated = (
                saved.read_saved(adapter) if adapter.suffix != ".pth" else (TrainingRecord(), TrainingRecord())
            )
            record = _from_given(files, adapter).over(kept).over(own)
            if not record.template and adapter.suffix != ".pth":  # Whatever names the template tells all that it can.
                found = self._found(adapter, own)
                record = replace(record.over(found), trainer=found.trainer or record.trainer)
            return self._with_rows(record, files).over(outdated)
        except LlmctlError as error:
            return own.over(TrainingRecord(problems=(as_problem(error),)))

    def of_base(self) -> TrainingRecord:
        """With no adapter, the files describe the model itself. All but its prompt is in its weights."""
        try:
            record = self._with_rows(_from_given(self._given, None), self._given)
        except LlmctlError as error:
            return TrainingRecord(problems=(as_problem(error),))
        return replace(record, base=None, hub=None, revision=None, precision=None, rope=None, earlier=None)

    def files_of(self, name: str, adapter: Path) -> list[Path]:
        """Those of --trained-with that apply to an adapter."""
        return [given.file for given in self._files_for(name, adapter)]

    def _files_for(self, name: str, adapter: Path) -> list[_Given]:
        """A file is for the adapter that it names or trained. Any other is for all that were named at the start."""
        run = find.run_of(adapter)
        own = [given for given in self._given if given.is_for(name, adapter)]
        if not any(find.run_of(path) == run for path in self._adapters.values()):
            return own
        free = [given for given in self._given if not any(given.is_for(*each) for each in self._adapters.items())]
        has_own = {bool(given.config) for given in own}
        # A lone adapter takes them all, so that two configs that disagree are never passed over.
        return own + [given for given in free if len(self._adapters) == 1 or bool(given.config) not in has_own]

    def _found(self, adapter: Path, own: TrainingRecord) -> TrainingRecord:
        run = find.run_of(adapter)
        if run not in self._nearby:
            found = [config for config in configs.configs_of(adapter) if _could_have_left(config, own)]
            record = _agreed(found, adapter, "Name the one that training used with --trained-with.")
            if found:
                message = f"{found[0].source} trains into {shown(run)}, so its settings are used."
                record = record.over(TrainingRecord(problems=(Problem("note", "found_config", message),)))
            self._nearby[run] = record
        return self._nearby[run]

    def _with_rows(self, record: TrainingRecord, files: Sequence[_Given]) -> TrainingRecord:
        """A row's own system prompt wins over a config's, as in training."""
        given = [given.file for given in files if not given.config]
        if given:
            record = replace(record, rows=_given_rows(given, record))
        if not record.rows or (record.system and record.system.saved and not given):
            return record
        key = repr((record.rows, record.trainer, record.system))
        if key not in self._read:
            self._read[key] = _from_rows(record, is_given=bool(given))
        shown_by_rows = self._read[key]
        if record.system and not (shown_by_rows.system and shown_by_rows.system.value):
            shown_by_rows = replace(shown_by_rows, system=None)
        return shown_by_rows.over(record)


def _given(text: str, adapters: Mapping[str, Path]) -> _Given:
    named = None if os.path.exists(as_path(text)) else NAMED.fullmatch(text)
    owner, written = (named[1], named[2]) if named else (None, text)
    if owner and owner not in adapters:
        fix = f"The adapters are {', '.join(adapters)}." if adapters else "Name it with --adapter NAME=PATH."
        raise LlmctlError(
            f"--trained-with {text} is for {owner}, but no adapter has that name.", fix, code="no_adapter"
        )
    if os.path.isdir(file := as_path(written)) and shards_of(file):
        return _Given(owner, Path(os.path.abspath(file)), None)
    if not os.path.isfile(file):
        fix = "--trained-with takes the trainer's config, or a file of the training rows."
        if os.path.exists(file):
            raise LlmctlError(f"{written} is not a file.", fix, code="file_not_found")
        raise not_found("file", written, fix)
    return _Given(owner, Path(os.path.abspath(file)), configs.given_config(file))


def _could_have_left(config: Config, own: TrainingRecord) -> bool:
    """One trainer's config says nothing of a run that another wrote to the same folder. Some build on others."""
    marked, trainer = own.trainer.value if own.trainer else None, trainers.name_of(config.values)
    return marked in (None, trainer, unsloth.NAME) or (marked, trainer) == (trl.NAME, axolotl.NAME)


def _from_given(files: Sequence[_Given], adapter: Path | None) -> TrainingRecord:
    fix = "Give one config for each adapter: --trained-with NAME=FILE."
    return _agreed([given.config for given in files if given.config], adapter, fix)


def _agreed(found: Sequence[Config], adapter: Path | None, fix: str) -> TrainingRecord:
    records = [configs.read_config(config, adapter) for config in found]
    for config, record in zip(found, records, strict=True):
        ours, theirs = _values(records[0]), _values(record)
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            message = f"{found[0].source} and {config.source} disagree about training, on: {', '.join(differing)}."
            raise LlmctlError(message, fix, code="configs_disagree")
    return records[0] if records else TrainingRecord()


def _values(record: TrainingRecord) -> dict[str, object]:
    return {name: fact.value for name, fact in record.facts().items()}


def _given_rows(files: Sequence[Path], record: TrainingRecord) -> Fact[tuple[Rows, ...]]:
    """A file that the config also names is read by the config's columns."""
    known = {rows.path: rows for rows in record.rows.value} if record.rows else {}
    rows = tuple(known.get(file) or Rows(name=shown(file), path=file) for file in files)
    return Fact(rows, "given", "--trained-with")


def _from_rows(record: TrainingRecord, is_given: bool) -> TrainingRecord:
    """The system prompt that the rows share. It stays unknown unless every file can be read."""
    from llmctl.data.training import examples_of, is_text_pair, system_prompts

    assert record.rows
    examples = []
    for rows in record.rows.value[: limits.ROW_FILES]:
        try:
            read = list(examples_of(rows, limits.SYSTEM_ROWS))
            if not any(example.reference or example.request.prompt for example in read):
                message = f"{rows.name} is neither a trainer's config (.yaml, .json) nor rows with prompts and answers."
                raise LlmctlError(message, "Give --template and --system instead.", code="bad_rows")
        except LlmctlError:
            if is_given:
                raise
            return TrainingRecord()
        examples += read
    status: Status = "given" if is_given else record.rows.status
    source = ", ".join(shown(rows.path) for rows in record.rows.value[:3] if rows.path)
    if not is_given and record.trainer and record.trainer.value == trl.NAME and all(map(is_text_pair, examples)):
        return TrainingRecord(
            template=Fact({"template": "completion"}, status, source), system=Fact(None, status, source)
        )
    if any(example.request.prompt for example in examples):  # Finished text, in which a system prompt may be written.
        message = f"The rows of {source} are finished text, which does not show its system prompt or template."
        fix = "Give --system and --template, or use `generate --raw`."
        return TrainingRecord(problems=(Problem("warning", "rows_are_text", message, fix),) if is_given else ())
    systems = system_prompts(examples)
    if record.system and None in systems and len(systems) > 1:  # Rows without one had the config's.
        systems[record.system.value] += systems.pop(None)
    if len(systems) == 1:
        return TrainingRecord(system=Fact(next(iter(systems)), status, source))
    message = f"The rows of {source} do not share a system prompt, so none of theirs is the default."
    return TrainingRecord(
        problems=(Problem("note", "systems_differ", message, "Give the one that you want with --system."),)
    )


def trained_answers(record: TrainingRecord, *, only_if_named: bool) -> Iterable[str]:
    """The answers of the first training rows, read as they are needed."""
    if not record.rows or (only_if_named and (record.rows.source != "--trained-with" or record.rows.saved)):
        return ()
    from llmctl.data.training import examples_of

    files = record.row_files
    examples = (example for rows in files for example in examples_of(rows, limits.DRAFT_ROWS // len(files)))
    return (example.answer.text for example in examples if example.answer.text)
