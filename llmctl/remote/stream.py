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
        super().__init__(model, Prompt("", []), self._cancel_remotely)
        self.abort: Callable[[], object] = lambda: None  # Set by the engine: stops the work on the other side.
        self.ended = threading.Event()
        self.watched = False  # Someone reads the events as they come.
        self._has_events = False
        self._is_accepted = False
        self._accepted_or_ended = threading.Event()
        self.when_done(lambda _: self.ended.set())
        self.when_done(lambda _: self._accepted_or_ended.set())

    def accept(self, model: str, prompt: Prompt) -> None:
        """Records that the other side has accepted the request, with the model and the prompt that it chose."""
        self.model = model
        self.prompt = prompt
        self._is_accepted = True
        self._accepted_or_ended.set()

    def wait_for_acceptance(self) -> bool:
        """Waits for the other side to accept the request. Returns False if the stream ended first."""
        _wait(self._accepted_or_ended)
        return self._is_accepted

    def add(self, *events: Event) -> None:
        """Puts events in the stream, and remembers that the answer has begun."""
        with self._changed:
            self._has_events |= bool(events)
        self.put(*events)

    @property
    def has_begun(self) -> bool:
        return self._has_events

    def rewind(self) -> bool:
        """Drops the events so far, so that the request can run again. Returns False if they may have been read."""
        with self._changed:
            if self.done or (self.watched and self._has_events):
                return False
            self._items.clear()
            self._has_events = False
            return True

    def result(self) -> Generation:
        """Waits for the end before it reads any event, so that the request can be run again until then."""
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

    def _cancel_remotely(self) -> None:
        self.put(Finish("cancelled", Usage()))
        self.abort()


def _wait(event: threading.Event) -> None:
    """Waits for an event in short steps, since on Windows Ctrl-C cannot interrupt a wait."""
    while not event.wait(POLL_SECONDS):
        pass
