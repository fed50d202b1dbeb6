"""Decides which tokens run in each step: continuous batching, chunked prefill, and the KV budget."""

import logging
import math
from collections import deque

from llmctl.core import limits
from llmctl.engine.prefix_cache import PrefixCache
from llmctl.engine.sequence import Sequence
from llmctl.runners.base import Runner

WORTH_WAITING = 16  # A prompt that shares more tokens than this with an earlier one waits to reuse them.
OLDEST_SHARE = 4  # The oldest prompt gets at least 1 / OLDEST_SHARE of the tokens that a step has for prompts.
ADMISSION_SHARE = 0.95  # Of the KV budget. The rest lets answers grow, or a new sequence would be preempted at once.

log = logging.getLogger(__name__)


class Scheduler:
    """The queues of waiting and running sequences, from which it picks each step's tokens."""

    def __init__(self, runner: Runner) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.cache = PrefixCache(runner)
        self._runner = runner
        self._steps = 0
        # These two limits are lowered for a while after memory runs out.
        self._max_batch = runner.max_batch
        self._step_tokens = runner.step_tokens
        self._finished_since_limit = 0  # Requests that have ended since then.

    @property
    def held_tokens(self) -> int:
        """The part of the KV budget that running sequences hold or are about to hold."""
        return sum(self._footprint(seq) for seq in list(self.running))

    @property
    def room(self) -> int:
        """The part of the KV budget that neither the running sequences nor the prefix cache hold."""
        return self._runner.capacity - self.held_tokens - self.cache.tokens

    def add(self, seq: Sequence) -> None:
        seq.splits_images = self._runner.splits_images
        seq.needs_features = bool(seq.images) and not self._runner.has_tower
        self.waiting.append(seq)

    def remove(self, seq: Sequence, *, intact: bool = True) -> None:
        """Ends a sequence. If its KV cache is `intact`, later prompts may start from it."""
        if seq not in self.running:
            self.waiting.remove(seq)
            return
        self.running.remove(seq)
        if intact:
            self.cache.keep(seq)
        else:
            self._runner.free(seq.id)
        self._finished_since_limit += 1
        is_idle = not self.running and not self.waiting
        if is_idle or not intact or self._finished_since_limit >= limits.REQUESTS_BEFORE_FULL_BATCH:
            self._lift_limits()

    def on_out_of_memory(self, failed: list[Sequence]) -> bool:
        """Restarts sequences that ran out of memory, and gives something up so that they may fit.

        The prefix cache goes first, then half of the batch, then most of a step's tokens. Returns False if nothing is
        left to give up.
        """
        for seq in failed:
            self._restart(seq)
        if self.cache.tokens:
            self.cache.shrink(0)
        elif len(self.running) > 1:
            self._max_batch = len(self.running) // 2
        elif self._step_tokens > limits.LEAST_STEP_TOKENS:
            self._max_batch = 1
            self._step_tokens = max(self._step_tokens // 4, limits.LEAST_STEP_TOKENS)
        else:
            return False
        self._finished_since_limit = 0
        return True

    def restart_all(self) -> None:
        """Has every running sequence computed again, within the limits of a runner that has just been reloaded."""
        self.cache.shrink(0)
        for seq in self.running:
            self._restart(seq)
        self._lift_limits()

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Returns the sequences of the next step, each with the number of its pending tokens to run."""
        self._preempt()
        self._admit()
        self._restart_past_rope_switch()
        self._steps += 1
        ready: list[Sequence] = []
        for seq in self._next_group():
            if seq.computed or self._try_start(seq, ready):
                ready.append(seq)
        step = _divide_step([seq for seq in ready if seq.runnable], self._step_tokens)
        if not self._runner.splits_images:
            step = [(seq, seq.with_whole_image(count)) for seq, count in step]
        for seq, _ in step:
            seq.last_step = self._steps
            if seq.reused is None:
                seq.reused = seq.computed
        self.cache.shrink(self._runner.capacity - self.held_tokens)
        return step

    def _lift_limits(self) -> None:
        """Restores the runner's own limits.

        This happens only when a request has ended, so that a request that cannot fit is not retried for ever.
        """
        self._max_batch = self._runner.max_batch
        self._step_tokens = self._runner.step_tokens
        self._finished_since_limit = 0

    def _restart(self, seq: Sequence) -> None:
        self._runner.free(seq.id)
        seq.computed = 0

    def _footprint(self, seq: Sequence) -> int:
        length = len(seq.tokens) + self._runner.virtual_tokens(seq.adapter)
        return self._runner.footprint(length, len(seq.snapshots))

    def _preempt(self) -> None:
        """Sends the newest sequences back to wait, and be computed again, until the rest fit the batch and the budget.

        A sequence that runs alone may exceed the budget.
        """
        while len(self.running) > 1:
            if len(self.running) <= self._max_batch and self.held_tokens <= self._runner.capacity:
                return
            newest = self.running.pop()
            self.waiting.appendleft(newest)
            self._restart(newest)

    def _admit(self) -> None:
        """Moves waiting sequences into the batch, in order, while they fit."""
        while self.waiting and len(self.running) < self._max_batch:
            room = self._runner.capacity * ADMISSION_SHARE - self.held_tokens
            if self.running and self._footprint(self.waiting[0]) > room:
                return
            self.running.append(self.waiting.popleft())

    def _restart_past_rope_switch(self) -> None:
        """Restarts each sequence that has passed LongRoPE's switch, since all its keys change, from the first on."""
        switch = self._runner.long_after
        if not switch:
            return
        for seq in self.running:
            if not seq.is_long and len(seq.tokens) > switch:
                self._restart(seq)
                seq.is_long = True

    def _next_group(self) -> list[Sequence]:
        """Returns the sequences that can share a step with the sequence that has waited longest for one."""
        if not self.running:
            return []
        longest_waiting = min(self.running, key=lambda seq: seq.last_step)
        group = self._runner.group(longest_waiting.adapter)
        return [seq for seq in self.running if self._runner.group(seq.adapter) == group]

    def _try_start(self, seq: Sequence, ahead: list[Sequence]) -> bool:
        """Starts a sequence from the prefix cache.

        Returns False if it should wait instead, because a sequence `ahead` is about to compute a prefix that it shares.
        """
        for other in ahead:
            if self._reserve_prefix(other, seq.shared_with(other)) > max(other.computed, WORTH_WAITING):
                return False
        try:
            self.cache.restore(seq, self.running)
        except Exception:  # A copy can run out of memory. The prompt can still be computed.
            log.debug("Could not reuse a prefix", exc_info=True)
            self._runner.free(seq.id)
        self._keep_snapshots_if_room(seq, ())
        return True

    def _reserve_prefix(self, seq: Sequence, length: int) -> int:
        """Returns how many of its first `length` tokens `seq` will keep for others; 0 if the budget has no room."""
        earlier_snapshots = seq.snapshots
        reserved = self.cache.reserve_prefix(seq, length)
        return reserved if self._keep_snapshots_if_room(seq, earlier_snapshots) else 0

    def _keep_snapshots_if_room(self, seq: Sequence, fallback: tuple[int, ...]) -> bool:
        """Returns whether the sequence's new snapshots fit the budget. If not, it gets `fallback`."""
        if seq.snapshots != fallback and self.held_tokens > self._runner.capacity:
            seq.snapshots = fallback
            return False
        return True


def _divide_step(ready: list[Sequence], budget: int) -> list[tuple[Sequence, int]]:
    """Divides a step's `budget` of tokens among sequences, and returns each one's count.

    Answers in progress go first, so that they never stall. The oldest prompt then gets its share, and the shortest
    prompts get the rest, so that a short prompt need not wait for a long one.
    """
    decoding = [seq for seq in ready if seq.pending == 1]
    prompts = [seq for seq in ready if seq.pending > 1]
    counts = dict.fromkeys(decoding[:budget], 1)
    budget -= len(counts)
    if prompts and budget:
        oldest = prompts[0]
        counts[oldest] = min(oldest.runnable, math.ceil(budget / OLDEST_SHARE))
        budget -= counts[oldest]
    for seq in sorted(prompts, key=lambda seq: seq.pending):
        given = counts.get(seq, 0)
        more = min(seq.runnable - given, budget)
        counts[seq] = given + more
        budget -= more
    return [(seq, count) for seq, count in counts.items() if count]
