"""What a request yields. A stream ends with one Finish, or raises GenerationError."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Prompt:
    """A request as the model sees it."""

    text: str
    ids: list[int]
    reference_ids: list[int] = field(default_factory=list)  # The tokens of Request.reference, which follow `ids`.
    # These are only for a head.
    token_types: list[int] = field(default_factory=list)  # Which text of a pair each token is from, as BERT reads it.
    cut_to: int | None = None  # The number of tokens that a long text was cut to, as in training.


@dataclass(frozen=True)
class Text:
    """The next piece of the answer."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the thinking that comes before the answer."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A whole call. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class TokenScore:
    """A token's log-probability before any sampling setting. As an event, it precedes that token's text.

    Every generated token gets one when Request.logprobs is set, a final end-of-turn token too.
    """

    id: int
    piece: bytes  # May be part of a character.
    logprob: float | None  # None for a prompt's first token.
    top: tuple["TokenScore", ...] = ()  # Likeliest first.


@dataclass(frozen=True)
class PromptScores:
    """The first event: one score for each token of the prompt (score_prompt), or else of the reference."""

    tokens: tuple[TokenScore, ...]


@dataclass(frozen=True)
class Usage:
    """The tokens that a request took."""

    prompt_tokens: int = 0
    completion_tokens: int = 0  # Every sampled token, an end-of-turn token too.
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Timing:
    """Seconds spent waiting for a slot, from then to the first token, and from then to the last."""

    queue: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    drafted_tokens: int = 0  # Tokens that were guessed ahead to save time.
    accepted_tokens: int = 0  # The guesses that were right.


@dataclass(frozen=True)
class Confidence:
    """How likely the model found its own answer, from 0 to 1."""

    answer: float
    fields: dict[str, float] | None = None  # Of each value of a JSON answer, by a path such as "items[0].price".

    def to_json(self) -> dict[str, Any]:
        """Returns the keys that it adds to an answer's object."""
        if self.fields is None:
            return {"confidence": self.answer}
        return {"confidence": self.answer, "field_confidence": self.fields}


@dataclass(frozen=True)
class Finish:
    """The last event: why the answer ended, and what it took."""

    reason: FinishReason
    usage: Usage
    stop_string: str | None = None
    timing: Timing = Timing()
    warning: str | None = None  # The prompt lost some text, or hidden tokens left the answer empty or let it run on.
    probabilities: dict[str, float] | None = None  # The probability of each of Request.choices, or of a head's labels.
    confidence: Confidence | None = None  # If Request.confidence is set, and the engine can give it.
    score: float | list[float] | None = None  # A reward model's or a regression's. A list if it has several outputs.

    def remarks_json(self) -> dict[str, Any]:
        """Returns the fields that only some answers have: the warning, probabilities, score and confidence."""
        remarks: dict[str, Any] = {"warning": self.warning, "probabilities": self.probabilities}
        remarks = {name: value for name, value in remarks.items() if value}
        if self.score is not None:
            remarks["score"] = self.score
        return remarks | self.confidence.to_json() if self.confidence else remarks


Event = PromptScores | TokenScore | Reasoning | Text | ToolCall | Finish


@dataclass(frozen=True)
class Generation:
    """A whole answer: all the events of one request, put together."""

    model: str
    prompt: str
    text: str
    reasoning: str | None
    tool_calls: list[ToolCall]
    finish: Finish
    scores: list[TokenScore]
    prompt_scores: list[TokenScore]

    @classmethod
    def gather(cls, model: str, prompt: str, stream: Iterable[Event]) -> "Generation":
        """Reads a request's events to their end, and puts them together."""
        events = list(stream)
        return cls(
            model=model,
            prompt=prompt,
            text="".join(e.text for e in events if isinstance(e, Text)),
            reasoning="".join(e.text for e in events if isinstance(e, Reasoning)) or None,
            tool_calls=[e for e in events if isinstance(e, ToolCall)],
            finish=next(e for e in reversed(events) if isinstance(e, Finish)),
            scores=[e for e in events if isinstance(e, TokenScore)],
            prompt_scores=[score for e in events if isinstance(e, PromptScores) for score in e.tokens],
        )

    @property
    def confidence(self) -> float | None:
        """The probability that the model gave the whole answer, if the request asked for it."""
        return self.finish.confidence.answer if self.finish.confidence else None

    @property
    def probabilities(self) -> dict[str, float] | None:
        """The probability of each of a classifier's labels, or of each of the request's choices."""
        return self.finish.probabilities

    @property
    def score(self) -> float | list[float] | None:
        """The output of a reward model or of a regression."""
        return self.finish.score

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Shows the answer in a notebook, without the prompt and the timings that would bury it."""
        shown = {"text": self.text, "tool_calls": self.tool_calls or None, "confidence": self.confidence}
        parts = [f"{name}={value!r}" for name, value in shown.items() if value is not None]
        printer.text(f"Generation({', '.join(parts)}, …)")

    def to_json(self) -> dict[str, Any]:
        """Returns the object that `generate --json` prints and that each line of a batch's output holds."""
        usage = self.finish.usage
        return {
            "model": self.model,
            "prompt": self.prompt,
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": [call.to_json() for call in self.tool_calls],
            "finish_reason": self.finish.reason,
            "usage": {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens},
            "confidence": self.confidence,
            **self.finish.remarks_json(),
        }
