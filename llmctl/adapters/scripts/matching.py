"""Decides whether a script trained a run: by the folder that it saves in, or else by its base and its LoRA."""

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
from llmctl.adapters.scripts.analysis import AnalysedScript, PromptedTraining, analyse_script
from llmctl.adapters.scripts.libraries import models
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.heap import StepBudget
from llmctl.adapters.scripts.python.values import Value, is_kind, known_strings
from llmctl.adapters.trainers import unsloth
from llmctl.adapters.trainers.common import Config, text_of
from llmctl.bases import names
from llmctl.core.facts import Status
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import as_path, shown

_CLOCK_SLACK_SECONDS = 2  # Copying a project gives its files nearly the same time, in any order.
_log = logging.getLogger(__name__)


class MatchStrength(IntEnum):
    """How sure it is that a training in a script is the one that made a run."""

    CONTRADICTED = 0
    NONE = 1
    LIKELY = 2  # Some of its settings are the run's, or all are but it saves elsewhere.
    SETTINGS = 3  # Its base and its LoRA are the run's, and its folder is not known.
    FOLDER = 4


@dataclass(frozen=True)
class TrainedRun:
    """A training run on disk, with what its own files say that a script can be compared with."""

    adapter: Path
    config: dict[str, Any]  # Its adapter_config.json.

    @classmethod
    def of(cls, adapter: Path) -> "TrainedRun":
        """Return the run that an adapter belongs to."""
        return cls(Path(os.path.abspath(adapter)), recorded_config(adapter))

    @property
    def folders(self) -> list[Path]:
        """The run's output folder, and the adapter's own if that is another, such as a checkpoint."""
        return list(dict.fromkeys([find.run_of(self.adapter), find.folder_of(self.adapter)]))

    @property
    def base(self) -> str | None:
        """The base model that the adapter's config names."""
        return text_of(self.config.get("base_model_name_or_path"))

    def is_older_than(self, script: AnalysedScript) -> bool:
        """Return whether the script, or a file that it reads, was changed after the run's weights were written."""
        weights = find.weights_file(find.adapter_of(find.run_of(self.adapter)) or self.adapter) or self.adapter
        changed = max(os.path.getmtime(file) for file in (script.file, *script.project_files))
        return changed > os.path.getmtime(weights) + _CLOCK_SLACK_SECONDS


def record_of_best(files: list[Path], run: TrainedRun, steps: int) -> TrainingRecord:
    """Return the facts on which the scripts that match a run best agree. All of them share one budget of steps."""
    budget = StepBudget(steps)
    found: dict[MatchStrength, list[TrainingRecord]] = {}
    for file in files:
        try:
            script = analyse_script(file, budget)
            strength = _match_script(script, run)
            if strength >= MatchStrength.LIKELY:
                status = _status_of(script, strength, run)
                found.setdefault(strength, []).append(record_for(script, run, status))
        except Exception:  # Nobody asked for this file, so nothing in it may stop a load.
            _log.debug("%s is passed over.", file, exc_info=True)
    if budget.steps < 0:  # The scripts that were not read might have disagreed, so only the surest match counts.
        found = {strength: records for strength, records in found.items() if strength == MatchStrength.FOLDER}
    return record.agreed(found[max(found)]) if found else TrainingRecord()


def _status_of(script: AnalysedScript, strength: MatchStrength, run: TrainedRun) -> Status:
    """Return how far a found script's facts are trusted. They are guesses unless it matches well and is unedited."""
    # A notebook is saved again after its cells have run, so its time says nothing of an edit.
    if strength == MatchStrength.FOLDER and script.file.suffix.lower() == ".ipynb":
        return "recorded"
    return "recorded" if strength >= MatchStrength.SETTINGS and not run.is_older_than(script) else "guessed"


def _match_script(script: AnalysedScript, run: TrainedRun) -> MatchStrength:
    """Return how well the best of a script's trainings matches a run.

    The defaults of its options can make a match. They cannot rule one out, since the user may have given others.
    """
    strengths = [_match_training(each.training, script, run) for each in script.certain]
    certain = max(strengths, default=MatchStrength.NONE)
    if certain == MatchStrength.CONTRADICTED:
        return certain
    by_default = [_match_training(each.training, script, run, is_default=True) for each in script.by_default]
    return max([certain, *by_default])


def _match_training(
    training: Training, script: AnalysedScript, run: TrainedRun, *, is_default: bool = False
) -> MatchStrength:
    """Return how well one training matches a run, by its output folders, its base and its LoRA. `is_default` says that
    it was read with the options' defaults, so its real output folder may have been another.
    """
    same_base = _has_same_base(training, script, run)
    same_lora = _has_same_lora(training, run)
    saves_here = [_is_runs_folder(folder, script, run) for folder in training.output_folders]
    if same_base is False or same_lora is False or _has_other_trainer(training, run):
        return MatchStrength.CONTRADICTED
    if True in saves_here:
        return MatchStrength.FOLDER
    may_save_here = is_default or not saves_here or None in saves_here
    if same_base and same_lora:
        return MatchStrength.SETTINGS if may_save_here else MatchStrength.LIKELY
    return MatchStrength.LIKELY if (same_base or same_lora) and may_save_here else MatchStrength.NONE


def _has_other_trainer(training: Training, run: TrainedRun) -> bool:
    """Return whether Unsloth trained the run while the script does not use Unsloth.

    Unsloth marks its adapters' configs.
    """
    is_marked = unsloth.read_marks(Config(run.config, run.adapter, find.CONFIG)).trainer is not None
    return is_marked and not training.imports_unsloth and isinstance(training.model.get(models.LOADER), str)


def _has_same_base(training: Training, script: AnalysedScript, run: TrainedRun) -> bool | None:
    """Return whether a training loads the base that the run's config names, or None if that cannot be told."""
    name = record.base_of(training, _as_config(script))
    if not name or not run.base:
        return None
    if names.same_model(name, run.base):
        return True
    # Unsloth loads its own upload in a model's place, under a name that is not always the same.
    may_be_upload = training.loaded_by_unsloth and names.parts_of(run.base)[:1] == ["unsloth"]
    if may_be_upload and _size_of(name) == _size_of(run.base) and _family_of(name) == _family_of(run.base):
        return None
    return False


def _size_of(name: str) -> list[str]:
    """Return the words in a model's name that give its size and its tuning, such as ["0.5", "instruct"]."""
    return re.findall(r"\d[\d.]*(?=b(?!it))|instruct|\bit\b|chat", names.model_name(name).lower())


def _family_of(name: str) -> str:
    """Return the first letters and the version in a model's name, such as "qwen2.5"."""
    start = re.match(r"(?:meta-)?([a-z]*)-?(\d(?:\.\d)?(?![\d.]*b))?", names.model_name(name).lower())
    return "".join(filter(None, start.groups())) if start else ""


def _has_same_lora(training: Training, run: TrainedRun) -> bool | None:
    """Return whether a training's LoRA has the run's rank, alpha and target modules.

    Any known difference gives False. Otherwise the answer is True if the rank is known, and None if it is not.
    """
    if training.lora is None:
        return False
    if not is_kind(training.lora, "lora"):
        return None
    lora = training.lora.attributes
    verdicts = {name: _is_same_number(lora.get(name), run.config.get(name)) for name in ("r", "lora_alpha")}
    script_targets = known_strings(lora.get("target_modules"))
    run_targets = run.config.get("target_modules")
    if script_targets and isinstance(run_targets, list) and not training.loaded_by_unsloth:  # Unsloth rewrites them.
        verdicts["targets"] = _last_names(script_targets) == _last_names(run_targets)
    return False if False in verdicts.values() else verdicts["r"]


def _last_names(targets: list[Any]) -> set[str]:
    """Return the last part of each target module's name, since peft may shorten a long list of targets to those."""
    return {str(name).rpartition(".")[2] for name in targets}


def _is_same_number(in_script: Value, in_config: Any) -> bool | None:
    """Return whether a script's value and a config's are the same number, or None unless both are numbers."""
    if isinstance(in_script, int | float) and isinstance(in_config, int | float):
        return in_script == in_config
    return None


def _is_runs_folder(folder: Value, script: AnalysedScript, run: TrainedRun) -> bool | None:
    """Return whether a folder that the script saves in is the run's, or None if that cannot be told."""
    if not isinstance(folder, str):
        return None if any(_may_name(folder, each) for each in run.folders) else False
    if not rows.is_possible(folder):
        return False
    run_folders = {os.path.realpath(each) for each in run.folders}
    # The script's working folder is not recorded, so the nearest run of that name is taken to be meant.
    for place in _as_config(script).places(folder):
        if os.path.realpath(place) in run_folders:
            return True
        if find.adapter_of(place):
            return False
    # A run that was copied from another machine, or moved with its script inside, keeps at least its name.
    has_moved = rows.is_absolute(folder) or script.file.parent in run.folders
    return has_moved and any(as_path(folder).name == each.name for each in run.folders)


def _may_name(folder: Value, path: Path) -> bool:
    """Return whether a folder's name that is only partly known, as f"runs/{time}-lora" is, can end as a path does."""
    ending = texts.parts_of(folder)[-1]
    if not isinstance(ending, str):
        return True
    last_name = ending.replace("\\", "/").rstrip("/").rpartition("/")[2]
    return path.name.endswith(last_name)


def _as_config(script: AnalysedScript, status: Status = "recorded") -> Config:
    """Return a script as a trainer's Config, which finds the paths that it names and gives its facts this status."""
    return Config({}, script.file, shown(script.file), status)


def record_for(script: AnalysedScript, run: TrainedRun | None, status: Status) -> TrainingRecord:
    """Return the facts that a script gives for a run, with this status. What follows only from defaults is a guess."""
    certain = _record_of_best_trainings(script.certain, script, run, status)
    by_default = _record_of_best_trainings(script.by_default, script, run, "guessed")
    if run and by_default.base and run.base and not names.same_model(by_default.base.value, run.base):
        by_default = replace(by_default, base=None, revision=None, rope=None)  # The user gave another base.
    both = certain.over(replace(by_default, problems=()))
    if both.earlier:  # The defaults have named the adapter that the certain pass could not.
        both = replace(both, problems=tuple(each for each in both.problems if each.code != "earlier_not_applied"))
    return _only_storable(both)


def _only_storable(found: TrainingRecord) -> TrainingRecord:
    """Return a record without the facts that llmctl.json could not hold. A script's values may be anything."""
    storable: dict[str, Any] = {}
    for name, fact in found.facts().items():
        one_fact: dict[str, Any] = {name: fact}
        if saved.is_storable(TrainingRecord(**one_fact)):
            storable[name] = fact
    return TrainingRecord(**storable, problems=found.problems)


def _record_of_best_trainings(
    trainings: list[PromptedTraining], script: AnalysedScript, run: TrainedRun | None, status: Status
) -> TrainingRecord:
    """Return the facts on which the trainings that match the run best agree. With no run, all of them must agree."""
    config = _as_config(script, status)
    if not run:
        return record.agreed([record.record_of(each, config, None, None) for each in trainings])
    strengths = [_match_training(each.training, script, run) for each in trainings]
    records = []
    for each, strength in zip(trainings, strengths, strict=True):
        if strength == max(strengths):
            located = _with_folder(config, each.training, script, run)
            records.append(record.record_of(each, located, run.adapter, run.base))
    return record.agreed(records)


def _with_folder(config: Config, training: Training, script: AnalysedScript, run: TrainedRun) -> Config:
    """Return a config that knows where the script's output folder is now, to find its other paths from there."""
    for folder in training.output_folders:
        if _is_runs_folder(folder, script, run):
            place = next((each for each in run.folders if each.name == as_path(folder).name), None)
            return replace(config, values={"output_dir": folder}, run=place)
    return config
