"""The runner with its scheduler and its requests. Each step schedules tokens, runs them, and records the outcomes."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError
from llmctl.engine.active_request import ActiveRequest
from llmctl.engine.base import EngineStats
from llmctl.engine.drafts.corpus import Corpus
from llmctl.engine.drafts.drafter import Drafter
from llmctl.engine.image_encoder import ImageEncoder
from llmctl.engine.scheduler import Scheduler
from llmctl.engine.sequence import Sequence
from llmctl.runners.base import Outcome, Runner, RunnerReloaded, Work

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # Python would otherwise print to stderr, where nobody asked for a log.


class Stepper:
    """A runner and the requests that it is answering. Only the engine's thread may call its methods."""

    def __init__(self, runner: Runner, drafts: bool = False, on_reload: Callable[[], None] = lambda: None) -> None:
        """`on_reload` is called after the runner has loaded its model again, which may have lowered its limits."""
        self.runner = runner
        self._on_reload = on_reload
        self._was_reloaded = False
        self.scheduler = Scheduler(runner)
        self._drafter = Drafter(runner) if drafts else None
        self.encoder: ImageEncoder | None = None  # From the first image on, unless the runner has its own tower.
        self._next_slice_at = 0.0  # Until then, steps go before the encoding of images.
        self._requests: dict[Sequence, ActiveRequest] = {}
        self._adapters: set[str] = set()
        self._retired: set[str] = set()  # Adapters to remove once their requests end.

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self._retired or (self._drafter and self._drafter.has_idle_work))

    def add_adapter(self, adapter: Adapter) -> None:
        if adapter.digest not in self._adapters:
            self.runner.add_adapter(adapter.digest, adapter)
        self._adapters.add(adapter.digest)
        self._retired.discard(adapter.digest)

    def retire_adapter(self, key: str) -> None:
        """Marks an adapter for removal once no request uses it. An unknown key is ignored."""
        if key in self._adapters:
            self._retired.add(key)

    def stats(self) -> EngineStats:
        """Counts the requests and the cache's use. Any thread may call it."""
        running = list(self.scheduler.running)  # A copy, since the engine's thread changes the list.
        cache_use = sum(len(seq.tokens) for seq in running) / self.runner.capacity
        return EngineStats(len(running), len(self.scheduler.waiting), min(1, cache_use))

    def set_training_corpus(self, adapter: str | None, corpus: Corpus) -> None:
        """Gives the drafter a model's training answers, unless its adapter was removed while they were read."""
        if self._drafter and (adapter is None or adapter in self._adapters):
            self._drafter.set_training_corpus(adapter, corpus)

    def step(self) -> None:
        """Ends cancelled requests, runs a batch of tokens and a slice of an image, and removes retired adapters.

        It never raises.
        """
        try:
            if self._drafter and not self._requests:
                self._drafter.use_idle_time()
            self._end_cancelled()
            step = self.scheduler.schedule()
            self._run_batch(step)
            self._encode_slice(is_idle=not step)
            self._remove_retired()
        except BaseException as error:  # No request is to blame, and none may be left waiting for ever.
            self._fail(list(self._requests.values()), error)

    def close(self, why: str) -> None:
        """Ends every request with an EngineGone that says `why`, and closes the runner."""
        for active in self._requests.values():
            active.stream.put(EngineGone(why))
        self._requests.clear()
        with self._failing_only():
            self.runner.close()
        with self._failing_only():
            if self.encoder:
                self.encoder.unload()

    def accept(self, active: ActiveRequest) -> None:
        with self._failing_only(active):
            self._requests[active.seq] = active
            self.scheduler.add(active.seq)
            if self._drafter:
                self._drafter.start(active)
            if self._was_reloaded:  # The request may have been checked against the earlier context.
                self._fit_context(active)

    def _end_cancelled(self) -> None:
        for active in [active for active in self._requests.values() if active.stream.cancelled]:
            with self._failing_only(active):
                self._drop(active, intact=True)
                active.finish("cancelled")

    def _encode_slice(self, *, is_idle: bool) -> None:
        """Runs a slice of the vision tower, if a request waits for an image.

        A slice takes as long as many steps. So the steps first get as much time as the last slice took, unless they
        have nothing to run.
        """
        encoding = self.encoder.choose(self.scheduler.running) if self.encoder else None
        if not (self.encoder and encoding):
            return
        started = time.perf_counter()
        if not is_idle and started < self._next_slice_at:
            return
        with self._failing_only(*(self._requests[seq] for seq in encoding.sequences)):
            self.encoder.advance(encoding)
        ended = time.perf_counter()
        self._next_slice_at = ended + (ended - started)

    def _run_batch(self, step: list[tuple[Sequence, int]]) -> None:
        counts = {self._requests[seq]: count for seq, count in step}
        # A step that reads a prompt has no idle arithmetic for drafts to use.
        drafter = self._drafter if counts and all(active.is_decoding for active in counts) else None
        drafts = drafter.draft(list(counts), self.scheduler.room) if drafter else {}
        works: dict[ActiveRequest, Work] = {}
        for active, count in counts.items():
            with self._failing_only(active):
                works[active] = active.work(count, drafts.get(active, []))
        if not works:
            return
        with self._failing_only(*works):
            started = time.perf_counter()
            try:
                outcomes = dict(zip(works, self._run_works(list(works.values())), strict=True))
            except RunnerReloaded:
                self._resume_after_reload()
                return
            for active, outcome in outcomes.items():
                if not outcome.out_of_memory:
                    with self._failing_only(active):
                        self._record(active, works[active], outcome)
            out_of_memory = [active for active, outcome in outcomes.items() if outcome.out_of_memory]
            if out_of_memory and not self.scheduler.on_out_of_memory([active.seq for active in out_of_memory]):
                self._fail(out_of_memory, MemoryError())
            if drafter:
                tokens = sum(len(work.tokens) for work in works.values())
                drafter.record_step_time(len(works), tokens, time.perf_counter() - started)

    def _run_works(self, works: list[Work]) -> list[Outcome]:
        try:
            return self.runner.step(works)
        except MemoryError:
            return [Outcome(out_of_memory=True) for _ in works]

    def _resume_after_reload(self) -> None:
        """Starts every request again. Their images are encoded anew, since the tower may be what overflowed."""
        self._was_reloaded = True
        if self.encoder:
            self.encoder.unload()
        for seq in self._requests:
            seq.features.clear()
        self.scheduler.restart_all()
        self._on_reload()
        for active in list(self._requests.values()):
            with self._failing_only(active):
                self._fit_context(active)

    def _fit_context(self, active: ActiveRequest) -> None:
        active.fit_context(self.runner.context - self.runner.virtual_tokens(active.seq.adapter))

    def _record(self, active: ActiveRequest, work: Work, outcome: Outcome) -> None:
        tokens_in_runner = active.seq.computed + len(work.tokens)
        reason = active.record(work, outcome)
        if active.seq.computed < tokens_in_runner:  # Some of a draft was wrong.
            self.runner.truncate(active.seq.id, active.seq.computed)
        if reason:
            self._drop(active, intact=True)
            active.finish(reason)

    def _remove_retired(self) -> None:
        for key in [key for key in self._retired if all(seq.adapter != key for seq in self._requests)]:
            self._retired.remove(key)
            self._adapters.remove(key)
            self.scheduler.cache.forget(key)
            if self._drafter:
                self._drafter.forget(key)
            if self.encoder:
                self.encoder.remove_adapter(key)
            self.runner.remove_adapter(key)

    def _drop(self, active: ActiveRequest, *, intact: bool) -> None:
        """Forgets a request. If its KV cache is `intact`, the prefix cache may keep it."""
        if self._requests.pop(active.seq, None):
            if self._drafter:
                self._drafter.finish(active)
            self.scheduler.remove(active.seq, intact=intact)

    @contextmanager
    def _failing_only(self, *requests: ActiveRequest) -> Iterator[None]:
        """Makes an exception in the block end these requests and no others.

        It catches BaseException, because a panic in a Rust library is not an Exception.
        """
        try:
            yield
        except BaseException as error:
            self._fail(list(requests), error)

    def _fail(self, requests: list[ActiveRequest], error: BaseException) -> None:
        """Ends the requests with a GenerationError. An unexpected error is logged, and its text is not shown."""
        if isinstance(error, MemoryError):
            fix = "Shorten the prompt or the answer, free some memory, or use --quant nf4 if the base is unquantised."
            if any(active.seq.images for active in requests):
                fix = "Make the images smaller with --max-pixels, or free some memory."
            error = GenerationError("Out of memory, even for this request alone.", fix, code="out_of_memory")
        if not isinstance(error, LlmctlError):
            _log_fault("A request failed inside the engine", error)
            error = GenerationError("The request failed inside the engine.", "Run with --debug to see why.")
        for active in requests:
            try:
                self._drop(active, intact=False)
            except BaseException as second_error:
                _log_fault("Could not free a failed request", second_error)
            # A new error for each: the first one's traceback would keep the step's tensors alive.
            active.stream.put(GenerationError(error.message, error.fix, code=error.code))


def _log_fault(what: str, error: BaseException) -> None:
    log.error("%s: %r", what, error, exc_info=error if log.isEnabledFor(logging.DEBUG) else None)
