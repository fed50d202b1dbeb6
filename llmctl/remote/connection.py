"""Makes calls to the llmctl at the far end of a peer's pipes, where `cli/agent.py` answers them."""

import itertools
import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.engine.stream import POLL_SECONDS
from llmctl.remote.channel import Channel
from llmctl.remote.peer import Peer
from llmctl.remote.stream import RemoteStream

_Waiter = RemoteStream | queue.SimpleQueue[Any]  # A request's stream, or the queue for a call's one reply.


class _OpenTask(NamedTuple):
    """A task of the far end's whose progress is being shown here."""

    advance: Callable[[int], None]
    finish: Callable[[], None]


class AgentConnection:
    """Numbered calls and requests to a peer, each matched with its replies. What the peer reports is passed on."""

    def __init__(self, peer: Peer, reporter: Reporter) -> None:
        self.reporter = reporter
        self._peer = peer
        self._numbers = itertools.count(1)
        self._waiting: dict[int, _Waiter] = {}
        self._tasks: dict[int, _OpenTask] = {}
        self._gone: EngineGone | None = None  # Why the connection ended, once it has.
        self._lock = threading.Lock()
        self._channel = Channel(peer.stdout, peer.stdin, self._receive, self._on_channel_end)
        self._channel.start()

    def close(self) -> None:
        self._fail_all(EngineGone("The connection was closed before the request could finish."))
        self._channel.close()
        self._peer.stop()

    @property
    def in_flight(self) -> int:
        """The number of calls and requests that have not ended."""
        return len(self._waiting)

    def call(self, name: str, *args: Any) -> Any:
        """Makes a call at the far end, and waits for it. Returns its reply, or raises its error."""
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._send(replies, name, *args)
        while True:
            try:
                reply = replies.get(timeout=POLL_SECONDS)  # In short waits, since on Windows Ctrl-C cannot end one.
            except queue.Empty:
                continue
            if isinstance(reply, LlmctlError):
                raise reply
            return reply

    def submit(self, request: Request, stream: RemoteStream) -> None:
        """Sends a request, whose events will arrive in `stream`."""
        number = self._send(stream, "submit", request)
        stream.abort = lambda: self._channel.send(number, "cancel")
        stream.when_done(lambda _: self._forget(number))

    def _send(self, waiter: _Waiter, name: str, *args: Any) -> int:
        """Sends a call under a new number, and returns the number. What comes back under it goes to `waiter`."""
        with self._lock:
            if self._gone:
                raise EngineGone(self._gone.message, self._gone.fix)
            number = next(self._numbers)
            self._waiting[number] = waiter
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
        """Hands a message to whoever waits under its number, or else to the reporter."""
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
        """Repeats here what was reported at the far end. `number` is that of a task, and not of a call."""
        if kind == "note":
            self.reporter.note(*args)
        elif kind == "warn":
            self.reporter.warn(*args)
        elif kind == "task" and not self._gone:
            stack = ExitStack()
            advance = stack.enter_context(self.reporter.task(*args))
            self._tasks[number] = _OpenTask(advance, stack.close)
        elif kind == "advance":
            if task := self._tasks.get(number):
                task.advance(*args)
        elif kind == "task_done":
            self._finish_task(number)

    def _finish_task(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.finish()

    def _on_channel_end(self, silent: bool) -> None:
        self._peer.stop(at_once=silent)
        self._fail_all(self._peer.lost_error(silent))

    def _fail_all(self, error: EngineGone) -> None:
        """Ends every waiting call and request with the error, and refuses all later ones."""
        with self._lock:
            self._gone = self._gone or error
            waiters = list(self._waiting.values())
            self._waiting = {}
        for number in list(self._tasks):
            self._finish_task(number)
        for waiter in waiters:
            waiter.put(EngineGone(error.message, error.fix))
