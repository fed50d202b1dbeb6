"""The client's side of OpenAI's format: a request becomes a body, and a reply's chunks become events."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from llmctl.core.errors import GenerationError
from llmctl.core.events import Event, Finish, FinishReason, PromptScores, Reasoning, Text, TokenScore, ToolCall, Usage
from llmctl.core.request import Json, Request

_NO_ID = -1  # Replies name tokens by their text.


def body_of(request: Request) -> Json:
    """Only what is set is sent, since strict servers refuse fields that they do not know."""
    body: Json = {"model": request.model, **request.sampling.given()}
    body["skip_special_tokens"] = request.skip_special_tokens
    body["guided_choice"] = request.choices
    body["guided_regex"] = request.regex
    body["cache_salt"] = request.cache_salt
    if request.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    if request.messages is None:
        body |= {"prompt": request.prompt, "logprobs": request.logprobs}
    else:
        thinking = {} if request.thinking is None else {"enable_thinking": request.thinking}
        body |= {"messages": request.messages, "tools": request.tools, "tool_choice": request.tool_choice}
        body["chat_template_kwargs"] = (request.template_args or {}) | thinking or None
        body["reasoning_effort"] = request.reasoning_effort
        body["parallel_tool_calls"] = None if request.parallel_tool_calls else False
        body["prediction"] = {"type": "content", "content": request.prediction} if request.prediction else None
        if request.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": request.logprobs}
    if request.score_prompt:  # Whole, since the usage says where the prompt's scores end.
        body |= {"echo": True, "logprobs": request.logprobs or 0}
    else:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return {key: value for key, value in body.items() if value is not None}


class Reply:
    """Reads one reply, streamed or whole. A shape that is not OpenAI's raises TypeError, LookupError or the like."""

    def __init__(self, echoed: bool = False) -> None:
        self.reason: str | None = None
        self._warning: str | None = None
        self._probabilities: dict[str, float] | None = None
        self._has_text = False
        self._echoed = echoed
        self._usage = Usage()
        self._calls: defaultdict[Any, defaultdict[str, str]] = defaultdict(lambda: defaultdict(str))

    def read(self, chunk: Json) -> Iterator[Event]:
        if usage := chunk.get("usage"):
            self._usage = _usage(usage)
        for choice in chunk["choices"][:1] if "choices" in chunk or not usage else ():
            self.reason = choice.get("finish_reason") or self.reason
            if isinstance(warning := choice.get("warning"), str):
                self._warning = warning
            if isinstance(chances := choice.get("probabilities"), dict):
                self._probabilities = {text: float(chance) for text, chance in chances.items()}
            delta = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            text, scores = delta.get("content") or "", _scores(choice.get("logprobs") or {})
            if self._echoed:
                count = self._usage.prompt_tokens
                text = text[[*choice["logprobs"]["text_offset"], len(text)][count] :]
                yield PromptScores(tuple(scores[:count]))
                del scores[:count]
            yield from scores
            self._has_text |= bool(text or delta.get("reasoning_content") or delta.get("reasoning"))
            if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                yield Reasoning("" + thought)
            if text:
                yield Text("" + text)
            for position, call in enumerate(delta.get("tool_calls") or ()):
                self._add_to_call(self._calls[call.get("index", call.get("id") or position)], call)

    def close(self) -> list[Event]:
        """The tool calls, which are whole only now, and the Finish."""
        if self.reason in ("content_filter", "error", "abort"):
            raise GenerationError(f"The server broke off the answer: {self.reason}.", code=self.reason)
        calls = [
            ToolCall(call["id"] or f"call_{uuid.uuid4().hex[:24]}", call["name"], call["arguments"] or "{}")
            for call in self._calls.values()
        ]
        reason: FinishReason = "length" if self.reason == "length" else "tool_calls" if calls else "stop"
        warning = self._warning
        if not (warning or self._has_text or calls) and (count := self._usage.completion_tokens) > 1:
            warning = (
                f"The answer is empty, though the server counted {count} tokens. If it hides special tokens, "
                "a request with skip_special_tokens false shows them."
            )
        return [*calls, Finish(reason, self._usage, warning=warning, probabilities=self._probabilities)]

    @staticmethod
    def _add_to_call(call: dict[str, str], piece: Json) -> None:
        function = piece.get("function") or {}
        arguments = function.get("arguments") or ""
        call["id"], call["name"] = call["id"] or piece.get("id") or "", call["name"] or function.get("name") or ""
        call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _usage(usage: Json) -> Usage:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return Usage(*(int(n or 0) for n in (usage.get("prompt_tokens"), usage.get("completion_tokens"), cached, thought)))


def _scores(table: Json) -> list[TokenScore]:
    if "tokens" not in table:
        return [_chat_score(entry) for entry in table.get("content") or ()]
    tops = table.get("top_logprobs") or [None] * len(table["tokens"])
    return [
        TokenScore(
            _NO_ID, _piece(token), logprob, tuple(TokenScore(_NO_ID, _piece(t), p) for t, p in (top or {}).items())
        )
        for token, logprob, top in zip(table["tokens"], table["token_logprobs"], tops, strict=True)
    ]


def _chat_score(entry: Json) -> TokenScore:
    piece = _piece(entry["token"]) if entry.get("bytes") is None else bytes(entry["bytes"])
    return TokenScore(_NO_ID, piece, entry["logprob"], tuple(map(_chat_score, entry.get("top_logprobs") or ())))


def _piece(token: str) -> bytes:
    if token.startswith("bytes:\\x"):
        return bytes.fromhex(token[6:].replace("\\x", ""))
    return token.encode(errors="replace")
