"""Finished sequences kept in the runner, so that a chat's next turn or a shared system prompt is not computed again."""

from collections.abc import Iterable

from llmctl.core import limits
from llmctl.engine.sequence import Sequence
from llmctl.runners.base import Runner

MOST_SEQUENCES = 32
SHARE_OF_CAPACITY = 0.25
TURN_END = 16  # So many of a prompt's last tokens may be gone when its answer is history: an empty thought, say.


class PrefixCache:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._idle: dict[Sequence, int] = {}  # With their sizes; the least recently used first.

    @property
    def tokens(self) -> int:
        return sum(self._idle.values())

    def keep(self, seq: Sequence) -> None:
        if not seq.computed or not self._runner.reusable(seq.id, seq.computed):
            self._runner.free(seq.id)
            return
        self._idle[seq] = size = self._runner.footprint(seq.computed, len(seq.snapshots))
        # The newest stays whatever its length: it is the chat in progress.
        self.shrink(max(size, int(self._runner.capacity * SHARE_OF_CAPACITY)))

    def restore(self, seq: Sequence, running: Iterable[Sequence]) -> None:
        """Start a sequence from the longest prefix that an idle or a running one holds."""
        shared = {other: self._shared(seq, other) for other in (*reversed(self._idle), *running)}
        length, source = 0, seq
        for other, common in shared.items():
            if common > length and (reusable := self._runner.reusable(other.id, common)) > length:
                length, source = reusable, other
        seq.snapshots = ()
        if length:
            self._take(source, seq, length, shared[source])
        if self._runner.needs_snapshots:
            # Where later prompts are likely to part from this one.
            for wanted in sorted((seq.first_turn, max(shared.values(), default=0), seq.prompt_length - TURN_END)):
                self.offer(seq, seq.whole_blocks(wanted))

    def offer(self, seq: Sequence, length: int) -> int:
        """Have a running sequence keep about `length` tokens for others to start from. Returns how many it will."""
        if not self._runner.needs_snapshots:
            return length
        nearest = max((kept for kept in seq.snapshots if kept <= length), default=0)
        if length <= max(nearest + TURN_END, seq.computed) or len(seq.snapshots) >= limits.SNAPSHOTS:
            return nearest
        seq.snapshots = tuple(sorted((*seq.snapshots, length)))
        return length

    def shrink(self, tokens: int) -> None:
        while self._idle and (self.tokens > tokens or len(self._idle) > MOST_SEQUENCES):
            self._drop(next(iter(self._idle)))

    def forget(self, adapter: str) -> None:
        for seq in [seq for seq in self._idle if seq.adapter == adapter]:
            self._drop(seq)

    def _shared(self, seq: Sequence, other: Sequence) -> int:
        """Returns how many of the tokens that `other` holds `seq` may start from."""
        common = min(seq.common_start(other), other.computed)
        allowed = seq.allowed_from(other, common)
        if 0 < allowed < common == other.computed and self._is_indivisible(other):
            return common  # It is one block, which only a guess at all of it can match.
        return allowed

    def _is_indivisible(self, seq: Sequence) -> bool:
        """Whether the runner can reuse a finished sequence only as a whole."""
        return seq in self._idle and not self._runner.reusable(seq.id, seq.computed - 1)

    def _take(self, source: Sequence, seq: Sequence, length: int, shared: int) -> None:
        changed = TURN_END if self._runner.needs_snapshots else 1
        has_its_prompt = shared >= source.prompt_length - changed
        has_all_its_blocks = shared >= seq.whole_blocks(source.computed)
        if source in self._idle and (has_its_prompt or has_all_its_blocks):
            # The same conversation goes on, so its cache is taken over and not copied.
            self._runner.truncate(source.id, length)
            del self._idle[source]
            seq.id = source.id
        else:
            self._runner.fork(source.id, seq.id, length)
        seq.computed = length
        inherited = [kept for kept in source.snapshots if kept <= length]
        seq.snapshots = tuple(sorted({*inherited[:1], *inherited[-1:]}))

    def _drop(self, seq: Sequence) -> None:
        del self._idle[seq]
        self._runner.free(seq.id)
