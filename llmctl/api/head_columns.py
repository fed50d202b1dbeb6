"""Finds out whether rows are for a head before they are read, since a head decides which of their columns it gets."""

import os

from llmctl.core.errors import LlmctlError
from llmctl.core.training import Head
from llmctl.data.columns import Chosen
from llmctl.files.folders import as_path, read_json
from llmctl.settings.chain import with_adapters
from llmctl.settings.intent import LoadSettings


def with_heads_columns(chosen: Chosen, settings: LoadSettings, run: str | None = None) -> Chosen:
    """Returns the user's choice of keys, with the columns that the model reads if it has a head. It loads nothing.

    `run` is a folder whose checkpoints stand in for the settings' adapters. Only files on this machine are looked at.
    """
    if chosen.prompt or settings.url or settings.ssh:
        return chosen
    try:
        head = _planned_head(with_adapters(settings, (run,)) if run else settings)
    except (LlmctlError, OSError):  # The load reports it.
        return chosen
    if not head:
        return chosen
    from llmctl.data.head_rows import chosen_for_head

    return chosen_for_head(chosen, head)


def _planned_head(settings: LoadSettings) -> Head | None:
    """Returns the default model's head. A plan reads all of an adapter, so it waits until a config hints at one."""
    from llmctl.adapters.head import names_head
    from llmctl.adapters.read import recorded_config
    from llmctl.bases.base import Base
    from llmctl.bases.caches import find_cached
    from llmctl.core.reporter import SILENT
    from llmctl.files.folders import looks_like_hub_id
    from llmctl.planning import planner, selection

    named, _ = selection.choose_what_to_load(settings)
    if named.adapters:
        source = selection.name_adapters(named.adapters)[0].source
        is_to_download = looks_like_hub_id(source) and not os.path.exists(as_path(source)) and not find_cached(source)
        may_have_head = not is_to_download and names_head(recorded_config(selection.find_adapter(source, SILENT)))
    else:
        folders = [as_path(named.model or ""), *(copy.folder for copy in find_cached(named.model or ""))]
        configs = [read_json(folder / "config.json") for folder in folders if os.path.isfile(folder / "config.json")]
        may_have_head = any(Base(config=config).has_head for config in configs)
    if not may_have_head:
        return None
    plan = planner.make_plan(settings)
    return plan.models[plan.default_name].prompt.head
