"""What a run's own files say of its training. Its pickles are never opened."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.trainers import Reader, axolotl, llamafactory, mlx, read_with, swift, torchtune, trl, unsloth
from llmctl.adapters.trainers.common import Config, Values, bitsandbytes_precision, read_values
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import Fact
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_text, shown

_CARD = "README.md"
_CARD_TAGS = {"llama-factory": llamafactory.NAME, "axolotl": axolotl.NAME, "unsloth": unsloth.NAME, "trl": trl.NAME}
_MARKER_FILES = {"trainer_log.jsonl": llamafactory.NAME, "additional_config.json": swift.NAME}


def read_record(path: Path, recorded: Values) -> TrainingRecord:
    """Looks in the adapter's folder, then its parent. `recorded` is its adapter_config.json."""
    if path.suffix == ".pth":
        return TrainingRecord(trainer=Fact("MiniMind", "recorded", path.name))
    own = Path(os.path.abspath(find.folder_of(path)))
    record = TrainingRecord()
    for file, reader in _side_files(own):
        record = record.over(_read_side_file(file, reader, own))
    # Trainers are built on each other and leave each other's marks, so the most particular comes first.
    record = record.over(_by_marks(own, recorded))
    for folder in _places(own, from_any_parent=False):
        record = record.over(_read_side_file(folder / _CARD, _card, own))
    if (own / "tokenizer_config.json").exists():
        record = replace(record, problems=tuple(each for each in record.problems if each.code != "tokens_not_saved"))
    if own.name == find.REFERENCE and find.weights_file(own.parent):
        message = f"{shown(own)} is the frozen copy that TRL makes of an adapter before training it further."
        fix = f"The trained one is {shown(own.parent)}."
        record = record.over(TrainingRecord(problems=(Problem("warning", "reference_copy", message, fix),)))
    if any(own.glob("value_head.*")):
        message = "The value head beside this adapter is not used. If it is a reward model, its text means little."
        record = record.over(TrainingRecord(problems=(Problem("note", "value_head", message),)))
    return record


def _places(own: Path, from_any_parent: bool) -> list[Path]:
    return list(dict.fromkeys([own, find.run_of(own), *[own.parent] * from_any_parent]))


def _side_files(own: Path) -> Iterator[tuple[Path, Reader]]:
    for name, reader, from_any_parent in _SIDE_FILES:
        files = [place / name for place in _places(own, from_any_parent) if os.path.isfile(place / name)]
        # A checkpoint has peft's stock README, so the run's is read too.
        yield from ((file, reader) for file in (files if name == _CARD else files[:1]))


def _read_side_file(file: Path, reader: Reader, own: Path) -> TrainingRecord:
    config = Config({}, file, file.name, run=find.run_of(own))
    try:
        return read_with(reader, config if file.name == _CARD else replace(config, values=read_values(file)))
    except LlmctlError:
        if file.name == _CARD:
            return TrainingRecord()
        message = f"{file} cannot be read, so the settings of training in it are not used."
        return TrainingRecord(problems=(Problem("warning", "bad_side_file", message, "Give --template and --quant."),))


def _model_config(config: Config) -> TrainingRecord:
    precision = bitsandbytes_precision(config.get("quantization_config"))
    return TrainingRecord(precision=config.fact(precision) if precision else None)


def _config_in_card(config: Config) -> TrainingRecord:
    values = axolotl.in_readme(read_text(config.file), config)
    return axolotl.read(replace(config, values=values)) if values else TrainingRecord()


def _card(config: Config) -> TrainingRecord:
    text = read_text(config.file)
    base = re.search(r"\A---\n(?:(?!---).*\n)*?base_model:\s*(?:- )?['\"]?([^'\"\n]+)", text)
    tagged = (name for tag, name in _CARD_TAGS.items() if re.search(rf"^- {tag}$", text, re.M))
    trainer = next(tagged, trl.NAME if re.search(r"\bTRL\b", text) else None)
    return TrainingRecord(
        trainer=config.fact(trainer) if trainer else None, base=config.fact(base[1].strip()) if base else None
    )


def _by_marks(own: Path, recorded: Values) -> TrainingRecord:
    if "lora_parameters" in recorded and not unsloth.is_from_a_mac(recorded):
        config = Config(recorded, own / find.CONFIG, find.CONFIG, run=own)
        return read_with(mlx.read, config)
    run = find.run_of(own)
    # Axolotl writes these before training, and its config only after.
    if all(os.path.exists(run / name) for name in (find.CONFIG, "config.json")) and not find.weights_file(run):
        return TrainingRecord(trainer=Fact(axolotl.NAME, "guessed", "config.json"))
    marks = [name for name in _MARKER_FILES if any(os.path.exists(place / name) for place in (own, run))]
    by_files = TrainingRecord(trainer=Fact(_MARKER_FILES[marks[0]], "recorded", marks[0]) if marks else None)
    return by_files.over(unsloth.read_marks(Config(recorded, own / find.CONFIG, find.CONFIG)))


# Earlier files are the better witnesses. The last field says whether any parent folder's counts, or only a run's.
_SIDE_FILES: list[tuple[str, Reader, bool]] = [
    ("config.json", _model_config, False),
    ("args.json", swift.read, True),
    ("training_args.yaml", llamafactory.read, True),
    ("llamaboard_config.yaml", llamafactory.read, True),
    ("original_repo_id.json", torchtune.read_repo, True),
    ("torchtune_config.yaml", torchtune.read, True),
    (_CARD, _config_in_card, False),
]
SIDE_FILE_NAMES = tuple(name for name, *_ in _SIDE_FILES)
