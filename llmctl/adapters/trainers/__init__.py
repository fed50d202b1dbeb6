"""A file for each trainer. Each has `recognises(values)`, and `read(config)`, which gives a TrainingRecord."""

from collections.abc import Callable
from contextlib import suppress

from llmctl.adapters import saved
from llmctl.adapters.trainers import axolotl, llamafactory, swift, torchtune, trl
from llmctl.adapters.trainers.common import Config, Values
from llmctl.core.errors import LlmctlError
from llmctl.core.training import TrainingRecord

Reader = Callable[[Config], TrainingRecord]

# The first to recognise a config reads it. TRL's few names are common ones, so it comes last.
_TRAINERS = (torchtune, swift, llamafactory, axolotl, trl)
NAMES = tuple(trainer.NAME for trainer in _TRAINERS)


def reader_of(values: Values) -> Reader | None:
    return next((trainer.read for trainer in _TRAINERS if trainer.recognises(values)), None)


def name_of(values: Values) -> str | None:
    return next((trainer.NAME for trainer in _TRAINERS if trainer.recognises(values)), None)


def read_with(reader: Reader, config: Config) -> TrainingRecord:
    """A config holds whatever its writer typed, so any setting may be of the wrong kind."""
    with suppress(AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        if saved.is_storable(record := reader(config)):
            return record
    message = f"{config.source} has a setting of a kind that its trainer does not take."
    raise LlmctlError(message, "Use the file that training was started with.", code="bad_config")
