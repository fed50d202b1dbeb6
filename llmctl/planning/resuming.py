"""The facts of training that a plan keeps to, for a batch that goes on as it began."""

from dataclasses import replace
from typing import Any

from llmctl.adapters import find
from llmctl.core.training import TrainingRecord
from llmctl.settings.intent import LoadSettings


def followed_facts(settings: LoadSettings) -> dict[str, Any]:
    """Returns the facts of training that the plan is to keep to, by the adapter's name."""
    begun = settings.intent.begun
    return begun.facts or {} if begun and begun.is_followed else {}


def as_released(without_rows: TrainingRecord, with_rows: TrainingRecord) -> TrainingRecord:
    """Returns a record less what 0.1.0 did not learn from rows: their sampling, a guessed template, and mlx-lm's."""
    if with_rows.rows and with_rows.rows.source == find.CONFIG:
        return replace(without_rows, rows=None)
    is_template_new = with_rows.template and with_rows.template.is_guess
    return replace(with_rows, sampling=None, template=without_rows.template if is_template_new else with_rows.template)
