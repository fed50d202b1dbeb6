"""The far end of --ssh and --ray: `llmctl --stdio` answers calls on its stdin and stdout, and ends when they do."""

import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

from llmctl import __version__
from llmctl.api.machine import Machine
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.engine.base import Engine
from llmctl.engine.stream import Stream
from llmctl.remote import forwarding
from llmctl.remote.channel import GREETING, Channel
from llmctl.remote.stream import RemoteStream
from llmctl.settings.chain import apply_files
from llmctl.settings.intent import LoadSettings

_MACHINE_CALLS = ("adapters", "checkpoints", "line_up", "inspect", "probe", "save")


def serve(explain: Callable[[Exception], LlmctlError]) -> NoReturn:
    """Answer calls until stdin ends. `explain` words an unexpected exception for the user."""
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a library prints or reads must not touch the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    sink.write(b"\n" + GREETING + __version__.encode() + b"\n")
    sink.flush()
    agent = _Agent(explain)
    agent.channel = Channel(source, sink, agent.receive, agent.leave)
    agent.channel.start()
    agent.run()


class _Agent(Reporter):
    channel: Channel

    def __init__(self, explain: Callable[[Exception], LlmctlError]) -> None:
        self._explain = explain
        self._machine = Machine(self)
        self._engine: Engine | None = None
        self._calls: queue.SimpleQueue[tuple[int, str, list[Any]]] = queue.SimpleQueue()
        self._streams: dict[int, Stream] = {}
        self._task_numbers = itertools.count()
        self._at_exit = ExitStack()

    def leave(self, silent: bool) -> NoReturn:
        """Not a normal exit, which would wait for a load or a download."""
        try:
            self._at_exit.close()
        finally:
            os._exit(0)

    def receive(self, number: int, name: str, *args: Any) -> None:
        """The channel's thread only queues: it must stay free to notice the end."""
        self._calls.put((number, name, list(args)))

    def run(self) -> NoReturn:
        while True:
            number, name, args = self._calls.get()
            try:
                if name == "submit":
                    self._submit(number, *args)
                elif name == "cancel":
                    with suppress(KeyError):
                        self._streams[number].cancel()
                else:
                    self.channel.send("reply", number, self._call(name, args))
            except Exception as error:
                self.channel.send("error", number, self._explain(error))

    def _call(self, name: str, args: list[Any]) -> Any:
        if name == "open_ray":
            from llmctl.remote.cluster.engine import RayEngine

            self._engine = RayEngine(args[0], args[1], self, self._at_exit)
            return self._engine.info
        args = [apply_files(arg) if isinstance(arg, LoadSettings) else arg for arg in args]  # This machine's own.
        if name == "open":
            if self._engine:
                self._engine.close()
            self._engine = self._machine.open_engine(*args)
        if name in ("open", "info") and self._engine:
            return self._engine.info
        if name not in (*_MACHINE_CALLS, *forwarding.CALLS):
            raise LlmctlError(f"The llmctl there cannot answer {name!r}.", "Install the same version on both machines.")
        return getattr(self._machine if name in _MACHINE_CALLS else self._engine, name)(*args)

    def _submit(self, number: int, request: Request) -> None:
        assert self._engine
        self._streams[number] = stream = self._engine.submit(request)
        threading.Thread(target=self._forward, args=(number, stream), daemon=True).start()

    def _forward(self, number: int, stream: Stream) -> None:
        if not isinstance(stream, RemoteStream) or stream.wait_for_acceptance():
            self.channel.send("accepted", number, stream.model, stream.prompt)
        try:
            for event in stream:
                self.channel.send("event", number, event)
        except LlmctlError as error:
            self.channel.send("error", number, error)
        del self._streams[number]

    def note(self, text: str) -> None:
        self.channel.send("note", 0, text)

    def warn(self, text: str) -> None:
        self.channel.send("warn", 0, text)

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        number = next(self._task_numbers)
        self.channel.send("task", number, label, total, unit)
        try:
            yield lambda amount: self.channel.send("advance", number, amount)
        finally:
            self.channel.send("task_done", number)
