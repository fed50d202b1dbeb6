"""Loads the model on a thread, so that the user can type meanwhile."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from llmctl.cli.console import ConsoleReporter, amount, safe
from llmctl.core.reporter import Reporter
from llmctl.engine.base import Engine
from llmctl.settings.intent import LoadSettings


@dataclass(eq=False)
class _Task:
    label: str
    total: int | None
    unit: str
    done: int = 0

    def advance(self, units: int) -> None:
        self.done += units


class Loading(Reporter):
    """A load that runs on a thread. It holds what the loader reports until the main thread can safely print it."""

    def __init__(self, settings: LoadSettings) -> None:
        self.engine: Engine | None = None
        self.failure: BaseException | None = None
        self.done = threading.Event()
        self.held: deque[Callable[[], None]] = deque()  # Each prints one note or warning.
        self._tasks: list[_Task] = []
        self._console = ConsoleReporter()
        threading.Thread(target=self._load, args=[settings], daemon=True).start()

    def _load(self, settings: LoadSettings) -> None:
        try:
            from llmctl.api.open import open_engine

            self.engine = open_engine(settings, self)
        except BaseException as error:
            self.failure = error
        self.done.set()

    def note(self, text: str) -> None:
        self.held.append(partial(self._console.note, text))

    def warn(self, text: str) -> None:
        self.held.append(partial(self._console.warn, text))

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        task = _Task(label, total, unit)
        self._tasks.append(task)
        try:
            yield task.advance
        finally:
            self._tasks.remove(task)

    def print_held(self) -> None:
        while self.held:
            self.held.popleft()()

    def status(self) -> str:
        """Returns one line on what the load is doing."""
        tasks = self._tasks.copy()  # The loading thread may end one meanwhile.
        task = tasks[-1] if tasks else _Task("Loading", None, "")
        if not task.total:
            return safe(f"{task.label}…")
        size = f" of {amount(task.total, task.unit)}" if task.unit else ""
        return safe(f"{task.label}: {task.done / task.total:.0%}{size}.")
