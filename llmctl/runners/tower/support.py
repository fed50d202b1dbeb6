"""Whether llmctl can run a model's vision tower itself, and if not, why."""

from collections.abc import Iterable, Mapping
from typing import Any

from llmctl.adapters.adapter import Adapter
from llmctl.models import Unsupported
from llmctl.runners.tower.families import read_network
from llmctl.runners.tower.updates import read_tower_updates


def why_not(config: Mapping[str, Any], adapters: Iterable[Adapter]) -> str | None:
    """Returns a clause that says why Tower cannot run this base with these adapters, or None. It reads no weights."""
    try:
        network = read_network(config)
        for adapter in adapters:
            read_tower_updates(adapter, network)
    except Unsupported as reason:
        return str(reason)
    return None
