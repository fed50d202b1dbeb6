"""Reads what each trainer's own files say of a run. There is a module for each trainer.

To add a trainer, write a module here that defines `TRAINER = Trainer(...)`, as `torchtune.py` does, and add it
to `TRAINERS`. mlx-lm alone needs no entry, since all that it records is in adapter_config.json.
"""

from contextlib import suppress

from llmctl.adapters import saved
from llmctl.adapters.trainers import axolotl, llamafactory, swift, torchtune, trl, unsloth
from llmctl.adapters.trainers.common import Config, Reader, Trainer, Values
from llmctl.core.errors import LlmctlError
from llmctl.core.training import TrainingRecord

# Where the files of several trainers are found, or a config could be that of several, the first wins. Others build on
# TRL and use its names, so it comes last.
TRAINERS = (
    swift.TRAINER,
    llamafactory.TRAINER,
    torchtune.TRAINER,
    axolotl.TRAINER,
    unsloth.TRAINER,
    trl.TRAINER,
)
NAMES = tuple(trainer.name for trainer in TRAINERS if trainer.read)  # These trainers are started with a config file.


def _trainer_of(values: Values) -> Trainer | None:
    """Returns the first trainer that recognises these settings as a config of its own, or None if none does."""
    return next((trainer for trainer in TRAINERS if trainer.recognises and trainer.recognises(values)), None)


def reader_of(values: Values) -> Reader | None:
    """Returns the function that reads a config with these settings, or None if they are no known trainer's."""
    trainer = _trainer_of(values)
    return trainer.read if trainer else None


def name_of(values: Values) -> str | None:
    """Returns the name of the trainer whose config has these settings, or None if they are no known trainer's."""
    trainer = _trainer_of(values)
    return trainer.name if trainer else None


def read_with(reader: Reader, config: Config) -> TrainingRecord:
    """Returns the record that a trainer's reader makes of a config. Raises LlmctlError for a setting of the wrong type.

    A config holds whatever its writer typed. A reader may assume the usual types, and fail in any of the ways below.
    """
    with suppress(AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        record = reader(config)
        saved.to_json(record)  # This fails for what YAML can hold and JSON cannot, such as a date as a key.
        return record
    message = f"{config.source} has a setting of a kind that its trainer does not take."
    raise LlmctlError(message, "Use the file that training was started with.", code="bad_config")
