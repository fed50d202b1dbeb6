"""The one request type that every command and protocol translates to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from llmctl.core import limits
from llmctl.core.errors import RequestError, invalid

BASE = "base"  # The name of the bare base, beside the adapters' names.

Json = dict[str, Any]  # An object.
Message = Json  # As in OpenAI's chat API.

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
            object.__setattr__(self, "stop", clean_stops(self.stop))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _clean_bias(self.logit_bias))

    def given(self) -> dict[str, Any]:
        """Returns the settings that are not None, by name."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}

    def over(self, defaults: "Sampling") -> "Sampling":
        """Returns these settings, with the unset ones taken from `defaults`."""
        return replace(defaults, **self.given())

    def with_floats(self) -> "Sampling":
        """Returns these settings with 0.0 for a temperature of 0, and so on, since a digest tells the two apart.

        They are not stored that way, because the fingerprints of 0.1.0 hashed each number as it was given.
        """
        names = [name for name, (kind, _, _) in _RANGES.items() if kind is float]
        floats: dict[str, Any] = {name: float(value) for name, value in self.given().items() if name in names}
        return replace(self, **floats)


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
    reasoning_effort: str | None = None  # Such as "low". The template gets the nearest level that it knows.
    template_args: dict[str, Any] | None = None  # Extra variables for the template.
    template: str | None = None  # The name of a built-in format, in place of the planned one.
    adds_system: bool = True  # If False, a chat with no system message does not get the model's planned one.
    schema: dict[str, Any] | None = None  # A JSON schema that the answer must fit.
    regex: str | None = None  # A pattern that the whole answer must match.
    # The answer is the likeliest of these, or is drawn if this request's own sampling has a temperature.
    # Its Finish has each one's probability.
    choices: Sequence[str] | None = None
    logprobs: int | None = None  # Score each new token, with this many alternatives.
    confidence: bool = False  # Its Finish has the answer's Confidence. This changes no token.
    score_prompt: bool = False  # Score the prompt's tokens too.
    reference: str | None = None  # Score this answer, with its end of turn, and generate nothing.
    reference_calls: list[dict[str, Any]] | None = None  # The tool calls that follow it: a name and arguments each.
    prediction: str | None = None  # Text that the answer may well repeat. It changes only the answer's speed.
    skip_special_tokens: bool | None = None  # True hides them all, False none, None those that frame a turn.
    cache_salt: str | None = None  # Only requests with the same salt share its prefix cache. Nobody drafts from it.
    # A server sets these two on what its clients send, so they reach the engine wherever that runs.
    from_client: bool = False  # Typed turn markers stay text, and the prefix cache is shared in whole blocks.
    shares_drafts: bool = True  # It may draft from other requests' answers, and they from its answer.

    def __post_init__(self) -> None:
        if (self.messages is None) == (self.prompt is None):
            raise RequestError("Give either messages or a prompt.", param="messages")
        if not isinstance(self.sampling, Sampling):
            raise invalid("sampling", f"a Sampling, such as Sampling(temperature=0), not {self.sampling!r:.40}")
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, int, 0, limits.TOP_LOGPROBS)
        if self.choices is not None:
            object.__setattr__(self, "choices", clean_choices(self.choices))
        if self.cache_salt is not None:
            _check_salt(self.cache_salt)

    def sampling_over(self, defaults: Sampling) -> Sampling:
        """Returns its sampling with the gaps filled from `defaults`. No default makes it draw from its choices."""
        return self.sampling.over(replace(defaults, temperature=0) if self.choices else defaults)

    @property
    def prompt_field(self) -> str:
        """The name of the field that holds the prompt, for an error to point at."""
        return "prompt" if self.messages is None else "messages"


@dataclass(frozen=True)
class Form:
    """The form that --schema or --choices requires of a command's answers."""

    schema: dict[str, Any] | None = None
    choices: tuple[str, ...] | None = None

    def on(self, request: Request) -> Request:
        """Returns the request with this form, unless it has a schema, regex or choices of its own."""
        if request.schema is not None or request.regex is not None or request.choices:
            return request
        return replace(request, schema=self.schema, choices=self.choices)


def check_request(request: object) -> None:
    """Raises RequestError unless what a program has submitted is a Request."""
    if not isinstance(request, Request):
        example = 'Request(messages=[{"role": "user", "content": "Hi"}])'
        raise invalid("request", f"a Request, such as {example}, not {request!r:.40}")


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    """Raises RequestError unless the field `name` holds a number of this kind from `low` to `high`."""
    is_number = isinstance(value, int | kind) and not isinstance(value, bool)
    if is_number and low <= value <= high:
        return
    given = f"{value!r:.40}"
    if kind is int and high == math.inf:
        raise invalid(name, f"a whole number of at least {low}, not {given}", subcode="too_low", values=[low, given])
    values = [low, high, given]
    if kind is int:
        raise invalid(name, f"a whole number from {low} to {high}, not {given}", subcode="int_range", values=values)
    raise invalid(name, f"a number from {low} to {high}, not {given}", subcode="float_range", values=values)


def clean_stops(stop: Any, param: str = "stop") -> tuple[str, ...]:
    """Returns one stop string or a list of them as a tuple, without empty ones. Raises RequestError for others."""
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) for text in stops):
        raise invalid(param, "a string or a list of strings", subcode="not_strings")
    count = limits.STOP_STRINGS
    length = limits.STOP_STRING_CHARS
    if len(stops) > count or any(len(text) > length for text in stops):
        message = f"{param} takes at most {count} strings of {length} characters."
        raise RequestError(message, param=param, code="invalid_value", subcode="stop_limit", values=[count, length])
    return tuple(text for text in stops if text)


def clean_choices(choices: Any, param: str = "choices") -> tuple[str, ...]:
    """Returns a list of allowed answers as a tuple without repeats. Raises RequestError for anything else."""
    count = limits.ANSWER_CHOICES
    length = limits.ANSWER_CHOICE_CHARS
    if hasattr(choices, "tolist"):  # An array, such as a column's unique().
        choices = choices.tolist()
    is_list = isinstance(choices, list | tuple) and 0 < len(choices) <= count
    if not is_list or not all(isinstance(text, str) and text.strip() and len(text) <= length for text in choices):
        wanted = f"a list of 1 to {count} texts, each of 1 to {length} characters"
        raise invalid(param, wanted, subcode="bad_choices", values=[count, length])
    return tuple(dict.fromkeys(choices))


def _check_salt(salt: Any) -> None:
    """Raises RequestError unless a cache salt is a string of a valid length.

    An empty salt is refused: it is most likely a variable that was never set, and it would protect nothing.
    """
    if not isinstance(salt, str) or not 0 < len(salt) <= limits.CACHE_SALT_CHARS:
        wanted = f"a string of 1 to {limits.CACHE_SALT_CHARS} characters"
        raise invalid("cache_salt", wanted, subcode="bad_salt", values=[limits.CACHE_SALT_CHARS])


def _clean_bias(bias: Any) -> dict[int, float]:
    """Returns a checked logit_bias with integer keys. JSON has only string keys, so ids may arrive as digits."""
    is_map = isinstance(bias, dict) and len(bias) <= limits.LOGIT_BIASES
    if not is_map or not all(str(token).isdecimal() and len(str(token)) < 10 for token in bias):
        message = f"logit_bias must map at most {limits.LOGIT_BIASES} token ids to numbers."
        values = [limits.LOGIT_BIASES]
        raise RequestError(message, param="logit_bias", code="invalid_value", subcode="bad_bias", values=values)
    for value in bias.values():
        check_number("logit_bias", value, float, -100, 100)
    return {int(token): float(value) for token, value in bias.items()}


# For measuring: the model's own distribution, whatever its defaults or the settings say.
UNSHAPED = Sampling(top_p=1, top_k=0, min_p=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
