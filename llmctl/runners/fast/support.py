"""Whether the fast runner can run a model exactly as transformers would, and if not, why."""

from collections.abc import Iterable
from typing import Any

from llmctl.plan import Adapter, Precision


def why_not(config: dict[str, Any] | None, adapters: Iterable[Adapter], precision: Precision, device: str) -> str | None:
    return "its kernels are not built yet"
