"""The engine at the far end of a connection."""

from contextlib import ExitStack
from typing import Any

from llmctl.engine.base import Engine, EngineInfo, EngineStats
from llmctl.engine.stream import Stream
from llmctl.events import Prompt
from llmctl.remote.connection import Connection
from llmctl.remote.stream import RemoteStream
from llmctl.request import Request


def open_piped(connection: Connection, call: str, *args: Any, serving: bool = False) -> Engine:
    """Have the far end open an engine. Closing that engine closes the connection."""
    with ExitStack() as on_error:
        on_error.callback(connection.close)
        engine = PipedEngine(connection, connection.call(call, *args), serving)
        on_error.pop_all()
    return engine


class PipedEngine(Engine):
    """When `serving`, `submit` waits for the far end to accept or refuse the request."""

    def __init__(self, connection: Connection, info: EngineInfo, serving: bool) -> None:
        self._serving = serving
        self._connection = connection
        self._info = info

    @property
    def info(self) -> EngineInfo:
        return self._info

    def submit(self, request: Request) -> Stream:
        stream = RemoteStream(request.model or self._info.default)
        self._connection.submit(request, stream)
        if self._serving and not stream.wait_for_acceptance():
            stream.result()  # Raises the refusal.
        return stream

    def render(self, request: Request) -> Prompt:
        return self._connection.call("render", request)

    def tokenize(self, text: str, model: str | None = None, special_tokens: bool = True) -> list[int]:
        return self._connection.call("tokenize", text, model, special_tokens)

    def detokenize(self, ids: list[int], model: str | None = None) -> str:
        return self._connection.call("detokenize", ids, model)

    def tokenizer_info(self, model: str | None = None) -> dict[str, str | None]:
        return self._connection.call("tokenizer_info", model)

    def load_adapter(self, name: str, path: str) -> list[str]:
        remarks = self._connection.call("load_adapter", name, path)
        self._info = self._connection.call("info")
        return remarks

    def unload_adapter(self, name: str) -> None:
        self._connection.call("unload_adapter", name)
        self._info = self._connection.call("info")

    def stats(self) -> EngineStats:
        """Counted at this end, so that it never waits."""
        running = min(count := self._connection.in_flight, self._info.max_batch)
        return EngineStats(running, count - running)

    def close(self) -> None:
        self._connection.close()
