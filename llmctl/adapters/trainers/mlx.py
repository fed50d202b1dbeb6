"""mlx-lm, which writes all of its arguments into adapter_config.json."""

from dataclasses import replace

from llmctl.adapters.trainers.common import Config
from llmctl.core.precision import Precision
from llmctl.core.training import RowFile, TrainingRecord

NAME = "mlx-lm"
_UNREAD = {"system": None}  # It takes a system prompt only from a row's messages.


def read(config: Config) -> TrainingRecord:
    record = TrainingRecord(trainer=config.fact(NAME))
    folder = config.text("data")
    if not folder:  # Other programs write this format too, with none of the arguments.
        return record
    config = replace(config, values={**config.values, "output_dir": config.get("adapter_path")})
    training = config.rows(f"{folder}/train.jsonl", columns=_UNREAD)
    validation = config.rows(f"{folder}/valid.jsonl", columns=_UNREAD)
    return replace(
        record,
        precision=config.fact(Precision()),  # It trains on the base as that is stored.
        rows=config.fact(tuple(training) if training[0].path else (RowFile(name=folder),)),
        validation=config.fact(tuple(validation)) if validation[0].path else None,
    )
