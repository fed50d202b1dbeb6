"""Defines Base, the model that adapters run on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Base:
    """A base model's name, files and config, as far as they are known. Planning fills the fields in step by step."""

    recorded: str | None = None  # The base's id or path, as the adapter's files give it.
    resolved: str | None = None  # The Hub id, folder or checkpoint file that is loaded.
    suggestion: str | None = None  # A guessed id; never loaded.
    revision: str | None = None
    hub: str | None = None  # "huggingface" or "modelscope" if `resolved` is an id.
    folder: Path | None = None  # Its files on this machine; at load, the weights too.
    config: dict[str, Any] | None = None  # Its config.json with --rope-scaling applied; None if out of reach.
    checkpoint: Path | None = None  # A MiniMind .pth, which has no folder of its own.
    mlx_quantisation: dict[str, Any] | None = None  # If MLX quantised it: the settings, which `config` then lacks.

    @property
    def has_tower(self) -> bool:
        """Returns whether the model has a vision tower, the part that encodes images."""
        return bool((self.config or {}).get("vision_config"))
