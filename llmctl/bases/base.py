"""The base model that adapters run on: its name, its files and its config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Base:
    recorded: str | None = None  # As the adapter's files give it.
    resolved: str | None = None  # The Hub id, folder or checkpoint file that is loaded.
    suggestion: str | None = None  # A guessed id; never loaded.
    revision: str | None = None
    hub: str | None = None  # "huggingface" or "modelscope" if `resolved` is an id.
    folder: Path | None = None  # Its files on this machine; at load, the weights too.
    config: dict[str, Any] | None = None  # Its config.json with --rope-scaling applied; None if out of reach.
    checkpoint: Path | None = None  # A MiniMind .pth, which has no folder of its own.

    @property
    def has_tower(self) -> bool:
        return bool((self.config or {}).get("vision_config"))
