"""The engine at the far end of a connection."""

from contextlib import ExitStack
from typing import Any

from llmctl.core.request import Request, check_request
from llmctl.engine.base import Engine, EngineInfo, EngineStats
from llmctl.engine.stream import Stream
from llmctl.remote.connection import AgentConnection
from llmctl.remote.forwarding import ADAPTER_CALLS, ENGINE_CALLS, forwards
from llmctl.remote.stream import RemoteStream


def open_piped(connection: AgentConnection, call: str, *args: Any, serving: bool = False) -> Engine:
    """Has the far end open an engine by the named call, and returns it. Closing it closes the connection."""
    with ExitStack() as on_error:
        on_error.callback(connection.close)
        engine = PipedEngine(connection, connection.call(call, *args), serving)
        on_error.pop_all()
    return engine


@forwards(ENGINE_CALLS)
class PipedEngine(Engine):
    """Sends requests down a connection. When `serving`, `submit` waits for them to be accepted or refused."""

    def __init__(self, connection: AgentConnection, info: EngineInfo, serving: bool) -> None:
        self._serving = serving
        self._connection = connection
        self._info = info

    def submit(self, request: Request) -> Stream:
        check_request(request)
        stream = RemoteStream(request.model or self._info.default)
        self._connection.submit(request, stream)
        if self._serving and not stream.wait_for_acceptance():
            stream.result()  # Raises the refusal.
        return stream

    def _call(self, name: str, *args: Any) -> Any:
        reply = self._connection.call(name, *args)
        if name in ADAPTER_CALLS:
            self._info = self._connection.call("info")
        return reply

    def stats(self) -> EngineStats:
        """Returns how busy the engine is, as counted at this end, so that it never waits."""
        in_flight = self._connection.in_flight
        running = min(in_flight, self._info.max_batch)
        return EngineStats(running, waiting=in_flight - running)

    def close(self) -> None:
        self._connection.close()
