"""Gathers what a run's own files say of its training. Its pickles, such as training_args.bin, are never opened."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.trainers import TRAINERS, axolotl, mlx, read_with, trl, unsloth
from llmctl.adapters.trainers.common import MODEL_CARD, Config, SideFile, Values, bitsandbytes_precision, read_values
from llmctl.bases.names import VALUE_HEADS
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import Fact
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_text, shown

# The first base_model in the YAML between a model card's opening "---" and its closing one.
_BASE_IN_CARD = re.compile(r"\A---\n(?:(?!---).*\n)*?base_model:\s*(?:- )?['\"]?([^'\"\n]+)")


def read_record(path: Path, recorded: Values) -> TrainingRecord:
    """Returns what the files in an adapter's folder, its run and its parent folder say of its training.

    `recorded` is its adapter_config.json. Trainers are built on each other and leave each other's marks, so the most
    particular source wins: first a trainer's own settings, then the marks that it left, and last the model card.
    """
    if path.suffix == ".pth":
        return TrainingRecord(trainer=Fact("MiniMind", "recorded", path.name))
    folder = Path(os.path.abspath(find.folder_of(path)))
    record = TrainingRecord()
    for side_file in _SIDE_FILES:
        record = record.over(_read_side_file(side_file, folder))
    record = record.over(_read_marks(folder, recorded))
    record = record.over(_read_side_file(SideFile(MODEL_CARD, _read_model_card, in_any_parent=False), folder))
    if (folder / "tokenizer_config.json").exists():  # The tokenizer that has any added tokens was saved after all.
        problems = tuple(problem for problem in record.problems if problem.code != "tokens_not_saved")
        record = replace(record, problems=problems)
    return record.over(TrainingRecord(problems=tuple(_folder_problems(folder))))


def _folder_problems(folder: Path) -> list[Problem]:
    """Returns a warning if an adapter's folder is TRL's frozen reference copy."""
    problems = []
    if folder.name == find.REFERENCE and find.weights_file(folder.parent):
        message = f"{shown(folder)} is the frozen copy that TRL makes of an adapter before training it further."
        problems.append(Problem("warning", "reference_copy", message, f"The trained one is {shown(folder.parent)}."))
    return problems


def has_value_head(folder: Path) -> bool:
    """Returns whether an adapter's folder has the head that LLaMA-Factory saves apart."""
    return any(os.path.isfile(folder / name) for name in VALUE_HEADS)


def _read_side_file(side_file: SideFile, folder: Path) -> TrainingRecord:
    """Returns what the nearest file of this name says of the adapter in `folder`, or an empty record if there is none.

    A file of settings that cannot be read gives a warning, while such a model card is passed over.
    """
    run = find.run_of(folder)
    places = [folder, run, folder.parent] if side_file.in_any_parent else [folder, run]
    files = [place / side_file.name for place in dict.fromkeys(places) if os.path.isfile(place / side_file.name)]
    record = TrainingRecord()
    if side_file.name == MODEL_CARD:
        for file in files:  # A checkpoint has peft's stock README, so the run's is read too.
            with suppress(LlmctlError):
                record = record.over(read_with(side_file.read, Config({}, file, file.name, run=run)))
        return record
    if not files:
        return record
    file = files[0]
    try:
        return read_with(side_file.read, Config(read_values(file), file, file.name, run=run))
    except LlmctlError:
        message = f"{file} cannot be read, so the settings of training in it are not used."
        return TrainingRecord(problems=(Problem("warning", "bad_side_file", message, "Give --template and --quant."),))


def _read_model_config(config: Config) -> TrainingRecord:
    """Returns a record with the precision in a copy of the base's config.json, if bitsandbytes quantised that base."""
    precision = bitsandbytes_precision(config.get("quantization_config"))
    return TrainingRecord(precision=config.fact(precision) if precision else None)


def _read_model_card(card: Config) -> TrainingRecord:
    """Returns a record with the base that a run's README.md names, and the trainer that its tags or its text name."""
    text = read_text(card.file)
    base = _BASE_IN_CARD.search(text)
    trainer_names = [
        trainer.name for trainer in TRAINERS if trainer.card_tag and re.search(rf"^- {trainer.card_tag}$", text, re.M)
    ]
    if re.search(r"\bTRL\b", text):
        trainer_names.append(trl.NAME)
    return TrainingRecord(
        trainer=card.fact(trainer_names[0]) if trainer_names else None,
        base=card.fact(base[1].strip()) if base else None,
        head_kind=card.fact("reward") if re.search(r"^- reward-trainer$", text, re.M) else None,
    )


def _read_marks(folder: Path, recorded: Values) -> TrainingRecord:
    """Returns what the marks of a trainer show: its own settings in adapter_config.json, and files that only it leaves.

    `folder` is the adapter's, and `recorded` is its adapter_config.json.
    """
    adapter_config = Config(recorded, folder / find.CONFIG, find.CONFIG)
    if "lora_parameters" in recorded and not unsloth.is_from_a_mac(recorded):
        return read_with(mlx.read, replace(adapter_config, run=folder))
    run = find.run_of(folder)
    # Axolotl writes these two files into the run before training, and its own config only after.
    has_both_configs = os.path.exists(run / find.CONFIG) and os.path.exists(run / "config.json")
    if has_both_configs and not find.weights_file(run):
        return TrainingRecord(trainer=Fact(axolotl.NAME, "guessed", "config.json"))
    record = unsloth.read_marks(adapter_config)
    for trainer in TRAINERS:
        marker = trainer.marker_file
        if marker and (os.path.exists(folder / marker) or os.path.exists(run / marker)):
            return replace(record, trainer=Fact(trainer.name, "recorded", marker))
    return record


# Where these files disagree, the earlier wins.
_SIDE_FILES = (
    SideFile("config.json", _read_model_config, in_any_parent=False),
    *(side_file for trainer in TRAINERS for side_file in trainer.side_files),
)
SIDE_FILE_NAMES = tuple(side_file.name for side_file in _SIDE_FILES)
