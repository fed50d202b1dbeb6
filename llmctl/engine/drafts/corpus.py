"""Tokens in which to look up what followed an n-gram. They are searched as they lie, so adding some costs nothing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LONGEST = 12  # Of the n-grams.
END = -1  # Between texts.
_VOTERS = 48
_VOTES = [2.5**length for length in range(LONGEST + 1)]  # A longer match outvotes a few shorter ones.
_BACK = np.arange(LONGEST)


class Match(NamedTuple):
    token: int  # What followed.
    length: int  # Of the longest n-gram that it followed.
    share: float  # Of the votes.
    times: int  # How often it followed.


class Corpus:
    def __init__(self, limit: int, tokens: Sequence[int] = ()) -> None:
        """Past `limit` tokens, the oldest go."""
        self._limit = limit
        self._tokens = np.full(LONGEST + 1, END, np.int32)
        self._end = LONGEST  # ENDs lie before and after, so that no look leaves the array.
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
        """What most often followed the end of `context`."""
        tokens, wanted = self._tokens, context[: -LONGEST - 1 : -1]
        places = np.flatnonzero(tokens[: self._end] == wanted[0])
        places = places[tokens[places + 1] != END]
        for back in range(1, len(wanted)):
            if len(places) <= _VOTERS or not len(longer := places[tokens[places - back] == wanted[back]]):
                break
            places = longer
        if not len(places := places[: -_VOTERS - 1 : -1]):  # The newest come first, and so win ties.
            return None
        lengths = (tokens[places[:, None] - _BACK[: len(wanted)]] == wanted).cumprod(1).sum(1).tolist()
        return _vote(tokens[places + 1].tolist(), lengths)

    def _make_room(self, more: int) -> None:
        count = len(self) if len(self) + more <= self._limit else (self._limit - more) * 3 // 4
        kept = self._tokens[self._end - count : self._end]
        self._tokens = np.full(LONGEST + min(self._limit, 2 * (len(kept) + more)) + 1, END, np.int32)
        self._end = LONGEST + len(kept)
        self._tokens[LONGEST : self._end] = kept


def _vote(tokens: list[int], lengths: list[int]) -> Match:
    votes: dict[int, float] = defaultdict(float)
    for token, length in zip(tokens, lengths, strict=True):
        votes[token] += _VOTES[length]
    best = max(votes, key=votes.__getitem__)
    own = [length for token, length in zip(tokens, lengths, strict=True) if token == best]
    return Match(best, max(own), votes[best] / sum(votes.values()), len(own))
