"""Chooses each step's drafts: those that promise the most tokens for the time that checking them takes."""

from collections import defaultdict

import numpy as np

from llmctl.core import limits
from llmctl.engine.active_request import ActiveRequest
from llmctl.engine.drafts.corpus import Corpus
from llmctl.engine.drafts.costs import StepCosts
from llmctl.engine.drafts.guesser import Guess, Guesser, Memory
from llmctl.runners.base import Runner

_LEAST_CHANCE = 0.08
_LEAST_GAIN = 1.02  # Chances and costs are estimates, so a smaller one may well be a loss.
_LOOKS = 4  # In a step, for requests whose last guesses were not worth a draft.


class Drafter:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._costs = StepCosts(runner.step_tokens)
        self._memories: dict[str | None, Memory] = defaultdict(Memory)  # By adapter.
        self._guessers: dict[ActiveRequest, Guesser] = {}
        self._rests: dict[ActiveRequest, int] = {}

    def start(self, active: ActiveRequest) -> None:
        memory = self._memories[active.seq.adapter]
        self._guessers[active] = Guesser(memory, active.seq.tokens, active.prediction, active.shares_drafts)

    def draft(self, step: list[ActiveRequest], room: int) -> dict[ActiveRequest, list[int]]:
        """For a step of answers in progress. `room` is what the KV budget has left."""
        most = min(room, self._runner.step_tokens - len(step), limits.DRAFT_LENGTH * len(step))
        if most < 1:
            return {}
        costs = self._costs.beside(len(step), most)
        # Below this chance, no token makes up for its share of the step.
        least = max(_LEAST_CHANCE, len(step) * ((costs - 1) / np.arange(1, most + 1))[: limits.DRAFT_LENGTH].min())
        guesses = {active: self._guess(active, least) for active in step if self._is_rested(active)}
        drafts = _best(guesses, len(step), costs)
        self._rests |= {active: len(step) // _LOOKS for active in guesses if active not in drafts}
        return drafts

    def observe(self, sequences: int, tokens: int, seconds: float) -> None:
        """How long a step of answers took."""
        self._costs.observe(sequences, tokens, seconds)

    def teach(self, adapter: str | None, training: Corpus) -> None:
        self._memories[adapter].training = training

    def finish(self, active: ActiveRequest) -> None:
        self._rests.pop(active, None)
        if guesser := self._guessers.pop(active, None):
            guesser.finish()

    def forget(self, adapter: str) -> None:
        self._memories.pop(adapter, None)

    def _is_rested(self, active: ActiveRequest) -> bool:
        """In a crowd, looking for every request at every step would cost more than it found."""
        self._rests[active] = self._rests.get(active, 0) - 1
        return self._rests[active] < 0

    def _guess(self, active: ActiveRequest, least_chance: float) -> list[Guess]:
        most = min(limits.DRAFT_LENGTH, active.tokens_left - 1)
        if (switch := self._runner.long_after) and not active.seq.is_long:
            most = min(most, switch - len(active.seq.tokens))
        return self._guessers[active].guess(most, least_chance, active.forced_tokens())


def _best(guesses: dict[ActiveRequest, list[Guess]], tokens: int, costs: np.ndarray) -> dict[ActiveRequest, list[int]]:
    """A request's guesses fall in chance, so the likeliest of all are a prefix of each."""
    ranked = sorted(((guess, active) for active in guesses for guess in guesses[active]), key=lambda x: -x[0].chance)
    expected = tokens + np.cumsum([guess.chance for guess, _ in ranked[: len(costs)]])
    gains = np.append(_LEAST_GAIN, expected / tokens / costs[: len(expected)])
    drafts = defaultdict(list)
    for guess, active in ranked[: gains.argmax()]:
        drafts[active].append(guess.token)
    return drafts
