"""The engine's thread: the only one that touches the schedulers and the runners."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from llmctl.core.errors import EngineGone
from llmctl.engine.base import EngineStats
from llmctl.engine.lane import Lane

T = TypeVar("T")
_GONE = "The model was unloaded before the request could finish."


class Worker:
    """The thread that steps the lanes. Other threads send it functions to run, through an inbox."""

    def __init__(self, lane: Lane) -> None:
        self._lanes = [lane]
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed = False
        self._closing = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="llmctl-engine", daemon=True)
        self._thread.start()

    def add_lane(self, lane: Lane) -> None:
        self.call(lambda: self._lanes.append(lane))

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

    def retire_adapter(self, key: str) -> None:
        def retire() -> None:
            for lane in self._lanes:
                lane.retire_adapter(key)

        self.post(retire)

    def stats(self) -> EngineStats:
        """Counts the lanes' requests, from any thread. The cache use is that of the fullest lane."""
        running = waiting = 0
        cache_use = 0.0
        for lane in list(self._lanes):
            sequences = list(lane.scheduler.running)  # A copy, since the engine's thread changes the list.
            running += len(sequences)
            waiting += len(lane.scheduler.waiting)
            cache_use = max(cache_use, sum(len(seq.tokens) for seq in sequences) / lane.runner.capacity)
        return EngineStats(running, waiting, min(1, cache_use))

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def check_open(self) -> None:
        if self._closed:
            raise EngineGone(_GONE)

    def _run(self) -> None:
        """Steps the lanes until the worker is closed.

        Busy lanes get equal time and not equal steps, or a slow lane would set the other's pace.
        """
        seconds_used: dict[Lane, float] = {}
        while self._read_inbox():
            least = min(seconds_used.values(), default=0)  # A lane that has just become busy starts from here.
            seconds_used = {lane: seconds_used.get(lane, least) for lane in self._lanes if lane.is_busy}
            lane = min(seconds_used, key=seconds_used.__getitem__)
            started = time.perf_counter()
            lane.step()
            seconds_used[lane] += time.perf_counter() - started
        for lane in self._lanes:
            lane.close(_GONE)

    def _read_inbox(self) -> bool:
        """Runs the queued functions, and waits for more while no lane is busy. Returns False once closed."""
        while not self._inbox.empty() or not any(lane.is_busy for lane in self._lanes):
            message = self._inbox.get()
            if message is None:
                return False
            message()
        return True
