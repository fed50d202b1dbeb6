"""How the library, which never prints, tells its caller what it is doing."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache


class Reporter:
    """Receives notes, warnings and progress, from any thread. This class drops them; a subclass shows them."""

    def note(self, text: str) -> None:
        """Reports a decision that the user should know of."""

    def warn(self, text: str) -> None:
        """Reports something that may spoil the result."""

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        """Reports a long job. Yields a function that advances it by some units; a `unit` of "B" means bytes."""
        yield lambda amount: None


SILENT = Reporter()


class Unrepeated(Reporter):
    """Passes each text on once, for work that loads several times."""

    def __init__(self, reporter: Reporter) -> None:
        self.note = cache(reporter.note)  # type: ignore[method-assign]
        self.warn = cache(reporter.warn)  # type: ignore[method-assign]
        self.task = reporter.task  # type: ignore[method-assign]


class OnlyProgress(Reporter):
    """Passes on progress and no text, for a load whose plan the user has been told already."""

    def __init__(self, reporter: Reporter) -> None:
        self.task = reporter.task  # type: ignore[method-assign]


class WithoutProgress(Reporter):
    """Passes on text and no progress, for work that takes no time."""

    def __init__(self, reporter: Reporter) -> None:
        self.note = reporter.note  # type: ignore[method-assign]
        self.warn = reporter.warn  # type: ignore[method-assign]


class Recorder(Reporter):
    """Passes everything on, and keeps the latest texts with their severity."""

    def __init__(self, reporter: Reporter, most: int) -> None:
        self._reporter = reporter
        self.task = reporter.task  # type: ignore[method-assign]
        self.said: deque[tuple[str, str]] = deque(maxlen=most)

    def note(self, text: str) -> None:
        self.said.append(("note", text))
        self._reporter.note(text)

    def warn(self, text: str) -> None:
        self.said.append(("warning", text))
        self._reporter.warn(text)


def throttled(say: Callable[[str], None], seconds: float = 30) -> Callable[[str], None]:
    """Returns a function that calls `say` at most once in so many seconds, and drops the texts in between.

    It is for trouble that every request of a batch would report.
    """
    last = -float("inf")

    def say_once(text: str) -> None:
        nonlocal last
        if time.monotonic() - last > seconds:
            last = time.monotonic()
            say(text)

    return say_once
