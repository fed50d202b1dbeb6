"""One request's events, passed from the thread that makes them to a thread or a coroutine that reads them."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

from llmctl.core.errors import LlmctlError
from llmctl.core.events import Event, Finish, Generation, Prompt

POLL_SECONDS = 0.2  # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.


class Stream:
    """A request's events. Read them once, with `for`, `async for` or `result()`. Leaving a `with` block cancels it."""

    def __init__(self, model: str, prompt: Prompt, on_cancel: Callable[[], None] = lambda: None) -> None:
        self.model = model
        self.prompt = prompt
        self.cancelled = False
        self.done = False  # The last event has been put, though perhaps not read.
        self.stale = False  # The model is no longer the one that the engine's `info` describes.
        self._on_cancel = on_cancel
        self._items: deque[Event | LlmctlError] = deque()
        self._changed = threading.Condition()
        self._wake: Callable[[], None] = lambda: None
        self._on_done: list[Callable[[Stream], None]] = []

    def cancel(self) -> None:
        """Asks for an early end. The stream still closes with a Finish."""
        if not self.done and not self.cancelled:
            self.cancelled = True
            self._on_cancel()

    def result(self) -> Generation:
        """Waits for the whole answer, and returns it."""
        return Generation.gather(self.model, self.prompt.text, self)

    def when_done(self, callback: Callable[["Stream"], None]) -> None:
        """Calls `callback` once the last event is in: on the engine's thread, or at once if it already is."""
        with self._changed:
            if not self.done:
                self._on_done.append(callback)
                return
        callback(self)

    def put(self, *items: Event | LlmctlError) -> None:
        """Adds an engine's events. A Finish or an error comes last; anything put after it is dropped."""
        with self._changed:
            if self.done or not items:
                return
            self._items.extend(items)
            ended = isinstance(items[-1], Finish | LlmctlError)
            self.done = ended
            self._changed.notify_all()
        self._wake()
        while ended and self._on_done:
            self._on_done.pop(0)(self)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Event]:
        while not self._is_drained():
            with self._changed:
                self._changed.wait_for(lambda: self._items, POLL_SECONDS)
            yield from self._take_ready()

    async def __aiter__(self) -> AsyncIterator[Event]:
        import asyncio  # Slow to import, and only the server needs it.

        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is reading.
                loop.call_soon_threadsafe(arrived.set)

        self._wake = wake
        while not self._is_drained():
            arrived.clear()
            if not self._items:
                await arrived.wait()
            for event in self._take_ready():
                yield event

    def _is_drained(self) -> bool:
        return self.done and not self._items

    def _take_ready(self) -> Iterator[Event]:
        """Yields the events that have arrived, and raises an error that has."""
        while self._items:
            item = self._items.popleft()
            if isinstance(item, LlmctlError):
                raise item
            yield item
