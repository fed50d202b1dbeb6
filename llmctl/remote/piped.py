"""The engine at the far end of a connection."""

from contextlib import ExitStack
from typing import Any

from llmctl.core.request import Request
from llmctl.engine.base import Engine, EngineInfo, EngineStats
from llmctl.engine.stream import Stream
from llmctl.remote.connection import Connection
from llmctl.remote.forwarding import ForwardingEngine
from llmctl.remote.stream import RemoteStream


def open_piped(connection: Connection, call: str, *args: Any, serving: bool = False) -> Engine:
    """Have the far end open an engine. Closing that engine closes the connection."""
    with ExitStack() as on_error:
        on_error.callback(connection.close)
        engine = PipedEngine(connection, connection.call(call, *args), serving)
        on_error.pop_all()
    return engine


class PipedEngine(ForwardingEngine):
    """Sends requests down a connection. When `serving`, `submit` waits for them to be accepted or refused."""

    def __init__(self, connection: Connection, info: EngineInfo, serving: bool) -> None:
        self._serving = serving
        self._connection = connection
        self._info = info

    def submit(self, request: Request) -> Stream:
        stream = RemoteStream(request.model or self._info.default)
        self._connection.submit(request, stream)
        if self._serving and not stream.wait_for_acceptance():
            stream.result()  # Raises the refusal.
        return stream

    def _call(self, name: str, *args: Any) -> Any:
        reply = self._connection.call(name, *args)
        if name.endswith("load_adapter"):
            self._info = self._connection.call("info")
        return reply

    def stats(self) -> EngineStats:
        """Counted at this end, so that it never waits."""
        running = min(count := self._connection.in_flight, self._info.max_batch)
        return EngineStats(running, count - running)

    def close(self) -> None:
        self._connection.close()
