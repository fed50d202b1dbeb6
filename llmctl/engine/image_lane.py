"""The lane for requests with images: the text lane if its runner has the vision tower, else one opened on first use."""

import time
from collections.abc import Callable

from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError
from llmctl.engine.lane import Lane
from llmctl.engine.worker import Worker
from llmctl.runners.base import Runner


class ImageLane:
    """One thread at a time may use it."""

    def __init__(self, worker: Worker, text: Lane, open_runner: Callable[[], Runner] | None, on_cpu: bool) -> None:
        self._worker, self._open_runner, self._on_cpu = worker, open_runner, on_cpu
        self._lane = text if text.runner.reads_images else None
        self._failure: LlmctlError | None = None
        self._next_try = 0.0

    def open(self) -> Lane:
        """A failure stands for a while, or each row of a batch would try the whole load again."""
        if self._lane is None and time.monotonic() >= self._next_try:
            self._try_to_open()
        if self._lane is None:
            assert self._failure
            raise GenerationError(self._failure.message, self._failure.fix, code=self._failure.code)
        return self._lane

    def _try_to_open(self) -> None:
        assert self._open_runner
        try:
            # On a card, another thread's work would spoil a graph that is being recorded.
            lane = Lane(self._open_runner() if self._on_cpu else self._worker.call(self._open_runner))
        except EngineGone:
            raise
        except LlmctlError as error:
            self._failure = LlmctlError(error.message, error.fix, code=error.code)  # Its traceback would hold weights.
            self._next_try = time.monotonic() + limits.IMAGE_RETRY_SECONDS
        else:
            self._worker.add_lane(lane)
            self._lane = lane
