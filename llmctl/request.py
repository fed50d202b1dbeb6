"""The one request type that every command and protocol translates to."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

from llmctl import limits
from llmctl.errors import RequestError

BASE = "base"  # The name of the bare base, beside the adapters' names.

Message = dict[str, Any]  # As in OpenAI's chat API.

# name: (type, lowest, highest)
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, math.inf),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -(2**63), 2**64),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. None leaves a setting to the next source of defaults; bad values raise RequestError."""

    max_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy.
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 turn it off.
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), *bounds)
        if self.stop is not None:
            object.__setattr__(self, "stop", _clean_stops(self.stop))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _clean_bias(self.logit_bias))

    def given(self) -> dict[str, Any]:
        """The settings that are set."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with the unset ones taken from `defaults`."""
        return replace(defaults, **self.given())


@dataclass(frozen=True, kw_only=True)
class Request:
    """Either `messages`, which go through the chat template, or a `prompt` of raw text or token ids."""

    messages: list[Message] | None = None
    prompt: str | list[int] | None = None
    model: str | None = None  # An adapter's name or BASE; None is the engine's default.
    sampling: Sampling = field(default_factory=Sampling)
    tools: list[dict[str, Any]] | None = None  # As in OpenAI's chat API, like tool_choice.
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    template_args: dict[str, Any] | None = None  # Extra variables for the template, from an allow-list.
    template: str | None = None  # The name of a built-in format, in place of the planned one.
    schema: dict[str, Any] | None = None  # A JSON schema that the answer must fit.
    logprobs: int | None = None  # Score each new token, with this many alternatives.
    score_prompt: bool = False  # Score the prompt's tokens too.
    reference: str | None = None  # Score this answer, with its end of turn, and generate nothing.
    skip_special_tokens: bool | None = None  # True hides them all, False none, None those that frame a turn.

    def __post_init__(self) -> None:
        if (self.messages is None) == (self.prompt is None):
            raise RequestError("Give either messages or a prompt.", param="messages")
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, int, 0, limits.TOP_LOGPROBS)


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    is_number = isinstance(value, int | kind) and not isinstance(value, bool)
    if is_number and low <= value <= high:
        return
    noun = "a whole number" if kind is int else "a number"
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise RequestError(f"{name} must be {noun} {span}, not {value!r:.40}.", param=name, code="invalid_value")


def _clean_stops(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) for text in stops):
        raise RequestError("stop must be a string or a list of strings.", param="stop", code="invalid_value")
    if len(stops) > limits.STOP_STRINGS or any(len(text) > limits.STOP_STRING_CHARS for text in stops):
        message = f"stop takes at most {limits.STOP_STRINGS} strings of {limits.STOP_STRING_CHARS} characters."
        raise RequestError(message, param="stop", code="invalid_value")
    return tuple(text for text in stops if text)


def _clean_bias(bias: Any) -> dict[int, float]:
    """JSON has only string keys, so token ids may arrive as digits."""
    is_map = isinstance(bias, dict) and len(bias) <= limits.LOGIT_BIASES
    if not is_map or not all(str(token).isdecimal() and len(str(token)) < 10 for token in bias):
        message = f"logit_bias must map at most {limits.LOGIT_BIASES} token ids to numbers."
        raise RequestError(message, param="logit_bias", code="invalid_value")
    for value in bias.values():
        check_number("logit_bias", value, float, -100, 100)
    return {int(token): float(value) for token, value in bias.items()}
