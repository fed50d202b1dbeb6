"""Finished sequences kept in the runner, so that a chat's next turn or a shared system prompt is not computed again."""

from collections.abc import Iterable

from llmctl.engine.sequence import Sequence
from llmctl.runners.base import Runner

MOST_SEQUENCES = 32
SHARE_OF_CAPACITY = 0.25


class PrefixCache:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._idle: list[Sequence] = []  # Least recently used first.

    @property
    def tokens(self) -> int:
        return sum(seq.computed for seq in self._idle)

    def keep(self, seq: Sequence) -> None:
        if not seq.computed or not self._runner.reusable(seq.id, seq.computed):
            self._runner.free(seq.id)
            return
        self._idle.append(seq)
        # The newest stays whatever its length: it is the chat in progress.
        self.shrink(max(seq.computed, int(self._runner.capacity * SHARE_OF_CAPACITY)))

    def restore(self, seq: Sequence, running: Iterable[Sequence]) -> None:
        """Start a sequence from the longest prefix that an idle or a running one holds."""
        matches = [(self._reusable(source, seq), source) for source in (*reversed(self._idle), *running)]
        length, source = max(matches, key=lambda match: match[0], default=(0, seq))
        if not length:
            return
        is_idle = source in self._idle
        if is_idle and length >= source.prompt_length - 1:
            # The same conversation goes on, so its cache is taken over and not copied.
            self._runner.truncate(source.id, length)
            self._idle.remove(source)
            seq.id = source.id
        else:
            self._runner.fork(source.id, seq.id, length)
        seq.computed = length

    def shrink(self, tokens: int) -> None:
        while self._idle and (self.tokens > tokens or len(self._idle) > MOST_SEQUENCES):
            self._runner.free(self._idle.pop(0).id)

    def forget(self, adapter: str) -> None:
        for seq in [seq for seq in self._idle if seq.adapter == adapter]:
            self._idle.remove(seq)
            self._runner.free(seq.id)

    def _reusable(self, source: Sequence, seq: Sequence) -> int:
        shared = min(seq.shared_with(source), source.computed)
        return shared and self._runner.reusable(source.id, shared)
