"""Defines Adapter, which holds an adapter's config and tensors once they have been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl.files.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """An adapter in PEFT's form, whichever trainer wrote it."""

    name: str
    path: Path
    format: str  # "peft", "mlx" or "minimind".
    config: dict[str, Any]  # An adapter_config.json that the installed peft accepts and that fits `tensors`.
    tensors: Mapping[str, Tensor]  # Keyed as peft saves them: "base_model.model.<module>.lora_A.weight".
    digest: str  # A hash of the config and the tensors' bytes.
    rewrites_base: bool = False  # Loading it changes the base's weights, so it is served alone.
    strength: float = 1  # What its update has been multiplied by. `config` and `tensors` include it.
    # Its classification, regression or reward head, by names such as "score.weight". `tensors` does not have these.
    head: Mapping[str, Tensor] = field(default_factory=dict)
