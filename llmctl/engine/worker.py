"""The engine's thread: the only one that touches the scheduler, the runner and the vision tower."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from llmctl.core.errors import EngineGone
from llmctl.engine.stepper import Stepper

T = TypeVar("T")
_GONE = "The model was unloaded before the request could finish."


class Worker:
    """The thread that runs the steps. Other threads send it functions to run, through an inbox."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed = False
        self._closing = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="llmctl-engine", daemon=True)
        self._thread.start()

    def post(self, message: Callable[[], None]) -> None:
        """Queues a function for the engine's thread to run between two steps. The function must not raise."""
        with self._closing:
            self.check_open()
            self._inbox.put(message)

    def call(self, work: Callable[[], T]) -> T:
        """Runs a function on the engine's thread between two steps, and returns its result or raises its error."""
        done: Future[T] = Future()

        def run() -> None:
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)
            except BaseException as panic:
                done.set_exception(RuntimeError(f"{type(panic).__name__}: {panic}"))

        self.post(run)
        return done.result()

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def check_open(self) -> None:
        if self._closed:
            raise EngineGone(_GONE)

    def _run(self) -> None:
        while self._read_inbox():
            self._stepper.step()
        self._stepper.close(_GONE)

    def _read_inbox(self) -> bool:
        """Runs the queued functions, and waits for more while there is nothing to step. Returns False once closed."""
        while not self._inbox.empty() or not self._stepper.is_busy:
            message = self._inbox.get()
            if message is None:
                return False
            message()
        return True
