"""The Engine interface, which every command and route talks to, whether the model is here or on another machine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from llmctl.core.errors import RequestError, unknown_model
from llmctl.core.events import Prompt
from llmctl.core.facts import Setup
from llmctl.core.request import BASE, Request, Sampling
from llmctl.core.training import Head
from llmctl.engine.stream import Stream
from llmctl.prompts.boxes import BoxStyle


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    path: str
    peft_type: str | None = None
    rank: int | None = None


@dataclass(frozen=True)
class ModelInfo:
    """The facts that differ between an engine's models, which are its adapters and the bare base."""

    defaults: Sampling  # What a request gets for the settings it leaves unset.
    fingerprint: str = ""  # Changes with anything that changes its answers: weights, precision, template, defaults.
    system: str | None = None  # The system prompt of a request that brings none; None is the template's own.
    images: str = ""  # A digest of how images are prepared for it; empty if it reads none.
    boxes: BoxStyle | None = None  # How the boxes of a grounding row are written for it; None if it reads no images.
    setup: Setup | None = None  # None for a model on a server that is not llmctl's.
    facts: dict[str, Any] | None = None  # Its training facts, as llmctl.json has them, for a batch to keep.
    remarks: tuple[str, ...] = ()  # The notes and warnings of the first load that are about this model.
    answer_key: str = ""  # Its answers are cached under this. It is empty if something unknown may change them.
    head: Head | None = None  # None for a model that writes.
    classifies: bool = False  # It was trained to answer one message with a label, so earlier turns mislead it.
    wording: str | None = None  # A sentence that says how its training script worded each question, if it did.

    @property
    def is_template_guessed(self) -> bool:
        return self.setup is None or self.setup.template.is_guess


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """A description of what an engine has loaded. A remote engine leaves out what it cannot learn."""

    default: str  # The model that answers when a request names none: the first adapter, else base_name.
    base_name: str  # The base's folder name or Hub id. Requests may use it, or BASE.
    base_path: str = ""
    adapters: tuple[AdapterInfo, ...] = ()
    context: int | None = None  # Prompt and answer together, in tokens.
    max_batch: int = 16
    parameters: int | None = None
    runner: str | None = None
    device: str | None = None
    quant: str | None = None
    dtype: str | None = None
    models: dict[str, ModelInfo] = field(default_factory=dict)  # By adapter name, and BASE.
    defaults: Sampling = field(default_factory=Sampling)  # The default model's.
    fingerprint: str = ""  # Covers all the models.

    def find(self, name: str | None) -> str | None:
        """Returns the model that a request's `model` means: an adapter's name or BASE, or None if there is none."""
        name = self.default if name is None else name
        if any(adapter.name == name for adapter in self.adapters):
            return name
        if name in (BASE, self.base_name):
            return BASE
        return name if name in (self.default, *self.models) else None  # A server may have more names for its default.

    def resolve(self, name: str | None) -> str:
        """Returns the model that `name` means, or raises a RequestError that lists the loaded models."""
        if model := self.find(name):
            return model
        names = [*(adapter.name for adapter in self.adapters), *self.models, BASE]
        raise unknown_model(name or "", dict.fromkeys(names))

    def model(self, name: str | None) -> ModelInfo:
        """Returns a model's facts, or those of the whole engine if it cannot tell its models apart."""
        if model := self.models.get(self.find(name) or ""):
            return model
        return ModelInfo(self.defaults, self.fingerprint)


@dataclass(frozen=True, kw_only=True)
class OldFingerprints:
    """The fingerprints that 0.1.0 would have given a model, which its batches hold. An empty one matches nothing."""

    v1: str = ""
    v2: str = ""
    v1_holds_with_tools: bool = True


@dataclass(frozen=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    cache_use: float = 0.0  # The share of the KV budget that running requests hold.


class Engine(ABC):
    """Answers requests with a base and its adapters.

    Any thread may call it. Methods that an engine cannot offer raise RequestError with code "unsupported".
    """

    _info: EngineInfo

    @property
    def info(self) -> EngineInfo:
        """Describes what is loaded at this moment."""
        return self._info

    @abstractmethod
    def submit(self, request: Request) -> Stream:
        """Checks, renders and queues a request, without waiting for it to run.

        Raises RequestError; its codes include "model_not_found" and "context_length_exceeded".
        """

    def submit_all(self, requests: Sequence[Request]) -> list[Stream]:
        """Queues all of the requests, or refuses them all."""
        with ExitStack() as on_error:
            streams = [on_error.enter_context(self.submit(request)) for request in requests]
            on_error.pop_all()
        return streams

    @abstractmethod
    def close(self) -> None:
        """Ends running requests with EngineGone, and frees the memory."""

    def render(self, request: Request) -> Prompt:
        """Returns the prompt that `submit` would run, however long it is."""
        raise _unsupported("show a rendered prompt")

    def tokenize(self, text: str, model: str | None = None, special_tokens: bool = True) -> list[int]:
        raise _unsupported("tokenize text")

    def detokenize(self, ids: list[int], model: str | None = None) -> str:
        raise _unsupported("detokenize ids")

    def tokenizer_info(self, model: str | None = None) -> dict[str, str | None]:
        """Returns the model's `bos_token`, `eos_token`, `pad_token` and `chat_template`."""
        raise _unsupported("describe its tokenizer")

    def load_adapter(self, name: str, path: str) -> list[str]:
        """Adds an adapter, or replaces the one of that name. Running requests finish on the one they started with.

        Returns the notes and warnings about it, which the engine's Reporter has heard too.
        """
        raise _unsupported("load adapters")

    def unload_adapter(self, name: str) -> None:
        raise _unsupported("unload adapters")

    def old_fingerprints(self, model: str) -> OldFingerprints:
        """Works out a model's fingerprints of 0.1.0, for a batch which that release began."""
        return OldFingerprints()

    def stats(self) -> EngineStats:
        """Returns how busy the engine is, without waiting for a step."""
        return EngineStats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _unsupported(action: str) -> RequestError:
    return RequestError(f"This engine cannot {action}.", code="unsupported")
