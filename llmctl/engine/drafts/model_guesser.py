"""Guesses tokens with the runner's draft model, when and for as long as that promises to save time.

Times are in plain steps: a step of the same requests with no drafts takes 1.
"""

import logging
import math
import time
from bisect import bisect
from collections.abc import Mapping
from statistics import fmean

import numpy as np

from llmctl.core import limits
from llmctl.engine.active_request import ActiveRequest
from llmctl.engine.drafts.guesser import DraftHistory, Guess
from llmctl.runners.base import Runner, Score

# The draft model is built once it has been missed in so many steps. Building takes several steps' time, so it waits
# for the engine to be idle, unless the answers go on long enough to win that back.
_STEPS_BEFORE_IDLE_BUILDING = 8
_STEPS_BEFORE_BUILDING = 32
_STEPS_BETWEEN_TRIALS = 64  # A draft model that measured as a loss is tried this often, since that may change.

# A guess is likelier to be right if the draft model was surer of it. These are the edges of the bands of probability.
_PROBABILITY_BANDS = (0.2, 0.35, 0.5, 0.7, 0.9)
_PRIOR_RATES = (0.55, 0.68, 0.8, 0.92, 0.97, 0.99)  # By band.
_PRIOR_MEAN_RATE = 0.85

_PRIOR_STEP_COST = 0.3  # Of the draft model's step for one request.
_PRIOR_REQUEST_COST = 0.05  # Added for each further request, since arithmetic then counts for more than bytes.
_ROUNDS_AHEAD = 3
_TIMING_WEIGHT = 0.15  # Of a new timing in the moving average.

log = logging.getLogger(__name__)


class ModelGuesser:
    """The draft model as a source of guesses, with what it costs on this machine."""

    def __init__(self, runner: Runner, histories: Mapping[str | None, DraftHistory]) -> None:
        self._runner = runner
        self._histories = histories  # By adapter.
        self._is_built = False
        self._is_given_up = False
        self._steps_unused = 0  # Steps in which the draft model could have helped, since it last ran.
        self._step_costs: dict[int, float] = {}  # By the number of requests.
        self._last_timing: tuple[int, float] | None = None  # Its last requests, and the seconds of a step.

    @property
    def waits_to_be_built(self) -> bool:
        """Whether the engine should call `build_slice` when it has no requests."""
        return not (self._is_built or self._is_given_up) and self._steps_unused > _STEPS_BEFORE_IDLE_BUILDING

    def build_slice(self) -> None:
        try:
            self._is_built = self._runner.build_draft_model()
        except Exception:  # Answers need no draft model, and an idle engine must not try again for ever.
            self._give_up()

    def is_due(self, step: list[ActiveRequest], costs: np.ndarray, to_beat: float) -> bool:
        """Returns whether the draft model should guess for this step, and builds it once it has been missed enough.

        `costs` are the step's with 1, 2, 3… drafted tokens. `to_beat` is the speed-up that other guesses promise.
        """
        if self._is_given_up:
            return False
        if self._is_built and self._speed_up(step, costs) > to_beat:
            return True
        if _best_speed_up(_PRIOR_MEAN_RATE, _prior_cost(len(step)), costs, len(step)) <= to_beat:
            return False
        self._steps_unused += 1
        if not self._is_built and self._steps_unused > _STEPS_BEFORE_BUILDING:
            self.build_slice()
        return self._is_built and self._steps_unused > _STEPS_BETWEEN_TRIALS

    def guess(
        self, longest: dict[ActiveRequest, int], costs: np.ndarray
    ) -> tuple[dict[ActiveRequest, list[Guess]], float]:
        """Returns each request's guesses, up to its `longest` number of them, and the time that they took."""
        self._steps_unused = 0
        step = list(longest)
        guesses: dict[ActiveRequest, list[Guess]] = {active: [] for active in step}
        going = [active for active in step if longest[active] > 0]
        speed_up = max(1, self._speed_up(step, costs))
        step_cost = self._step_cost(len(step))
        seconds = []
        try:
            with self._runner.drafting(active.seq.id for active in step) as draft_step:
                while going:
                    started = time.perf_counter()
                    works = [active.draft_work([guess.token for guess in guesses[active]]) for active in going]
                    outcomes = draft_step(works)
                    seconds.append(time.perf_counter() - started)
                    for active, outcome in zip(list(going), outcomes, strict=True):
                        if outcome.error or not outcome.score or active.is_stop(outcome.score.token):
                            going.remove(active)
                            continue
                        guesses[active].append(self._rated(active, outcome.score, guesses[active]))
                        if len(guesses[active]) == longest[active]:
                            going.remove(active)
                    going = self._worth_another_step(going, guesses, costs, step_cost, speed_up)
        except MemoryError:
            self._give_up()
        self._last_timing = (len(step), fmean(seconds)) if seconds else None
        return guesses, step_cost * len(seconds)

    def record_plain_step(self, seconds: float) -> None:
        """Learns what the draft model's last steps cost, from how long the step after would take with no drafts."""
        if self._last_timing and seconds:
            requests, draft_seconds = self._last_timing
            cost = self._step_cost(requests)
            measured = min(draft_seconds / seconds, 2 * cost)  # A stall says little about the next step.
            self._step_costs[requests] = cost + _TIMING_WEIGHT * (measured - cost)
        self._last_timing = None

    def _worth_another_step(
        self,
        going: list[ActiveRequest],
        guesses: dict[ActiveRequest, list[Guess]],
        costs: np.ndarray,
        step_cost: float,
        speed_up: float,
    ) -> list[ActiveRequest]:
        """Returns the requests to guess on for, or none if the time would yield more tokens in a later step."""
        drafted = sum(map(len, guesses.values()))
        if not going or drafted + len(going) > len(costs):
            return []
        tokens_per_time = speed_up * len(guesses)
        # What checking one more token costs. Costs rise unevenly, and one dear token may lead to cheap ones.
        ahead = costs[drafted:][: _ROUNDS_AHEAD * len(going)]
        check_cost = ((ahead - costs[drafted - 1]) / np.arange(1, len(ahead) + 1))[len(going) - 1 :].min()
        gains = {
            active: guesses[active][-1].chance * self._mean_rate(active) - check_cost * tokens_per_time
            for active in going
        }
        gaining = [active for active in going if gains[active] > 0]
        return gaining if sum(gains[active] for active in gaining) > step_cost * tokens_per_time else []

    def _rated(self, active: ActiveRequest, score: Score, earlier: list[Guess]) -> Guess:
        """Returns the draft model's token as the guess after the `earlier` ones."""
        band = bisect(_PROBABILITY_BANDS, math.exp(score.logprob))
        kind = (*_any_guess(active), band)
        rate = self._histories[active.seq.adapter].hit_rate(kind, _PRIOR_RATES[band])
        chance = earlier[-1].chance if earlier else 1
        return Guess(score.token, chance * rate, [(score.token, kind), (score.token, _any_guess(active))])

    def _mean_rate(self, active: ActiveRequest) -> float:
        return self._histories[active.seq.adapter].hit_rate(_any_guess(active), _PRIOR_MEAN_RATE)

    def _step_cost(self, requests: int) -> float:
        return self._step_costs.get(requests) or _prior_cost(requests)

    def _speed_up(self, step: list[ActiveRequest], costs: np.ndarray) -> float:
        return _best_speed_up(fmean(map(self._mean_rate, step)), self._step_cost(len(step)), costs, len(step))

    def _give_up(self) -> None:
        log.debug("The draft model failed, and is left off", exc_info=True)
        self._is_given_up = True


def _any_guess(active: ActiveRequest) -> tuple[str, bool]:
    """Returns the kind of guess that all of the draft model's are. A sampled token is harder to guess."""
    return "draft model", active.is_sampled


def _prior_cost(requests: int) -> float:
    return _PRIOR_STEP_COST + _PRIOR_REQUEST_COST * (requests - 1)


def _best_speed_up(hit_rate: float, step_cost: float, costs: np.ndarray, requests: int) -> float:
    """Returns the speed-up at the best length of draft, if every request gets one of that length."""
    best = 0.0
    tokens = 1.0
    for length, cost in enumerate(costs[requests - 1 :: requests][: limits.DRAFT_LENGTH].tolist(), 1):
        tokens += hit_rate**length
        best = max(best, tokens / (cost + length * step_cost))
    return best
