"""Defines Base, the model that adapters run on."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_ENCODERS = re.compile(r"(distil|al|modern|camem|xlm-)?(bert|roberta)|deberta.*|electra|mpnet")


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

    @property
    def is_encoder(self) -> bool:
        """Whether its tokens see those after them, as BERT's do, so that it cannot write."""
        return bool(_ENCODERS.fullmatch(str((self.config or {}).get("model_type"))))

    @property
    def has_head(self) -> bool:
        """Whether it was saved with a classification, regression or reward head, in place of one that writes."""
        return "ForSequenceClassification" in str((self.config or {}).get("architectures"))

    @property
    def is_classifier(self) -> bool:
        """Whether it can run only with a head: its own, or an adapter's."""
        return self.is_encoder or self.has_head
