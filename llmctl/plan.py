"""The Plan seam: every decision about a load, with its reason. `inspect-adapter` shows it and `load` carries it out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llmctl.errors import Problem
from llmctl.request import BASE, Sampling
from llmctl.settings import Settings
from llmctl.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """An adapter in PEFT's form, whichever trainer wrote it."""

    name: str
    path: Path
    format: str  # "peft", "mlx" or "minimind".
    config: dict[str, Any]  # An adapter_config.json that the installed peft accepts and that fits `tensors`.
    tensors: Mapping[str, Tensor]  # Keyed as peft saves them: "base_model.model.<module>.lora_A.weight".
    digest: str  # Of the config and the tensors' bytes.
    rewrites_base: bool = False  # Loading it changes the base's weights, so it is served alone.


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


@dataclass(frozen=True, kw_only=True)
class Precision:
    quant: Literal["nf4", "fp4", "int8", "none"] = "none"
    double_quant: bool = True
    skip_modules: tuple[str, ...] | None = None  # As llm_int8_skip_modules; None leaves just the head unquantised.
    prequantised: bool = False  # The base's files already hold bitsandbytes' codes.
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # Stays "auto" only on the fast CPU runner.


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


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: Settings
    base: Base
    adapters: tuple[Adapter, ...] = ()
    precision: Precision = Precision()
    device: str = "cpu"  # "cpu", "mps", "cuda:N", or "cuda" to spread over every card.
    runner: Literal["fast", "transformers"] = "transformers"
    prompts: Mapping[str, PromptSpec] = field(default_factory=dict)  # By adapter name, and BASE.
    defaults: Mapping[str, Sampling] = field(default_factory=dict)  # Likewise: the settings' over its own over ours.
    context: int | None = None  # --max-seq, capped by what the base supports; None if unknown.
    reasons: Mapping[str, str] = field(default_factory=dict)  # By "model", "base", "quant", "template" and so on.
    problems: tuple[Problem, ...] = ()

    @property
    def sampling(self) -> Sampling:
        """The defaults of the model that answers when a request names none."""
        return self.defaults[self.adapters[0].name if self.adapters else BASE]
