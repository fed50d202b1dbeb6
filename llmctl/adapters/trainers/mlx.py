"""Reads mlx-lm's arguments, all of which it writes into adapter_config.json."""

from dataclasses import replace

from llmctl.adapters.trainers.common import Config
from llmctl.core.precision import Precision
from llmctl.core.training import RowFile, TrainingRecord

NAME = "mlx-lm"
_COLUMNS = {"system": None}  # mlx-lm reads no system column: it takes a system prompt only from a row's messages.


def read(config: Config) -> TrainingRecord:
    """Returns what the arguments in an mlx-lm adapter_config.json say of training: its precision and its rows."""
    record = TrainingRecord(trainer=config.fact(NAME))
    data_folder = config.text("data")
    if not data_folder:  # Other programs write this format too, with none of the arguments.
        return record
    # Config finds a moved project's files from output_dir, which mlx-lm calls adapter_path.
    config = replace(config, values={**config.values, "output_dir": config.get("adapter_path")})
    training = config.rows(f"{data_folder}/train.jsonl", columns=_COLUMNS)
    validation = config.rows(f"{data_folder}/valid.jsonl", columns=_COLUMNS)
    return replace(
        record,
        precision=config.fact(Precision()),  # mlx-lm trains on the base as it is stored.
        rows=config.fact(tuple(training) if training[0].path else (RowFile(name=data_folder),)),
        validation=config.fact(tuple(validation)) if validation[0].path else None,
    )
