"""Connections that hold a socket and do nothing: each gets a time limit, and together they get a cap."""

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

ACCEPTED_AT_ONCE = 16  # They are counted only afterwards.
_OTHER_FILES = 4 * ACCEPTED_AT_ONCE + 128
_IDLE, _UPLOADING, _UNREAD, _WORKING = "idle", "uploading", "unread", "working"
_warn_of_cap = throttled(log.warning)


def most_connections(max_queue: int) -> int:
    """As many as the limit on open files leaves room for, once that is raised as far as it may be."""
    wanted = max(limits.CONNECTIONS, 2 * max_queue)
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = (sys.maxsize if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < (allowed := min(wanted + _OTHER_FILES, hard)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return min(wanted, max(allowed - _OTHER_FILES, allowed // 4))


class Connection(H11Protocol):
    """uvicorn times only the wait between one reply and the next request's first byte."""

    most: ClassVar[int] = limits.CONNECTIONS
    connections: set[Any]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._doing: tuple[str, Any] = (_IDLE, None)
        self._since = time.monotonic()
        if len(self.connections) > self.most:
            self._make_room()

    def _make_room(self) -> None:
        """The longest idle one gives way, so that a crowd of those locks nobody out."""
        spare = [each for each in self.connections if each is not self and each.state != _WORKING]
        action = "closing the longest idle" if spare else "refusing new ones"
        _warn_of_cap(f"There are {self.most} connections, which is the limit: {action}.")
        if spare:
            min(spare, key=lambda each: each._since).drop()
        else:
            self._refuse(503, "The server has too many connections. Try again shortly.", "too_many_connections")

    @property
    def state(self) -> str:
        if self.flow.write_paused or (self.transport.is_closing() and self.transport.get_write_buffer_size()):
            return _UNREAD
        if self.cycle is None or self.cycle.response_complete:
            return _IDLE
        return _UPLOADING if self.cycle.more_body and not self.cycle.response_started else _WORKING

    def check(self, now: float) -> None:
        """Called about once a second."""
        state = self.state
        doing = (state, self.transport.get_write_buffer_size() if state == _UNREAD else self.cycle)
        if doing != self._doing:
            self._doing, self._since = doing, now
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
        """Past the application, which then finds that its client has left."""
        body = json.dumps(error_body(message, status, code=code))
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nretry-after: 2\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status} {code}\r\n{head}\r\n\r\n{body}".encode())
        self.drop()
