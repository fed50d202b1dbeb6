"""Finished sequences kept in the runner, so that a chat's next turn or a shared system prompt is not computed again."""

from collections.abc import Iterable

from llmctl.core import limits
from llmctl.engine.sequence import Sequence
from llmctl.runners.base import Runner

MOST_SEQUENCES = 32
SHARE_OF_CAPACITY = 0.25
# When an answer becomes history, the template may drop this many of its prompt's last tokens: an empty thought, say.
TURN_END = 16


class PrefixCache:
    """The finished ("idle") sequences that the runner still holds, from which new sequences can start."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._idle: dict[Sequence, int] = {}  # Each one's footprint. The least recently used comes first.

    @property
    def tokens(self) -> int:
        return sum(self._idle.values())

    def keep(self, seq: Sequence) -> None:
        """Keeps a finished sequence, or frees it if the runner could reuse none of it."""
        if not seq.computed or not self._runner.reusable(seq.id, seq.computed):
            self._runner.free(seq.id)
            return
        self._idle[seq] = size = self._runner.footprint(seq.computed, len(seq.snapshots))
        # The newest stays whatever its length: it is the chat in progress.
        self.shrink(max(size, int(self._runner.capacity * SHARE_OF_CAPACITY)))

    def restore(self, seq: Sequence, running: Iterable[Sequence]) -> None:
        """Starts a sequence from the longest prefix that an idle or a running sequence holds."""
        shared_lengths = {other: self._usable_length(seq, other) for other in (*reversed(self._idle), *running)}
        source = seq
        length = 0
        for other, shared in shared_lengths.items():
            if shared <= length:
                continue
            reusable = self._runner.reusable(other.id, shared)
            if reusable > length:
                source = other
                length = reusable
        seq.snapshots = ()
        if length:
            self._start_from(source, seq, length, shared_lengths[source])
        if self._runner.needs_snapshots:
            # Later prompts are likely to part from this one at these lengths.
            longest_shared = max(shared_lengths.values(), default=0)
            for branch_point in sorted((seq.first_turn_end, longest_shared, seq.prompt_length - TURN_END)):
                self.reserve_prefix(seq, seq.whole_blocks(branch_point))

    def reserve_prefix(self, seq: Sequence, length: int) -> int:
        """Asks a running sequence to keep its first `length` tokens reusable.

        Returns how many it will keep, which is an earlier snapshot's length if a new snapshot is impossible or would
        gain little.
        """
        if not self._runner.needs_snapshots:
            return length
        nearest = max((kept for kept in seq.snapshots if kept <= length), default=0)
        gains_little = length <= nearest + TURN_END
        is_too_late = length <= seq.computed
        if gains_little or is_too_late or len(seq.snapshots) >= limits.SNAPSHOTS:
            return nearest
        seq.snapshots = tuple(sorted((*seq.snapshots, length)))
        return length

    def shrink(self, tokens: int) -> None:
        """Drops the least recently used sequences until the rest hold at most `tokens`."""
        while self._idle and (self.tokens > tokens or len(self._idle) > MOST_SEQUENCES):
            self._drop(next(iter(self._idle)))

    def forget(self, adapter: str) -> None:
        """Drops every sequence of an adapter."""
        for seq in [seq for seq in self._idle if seq.adapter == adapter]:
            self._drop(seq)

    def _usable_length(self, seq: Sequence, other: Sequence) -> int:
        """Returns how many of the tokens that `other` holds `seq` may start from."""
        common = min(seq.common_start(other), other.computed)
        allowed = seq.allowed_from(other, common)
        matches_all_of_other = common == other.computed
        if 0 < allowed < common and matches_all_of_other and self._is_indivisible(other):
            return common  # `other` counts as one block, which only a guess at all of it can match.
        return allowed

    def _is_indivisible(self, seq: Sequence) -> bool:
        """Returns whether `seq` is a finished sequence that the runner can reuse only as a whole."""
        return seq in self._idle and not self._runner.reusable(seq.id, seq.computed - 1)

    def _start_from(self, source: Sequence, seq: Sequence, length: int, shared: int) -> None:
        """Gives `seq` the first `length` tokens of `source`, with which it has `shared` tokens in common."""
        may_differ = TURN_END if self._runner.needs_snapshots else 1  # Tokens at the end of the source's prompt.
        shares_source_prompt = shared >= source.prompt_length - may_differ
        shares_source_blocks = shared >= seq.whole_blocks(source.computed)
        if source in self._idle and (shares_source_prompt or shares_source_blocks):
            # The same conversation goes on, so its cache is taken over and not copied.
            self._runner.truncate(source.id, length)
            del self._idle[source]
            seq.id = source.id
        else:
            self._runner.fork(source.id, seq.id, length)
        seq.computed = length
        inherited = [kept for kept in source.snapshots if kept <= length]
        seq.snapshots = tuple(sorted({*inherited[:1], *inherited[-1:]}))  # Just the first and the last.

    def _drop(self, seq: Sequence) -> None:
        del self._idle[seq]
        self._runner.free(seq.id)
