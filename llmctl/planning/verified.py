"""Remembers the facts with which a run's logged validation loss was reproduced."""

from pathlib import Path
from typing import Any

from llmctl.adapters.trainer_log import TrainerLog, log_of
from llmctl.core.facts import Fact
from llmctl.core.training import TrainingRecord
from llmctl.planning import fact_cache

# The sources of facts that llmctl found by running the model.
BY_LOSS = "the validation loss in the trainer's log"
BY_PROBE = "--probe"


def recall(adapter: Path) -> TrainingRecord:
    """Returns the facts that were verified for an adapter's run, or an empty record.

    They are found by the trainer's log, so they hold for every checkpoint of the run, also one that was copied out.
    """
    log = log_of(adapter)
    facts = fact_cache.recall(_cache_key(log)) if log else None
    return facts or TrainingRecord()


def remember(log: TrainerLog, facts: TrainingRecord) -> None:
    """Keeps the facts that reproduced a run's validation loss, for later loads of any of its checkpoints."""
    fact_cache.keep(_cache_key(log), facts)


def was_measured(fact: Fact[Any]) -> bool:
    """Returns whether a fact was found by running the model: by the probe, or against the logged validation loss."""
    return fact.source in (BY_PROBE, BY_LOSS)


def _cache_key(log: TrainerLog) -> str:
    """Returns the key in the fact cache that all checkpoints of the log's run share.

    It does not depend on llmctl's code: a loss that was reproduced stays so.
    """
    return f"verified-{log.identity}"
