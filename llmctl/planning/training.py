"""Gathers how each adapter was trained: from --trained-with, llmctl.json, the run's files, and those near it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.adapters import find, saved, scripts, trainer_configs, trainers
from llmctl.adapters.read import recorded_config
from llmctl.adapters.record import read_record
from llmctl.adapters.trainers import axolotl, mlx, trl, unsloth
from llmctl.adapters.trainers.common import Config
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem, as_problem
from llmctl.core.facts import Fact
from llmctl.core.training import RowFile, TrainingRecord
from llmctl.files.folders import as_path, not_found, shards_of, shown
from llmctl.planning import fact_cache, prompt_facts, resuming, verified
from llmctl.planning.row_facts import with_row_facts
from llmctl.planning.selection import NAMED
from llmctl.settings.intent import LoadSettings


@dataclass(frozen=True)
class _Given:
    """A file of --trained-with."""

    owner: str | None  # The adapter's name, in NAME=FILE.
    file: Path
    config: Config | None  # None for a script, and for rows.

    @property
    def is_script(self) -> bool:
        return scripts.is_script(self.file)

    @property
    def is_rows(self) -> bool:
        return not self.config and not self.is_script

    def is_for(self, name: str, adapter: Path) -> bool:
        return (
            self.owner == name if self.owner else bool(self.config and trainer_configs.writes_to(self.config, adapter))
        )


class Records:
    """Gives each adapter of a load its record. `adapters` are those named at the start, by name."""

    def __init__(self, settings: LoadSettings, adapters: Mapping[str, Path]) -> None:
        self.problems: list[Problem] = []
        self._settings = settings
        self._adapters = adapters
        self._given: list[_Given] = []
        self._nearby: dict[Path, TrainingRecord] = {}  # By run, since compare loads many checkpoints of one.
        for text in settings.trained_with:
            try:
                self._given.append(_given(text, adapters))
            except LlmctlError as error:
                self.problems.append(as_problem(error))

    def of(self, name: str, adapter: Path) -> TrainingRecord:
        """Returns an adapter's record. A fault in any of its sources becomes one of the record's problems."""
        record = self._gathered(name, adapter)
        return replace(record, problems=tuple(_with_options_heeded(record.problems, self._settings)))

    def _gathered(self, name: str, adapter: Path) -> TrainingRecord:
        files = self._files_for(name, adapter)
        own = read_record(adapter, recorded_config(adapter))
        finds_more = not self._settings.intent.follows_release
        try:
            given = _from_given(files, adapter)
            if name in (followed := resuming.followed_facts(self._settings)):
                return _with_rows(given.over(saved.from_facts(followed[name])), files)
            if adapter.suffix == ".pth":  # A MiniMind LoRA has no folder of its own.
                return _with_rows(given.over(own), files)
            kept, outdated = saved.read_saved(adapter)
            record = given.over(kept).over(own)
            if not record.template or record.template.is_guess:  # Whatever names the template tells all that it can.
                found = self._found(adapter, own, reads_scripts=finds_more)
                record = replace(record.improved_by(found), trainer=found.trainer or record.trainer)
            if finds_more:
                return _with_rows(_with_verified(record, adapter), files).over(outdated)
            return resuming.as_released(record, _with_rows(record, files)).over(outdated)
        except LlmctlError as error:
            return own.over(TrainingRecord(problems=(as_problem(error),)))

    def of_base(self) -> TrainingRecord:
        """Returns the record of a model with no adapter. All but its prompt and sampling is in its weights."""
        try:
            given = _from_given(self._given, None)
            record = _with_rows(given, self._given)
            if self._settings.intent.follows_release:
                record = resuming.as_released(given, record)
        except LlmctlError as error:
            return TrainingRecord(problems=(as_problem(error),))
        return replace(record, base=None, hub=None, revision=None, precision=None, rope=None, earlier=None)

    def files_of(self, name: str, adapter: Path) -> list[Path]:
        """Returns the files of --trained-with that apply to an adapter."""
        return [given.file for given in self._files_for(name, adapter)]

    def _files_for(self, name: str, adapter: Path) -> list[_Given]:
        """A file is for the adapter that it names or trained. Any other is for all that were named at the start."""
        run = find.run_of(adapter)
        own = [given for given in self._given if given.is_for(name, adapter)]
        if not any(find.run_of(path) == run for path in self._adapters.values()):
            return own
        free = [given for given in self._given if not any(given.is_for(*each) for each in self._adapters.items())]
        own_kinds = {given.is_rows for given in own}
        # A lone adapter takes them all, so that two configs that disagree are never passed over.
        return own + [given for given in free if len(self._adapters) == 1 or given.is_rows not in own_kinds]

    def _found(self, adapter: Path, own: TrainingRecord, reads_scripts: bool) -> TrainingRecord:
        run = find.run_of(adapter)
        if run not in self._nearby:
            self._nearby[run] = _from_nearby(adapter, own, reads_scripts)
        return self._nearby[run]


def _with_options_heeded(problems: Iterable[Problem], settings: LoadSettings) -> Iterator[Problem]:
    """Makes an error of each lack that would spoil every answer, or drops it if an option has made it good."""
    made_good = {"tokens_not_saved": bool(settings.tokenizer), "earlier_unnamed": bool(settings.model)}
    for problem in problems:
        if problem.code not in made_good or settings.intent.follows_release:
            yield problem
        elif not made_good[problem.code]:
            yield replace(problem, severity="error")


def _from_nearby(adapter: Path, own: TrainingRecord, reads_scripts: bool) -> TrainingRecord:
    """Returns what the config that trained into this run says, or else the script or notebook that did."""
    found = [config for config in trainer_configs.configs_of(adapter) if _could_have_left(config, own)]
    if found:
        record = _agreed(found, adapter, "Name the one that training used with --trained-with.")
        message = f"{found[0].source} trains into {shown(find.run_of(adapter))}, so its settings are used."
        return record.over(TrainingRecord(problems=(Problem("note", "found_config", message),)))
    is_run_by_command = prompt_facts.has_own_templates(own) or (own.trainer_name == mlx.NAME and own.rows)
    if is_run_by_command or not reads_scripts:
        return TrainingRecord()
    record = scripts.read_nearby(adapter, fact_cache.cached)
    return replace(record, trainer=own.trainer or record.trainer)


def _with_verified(record: TrainingRecord, adapter: Path) -> TrainingRecord:
    """Puts what the trainer's log has proved over all else, but for what the user gave.

    What the log only favours takes the place of other guesses alone.
    """
    facts = record.facts()
    for name, fact in verified.recall(adapter).facts().items():
        ours = facts.get(name)
        if not ours or ours.is_guess or (not fact.is_guess and ours.status != "given"):
            facts[name] = fact
    return replace(record, **facts)  # type: ignore[arg-type]


def _with_rows(record: TrainingRecord, files: Sequence[_Given]) -> TrainingRecord:
    given = [given.file for given in files if given.is_rows]
    if given:
        record = replace(record, rows=_given_rows(given, record))
    return with_row_facts(record, is_given=bool(given))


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
        fix = "--trained-with takes the training script, the trainer's config, or a file of the training rows."
        if os.path.exists(file):
            raise LlmctlError(f"{written} is not a file.", fix, code="file_not_found")
        raise not_found("file", written, fix)
    config = None if scripts.is_script(file) else trainer_configs.given_config(file)
    return _Given(owner, Path(os.path.abspath(file)), config)


def _could_have_left(config: Config, own: TrainingRecord) -> bool:
    """One trainer's config says nothing of a run that another wrote to the same folder. Some build on others."""
    marked, trainer = own.trainer.value if own.trainer else None, trainers.name_of(config.values)
    return marked in (None, trainer, unsloth.NAME) or (marked, trainer) == (trl.NAME, axolotl.NAME)


def _from_given(files: Sequence[_Given], adapter: Path | None) -> TrainingRecord:
    fix = "Give one config for each adapter: --trained-with NAME=FILE."
    record = _agreed([given.config for given in files if given.config], adapter, fix)
    for given in files:
        if given.is_script:
            record = record.improved_by(scripts.read_given(given.file, adapter))
    return record


def _agreed(found: Sequence[Config], adapter: Path | None, fix: str) -> TrainingRecord:
    records = [trainer_configs.read_config(config, adapter) for config in found]
    for config, record in zip(found, records, strict=True):
        ours, theirs = _values(records[0]), _values(record)
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            message = f"{found[0].source} and {config.source} disagree about training, on: {', '.join(differing)}."
            raise LlmctlError(message, fix, code="configs_disagree")
    return records[0] if records else TrainingRecord()


def _values(record: TrainingRecord) -> dict[str, object]:
    return {name: fact.value for name, fact in record.facts().items()}


def _given_rows(files: Sequence[Path], record: TrainingRecord) -> Fact[tuple[RowFile, ...]]:
    """A file that the config also names is read by the config's columns."""
    named = {rows.path: rows for rows in record.rows.value} if record.rows else {}
    rows = tuple(named.get(file) or RowFile(name=shown(file), path=file) for file in files)
    return Fact(rows, "given", "--trained-with")


def trained_answers(record: TrainingRecord, *, only_if_named: bool) -> Iterable[str]:
    """Returns the answers of the first training rows. They are read, and their readers imported, only on use."""
    if not record.rows or (only_if_named and (record.rows.source != "--trained-with" or record.rows.saved)):
        return ()
    return _answers_in(record.row_files)


def _answers_in(files: list[RowFile]) -> Iterator[str]:
    from llmctl.data.training import examples_of

    for rows in files:
        for example in examples_of(rows, limits.DRAFT_ROWS // len(files)):
            if example.answer.text:
                yield example.answer.text
