"""Remembers the facts with which a run's logged validation loss was reproduced."""

from pathlib import Path

from llmctl.adapters.trainer_log import TrainerLog, log_of
from llmctl.core.training import TrainingRecord
from llmctl.planning import fact_cache

BY_LOSS = "the validation loss in the trainer's log"


def recall(adapter: Path) -> TrainingRecord:
    """Returns what was verified of an adapter's run. It holds for every checkpoint, also one that was copied out."""
    log = log_of(adapter)
    return (log and fact_cache.recall(_key(log))) or TrainingRecord()


def remember(log: TrainerLog, facts: TrainingRecord) -> None:
    fact_cache.keep(_key(log), facts)


def _key(log: TrainerLog) -> str:
    return f"verified-{log.identity}"
