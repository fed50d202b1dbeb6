"""What a plan has decided about one model's prompts: its tokenizer, template, stop tokens and images."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl.core.training import Head, Resize
from llmctl.prompts.boxes import BoxStyle
from llmctl.prompts.resizing import QwenSizing


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """How one adapter, or the bare base, is shown images."""

    processor: Path  # The folder with the image processor's settings.
    model_type: str
    frame: tuple[int | None, int | None]  # The tokens before and after an image that only the template writes.
    resize: Resize
    max_pixels: int | None = None  # --max-pixels. If it is set, `resize` has none of the trainer's own limits.
    qwen_sizing: QwenSizing | None = None  # None for other families.
    boxes: BoxStyle = field(default_factory=BoxStyle)
    digest: str  # A digest of all that decides the pixels that the tower gets.


@dataclass(frozen=True, kw_only=True)
class PromptSpec:
    """How one adapter, or the bare base, is prompted and stopped."""

    tokenizer: Path | None  # A folder with tokenizer files; None while the base is out of reach.
    template_name: str  # A built-in format's name, a file's path, or "adapter" or "base" for their own.
    template: str | None  # Jinja source; None while the base is out of reach, or if --template is unusable.
    template_args: dict[str, Any] = field(default_factory=dict)
    system: str | None = None  # Used when a request brings no system message.
    strip_system: bool = False
    stop_tokens: tuple[str, ...] = ()  # End-of-turn markers: matched as ids where they are one token, else as text.
    stop_ids: tuple[int, ...] = ()
    fallback: bool = False  # Nobody chose this template: the model has none.
    thinking: bool | None = None  # The thinking switch for a request that does not set it.
    whole_rows: bool = field(default=False, compare=False)  # Training encoded each prompt together with its answer.
    # A saved template that writes the same prompts as `template` but for tools. 0.1.0 used it, and so hashed it.
    equivalent_saved_template: str | None = field(default=None, compare=False)
    images: ImageSpec | None = field(default=None, compare=False)  # None if the model reads no images.
    head: Head | None = None  # None for a model that writes.
