"""Keeps an engine's batch full from a series of jobs, and hands their results back in order."""

import queue
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, RequestError
from llmctl.core.events import Generation
from llmctl.core.request import Request
from llmctl.engine.base import Engine
from llmctl.engine.stream import POLL_SECONDS, Stream

T = TypeVar("T")

# A job yields requests one after another and returns its result. Each `yield` gives the Generation, or raises
# the RequestError or GenerationError of that request.
Job = Generator[Request, Generation, T]


def in_order(engine: Engine, jobs: Iterable[Job[T]]) -> Generator[T, None, None]:
    """Runs the jobs, and yields their results in the jobs' order.

    Later jobs go on while an early one is slow, up to a limit that keeps memory flat. EngineGone is no fault of a job,
    so it is raised here, after the results that are next in line.
    """
    window = _Window[T](engine)
    slots = max(1, engine.info.max_batch)
    waiting = iter(jobs)
    started = 0
    yielded = 0
    try:
        while True:
            # Twice the batch is submitted, so that a freed slot is refilled without waiting for this thread.
            has_room = len(window.running) < 2 * slots and started - yielded < limits.ROWS_AHEAD * slots
            if window.gone is None and has_room and (job := next(waiting, None)):
                window.advance(started, job, None)
                started += 1
                window.collect(wait=False)
            elif window.gone is None and window.running:
                window.collect(wait=True)
            else:
                break
            while yielded in window.results:
                yield window.results.pop(yielded)
                yielded += 1
        if window.gone:
            raise window.gone
    finally:
        for stream in window.running:
            stream.cancel()


class _Window(Generic[T]):
    """The jobs that have a request in flight, and the results that wait for their turn, by each job's index."""

    def __init__(self, engine: Engine) -> None:
        self.running: dict[Stream, tuple[int, Job[T]]] = {}
        self.results: dict[int, T] = {}
        self.gone: EngineGone | None = None
        self._engine = engine
        self._ended: queue.SimpleQueue[Stream] = queue.SimpleQueue()

    def advance(self, index: int, job: Job[T], reply: Generation | Exception | None) -> None:
        """Gives a job the reply to its last request, and runs it until it has another in flight, or a result."""
        while True:
            try:
                request = job.throw(reply) if isinstance(reply, Exception) else job.send(reply)  # type: ignore[arg-type]
            except StopIteration as end:
                self.results[index] = end.value
                return
            try:
                stream = self._engine.submit(request)
            except EngineGone as error:
                self.gone = error
                return
            except (RequestError, GenerationError) as error:
                reply = error
            else:
                self.running[stream] = index, job
                stream.when_done(self._ended.put)
                return

    def collect(self, wait: bool) -> None:
        """Passes every finished answer to its job. With `wait`, it first waits briefly for one."""
        with suppress(queue.Empty):
            if wait:
                self._deliver(self._ended.get(timeout=POLL_SECONDS))
            for _ in range(self._ended.qsize()):
                self._deliver(self._ended.get_nowait())

    def _deliver(self, stream: Stream) -> None:
        index, job = self.running.pop(stream)
        reply: Generation | Exception
        try:
            reply = stream.result()
            if stream.stale:
                fix = "To resume, put the earlier one back; or start again."
                raise EngineGone(f"The server's model {stream.model!r} was replaced during the run.", fix)
            if reply.finish.reason == "cancelled":
                raise EngineGone("The engine cancelled a request.")
        except EngineGone as error:
            self.gone = error
            return
        except (RequestError, GenerationError) as error:
            reply = error
        self.advance(index, job, reply)
