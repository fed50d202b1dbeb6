"""Guesses how one answer goes on, and how likely each guess is."""

from bisect import bisect
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from llmctl.core import limits
from llmctl.engine.drafts.corpus import END, LONGEST, Corpus, Match

# Matches are sorted into kinds, each with its own hit rate. These are the edges of the bands that tell kinds apart.
_LENGTH_BANDS = (2, 3, 4, 6, LONGEST)
_SHARE_BANDS = (0.6, 0.9)
_PRIOR_RATES = (0.2, 0.45, 0.6, 0.7, 0.8, 0.9)  # The hit rate of an untried kind, by its band of length.
_PRIOR_TRIES = 6  # The prior weighs as much as this many tries.
_REMEMBERED_TRIES = 60  # A hit rate is a moving average over about this many tries.
_FORCED_CHANCE = 0.999  # The chance of a token that a grammar forces.
_PROMPT_TAIL = 4  # An answer is stored after this many of its prompt's last tokens, so that its start can be guessed.


class Guess(NamedTuple):
    token: int
    chance: float  # The chance that this guess and all before it are right.
    offers: list[tuple[int, Hashable]]  # What each source offered here, and its kind of guess.


class DraftHistory:
    """One adapter's past answers and training answers, and how often each kind of guess has been right."""

    def __init__(self) -> None:
        self.answers = Corpus(limits.DRAFT_TOKENS)
        self.training = Corpus(limits.DRAFT_TOKENS)
        self._rates: dict[Hashable, tuple[float, int]] = {}  # By kind of guess: the hit rate, and its tries.

    def hit_rate(self, kind: Hashable, prior: float) -> float:
        """Returns how often guesses of this kind are right. A new kind starts from `prior`."""
        return self._rates.setdefault(kind, (prior, _PRIOR_TRIES))[0]

    def record_try(self, kind: Hashable, was_right: bool) -> None:
        rate, tries = self._rates[kind]
        rate += (was_right - rate) / (tries + 1)
        self._rates[kind] = (rate, min(tries + 1, _REMEMBERED_TRIES))


class Guesser:
    """Guesses one request's next tokens from its prediction, its own text, and its adapter's DraftHistory."""

    def __init__(
        self, history: DraftHistory, tokens: list[int], prediction: Sequence[int], shares: bool = True
    ) -> None:
        """`tokens` is the sequence's own list, which grows.

        Unless it `shares`, it neither guesses from other answers nor leaves its own for them. Otherwise the speed of
        one answer would show what another one said.
        """
        self._answers = history.answers if shares else Corpus(limits.DRAFT_TOKENS)
        self._history = history
        self._tokens = tokens
        self._prompt_length = len(tokens)
        self._own_text = Corpus(limits.DRAFT_TOKENS)
        self._seen = 0  # How many of the tokens are in `_own_text`.
        self._prediction = Corpus(limits.DRAFT_TOKENS, [*tokens[-LONGEST:], *prediction] if prediction else ())
        self._unmarked: list[list[Guess]] = []  # Runs of guesses at what follows the tokens in `_own_text`.

    def guess(self, most: int, least_chance: float, forced: Sequence[int]) -> list[Guess]:
        """Returns up to `most` next tokens, while they are likely enough.

        `forced` are the tokens in which a grammar leaves no choice.
        """
        self._catch_up()
        guesses = [Guess(token, _FORCED_CHANCE, []) for token in forced[:most]]
        self._unmarked.append(guesses)
        context = [*self._tokens[-LONGEST:], *forced]
        chance = _FORCED_CHANCE
        while len(guesses) < most and chance >= least_chance:
            guess = self._next_guess(context, chance)
            if guess is None:
                break
            guesses.append(guess)
            context.append(guess.token)
            chance = guess.chance
        return [guess for guess in guesses if guess.chance >= least_chance]

    def learn_from(self, guesses: list[Guess]) -> None:
        """Has another source's guesses at the next tokens count in the hit rates, once those tokens are written."""
        self._catch_up()
        self._unmarked.append(guesses)

    def finish(self) -> None:
        """Stores the answer, after the end of its prompt, for later requests to guess from."""
        if len(self._tokens) > self._prompt_length:
            self._catch_up()
            self._answers.extend([*self._tokens[max(0, self._prompt_length - _PROMPT_TAIL) :], END])

    def _catch_up(self) -> None:
        """Learns from the tokens written since the last guesses, whether or not those guesses were drafted."""
        written = self._tokens[self._seen :]
        if not written:
            return
        self._seen = len(self._tokens)
        self._own_text.extend(written)
        for guesses in self._unmarked:
            self._mark(guesses, written)
        self._unmarked.clear()

    def _mark(self, guesses: list[Guess], written: list[int]) -> None:
        """Records which offers were right, up to the first wrong guess. Those after it guessed at another text."""
        for guess, token in zip(guesses, written, strict=False):
            for offered, kind in guess.offers:
                self._history.record_try(kind, offered == token)
            if guess.token != token:
                break

    def _next_guess(self, context: list[int], chance: float) -> Guess | None:
        """Returns the token after `context` from the most reliable match. `chance` is that of the guess before."""
        sources = (self._prediction, self._own_text, self._answers, self._history.training)
        matches: dict[int, Match] = {}  # By the index of their source.
        for index, source in enumerate(sources):
            if len(source) and (match := source.match(context)):
                matches[index] = match
        if not matches:
            return None
        offers = [(match.token, _match_kind(source, match, matches)) for source, match in matches.items()]
        priors = map(_prior_rate, matches.values())
        rates = [self._history.hit_rate(kind, prior) for (_, kind), prior in zip(offers, priors, strict=True)]
        best_rate = max(rates)
        token, _ = offers[rates.index(best_rate)]
        return Guess(token, chance * best_rate, offers)


def _prior_rate(match: Match) -> float:
    """Returns how often a match like this one is taken to be right, until its kind has been tried."""
    return _PRIOR_RATES[bisect(_LENGTH_BANDS, match.length)] * match.share


def _match_kind(source: int, match: Match, matches: dict[int, Match]) -> Hashable:
    """Returns a key that is equal for matches which are about as often right."""
    others = [other for n, other in matches.items() if n != source]
    is_backed = any(other.token == match.token for other in others)
    is_outdone = any(other.token != match.token and other.length > match.length for other in others)
    support = is_backed - is_outdone  # 1 if the other sources speak for the match, -1 if against it, else 0.
    is_frequent = match.times > 2
    return source, bisect(_LENGTH_BANDS, match.length), bisect(_SHARE_BANDS, match.share), is_frequent, support
