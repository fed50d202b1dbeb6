"""Calls to the llmctl at the far end of a peer's pipes."""

import itertools
import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.engine.stream import POLL_SECONDS
from llmctl.remote.channel import Channel
from llmctl.remote.peer import Peer
from llmctl.remote.stream import RemoteStream


class Connection:
    """Numbered calls and requests to a peer, each matched with its replies. What the peer reports is passed on."""

    def __init__(self, peer: Peer, reporter: Reporter) -> None:
        self.reporter = reporter
        self._peer = peer
        self._numbers = itertools.count(1)
        self._waiting: dict[int, RemoteStream | queue.SimpleQueue[Any]] = {}
        self._tasks: dict[int, tuple[ExitStack, Callable[[int], None]]] = {}
        self._gone: EngineGone | None = None
        self._lock = threading.Lock()
        self._channel = Channel(peer.stdout, peer.stdin, self._receive, self._lose)
        self._channel.start()

    def close(self) -> None:
        self._fail_all(EngineGone("The connection was closed before the request could finish."))
        self._channel.close()
        self._peer.stop()

    @property
    def in_flight(self) -> int:
        return len(self._waiting)

    def call(self, name: str, *args: Any) -> Any:
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._send(replies, name, *args)
        while True:
            with suppress(queue.Empty):
                if isinstance(reply := replies.get(timeout=POLL_SECONDS), LlmctlError):
                    raise reply
                return reply

    def submit(self, request: Request, stream: RemoteStream) -> None:
        number = self._send(stream, "submit", request)
        stream.abort = lambda: self._channel.send(number, "cancel")
        stream.when_done(lambda _: self._forget(number))

    def _send(self, waiter: RemoteStream | queue.SimpleQueue[Any], name: str, *args: Any) -> int:
        with self._lock:
            if self._gone:
                raise EngineGone(self._gone.message, self._gone.fix)
            self._waiting[number := next(self._numbers)] = waiter
        try:
            self._channel.send(number, name, *args)
        except LlmctlError:  # An image's file cannot be read.
            self._forget(number)
            raise
        return number

    def _forget(self, number: int) -> None:
        with self._lock:
            self._waiting.pop(number, None)

    def _receive(self, kind: str, number: int, *args: Any) -> None:
        waiter = self._waiting.get(number)
        if kind not in ("accepted", "event", "reply", "error"):
            self._report(kind, number, *args)
        elif isinstance(waiter, queue.SimpleQueue):
            self._forget(number)
            waiter.put(*args)
        elif waiter and kind == "accepted":
            waiter.accept(*args)
        elif waiter:
            waiter.put(*args)

    def _report(self, kind: str, number: int, *args: Any) -> None:
        if kind in ("note", "warn"):
            getattr(self.reporter, kind)(*args)
        elif kind == "task" and not self._gone:
            stack = ExitStack()
            self._tasks[number] = stack, stack.enter_context(self.reporter.task(*args))
        elif kind == "advance" and (task := self._tasks.get(number)):
            task[1](*args)
        elif kind == "task_done" and (task := self._tasks.pop(number, None)):
            task[0].close()

    def _lose(self, silent: bool) -> None:
        self._peer.stop(at_once=silent)
        self._fail_all(self._peer.lost(silent))

    def _fail_all(self, error: EngineGone) -> None:
        with self._lock:
            self._gone = self._gone or error
            waiters, self._waiting = list(self._waiting.values()), {}
        for number in list(self._tasks):
            self._report("task_done", number)
        for waiter in waiters:
            waiter.put(EngineGone(error.message, error.fix))
