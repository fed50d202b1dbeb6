"""Tokens in which to look up what followed an n-gram. They are searched as they lie, so adding some costs nothing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LONGEST = 12  # The longest n-gram that is matched.
END = -1  # Separates texts.
_VOTERS = 48  # At most this many occurrences of an n-gram vote on the next token.
_VOTES = [2.5**length for length in range(LONGEST + 1)]  # By length: a longer match outvotes a few shorter ones.
_STEPS_BACK = np.arange(LONGEST)


class Match(NamedTuple):
    """The token that a corpus expects after a context, with the evidence for it."""

    token: int
    length: int  # The longest n-gram that the token followed.
    share: float  # The token's share of the votes.
    times: int  # How many of the voting occurrences it followed.


class Corpus:
    """A store of at most `limit` tokens, in which n-grams are looked up. Past the limit, the oldest tokens go."""

    def __init__(self, limit: int, tokens: Sequence[int] = ()) -> None:
        self._limit = limit
        self._tokens = np.full(LONGEST + 1, END, np.int32)
        self._end = LONGEST  # ENDs lie before and after, so that no lookup leaves the array.
        self.extend(tokens)

    def __len__(self) -> int:
        return self._end - LONGEST

    def extend(self, tokens: Sequence[int]) -> None:
        tokens = tokens[-self._limit :]
        if self._end + len(tokens) >= len(self._tokens):
            self._make_room(len(tokens))
        self._tokens[self._end : self._end + len(tokens)] = tokens
        self._end += len(tokens)

    def match(self, context: Sequence[int]) -> Match | None:
        """Returns the token that most often followed the end of `context`, or None if nothing ever did."""
        tokens = self._tokens
        suffix = context[: -LONGEST - 1 : -1]  # Backwards: the last token comes first.
        places = np.flatnonzero(tokens[: self._end] == suffix[0])
        places = places[tokens[places + 1] != END]
        # While there are too many places to vote, keep those that match one more token.
        for back in range(1, len(suffix)):
            if len(places) <= _VOTERS:
                break
            longer = places[tokens[places - back] == suffix[back]]
            if not len(longer):
                break
            places = longer
        places = places[: -_VOTERS - 1 : -1]  # The newest come first, and so win ties.
        if not len(places):
            return None
        agrees = tokens[places[:, None] - _STEPS_BACK[: len(suffix)]] == suffix  # [places, suffix]
        lengths = agrees.cumprod(1).sum(1).tolist()  # Up to the first token that differs.
        return _vote(tokens[places + 1].tolist(), lengths)

    def _make_room(self, more: int) -> None:
        """Moves the tokens to an array with room for `more`. At the limit, it drops extra so as to move seldom."""
        count = len(self)
        if count + more > self._limit:
            count = (self._limit - more) * 3 // 4
        kept = self._tokens[self._end - count : self._end]
        capacity = min(self._limit, 2 * (count + more))
        self._tokens = np.full(LONGEST + capacity + 1, END, np.int32)
        self._end = LONGEST + len(kept)
        self._tokens[LONGEST : self._end] = kept


def _vote(tokens: list[int], lengths: list[int]) -> Match:
    """Returns the best of `tokens`, each of which followed an n-gram of the length at its index in `lengths`."""
    votes: dict[int, float] = defaultdict(float)
    for token, length in zip(tokens, lengths, strict=True):
        votes[token] += _VOTES[length]
    best = max(votes, key=votes.__getitem__)
    best_lengths = [length for token, length in zip(tokens, lengths, strict=True) if token == best]
    return Match(best, max(best_lengths), votes[best] / sum(votes.values()), len(best_lengths))
