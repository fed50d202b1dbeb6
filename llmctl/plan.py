"""The Plan: every decision about a load, with its reason. `inspect-adapter` shows it, and the loader carries it out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llmctl.adapters.adapter import Adapter
from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.facts import Setup
from llmctl.core.precision import Precision
from llmctl.core.request import BASE, Sampling
from llmctl.core.training import TrainingRecord
from llmctl.prompts.spec import PromptSpec
from llmctl.runners.config import RunnerConfig
from llmctl.settings.intent import LoadSettings
from llmctl.system.hardware import Gpu


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """The decisions about one model of a load: an adapter, or the bare base."""

    adapter: Adapter | None  # None for the bare base.
    record: TrainingRecord  # How it was trained, with all that was found or guessed.
    prompt: PromptSpec
    sampling: Sampling  # The defaults for its requests.
    setup: Setup  # Its precision, template and system prompt, with how each is known.
    problems: tuple[Problem, ...] = ()  # Those of the plan's problems that this adapter brings.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The decisions about one base and the adapters that share it."""

    settings: LoadSettings
    base: Base
    models: Mapping[str, ModelPlan] = field(default_factory=dict)  # By name: each adapter in order, and then BASE.
    precision: Precision = field(default_factory=Precision)
    device: str = "cpu"  # "cpu", "mps", "cuda:N", or "cuda" to spread over `cards`.
    cards: tuple[Gpu, ...] = ()  # The NVIDIA cards that it runs on.
    plain_towers: bool = False  # Whether training quantised only the language model.
    runner: Literal["fast", "transformers"] = "transformers"
    context: int | None = None  # --max-seq, capped by what the base supports; None if unknown.
    reasons: Mapping[str, str] = field(default_factory=dict)  # By topic: "model", "base", "quant", "template"…
    problems: tuple[Problem, ...] = ()

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """The adapters in the order in which they were named. The first is the default."""
        return tuple(model.adapter for model in self.models.values() if model.adapter)

    @property
    def default_name(self) -> str:
        """The name of the model that answers when a request names none."""
        return next(iter(self.models), BASE)

    @property
    def setup(self) -> Setup:
        """The default model's setup."""
        return self.models[self.default_name].setup

    @property
    def sampling(self) -> Sampling:
        """The default model's sampling defaults."""
        return self.models[self.default_name].sampling

    def with_model(self, name: str, **changes: Any) -> "Plan":
        """Returns this plan with some fields of one model changed."""
        changed = replace(self.models[name], **changes)
        return replace(self, models={**self.models, name: changed})

    def runner_config(self) -> RunnerConfig:
        """Returns the part of this plan that a runner needs."""
        return RunnerConfig(
            base=self.base,
            precision=self.precision,
            adapters=self.adapters,
            tokenizers={name: model.prompt.tokenizer for name, model in self.models.items()},
            trust_remote_code=self.settings.trust_remote_code,
            device=self.device,
            cards=self.cards,
            plain_towers=self.plain_towers,
            one_user=self.settings.intent.one_user,
            context=self.context,
            max_seq=self.settings.max_seq,
            max_batch=self.settings.max_batch,
            threads=self.settings.threads,
        )
