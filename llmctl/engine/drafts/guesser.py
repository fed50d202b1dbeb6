"""Guesses how one answer goes on, and how likely each guess is."""

from bisect import bisect
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from llmctl.core import limits
from llmctl.engine.drafts.corpus import END, LONGEST, Corpus, Match

_LENGTHS = (2, 3, 4, 6, LONGEST)  # Where each kind of match begins.
_SHARES = (0.6, 0.9)
_FIRST_GUESSES = (0.2, 0.45, 0.6, 0.7, 0.8, 0.9)  # By kind of length.
_FIRST_TRIES, _REMEMBERED_TRIES = 6, 60
_FORCED = 0.999


class Guess(NamedTuple):
    token: int
    chance: float  # That it and all before it are right.
    offers: list[tuple[int, Hashable]]  # What each source offered here, and by what kind of match.


class Memory:
    """What an adapter has answered, and how often each kind of match has been right for it."""

    def __init__(self) -> None:
        self.answers = Corpus(limits.DRAFT_TOKENS)
        self.training = Corpus(limits.DRAFT_TOKENS)
        self._rates: dict[Hashable, tuple[float, int]] = {}

    def rate(self, kind: Hashable, match: Match) -> float:
        first_guess = _FIRST_GUESSES[bisect(_LENGTHS, match.length)] * match.share
        return self._rates.setdefault(kind, (first_guess, _FIRST_TRIES))[0]

    def learn(self, kind: Hashable, was_right: bool) -> None:
        rate, tries = self._rates[kind]
        self._rates[kind] = rate + (was_right - rate) / (tries + 1), min(tries + 1, _REMEMBERED_TRIES)


class Guesser:
    def __init__(self, memory: Memory, tokens: list[int], prediction: Sequence[int], shares: bool = True) -> None:
        """`tokens` is the sequence's own list, which grows.

        Unless it `shares`, it neither guesses from other answers nor leaves its own for them. Otherwise the speed of
        one answer would show what another one said.
        """
        self._answers = memory.answers if shares else Corpus(limits.DRAFT_TOKENS)
        self._memory, self._tokens, self._prompt_length = memory, tokens, len(tokens)
        self._own, self._seen = Corpus(limits.DRAFT_TOKENS), 0
        self._prediction = Corpus(limits.DRAFT_TOKENS, [*tokens[-LONGEST:], *prediction] if prediction else ())
        self._guesses: list[Guess] = []

    def guess(self, most: int, least_chance: float, forced: Sequence[int]) -> list[Guess]:
        """The next tokens, while they are likely enough. `forced` are those that a grammar leaves no choice in."""
        self._catch_up()
        guesses = self._guesses = [Guess(token, _FORCED, []) for token in forced[:most]]
        context, chance = [*self._tokens[-LONGEST:], *forced], _FORCED
        while len(guesses) < most and chance >= least_chance and (guess := self._next(context, chance)):
            guesses.append(guess)
            context.append(guess.token)
            chance = guess.chance
        return [guess for guess in guesses if guess.chance >= least_chance]

    def finish(self) -> None:
        """Keep the answer for later ones, with the prompt's end, after which it began."""
        if len(self._tokens) > self._prompt_length:
            self._catch_up()
            self._answers.extend([*self._tokens[max(0, self._prompt_length - 4) :], END])

    def _catch_up(self) -> None:
        """Learn from the tokens written since the last guesses, whether or not those were used."""
        written, self._seen = self._tokens[self._seen :], len(self._tokens)
        self._own.extend(written)
        for guess, token in zip(self._guesses, written, strict=False):
            for offered, kind in guess.offers:
                self._memory.learn(kind, offered == token)
            if guess.token != token:
                break
        self._guesses = []

    def _next(self, context: list[int], chance: float) -> Guess | None:
        sources = (self._prediction, self._own, self._answers, self._memory.training)
        matches = {n: match for n, source in enumerate(sources) if len(source) and (match := source.match(context))}
        if not matches:
            return None
        offers = [(match.token, _kind(source, match, matches)) for source, match in matches.items()]
        rates = [self._memory.rate(kind, match) for (_, kind), match in zip(offers, matches.values(), strict=True)]
        return Guess(offers[rates.index(max(rates))][0], chance * max(rates), offers)


def _kind(source: int, match: Match, matches: dict[int, Match]) -> Hashable:
    """Matches of one kind are about as often right."""
    others = [other for n, other in matches.items() if n != source]
    is_backed = any(other.token == match.token for other in others)
    is_outdone = any(other.token != match.token and other.length > match.length for other in others)
    return source, bisect(_LENGTHS, match.length), bisect(_SHARES, match.share), match.times > 2, is_backed - is_outdone
