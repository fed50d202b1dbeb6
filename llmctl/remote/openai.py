"""The client's side of OpenAI's format: a request becomes a body, and a reply's chunks become events."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llmctl.core.errors import GenerationError
from llmctl.core.events import (
    Confidence,
    Event,
    Finish,
    FinishReason,
    PromptScores,
    Reasoning,
    Text,
    TokenScore,
    ToolCall,
    Usage,
)
from llmctl.core.request import Json, Message, Request
from llmctl.prompts.messages import read_messages

_NO_ID = -1  # Replies name tokens by their text.


def body_of(request: Request) -> Json:
    """Returns a request's JSON body. Only what is set is sent, since strict servers refuse unknown fields."""
    body: Json = {"model": request.model, **request.sampling.given()}
    body["skip_special_tokens"] = request.skip_special_tokens
    body["guided_choice"] = request.choices
    body["guided_regex"] = request.regex
    body["cache_salt"] = request.cache_salt
    body["confidence"] = request.confidence or None
    if request.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    if request.messages is None:
        body |= {"prompt": request.prompt, "logprobs": request.logprobs}
    else:
        body |= _chat_fields(request)
    if request.score_prompt:  # Not streamed, since the usage says where the prompt's scores end.
        body |= {"echo": True, "logprobs": request.logprobs or 0}
    else:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return {key: value for key, value in body.items() if value is not None}


def _chat_fields(request: Request) -> Json:
    """Returns the fields that only /chat/completions has. Those that are not set are None."""
    template_args = dict(request.template_args or {})
    if request.thinking is not None:
        template_args["enable_thinking"] = request.thinking
    fields: Json = {"messages": request.messages, "tools": request.tools, "tool_choice": request.tool_choice}
    fields["chat_template_kwargs"] = template_args or None
    fields["reasoning_effort"] = request.reasoning_effort
    fields["parallel_tool_calls"] = None if request.parallel_tool_calls else False
    fields["prediction"] = {"type": "content", "content": request.prediction} if request.prediction else None
    if request.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": request.logprobs}
    return fields


def with_strict_calls(messages: list[Message]) -> list[Message]:
    """Returns a chat whose calls are as OpenAI's API requires: arguments as text, and ids that results refer to.

    Training rows often have neither, and Ollama and vLLM then refuse them. Raises RequestError.
    """
    if not any(isinstance(message, dict) and message.get("tool_calls") for message in messages):
        return messages
    strict = []
    for message, parsed in zip(messages, read_messages(messages), strict=True):
        changes = {}
        if "tool_calls" in parsed:
            changes["tool_calls"] = list(map(_strict_call, parsed["tool_calls"]))
        if "tool_call_id" in parsed:
            changes["tool_call_id"] = parsed["tool_call_id"]
        strict.append(message | changes)
    return strict


def _strict_call(call: Json) -> Json:
    function = call["function"]
    return ToolCall(call["id"], function["name"], json.dumps(function["arguments"], ensure_ascii=False)).to_json()


@dataclass
class _PartialCall:
    """A tool call whose pieces are still arriving."""

    id: str = ""
    name: str = ""
    arguments: str = ""

    def add(self, piece: Json) -> None:
        """Takes the id and the name from the first piece that has them, and joins the arguments of all."""
        function = piece.get("function") or {}
        self.id = self.id or piece.get("id") or ""
        self.name = self.name or function.get("name") or ""
        arguments = function.get("arguments") or ""
        self.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    def as_event(self) -> ToolCall:
        return ToolCall(self.id or f"call_{uuid.uuid4().hex[:24]}", self.name, self.arguments or "{}")


class Reply:
    """Reads one reply, streamed or whole. A shape that is not OpenAI's raises TypeError, LookupError or the like."""

    def __init__(self, echoed: bool = False) -> None:
        """Begins a reply. `echoed` says that it starts with the prompt, whose scores were asked for."""
        self.reason: str | None = None  # The server's finish_reason, once it has given one.
        self._warning: str | None = None
        self._probabilities: dict[str, float] | None = None
        self._confidence: Confidence | None = None
        self._score: float | list[float] | None = None
        self._has_text = False
        self._echoed = echoed
        self._usage = Usage()
        self._calls: defaultdict[Any, _PartialCall] = defaultdict(_PartialCall)

    def read(self, chunk: Json) -> Iterator[Event]:
        """Yields the scores, reasoning and text of one chunk. The rest is kept for `close`."""
        if usage := chunk.get("usage"):
            self._usage = _read_usage(usage)
            if "choices" not in chunk:
                return
        for choice in chunk["choices"][:1]:
            self._note_ending(choice)
            yield from self._read_choice(choice)

    def close(self) -> list[Event]:
        """Returns the last events: the tool calls, which are whole only now, and the Finish."""
        if self.reason in ("content_filter", "error", "abort"):
            raise GenerationError(f"The server broke off the answer: {self.reason}.", code=self.reason)
        calls = [call.as_event() for call in self._calls.values()]
        reason: FinishReason = "tool_calls" if calls else "stop"
        if self.reason == "length":
            reason = "length"
        warning = self._warning
        token_count = self._usage.completion_tokens
        is_empty = not (self._has_text or calls)
        if is_empty and token_count > 1 and not warning:
            warning = (
                f"The answer is empty, though the server counted {token_count} tokens. If it hides special tokens, "
                "a request with skip_special_tokens false shows them."
            )
        finish = Finish(
            reason,
            self._usage,
            warning=warning,
            probabilities=self._probabilities,
            confidence=self._confidence,
            score=self._score,
        )
        return [*calls, finish]

    def _note_ending(self, choice: Json) -> None:
        """Keeps what a choice says of how the answer ended. All but the reason is llmctl's own."""
        self.reason = choice.get("finish_reason") or self.reason
        if isinstance(choice.get("warning"), str):
            self._warning = choice["warning"]
        if isinstance(choice.get("probabilities"), dict):
            self._probabilities = {text: float(probability) for text, probability in choice["probabilities"].items()}
        if isinstance(choice.get("score"), float | list):
            self._score = choice["score"]
        if isinstance(choice.get("confidence"), float):
            self._confidence = Confidence(choice["confidence"], choice.get("field_confidence"))

    def _read_choice(self, choice: Json) -> Iterator[Event]:
        delta = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        text = delta.get("content") or ""
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        if not (isinstance(text, str) and isinstance(reasoning, str)):
            raise TypeError("The content of a reply must be text.")
        scores = _read_scores(choice.get("logprobs") or {})
        if self._echoed:
            prompt_tokens = self._usage.prompt_tokens
            token_starts = [*choice["logprobs"]["text_offset"], len(text)]
            text = text[token_starts[prompt_tokens] :]
            yield PromptScores(tuple(scores[:prompt_tokens]))
            scores = scores[prompt_tokens:]
        yield from scores
        self._has_text |= bool(text or reasoning)
        if reasoning:
            yield Reasoning(reasoning)
        if text:
            yield Text(text)
        for position, piece in enumerate(delta.get("tool_calls") or ()):
            key = piece.get("index", piece.get("id") or position)  # Not every server numbers its calls.
            self._calls[key].add(piece)


def _read_usage(usage: Json) -> Usage:
    prompt_details = usage.get("prompt_tokens_details") or {}
    completion_details = usage.get("completion_tokens_details") or {}
    return Usage(
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        cached_tokens=int(prompt_details.get("cached_tokens") or 0),
        reasoning_tokens=int(completion_details.get("reasoning_tokens") or 0),
    )


def _read_scores(logprobs: Json) -> list[TokenScore]:
    """Reads a choice's `logprobs`: a list of entries in a chat, and parallel lists in a completion."""
    if "tokens" not in logprobs:
        return [_chat_score(entry) for entry in logprobs.get("content") or ()]
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        _completion_score(token, logprob, top or {})
        for token, logprob, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
    ]


def _completion_score(token: str, logprob: float | None, top: dict[str, float]) -> TokenScore:
    alternatives = tuple(TokenScore(_NO_ID, _token_bytes(other), score) for other, score in top.items())
    return TokenScore(_NO_ID, _token_bytes(token), logprob, alternatives)


def _chat_score(entry: Json) -> TokenScore:
    piece = _token_bytes(entry["token"]) if entry.get("bytes") is None else bytes(entry["bytes"])
    return TokenScore(_NO_ID, piece, entry["logprob"], tuple(map(_chat_score, entry.get("top_logprobs") or ())))


def _token_bytes(token: str) -> bytes:
    """Returns a token's bytes. One that is part of a character is spelled out in hex, after "bytes:"."""
    if token.startswith("bytes:\\x"):
        return bytes.fromhex(token.removeprefix("bytes:").replace("\\x", ""))
    return token.encode(errors="replace")
