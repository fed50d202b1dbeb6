"""What training says of the prompt, in the trainer's own words."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class PromptRecord:
    source: str = "the trainer's files"  # Named in reasons: "args.json".
    origin: str = "recorded in the trainer's files"  # How the template is known.
    trainer: str | None = None  # "LLaMA-Factory", "Axolotl"...: one name can mean different formats.
    template: str | None = None  # As the trainer spells it. "pretrain" is BOS and raw text; "completion" is raw text.
    saved_template: bool = False  # The trainer rendered the tokenizer's own template, whatever `template` names.
    jinja: str | None = None  # A template's source.
    instruction_format: dict[str, str] | None = None  # Axolotl's dataset type, where it is a mapping.
    template_args: dict[str, Any] = field(default_factory=dict)  # Variables that the template was given.
    tool_format: str | None = None  # LLaMA-Factory's tool_format, or swift's agent_template.
    system: str | None = None
    system_origin: str | None = None  # How `system` is known.
    thinking: bool | None = None
    empty_thought: bool | None = None  # Whether swift put one before each answer that had no thought.
    last_answer_only: bool = False  # Training scored no earlier answer of a chat.
    response_prefix: str | None = None  # Text that every answer was made to start with. Even "" is one.
    stop_tokens: tuple[str, ...] = ()
