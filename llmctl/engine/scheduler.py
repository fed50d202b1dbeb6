"""Decides which tokens run in each step: continuous batching, chunked prefill, and the KV budget."""

import logging
from collections import deque

from llmctl.core import limits
from llmctl.engine.prefix_cache import PrefixCache
from llmctl.engine.sequence import Sequence
from llmctl.runners.base import Runner

WORTH_WAITING = 16  # A prompt that shares more tokens than this with another waits while that one computes them.
OLDEST_SHARE = 4  # The oldest prompt gets at least one in so many of a step's tokens for prompts.

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, runner: Runner) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.cache = PrefixCache(runner)
        self._runner = runner
        self._steps = 0
        self._max_batch, self._step_tokens = runner.max_batch, runner.step_tokens  # Less, once memory has run out.
        self._finished = 0  # Requests, since then.

    @property
    def held_tokens(self) -> int:
        """Of the KV budget, what running sequences hold or are about to."""
        return sum(self._size(seq) for seq in list(self.running))

    @property
    def room(self) -> int:
        """What neither they nor the prefix cache hold."""
        return self._runner.capacity - self.held_tokens - self.cache.tokens

    def add(self, seq: Sequence) -> None:
        self.waiting.append(seq)

    def remove(self, seq: Sequence, *, intact: bool = True) -> None:
        """End a sequence. If its KV cache is `intact`, later prompts may start from it."""
        if seq not in self.running:
            self.waiting.remove(seq)
            return
        self.running.remove(seq)
        if intact:
            self.cache.keep(seq)
        else:
            self._runner.free(seq.id)
        self._finished += 1
        if self._finished >= limits.RELIEF_REQUESTS or not (intact and (self.running or self.waiting)):
            self._lift_limits()

    def relieve(self, failed: list[Sequence]) -> bool:
        """After these ran out of memory: give something up, so that they can start again. False if nothing is left."""
        for seq in failed:
            self._restart(seq)
        if self.cache.tokens:
            self.cache.shrink(0)
        elif len(self.running) > 1:
            self._max_batch = len(self.running) // 2
        elif self._step_tokens > limits.LEAST_STEP_TOKENS:
            self._max_batch, self._step_tokens = 1, max(self._step_tokens // 4, limits.LEAST_STEP_TOKENS)
        else:
            return False
        self._finished = 0
        return True

    def schedule(self) -> list[tuple[Sequence, int]]:
        """The next step: sequences, and how many of their pending tokens each runs."""
        self._preempt()
        self._admit()
        self._restart_long()
        self._steps += 1
        ready: list[Sequence] = []
        for seq in self._next_group():
            if seq.computed or self._start(seq, ready):
                ready.append(seq)
        step = _share_out(ready, self._step_tokens)
        for seq, _ in step:
            seq.last_step = self._steps
            seq.reused = seq.computed if seq.reused is None else seq.reused
        self.cache.shrink(self._runner.capacity - self.held_tokens)
        return step

    def _lift_limits(self) -> None:
        """Only when a request has ended, so that one that cannot fit is not tried for ever."""
        self._max_batch, self._step_tokens, self._finished = self._runner.max_batch, self._runner.step_tokens, 0

    def _restart(self, seq: Sequence) -> None:
        self._runner.free(seq.id)
        seq.computed = 0

    def _size(self, seq: Sequence) -> int:
        return self._runner.footprint(len(seq.tokens) + self._runner.virtual_tokens(seq.adapter), len(seq.snapshots))

    def _preempt(self) -> None:
        """When answers outgrow the budget, the newest gives way, to be computed again later."""
        while len(self.running) > (1 if self.held_tokens > self._runner.capacity else self._max_batch):
            self.waiting.appendleft(self.running.pop())
            self._restart(self.waiting[0])

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_batch:
            # Leave the others room to grow, or the newcomer would be preempted at once.
            room = self._runner.capacity * 0.95 - self.held_tokens
            if self.running and self._size(self.waiting[0]) > room:
                return
            self.running.append(self.waiting.popleft())

    def _restart_long(self) -> None:
        """Under LongRoPE, a sequence that passes the switch has other keys from its first token on."""
        for seq in self.running if self._runner.long_after else ():
            if not seq.is_long and len(seq.tokens) > (self._runner.long_after or 0):
                self._restart(seq)
                seq.is_long = True

    def _next_group(self) -> list[Sequence]:
        """The sequences that can share a step with the one that has gone longest without."""
        if not self.running:
            return []
        group = self._runner.group(min(self.running, key=lambda seq: seq.last_step).adapter)
        return [seq for seq in self.running if self._runner.group(seq.adapter) == group]

    def _start(self, seq: Sequence, ahead: list[Sequence]) -> bool:
        if any(self._offer(other, seq.shared_with(other)) > max(other.computed, WORTH_WAITING) for other in ahead):
            return False
        try:
            self.cache.restore(seq, self.running)
        except Exception:  # A copy can run out of memory. The prompt can still be computed.
            log.debug("Could not reuse a prefix", exc_info=True)
            self._runner.free(seq.id)
        self._keep_snapshots_if_room(seq, ())
        return True

    def _offer(self, seq: Sequence, length: int) -> int:
        before, offered = seq.snapshots, self.cache.offer(seq, length)
        return offered if self._keep_snapshots_if_room(seq, before) else 0

    def _keep_snapshots_if_room(self, seq: Sequence, otherwise: tuple[int, ...]) -> bool:
        if seq.snapshots != otherwise and self.held_tokens > self._runner.capacity:
            seq.snapshots = otherwise
            return False
        return True


def _share_out(ready: list[Sequence], budget: int) -> list[tuple[Sequence, int]]:
    """The fewest pending tokens go first: so answers never stop, and a short prompt need not wait for a long one."""
    prompts = [seq for seq in ready if seq.pending > 1]
    counts = dict.fromkeys([seq for seq in ready if seq.pending == 1][:budget], 1)
    budget -= len(counts)
    if prompts and budget:
        counts[prompts[0]] = min(prompts[0].pending, -(-budget // OLDEST_SHARE))
        budget -= counts[prompts[0]]
    for seq in sorted(prompts, key=lambda seq: seq.pending):
        more = min(seq.pending - counts.get(seq, 0), budget)
        counts[seq], budget = counts.get(seq, 0) + more, budget - more
    return [(seq, seq.chunk(count)) for seq, count in counts.items() if count]
