"""What a plan has decided about one model's prompts: its tokenizer, template, stop tokens and images."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl.core.training import Resize


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """How one adapter, or the bare base, is shown images."""

    processor: Path  # The folder with its settings.
    model_type: str
    frame: tuple[int | None, int | None]  # The tokens around an image that a template writes, and the processor not.
    resize: Resize
    digest: str  # Of all that decides the pixels that the tower gets.


@dataclass(frozen=True, kw_only=True)
class PromptSpec:
    """How one adapter, or the bare base, is prompted and stopped."""

    tokenizer: Path | None  # A folder with tokenizer files; None if out of reach.
    template_name: str  # A built-in format's name, a file's path, or "adapter" or "base" for their own.
    template: str | None  # Jinja source; None if out of reach.
    template_args: dict[str, Any] = field(default_factory=dict)
    system: str | None = None  # Used when a request brings no system message.
    strip_system: bool = False
    stop_tokens: tuple[str, ...] = ()  # End-of-turn markers: matched as ids where they are one token, else as text.
    stop_ids: tuple[int, ...] = ()
    fallback: bool = False  # Nobody chose this template: the model has none.
    thinking: bool | None = None  # For a request that does not say.
    whole_rows: bool = field(default=False, compare=False)  # Training encoded each prompt together with its answer.
    saved_twin: str | None = field(default=None, compare=False)  # Agrees with `template`; 0.1.0 used it instead.
    images: ImageSpec | None = field(default=None, compare=False)  # None if it reads none.
