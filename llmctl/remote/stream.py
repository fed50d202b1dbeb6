"""The stream of a request that runs elsewhere."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator

from llmctl.core.events import Event, Finish, Generation, Prompt, Usage
from llmctl.engine.stream import POLL_SECONDS, Stream


class RemoteStream(Stream):
    """The events of a request that runs elsewhere.

    It exists before the other side has seen the request, so that a batch does not wait a round trip for each row.
    A refusal therefore arrives in the stream, and `prompt` is filled in by the time that the stream ends.
    """

    def __init__(self, model: str) -> None:
        super().__init__(model, Prompt("", []), self._cancelled)
        self.abort: Callable[[], object] = lambda: None  # Set by the engine: stops the work on the other side.
        self.ended = threading.Event()
        self.watched = False  # Someone reads the events as they come.
        self._has_events = False
        self._is_accepted = False
        self._answered = threading.Event()
        self.when_done(lambda _: self.ended.set())
        self.when_done(lambda _: self._answered.set())

    def accept(self, model: str, prompt: Prompt) -> None:
        self.model, self.prompt, self._is_accepted = model, prompt, True
        self._answered.set()

    def wait_for_acceptance(self) -> bool:
        """False if the stream ended first."""
        _wait(self._answered)
        return self._is_accepted

    def add(self, *events: Event) -> None:
        with self._changed:
            self._has_events |= bool(events)
        self.put(*events)

    @property
    def has_begun(self) -> bool:
        return self._has_events

    def rewind(self) -> bool:
        """Take back the events so far, so that the request can run again. False if they may have been read."""
        with self._changed:
            if self.done or (self.watched and self._has_events):
                return False
            self._items.clear()
            self._has_events = False
            return True

    def result(self) -> Generation:
        _wait(self.ended)
        return super().result()

    def __iter__(self) -> Iterator[Event]:
        with self._changed:
            self.watched = True
        return super().__iter__()

    def __aiter__(self) -> AsyncIterator[Event]:
        with self._changed:
            self.watched = True
        return super().__aiter__()

    def _cancelled(self) -> None:
        self.put(Finish("cancelled", Usage()))
        self.abort()


def _wait(event: threading.Event) -> None:
    while not event.wait(POLL_SECONDS):
        pass
