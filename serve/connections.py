"""Limits connections that hold a socket and do nothing: each gets a time limit, and together they get a cap."""

import asyncio
import json
import sys
import time
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from llmctl.core import limits
from llmctl.core.reporter import throttled
from llmctl.serve.errors import log
from llmctl.wire.openai import error_body

ACCEPTED_AT_ONCE = 16  # asyncio accepts a burst of this many connections before any of them is counted.
_OTHER_FILES = 4 * ACCEPTED_AT_ONCE + 128  # Room for a few such bursts, and for the files of the process itself.

# The states of a connection.
_IDLE = "idle"  # No request is in progress.
_UPLOADING = "uploading"  # A request's body is still arriving.
_UNREAD = "unread"  # The client is not reading what has been sent.
_WORKING = "working"  # The server is answering.

_warn_of_cap = throttled(log.warning)


def connection_limit(max_queue: int) -> int:
    """Returns how many connections the server may hold, and raises the limit on open files to make room for them."""
    wanted = max(limits.CONNECTIONS, 2 * max_queue)
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = wanted + _OTHER_FILES
    if hard != resource.RLIM_INFINITY:
        files = min(files, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    room = max(files - _OTHER_FILES, files // 4)  # However low the limit is, connections get a quarter of it.
    return min(wanted, room)


class TimedConnection(H11Protocol):
    """An HTTP connection with a time limit on each way of making no progress.

    uvicorn itself times only the wait between one reply and the next request's first byte.
    """

    limit: ClassVar[int] = limits.CONNECTIONS
    connections: set[Any]  # All of the server's connections, which uvicorn keeps.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._progress: tuple[str, Any] = (_IDLE, None)
        self._since = time.monotonic()  # When `_progress` last changed.
        if len(self.connections) > self.limit:
            self._make_room()

    def _make_room(self) -> None:
        """Closes the connection that has been idle longest, so that a crowd of idle ones locks nobody out.

        If every other connection is being answered, this new one is refused.
        """
        spare = [other for other in self.connections if other is not self and other.state != _WORKING]
        action = "closing the longest idle" if spare else "refusing new ones"
        _warn_of_cap(f"There are {self.limit} connections, which is the limit: {action}.")
        if spare:
            min(spare, key=lambda other: other._since).drop()
        else:
            self._refuse(503, "The server has too many connections. Try again shortly.", "too_many_connections")

    @property
    def state(self) -> str:
        if self.flow.write_paused or (self.transport.is_closing() and self.transport.get_write_buffer_size()):
            return _UNREAD
        # uvicorn's `cycle` is the current request and its response.
        if self.cycle is None or self.cycle.response_complete:
            return _IDLE
        return _UPLOADING if self.cycle.more_body and not self.cycle.response_started else _WORKING

    def enforce_time_limits(self, now: float) -> None:
        """Closes the connection if it has made no progress for too long. The server calls this about once a second."""
        state = self.state
        # Progress is a change of state, a new request, or a change in how much the client has yet to read.
        progress = (state, self.transport.get_write_buffer_size() if state == _UNREAD else self.cycle)
        if progress != self._progress:
            self._progress = progress
            self._since = now
        elif state == _UPLOADING and now - self._since > limits.UPLOAD_SECONDS:
            self._refuse(408, f"The request did not arrive within {limits.UPLOAD_SECONDS} seconds.", "upload_timeout")
        elif state in (_IDLE, _UNREAD) and now - self._since > limits.IDLE_SECONDS:
            self.drop()

    def shutdown(self) -> None:
        if self.state == _UPLOADING:
            self._refuse(503, "The server is stopping.", "model_unavailable")
        else:
            super().shutdown()

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _refuse(self, status: int, message: str, code: str) -> None:
        """Writes an error straight to the socket, and closes it. The application then finds that its client left."""
        body = json.dumps(error_body(message, status, code=code))
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nretry-after: 2\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status} {code}\r\n{head}\r\n\r\n{body}".encode())
        self.drop()
