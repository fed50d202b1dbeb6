"""The machine and the engine at the far end of a peer's pipes."""

import itertools
import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from llmctl.engine.base import Engine, EngineInfo, EngineStats
from llmctl.engine.events import Prompt
from llmctl.engine.request import Request
from llmctl.engine.stream import Stream
from llmctl.errors import EngineGone, LlmctlError
from llmctl.remote.channel import Channel
from llmctl.remote.machine import Json, Machine
from llmctl.remote.peer import Peer
from llmctl.remote.stream import POLL_SECONDS, RemoteStream
from llmctl.report import Reporter
from llmctl.settings import REMOTE_FIELDS, Settings


class PipedMachine(Machine):
    """One connection for all that a command needs, so ssh asks for one password at most."""

    def __init__(self, peer: Peer, reporter: Reporter) -> None:
        super().__init__(reporter)
        self._peer = peer
        self._numbers = itertools.count(1)
        self._waiting: dict[int, RemoteStream | queue.SimpleQueue[Any]] = {}
        self._tasks: dict[int, tuple[ExitStack, Callable[[int], None]]] = {}
        self._gone: EngineGone | None = None
        self._lock = threading.Lock()
        self._channel = Channel(peer.stdout, peer.stdin, self._receive, self._lose)
        self._channel.start()

    def open_engine(self, settings: Settings) -> Engine:
        self.reporter.note(f"Connected to {settings.ssh}.")
        return self.open("open", _for_there(settings))

    def open(self, call: str, *args: Any, serving: bool = False) -> Engine:
        """Closing the engine closes the connection."""
        with ExitStack() as on_error:
            on_error.callback(self.close)
            engine = PipedEngine(self, self.call(call, *args), serving)
            on_error.pop_all()
        return engine

    def adapters(self, folder: str) -> list[Json]:
        return self.call("adapters", folder)

    def checkpoints(self, run: str) -> list[str]:
        return self.call("checkpoints", run)

    def inspect(self, settings: Settings) -> Json:
        return self.call("inspect", _for_there(settings))

    def probe(self, settings: Settings, rows: list[Request]) -> list[Json]:
        return self.call("probe", _for_there(settings), rows)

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
        self._channel.send(number, name, *args)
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


class PipedEngine(Engine):
    """When `serving`, `submit` waits for the far end to accept or refuse the request."""

    def __init__(self, machine: PipedMachine, info: EngineInfo, serving: bool) -> None:
        self._serving = serving
        self._machine = machine
        self._info = info

    @property
    def info(self) -> EngineInfo:
        return self._info

    def submit(self, request: Request) -> Stream:
        stream = RemoteStream(request.model or self._info.default)
        self._machine.submit(request, stream)
        if self._serving and not stream.wait_for_acceptance():
            stream.result()  # Raises the refusal.
        return stream

    def render(self, request: Request) -> Prompt:
        return self._machine.call("render", request)

    def tokenize(self, text: str, model: str | None = None, special_tokens: bool = True) -> list[int]:
        return self._machine.call("tokenize", text, model, special_tokens)

    def detokenize(self, ids: list[int], model: str | None = None) -> str:
        return self._machine.call("detokenize", ids, model)

    def tokenizer_info(self, model: str | None = None) -> dict[str, str | None]:
        return self._machine.call("tokenizer_info", model)

    def load_adapter(self, name: str, path: str) -> None:
        self._machine.call("load_adapter", name, path)
        self._info = self._machine.call("info")

    def unload_adapter(self, name: str) -> None:
        self._machine.call("unload_adapter", name)
        self._info = self._machine.call("info")

    def stats(self) -> EngineStats:
        """Counted at this end, so that it never waits."""
        running = min(count := self._machine.in_flight, self._info.max_batch)
        return EngineStats(running, count - running)

    def close(self) -> None:
        self._machine.close()


def _for_there(settings: Settings) -> Settings:
    return replace(settings, **dict.fromkeys(REMOTE_FIELDS))  # type: ignore[arg-type]
