"""OpenAI's chat completions and completions."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import ClassVar

from fastapi import APIRouter, Request, Response

from llmctl.core.events import Event, Finish, Generation, PromptScores, Reasoning, Text, TokenScore, ToolCall, Usage
from llmctl.core.request import Json
from llmctl.engine.stream import Stream
from llmctl.serve.errors import ApiError, openai_error
from llmctl.serve.generation import GenerationResponse, Writer, frame
from llmctl.serve.guards import Body
from llmctl.serve.host import ResolvedModel
from llmctl.wire import openai as wire
from llmctl.wire.fields import optional, required

router = APIRouter()
_DONE = "data: [DONE]\n\n"


@router.post("/v1/chat/completions")
async def chat_completions(http: Request, body: Body) -> Response:
    stream = optional(body, "stream", bool, default=http.app.state.options.stream)
    return GenerationResponse(wire.chat_requests(body), _ChatWriter(body), stream)


@router.post("/v1/completions")
async def completions(body: Body) -> Response:
    stream = optional(body, "stream", bool, default=False)
    return GenerationResponse(wire.completion_requests(body), _CompletionWriter(body), stream)


@router.post("/score")
async def score(body: Body) -> Response:
    """Returns the scores of a `reference` answer, for --url and the page, where ids cannot stand for the prompt."""
    required(body, "reference", str)
    return GenerationResponse([wire.reference_request(body)], _CompletionWriter({"logprobs": 0}), stream=False)


class _ChunkWriter(Writer):
    """The streaming that chat completions and completions share. A token's score waits for the frame with its text."""

    param_names: ClassVar = Writer.param_names | {"schema": "response_format"}
    kind: ClassVar[str]

    def __init__(self, body: Json) -> None:
        options = optional(body, "stream_options", dict, default={})
        self._wants_usage = optional(options, "include_usage", bool, at="stream_options")
        self._body = body
        self._scores: defaultdict[int, list[TokenScore]] = defaultdict(list)
        self._usages: dict[int, Usage] = {}
        self._envelope: Json = {}
        self._first_chunk_only: Json = {}

    @abstractmethod
    def _content(self, index: int, text: str) -> Json:
        """Returns a choice's fields for a frame with this text, including the scores that waited for it."""

    def open(self, model: ResolvedModel, streams: Sequence[Stream]) -> str:
        self._envelope = wire.envelope(self.kind, model.reply_name)
        self._first_chunk_only = model.warning_json()
        return ""

    def write(self, index: int, event: Event) -> str:
        if isinstance(event, Text):
            return self._chunk(index, self._content(index, event.text))
        if isinstance(event, TokenScore):
            self._scores[index].append(event)
        elif isinstance(event, Finish):
            self._usages[index] = event.usage
            return self._chunk(index, self._content(index, "") | wire.ending_json(event))
        return ""

    def close(self) -> str:
        if not self._wants_usage:
            return _DONE
        usage = wire.total_usage(self._body, [usage for _, usage in sorted(self._usages.items())])
        return frame(self._envelope | {"choices": [], "usage": usage}) + _DONE

    def fail(self, error: ApiError, text: str) -> str:
        choice = {"index": 0, **self._content(0, ""), "finish_reason": "error"}
        return frame(self._envelope | {"choices": [choice]} | openai_error(error, text)) + _DONE

    def _chunk(self, index: int, content: Json) -> str:
        """Returns the frame that carries these fields of the choice at `index`."""
        chunk = self._envelope | {"choices": [{"index": index, "finish_reason": None, **content}]}
        chunk |= self._first_chunk_only
        self._first_chunk_only = {}
        return frame(chunk)


class _ChatWriter(_ChunkWriter):
    kind = "chat.completion.chunk"

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._call_counts: Counter[int] = Counter()

    def open(self, model: ResolvedModel, streams: Sequence[Stream]) -> str:
        super().open(model, streams)
        return "".join(self._chunk(index, self._content(index, "", role="assistant")) for index in range(len(streams)))

    def write(self, index: int, event: Event) -> str:
        if isinstance(event, Reasoning):
            return self._chunk(index, self._content(index, "", reasoning_content=event.text, reasoning=event.text))
        if isinstance(event, ToolCall):
            call = {"index": self._call_counts[index], **event.to_json()}
            self._call_counts[index] += 1
            return self._chunk(index, self._content(index, "", tool_calls=[call]))
        return super().write(index, event)

    def whole(self, model: ResolvedModel, streams: Sequence[Stream], events: Sequence[Sequence[Event]]) -> Json:
        return wire.chat_reply(self._body, _generations(streams, events), model.reply_name) | model.warning_json()

    def _content(self, index: int, text: str, **extra_fields: object) -> Json:
        scores = self._scores.pop(index, None)
        # Every delta has content: some clients read it unguarded.
        return {"delta": {**extra_fields, "content": text}, "logprobs": wire.chat_logprobs(scores) if scores else None}


class _CompletionWriter(_ChunkWriter):
    kind = "text_completion"

    def open(self, model: ResolvedModel, streams: Sequence[Stream]) -> str:
        super().open(model, streams)
        self._echoes = [stream.prompt.text if self._body.get("echo") else "" for stream in streams]
        self._tables = [wire.CompletionLogprobs(echo) for echo in self._echoes]
        if self._body.get("logprobs") is not None:
            return ""  # An echo waits for its scores.
        return "".join(self.write(index, Text(echo)) for index, echo in enumerate(self._echoes) if echo)

    def write(self, index: int, event: Event) -> str:
        if isinstance(event, PromptScores):
            scores = self._tables[index].table(event.tokens, [])
            return self._chunk(index, {"text": self._echoes[index], "logprobs": scores})
        return super().write(index, event)

    def whole(self, model: ResolvedModel, streams: Sequence[Stream], events: Sequence[Sequence[Event]]) -> Json:
        return wire.completion_reply(self._body, _generations(streams, events), model.reply_name) | model.warning_json()

    def _content(self, index: int, text: str) -> Json:
        scores = self._scores.pop(index, None)
        return {"text": text, "logprobs": self._tables[index].table([], scores) if scores else None}


def _generations(streams: Sequence[Stream], events: Sequence[Sequence[Event]]) -> list[Generation]:
    return [
        Generation.gather(stream.model, stream.prompt.text, stream_events)
        for stream, stream_events in zip(streams, events, strict=True)
    ]
