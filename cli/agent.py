"""The far end of --ssh and --ray: `llmctl --stdio` answers calls on its stdin and stdout, and ends when they do."""

import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NoReturn

from llmctl import __version__
from llmctl.api.machine import MACHINE_CALLS, Machine
from llmctl.cli.failures import explain
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.engine.base import Engine
from llmctl.engine.stream import Stream
from llmctl.remote.channel import GREETING, Channel
from llmctl.remote.forwarding import ENGINE_CALLS
from llmctl.remote.stream import RemoteStream
from llmctl.settings.chain import apply_files
from llmctl.settings.intent import LoadSettings

_NO_NUMBER = 0  # For a message that belongs to no call and no task.


def serve() -> NoReturn:
    """Greets the other end, and answers its calls until stdin ends."""
    source = os.fdopen(os.dup(0), "rb")
    sink = os.fdopen(os.dup(1), "wb")
    # Whatever a library prints or reads must not touch the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    sink.write(b"\n" + GREETING + __version__.encode() + b"\n")
    sink.flush()
    _Agent(source, sink).run()


class _Agent:
    """Answers numbered calls with this machine and one engine. `remote/connection.py` is the other end."""

    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._channel = Channel(source, sink, self._queue_call, self._exit)
        self._reporter = _ChannelReporter(self._channel)
        self._machine = Machine(self._reporter)
        self._engine: Engine | None = None
        self._calls: queue.SimpleQueue[tuple[int, str, list[Any]]] = queue.SimpleQueue()
        self._streams: dict[int, Stream] = {}  # By the number of the call that submitted each.
        self._at_exit = ExitStack()

    def run(self) -> NoReturn:
        """Takes the calls in order. A call that fails sends its error, and the next is still answered."""
        self._channel.start()
        while True:
            number, name, args = self._calls.get()
            try:
                if name == "submit":
                    self._submit(number, *args)
                elif name == "cancel":
                    with suppress(KeyError):  # It has ended meanwhile.
                        self._streams[number].cancel()
                else:
                    self._channel.send("reply", number, self._answer(name, args))
            except Exception as error:
                self._channel.send("error", number, explain(error))

    def _queue_call(self, number: int, name: str, *args: Any) -> None:
        """Queues a call for `run`. This is on the channel's thread, which must stay free to notice the end."""
        self._calls.put((number, name, list(args)))

    def _exit(self, silent: bool) -> NoReturn:
        """Ends the process at once. A normal exit would wait for a load or a download."""
        try:
            self._at_exit.close()
        finally:
            os._exit(0)

    def _answer(self, name: str, args: list[Any]) -> Any:
        """Returns the reply to a call. Only the names here, and those in the two lists, can be called."""
        if name == "open_ray":
            from llmctl.remote.cluster.engine import RayEngine

            settings, serving = args
            self._engine = RayEngine(settings, serving, self._reporter, self._at_exit)
            return self._engine.info
        # This machine's own settings files fill in what the other end left unset.
        args = [apply_files(arg) if isinstance(arg, LoadSettings) else arg for arg in args]
        if name == "open":
            if self._engine:
                self._engine.close()
            self._engine = self._machine.open_engine(*args)
            return self._engine.info
        if name in MACHINE_CALLS:
            return getattr(self._machine, name)(*args)
        if self._engine and name == "info":
            return self._engine.info
        if self._engine and name in ENGINE_CALLS:
            return getattr(self._engine, name)(*args)
        raise LlmctlError(f"The llmctl there cannot answer {name!r}.", "Install the same version on both machines.")

    def _submit(self, number: int, request: Request) -> None:
        assert self._engine
        stream = self._engine.submit(request)
        self._streams[number] = stream
        threading.Thread(target=self._send_events, args=(number, stream), daemon=True).start()

    def _send_events(self, number: int, stream: Stream) -> None:
        """Says that a request was accepted, and then sends its events or its error. A Ray replica accepts later."""
        if not isinstance(stream, RemoteStream) or stream.wait_for_acceptance():
            self._channel.send("accepted", number, stream.model, stream.prompt)
        try:
            for event in stream:
                self._channel.send("event", number, event)
        except LlmctlError as error:
            self._channel.send("error", number, error)
        del self._streams[number]


class _ChannelReporter(Reporter):
    """Sends notes, warnings and progress to the other end, whose own Reporter shows them."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._task_numbers = itertools.count()

    def note(self, text: str) -> None:
        self._channel.send("note", _NO_NUMBER, text)

    def warn(self, text: str) -> None:
        self._channel.send("warn", _NO_NUMBER, text)

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        number = next(self._task_numbers)
        self._channel.send("task", number, label, total, unit)
        try:
            yield lambda amount: self._channel.send("advance", number, amount)
        finally:
            self._channel.send("task_done", number)
