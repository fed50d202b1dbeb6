"""Chooses each step's drafts: those that promise the most tokens for the time that checking them takes."""

from collections import defaultdict

import numpy as np

from llmctl.core import limits
from llmctl.engine.active_request import ActiveRequest
from llmctl.engine.drafts.corpus import Corpus
from llmctl.engine.drafts.costs import StepCosts
from llmctl.engine.drafts.guesser import DraftHistory, Guess, Guesser
from llmctl.engine.drafts.model_guesser import ModelGuesser
from llmctl.runners.base import Runner

_LEAST_CHANCE = 0.08  # A guess that is less likely than this is never drafted.
_LEAST_GAIN = 1.02  # Chances and costs are estimates, so a smaller expected speed-up may well be a loss.
_RETRIES_PER_STEP = 4  # Of the requests whose last guesses were not worth a draft, about this many guess in a step.


class Drafter:
    """The source of an engine's drafts. It keeps a Guesser for each request, and a DraftHistory for each adapter."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._costs = StepCosts(runner.step_tokens, is_unquantised=runner.is_unquantised)
        self._histories: dict[str | None, DraftHistory] = defaultdict(DraftHistory)  # By adapter.
        self._model = ModelGuesser(runner, self._histories) if runner.has_draft_model else None
        self._guessers: dict[ActiveRequest, Guesser] = {}
        self._steps_to_skip: dict[ActiveRequest, int] = {}

    @property
    def has_idle_work(self) -> bool:
        return bool(self._model and self._model.waits_to_be_built)

    def use_idle_time(self) -> None:
        """Builds a slice of the draft model, if earlier answers would have gained from it."""
        if self._model and self.has_idle_work:
            self._model.build_slice()

    def start(self, active: ActiveRequest) -> None:
        history = self._histories[active.seq.adapter]
        self._guessers[active] = Guesser(history, active.seq.tokens, active.prediction, active.shares_drafts)

    def draft(self, step: list[ActiveRequest], room: int) -> dict[ActiveRequest, list[int]]:
        """Returns drafts for those of a step's decoding requests that gain from one. `room` is the free KV budget."""
        most_tokens = min(room, self._runner.step_tokens - len(step), limits.DRAFT_LENGTH * len(step))
        if most_tokens < 1:
            return {}
        costs = self._costs.relative_costs(len(step), most_tokens)
        cost_per_token = (costs - 1) / np.arange(1, most_tokens + 1)
        # Below this chance, no token makes up for its share of the step.
        least_chance = max(_LEAST_CHANCE, len(step) * cost_per_token[: limits.DRAFT_LENGTH].min())
        guesses = {active: self._guess(active, least_chance) for active in step if self._count_down_skips(active)}
        drafts = _best_drafts(guesses, len(step), costs)
        for active in guesses:
            if active not in drafts:
                self._steps_to_skip[active] = len(step) // _RETRIES_PER_STEP
        if self._model and self._model.is_due(step, costs, to_beat=_speed_up(drafts, guesses, len(step), costs)):
            return self._draft_with_model(self._model, step, guesses, costs)
        return drafts

    def record_step_time(self, sequences: int, tokens: int, seconds: float) -> None:
        """Learns from how long a step took in which every request was decoding."""
        self._costs.observe(sequences, tokens, seconds)
        if self._model:
            drafted = tokens - sequences
            relative_cost = self._costs.relative_costs(sequences, drafted)[-1] if drafted else 1
            self._model.record_plain_step(seconds / relative_cost)

    def set_training_corpus(self, adapter: str | None, corpus: Corpus) -> None:
        self._histories[adapter].training = corpus

    def finish(self, active: ActiveRequest) -> None:
        self._steps_to_skip.pop(active, None)
        if guesser := self._guessers.pop(active, None):
            guesser.finish()

    def forget(self, adapter: str) -> None:
        self._histories.pop(adapter, None)

    def _draft_with_model(
        self,
        model: ModelGuesser,
        step: list[ActiveRequest],
        matched: dict[ActiveRequest, list[Guess]],
        costs: np.ndarray,
    ) -> dict[ActiveRequest, list[int]]:
        """Returns drafts from the draft model's guesses, or for each request from the `matched` ones if better."""
        guesses, spent = model.guess({active: self._longest_draft(active) for active in step}, costs)
        for active in step:
            self._guessers[active].learn_from(guesses[active])
            guesses[active] = max(guesses[active], matched.get(active, []), key=_expected_tokens)
        return _best_drafts(guesses, len(step), (costs + spent) / (1 + spent))

    def _count_down_skips(self, active: ActiveRequest) -> bool:
        """Counts off one of the steps that a request skips, and returns whether it may guess in this one.

        In a large batch, guessing for every request at every step would cost more than it gained.
        """
        self._steps_to_skip[active] = self._steps_to_skip.get(active, 0) - 1
        return self._steps_to_skip[active] < 0

    def _guess(self, active: ActiveRequest, least_chance: float) -> list[Guess]:
        return self._guessers[active].guess(self._longest_draft(active), least_chance, active.forced_tokens())

    def _longest_draft(self, active: ActiveRequest) -> int:
        most = min(limits.DRAFT_LENGTH, active.tokens_left - 1)
        switch = self._runner.long_after
        if switch and not active.seq.is_long:  # Past LongRoPE's switch, the sequence starts again.
            most = min(most, switch - len(active.seq.tokens))
        return most


def _expected_tokens(guesses: list[Guess]) -> float:
    return sum(guess.chance for guess in guesses)


def _speed_up(
    drafts: dict[ActiveRequest, list[int]], guesses: dict[ActiveRequest, list[Guess]], tokens: int, costs: np.ndarray
) -> float:
    """Returns the expected speed-up from drafts of these guesses, in a step of `tokens` before any draft."""
    drafted = [guess for active, draft in drafts.items() for guess in guesses[active][: len(draft)]]
    return (1 + _expected_tokens(drafted) / tokens) / costs[len(drafted) - 1] if drafted else _LEAST_GAIN


def _best_drafts(
    guesses: dict[ActiveRequest, list[Guess]], tokens: int, costs: np.ndarray
) -> dict[ActiveRequest, list[int]]:
    """Returns the drafts that give the most expected tokens for their cost, in a step of `tokens` before any draft.

    A request's guesses fall in chance, so the likeliest guesses of all requests are a prefix of each request's.
    """
    ranked = [(guess, active) for active in guesses for guess in guesses[active]]
    ranked.sort(key=lambda pair: -pair[0].chance)
    expected_tokens = tokens + np.cumsum([guess.chance for guess, _ in ranked[: len(costs)]])
    # gains[n] is the speed-up from drafting the n likeliest guesses. Drafting none is the mark to beat.
    gains = np.append(_LEAST_GAIN, expected_tokens / tokens / costs[: len(expected_tokens)])
    drafts = defaultdict(list)
    for guess, active in ranked[: gains.argmax()]:
        drafts[active].append(guess.token)
    return drafts
