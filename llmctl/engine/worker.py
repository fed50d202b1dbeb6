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
    """Runs lanes on a thread of its own, which it tells what to do through an inbox."""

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
        """Have something done between two steps. It must not raise."""
        with self._closing:
            self.check_open()
            self._inbox.put(message)

    def call(self, work: Callable[[], T]) -> T:
        """Have something done between two steps, and wait for the result."""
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
        running = {lane: list(lane.scheduler.running) for lane in list(self._lanes)}
        use = max(sum(len(seq.tokens) for seq in own) / lane.runner.capacity for lane, own in running.items())
        waiting = sum(len(lane.scheduler.waiting) for lane in running)
        return EngineStats(sum(map(len, running.values())), waiting, min(1, use))

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        self._thread.join()

    def check_open(self) -> None:
        if self._closed:
            raise EngineGone(_GONE)

    def _run(self) -> None:
        """Busy lanes get equal time and not equal steps, or a slow one would set the other's pace."""
        spent: dict[Lane, float] = {}
        while self._read_inbox():
            least = min(spent.values(), default=0)
            spent = {lane: spent.get(lane, least) for lane in self._lanes if lane.is_busy}
            lane, started = min(spent, key=spent.__getitem__), time.perf_counter()
            lane.turn()
            spent[lane] += time.perf_counter() - started
        for lane in self._lanes:
            lane.close(_GONE)

    def _read_inbox(self) -> bool:
        """Carry out the messages, waiting for one if there is nothing else to do. False means close."""
        while not self._inbox.empty() or not any(lane.is_busy for lane in self._lanes):
            message = self._inbox.get()
            if message is None:
                return False
            message()
        return True
