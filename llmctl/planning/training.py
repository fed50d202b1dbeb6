"""Gathers how each adapter was trained: from --trained-with, llmctl.json, the run's files, and those near it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llmctl.adapters import find, saved, scripts, trainer_configs, trainers
from llmctl.adapters.head import names_head
from llmctl.adapters.read import recorded_config
from llmctl.adapters.record import read_record
from llmctl.adapters.trainers import axolotl, mlx, trl, unsloth
from llmctl.adapters.trainers.common import Config
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem, as_problem
from llmctl.core.facts import Fact
from llmctl.core.training import RowFile, TrainingRecord
from llmctl.files.folders import as_path, not_found, shards_of, shown
from llmctl.planning import fact_cache, old_batches, prompt_facts, verified
from llmctl.planning.row_facts import with_row_facts
from llmctl.planning.selection import NAMED
from llmctl.settings.intent import LoadSettings

_OPTION = "--trained-with"  # The source of the facts that it gives.


@dataclass(frozen=True)
class _GivenFile:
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
        """Returns whether the file belongs to an adapter: by NAME=, or else as a config that trains into its run."""
        if self.owner:
            return self.owner == name
        return bool(self.config and trainer_configs.writes_to(self.config, adapter))


class Records:
    """Builds the training record of each adapter of a load."""

    def __init__(self, settings: LoadSettings, adapters: Mapping[str, Path]) -> None:
        """Reads the files of --trained-with. `adapters` are the paths of those named at the start, by name."""
        self.problems: list[Problem] = []
        self._settings = settings
        self._first_adapters = adapters
        self._given: list[_GivenFile] = []
        self._nearby: dict[Path, TrainingRecord] = {}  # By run, since compare loads many checkpoints of one.
        for text in settings.trained_with:
            try:
                self._given.append(_parse_given_file(text, adapters))
            except LlmctlError as error:
                self.problems.append(as_problem(error))

    def for_adapter(self, name: str, adapter: Path) -> TrainingRecord:
        """Returns an adapter's record. A fault in any of its sources becomes one of the record's problems."""
        record = self._gather(name, adapter)
        return replace(record, problems=tuple(_refuse_unless_supplied(record.problems, self._settings)))

    def _gather(self, name: str, adapter: Path) -> TrainingRecord:
        """Merges all that is known of an adapter's training. If a source is faulty, only the run's own files count.

        The sources, strongest first, are --trained-with, llmctl.json, the run's own files, and a config or script
        nearby. Facts that were verified against the trainer's log, and those that the rows show, are added last.
        """
        intent = self._settings.intent
        given_files = self._files_for(name, adapter)
        config = recorded_config(adapter)
        from_run = read_record(adapter, config)
        with_rows = partial(_with_rows, files=given_files, is_for_head=names_head(config))
        try:
            given = _read_given(given_files, adapter)
            if name in intent.followed_facts:  # A resuming batch keeps to the facts that it began with.
                return with_rows(given.over(saved.from_facts(intent.followed_facts[name])))
            if adapter.suffix == ".pth":  # A MiniMind LoRA has no folder of its own.
                return with_rows(given.over(from_run))

            # A llmctl.json that was saved before the adapter was retrained is outdated, and so the weakest source.
            from_saved, from_outdated = saved.read_saved(adapter)
            record = given.over(from_saved).over(from_run)
            if not record.template or record.template.is_guess:  # A source that names the template names the rest too.
                nearby = self._nearby_record(adapter, from_run, as_in_0_1=intent.follows_release)
                record = replace(record.improved_by(nearby), trainer=nearby.trainer or record.trainer)

            if intent.follows_release:
                record = old_batches.record_as_in_0_1(record, with_rows(record))
            else:
                record = with_rows(_with_verified(record, adapter))
            return record.over(from_outdated)
        except LlmctlError as error:
            return from_run.over(TrainingRecord(problems=(as_problem(error),)))

    def for_bare_base(self) -> TrainingRecord:
        """Returns the record of a model that runs with no adapter, from --trained-with alone.

        Facts about a base, such as its precision, are left out, since a full model's weights have them built in.
        """
        try:
            given = _read_given(self._given, None)
            record = _with_rows(given, self._given)
            if self._settings.intent.follows_release:
                record = old_batches.record_as_in_0_1(given, record)
        except LlmctlError as error:
            return TrainingRecord(problems=(as_problem(error),))
        return replace(record, base=None, hub=None, revision=None, precision=None, rope=None, earlier=None)

    def files_of(self, name: str, adapter: Path) -> list[Path]:
        """Returns the files of --trained-with that apply to an adapter."""
        return [given.file for given in self._files_for(name, adapter)]

    def _files_for(self, name: str, adapter: Path) -> list[_GivenFile]:
        """Returns the files of --trained-with that apply to an adapter.

        These are its own files, and those that belong to no adapter. The latter apply only to runs that were named at
        the start, and give way to an own file of the same kind: rows, or a config or script.
        """
        own_files = [file for file in self._given if file.is_for(name, adapter)]
        first_runs = [find.run_of(path) for path in self._first_adapters.values()]
        if find.run_of(adapter) not in first_runs:
            return own_files
        shared_files = [file for file in self._given if not self._has_owner(file)]
        if len(self._first_adapters) == 1:  # It takes them all, so that two configs that disagree are noticed.
            return own_files + shared_files
        own_kinds = {file.is_rows for file in own_files}
        return own_files + [file for file in shared_files if file.is_rows not in own_kinds]

    def _has_owner(self, file: _GivenFile) -> bool:
        """Returns whether a file of --trained-with belongs to one of the adapters that were named at the start."""
        return any(file.is_for(name, path) for name, path in self._first_adapters.items())

    def _nearby_record(self, adapter: Path, from_run: TrainingRecord, as_in_0_1: bool) -> TrainingRecord:
        """Returns what a config or script near an adapter's run says of its training. Each run is searched once."""
        run = find.run_of(adapter)
        if run not in self._nearby:
            self._nearby[run] = _read_nearby(adapter, from_run, as_in_0_1)
        return self._nearby[run]


def _refuse_unless_supplied(problems: Iterable[Problem], settings: LoadSettings) -> Iterator[Problem]:
    """Yields a record's problems, with those about a missing tokenizer or earlier adapter turned into errors.

    Either would spoil every answer. The problem is dropped instead if --tokenizer or --model supplies what is missing.
    """
    is_supplied = {"tokens_not_saved": bool(settings.tokenizer), "earlier_unnamed": bool(settings.model)}
    for problem in problems:
        if problem.code not in is_supplied or settings.intent.follows_release:  # 0.1.0 refused neither.
            yield problem
        elif not is_supplied[problem.code]:
            yield replace(problem, severity="error")


def _read_nearby(adapter: Path, from_run: TrainingRecord, as_in_0_1: bool) -> TrainingRecord:
    """Returns what the config that trained into this run says, or else the script or notebook that did.

    `as_in_0_1` keeps to what that release found: no script, and no config from the folders above the run.
    """
    above = () if as_in_0_1 else find.without_version(find.run_of(adapter)).parents[:2]
    configs = trainer_configs.configs_of(adapter, above)
    found = [config for config in configs if _could_have_trained(config, from_run)]
    if found:
        record = _read_agreeing_configs(found, adapter, "Name the one that training used with --trained-with.")
        message = f"{found[0].source} trains into {shown(find.run_of(adapter))}, so its settings are used."
        return record.over(TrainingRecord(problems=(Problem("note", "found_config", message),)))
    # These trainers are started by a command with a config, so no script describes the run.
    is_mlx_command = from_run.trainer_name == mlx.NAME and from_run.rows
    is_run_by_command = prompt_facts.has_own_templates(from_run) or is_mlx_command
    if is_run_by_command or as_in_0_1:
        return TrainingRecord()
    record = scripts.read_nearby(adapter, fact_cache.cached)
    return replace(record, trainer=from_run.trainer or record.trainer)


def _with_verified(record: TrainingRecord, adapter: Path) -> TrainingRecord:
    """Returns the record with the facts that an earlier check against the trainer's validation loss found.

    A fact that the check proved replaces any but one that the user gave. One that it only favoured replaces a guess.
    """
    facts = record.facts()
    for name, checked in verified.recall(adapter).facts().items():
        known = facts.get(name)
        if not known or known.is_guess or (not checked.is_guess and known.status != "given"):
            facts[name] = checked
    return replace(record, **facts)  # type: ignore[arg-type]


def _with_rows(record: TrainingRecord, files: Sequence[_GivenFile], is_for_head: bool = False) -> TrainingRecord:
    """Returns the record with the facts that its rows show. Rows from --trained-with replace those that it names."""
    row_paths = [given.file for given in files if given.is_rows]
    if row_paths:
        record = replace(record, rows=_given_rows(row_paths, record))
    # A head's rows need no prompt and answer, so `planning/heads.py` is the one to refuse them.
    return with_row_facts(record, is_given=bool(row_paths) and not is_for_head)


def _parse_given_file(text: str, adapters: Mapping[str, Path]) -> _GivenFile:
    """Parses one value of --trained-with, [NAME=]FILE, and reads the file if it is a config.

    Raises if NAME is none of the adapters, or if FILE is neither a file nor a data set's folder.
    """
    match = None if os.path.exists(as_path(text)) else NAMED.fullmatch(text)
    owner = match[1] if match else None
    typed_path = match[2] if match else text
    if owner and owner not in adapters:
        message = f"--trained-with {text} is for {owner}, but no adapter has that name."
        fix = f"The adapters are {', '.join(adapters)}." if adapters else "Name it with --adapter NAME=PATH."
        raise LlmctlError(message, fix, code="no_adapter")

    file = as_path(typed_path)
    if os.path.isdir(file) and shards_of(file):
        return _GivenFile(owner, Path(os.path.abspath(file)), None)
    if not os.path.isfile(file):
        fix = "--trained-with takes the training script, the trainer's config, or a file of the training rows."
        if os.path.exists(file):
            raise LlmctlError(f"{typed_path} is not a file.", fix, code="file_not_found")
        raise not_found("file", typed_path, fix)
    config = None if scripts.is_script(file) else trainer_configs.given_config(file)
    return _GivenFile(owner, Path(os.path.abspath(file)), config)


def _could_have_trained(config: Config, from_run: TrainingRecord) -> bool:
    """Returns whether a config's trainer could have made this run, and did not merely use the same output folder.

    Unsloth runs inside any trainer, and Axolotl is built on TRL, so their runs may bear those marks instead.
    """
    run_trainer = from_run.trainer_name
    config_trainer = trainers.name_of(config.values)
    if run_trainer in (None, config_trainer, unsloth.NAME):
        return True
    return run_trainer == trl.NAME and config_trainer == axolotl.NAME


def _read_given(files: Sequence[_GivenFile], adapter: Path | None) -> TrainingRecord:
    """Returns what the configs and scripts of --trained-with say. A script fills in what the configs leave open."""
    fix = "Give one config for each adapter: --trained-with NAME=FILE."
    record = _read_agreeing_configs([given.config for given in files if given.config], adapter, fix)
    for given in files:
        if given.is_script:
            record = record.improved_by(scripts.read_given(given.file, adapter))
    return record


def _read_agreeing_configs(configs: Sequence[Config], adapter: Path | None, fix: str) -> TrainingRecord:
    """Returns the record of the first of these configs, or an empty one. Raises, with `fix`, if another disagrees."""
    if not configs:
        return TrainingRecord()
    records = [trainer_configs.read_config(config, adapter) for config in configs]
    first_values = _fact_values(records[0])
    for config, record in zip(configs, records, strict=True):
        values = _fact_values(record)
        if differing := [name for name in first_values | values if first_values.get(name) != values.get(name)]:
            message = f"{configs[0].source} and {config.source} disagree about training, on: {', '.join(differing)}."
            raise LlmctlError(message, fix, code="configs_disagree")
    return records[0]


def _fact_values(record: TrainingRecord) -> dict[str, object]:
    return {name: fact.value for name, fact in record.facts().items()}


def _given_rows(files: Sequence[Path], record: TrainingRecord) -> Fact[tuple[RowFile, ...]]:
    """Returns the files of --trained-with as the training rows. One that the record names too keeps its columns."""
    named = {rows.path: rows for rows in record.rows.value} if record.rows else {}
    rows = tuple(named.get(file) or RowFile(name=shown(file), path=file) for file in files)
    return Fact(rows, "given", _OPTION)


def trained_answers(record: TrainingRecord, *, only_if_named: bool) -> Iterable[str]:
    """Returns the answers of the first training rows, for drafting. The rows are read only when it is iterated.

    With `only_if_named`, there are no answers unless this very command gave the rows with --trained-with.
    """
    if not record.rows:
        return ()
    is_named = record.rows.source == _OPTION and not record.rows.saved
    if only_if_named and not is_named:
        return ()
    return _answers_in(record.row_files)


def _answers_in(files: list[RowFile]) -> Iterator[str]:
    """Yields the text of the answers in each file's first rows. The files share one limit on rows equally."""
    from llmctl.data.training import examples_of

    for rows in files:
        for example in examples_of(rows, limits.DRAFT_ROWS // len(files)):
            if example.answer.text:
                yield example.answer.text
