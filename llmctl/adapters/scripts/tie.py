"""Tells whether a script trained a run: by the folder that it saves in, or else by its base and its LoRA."""

import logging
import os
import re
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from llmctl.adapters import find, saved
from llmctl.adapters.read import recorded_config
from llmctl.adapters.scripts import record, rows
from llmctl.adapters.scripts.libraries import models
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.memory import Budget
from llmctl.adapters.scripts.python.values import Value, is_kind, strings
from llmctl.adapters.scripts.readings import Reading, Script, read_script
from llmctl.adapters.trainers import unsloth
from llmctl.adapters.trainers.common import Config, text_of
from llmctl.bases import names
from llmctl.core.facts import Status
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import as_path, shown

_CLOCK_SLACK_SECONDS = 2  # Copying a project gives its files nearly the same time, in any order.
_log = logging.getLogger(__name__)


class Tie(IntEnum):
    """How sure it is that a training is the one that made a run."""

    CONTRADICTED = 0
    NONE = 1
    LIKELY = 2  # Some of its settings are the run's, or all are but it saves elsewhere.
    SETTINGS = 3  # Its base and its LoRA are the run's, and its folder is not known.
    FOLDER = 4


@dataclass(frozen=True)
class Run:
    """What a run's own files say that a script can be held against."""

    adapter: Path
    config: dict[str, Any]  # Its adapter_config.json.

    @classmethod
    def of(cls, adapter: Path) -> "Run":
        return cls(Path(os.path.abspath(adapter)), recorded_config(adapter))

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys([find.run_of(self.adapter), find.folder_of(self.adapter)]))

    @property
    def base(self) -> str | None:
        return text_of(self.config.get("base_model_name_or_path"))

    def is_older_than(self, script: Script) -> bool:
        """Whether the script, or a file that it reads, was changed after the weights were written."""
        weights = find.weights_file(find.adapter_of(find.run_of(self.adapter)) or self.adapter) or self.adapter
        changed = max(os.path.getmtime(file) for file in (script.file, *script.neighbours))
        return changed > os.path.getmtime(weights) + _CLOCK_SLACK_SECONDS


def record_of_best(files: list[Path], run: Run, steps: int) -> TrainingRecord:
    """Returns what the scripts that are tied best to a run agree on. All together may take so many steps."""
    budget = Budget(steps)
    found: dict[Tie, list[TrainingRecord]] = {}
    for file in files:
        try:
            script = read_script(file, budget)
            tie = _tie_of(script, run)
            if tie >= Tie.LIKELY:
                # A notebook is saved again after its cells have run, so its time says nothing of an edit.
                is_notebook_of_run = tie == Tie.FOLDER and file.suffix.lower() == ".ipynb"
                is_sure = is_notebook_of_run or (tie in (Tie.FOLDER, Tie.SETTINGS) and not run.is_older_than(script))
                found.setdefault(tie, []).append(record_for(script, run, "recorded" if is_sure else "guessed"))
        except Exception:  # Nobody asked for this file, so nothing in it may stop a load.
            _log.debug("%s is passed over.", file, exc_info=True)
    if budget.steps < 0:  # Those that were not read might have disagreed.
        found = {tie: records for tie, records in found.items() if tie == Tie.FOLDER}
    return record.agreed(found[max(found)]) if found else TrainingRecord()


def _tie_of(script: Script, run: Run) -> Tie:
    """Returns the best tie of a script's trainings. Its defaults can tie it, and cannot rule it out."""
    certain = max((_tie(reading.training, script, run) for reading in script.certain), default=Tie.NONE)
    if certain == Tie.CONTRADICTED:
        return certain
    by_default = [_tie(reading.training, script, run, is_default=True) for reading in script.by_default]
    return max([certain, *by_default])


def _tie(training: Training, script: Script, run: Run, *, is_default: bool = False) -> Tie:
    same_base = _has_same_base(training, script, run)
    same_lora = _has_same_lora(training, run)
    saves_here = [_is_runs_folder(folder, script, run) for folder in training.outputs]
    if same_base is False or same_lora is False or _has_other_trainer(training, run):
        return Tie.CONTRADICTED
    if True in saves_here:
        return Tie.FOLDER
    may_save_here = is_default or not saves_here or None in saves_here
    if same_base and same_lora:
        return Tie.SETTINGS if may_save_here else Tie.LIKELY
    return Tie.LIKELY if (same_base or same_lora) and may_save_here else Tie.NONE


def _has_other_trainer(training: Training, run: Run) -> bool:
    """Unsloth marks its adapters, so a script that loads its model without Unsloth did not train a marked one."""
    is_marked = unsloth.read_marks(Config(run.config, run.adapter, find.CONFIG)).trainer is not None
    return is_marked and not training.imports_unsloth and isinstance(training.model.get(models.LOADER), str)


def _has_same_base(training: Training, script: Script, run: Run) -> bool | None:
    name = record.base_of(training, _config(script, "recorded"))
    if not name or not run.base:
        return None
    if names.same_model(name, run.base):
        return True
    # Unsloth loads its own upload in a model's place, under a name that is not always the same.
    if training.is_unsloths and names.parts_of(run.base)[:1] == ["unsloth"]:
        return None if _size_of(name) == _size_of(run.base) and _family_of(name) == _family_of(run.base) else False
    return False


def _size_of(name: str) -> list[str]:
    return re.findall(r"\d[\d.]*(?=b(?!it))|instruct|\bit\b|chat", names.model_name(name).lower())


def _family_of(name: str) -> str:
    """Returns the first letters and the version of a model's name, such as "qwen25"."""
    start = re.match(r"(?:meta-)?([a-z]*)-?(\d(?:\.\d)?(?![\d.]*b))?", names.model_name(name).lower())
    return "".join(filter(None, start.groups())) if start else ""


def _has_same_lora(training: Training, run: Run) -> bool | None:
    """Returns whether the rank, alpha and targets agree, as far as they are known. None if the rank is not."""
    if training.lora is None:
        return False
    if not is_kind(training.lora, "lora"):
        return None
    lora = training.lora.attributes
    verdicts = {name: _is_same_number(lora.get(name), run.config.get(name)) for name in ("r", "lora_alpha")}
    ours = strings(lora.get("target_modules"))
    theirs = run.config.get("target_modules")
    if ours and isinstance(theirs, list) and not training.is_unsloths:  # Unsloth rewrites them.
        verdicts["targets"] = _last_names(ours) == _last_names(theirs)
    return False if False in verdicts.values() else verdicts["r"]


def _last_names(targets: list[Any]) -> set[str]:
    """peft may shorten a long list of targets to their ends."""
    return {str(name).rpartition(".")[2] for name in targets}


def _is_same_number(ours: Value, theirs: Any) -> bool | None:
    return ours == theirs if isinstance(ours, int | float) and isinstance(theirs, int | float) else None


def _is_runs_folder(folder: Value, script: Script, run: Run) -> bool | None:
    """Returns whether a folder that the script saves in is the run's. None if it may be."""
    if not isinstance(folder, str):
        return None if any(_may_name(folder, each) for each in run.folders) else False
    if not rows.is_possible(folder):
        return False
    own = {os.path.realpath(each) for each in run.folders}
    places = list(_config(script, "recorded").places(folder))
    for place in places:  # The script's working folder is not recorded, so the nearest run of that name is meant.
        if os.path.realpath(place) in own:
            return True
        if find.adapter_of(place):
            return False
    # A run that was copied from another machine, or moved with its script inside, keeps at least its name.
    has_moved = rows.is_absolute(folder) or script.file.parent in run.folders
    return has_moved and any(as_path(folder).name == each.name for each in run.folders)


def _may_name(folder: Value, path: Path) -> bool:
    """Whether a folder's name that is only partly known, as in f"runs/lora-{time}", fits a path."""
    parts = texts.parts_of(folder)
    last = parts[-1].rstrip("/\\").replace("\\", "/").rpartition("/")[2] if isinstance(parts[-1], str) else ""
    return path.name.endswith(last)


def _config(script: Script, status: Status) -> Config:
    return Config({}, script.file, shown(script.file), status)


def record_for(script: Script, run: Run | None, status: Status) -> TrainingRecord:
    """Returns what a script says of a run. What follows only from its defaults is a guess."""
    certain = _record(script.certain, script, run, status)
    by_default = _record(script.by_default, script, run, "guessed")
    if run and by_default.base and run.base and not names.same_model(by_default.base.value, run.base):
        by_default = replace(by_default, base=None, revision=None, rope=None)
    both = certain.over(replace(by_default, problems=()))
    if both.earlier:
        both = replace(both, problems=tuple(each for each in both.problems if each.code != "earlier_not_applied"))
    storable = {name: fact for name, fact in both.facts().items() if saved.is_storable(TrainingRecord(**{name: fact}))}  # type: ignore[arg-type]
    return TrainingRecord(**storable, problems=both.problems)


def _record(readings: list[Reading], script: Script, run: Run | None, status: Status) -> TrainingRecord:
    """Returns the facts on which the trainings that fit the run best agree."""
    config = _config(script, status)
    if not run:
        return record.agreed([record.record_of(reading, config, None, None) for reading in readings])
    ties = [_tie(reading.training, script, run) for reading in readings]
    best = [reading for reading, tie in zip(readings, ties, strict=True) if tie == max(ties)]
    return record.agreed(
        [
            record.record_of(each, _with_folder(config, each.training, script, run), run.adapter, run.base)
            for each in best
        ]
    )


def _with_folder(config: Config, training: Training, script: Script, run: Run) -> Config:
    """Tells a config where the script's output folder is now, so that its other paths are found from there."""
    for folder in training.outputs:
        if _is_runs_folder(folder, script, run):
            place = next((each for each in run.folders if each.name == as_path(folder).name), None)
            return replace(config, values={"output_dir": folder}, run=place)
    return config
