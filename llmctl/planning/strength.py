"""Applies --strength to each adapter of a plan, whether it is named at the start or loaded later."""

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.strength import at_strength, frozen_tables
from llmctl.core.errors import LlmctlError, Problem, as_problem
from llmctl.planning.findings import Findings
from llmctl.settings.intent import LoadSettings


def scale_adapter(adapter: Adapter, settings: LoadSettings, findings: Findings) -> Adapter:
    """Returns the adapter at the strength that the settings give it. One that cannot be scaled becomes an error."""
    strength = settings.intent.adapter_strengths.get(adapter.name, settings.strength)
    try:
        scaled = at_strength(adapter, strength)
    except LlmctlError as error:
        findings.add(as_problem(error))
        return adapter
    if strength != 1 and frozen_tables(adapter):
        message = f"{adapter.name} holds token tables that its config does not train, so they are not scaled."
        findings.add(Problem("note", "tables_not_scaled", message))
    return scaled


def check_has_adapter(settings: LoadSettings) -> list[Problem]:
    """Returns an error if there is a strength and no adapter to scale. A server may yet load one, and gets a note."""
    if settings.strength == 1 or settings.adapters:
        return []
    if settings.intent.serving:
        message = "--strength applies only to the adapters that are loaded later, and not to the model itself."
        return [Problem("note", "strength_unused", message)]
    message = "--strength scales an adapter, and this is a full model."
    return [Problem("error", "strength_unused", message, "Name the adapter with --adapter, as it was before merging.")]
