"""OpenAI's Responses API."""

from collections.abc import Iterator
from typing import ClassVar

from fastapi import APIRouter, Response

from llmctl.core.events import Event
from llmctl.core.request import Json
from llmctl.engine.stream import Stream
from llmctl.serve.errors import ApiError
from llmctl.serve.generation import EventWriter, GenerationResponse, Writer, frame
from llmctl.serve.guards import Body
from llmctl.serve.host import ResolvedModel
from llmctl.wire.fields import add_warning, optional
from llmctl.wire.responses.reply import ReplyBuilder
from llmctl.wire.responses.request import read_request

router = APIRouter()


@router.post("/v1/responses")
async def responses(body: Body) -> Response:
    request = read_request(body)
    return GenerationResponse([request], _ResponseWriter(body), optional(body, "stream", bool, default=False))


class _ResponseWriter(EventWriter):
    param_names: ClassVar = Writer.param_names | {"messages": "input", "schema": "text.format"}

    def __init__(self, body: Json) -> None:
        self._builder = ReplyBuilder(body)
        self.reply = self._builder.reply

    def begin(self, model: ResolvedModel, stream: Stream) -> Iterator[Json]:
        add_warning(self.reply, model.warning)
        return self._builder.begin(model.reply_name)

    def add(self, event: Event) -> Iterator[Json]:
        return self._builder.add(event)

    def fail(self, error: ApiError, text: str) -> str:
        return frame(self._builder.fail(text), "response.failed")
