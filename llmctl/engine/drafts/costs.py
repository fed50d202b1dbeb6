"""Estimates how a step's time grows with its tokens on this machine, from the steps that run anyway."""

import math

import numpy as np

_PRIOR_TOKEN_COST = 0.15  # Until steps are timed, each further token is taken to add this share of a one-token step.
_UNQUANTISED_SHARE = 0.4  # Of that cost. A step with unquantised weights spends more of its time on reading them.
# The filter's variances. All are of logarithms of times.
_TIMING_VARIANCE = 0.1**2  # Of one comparison of two steps.
_PRIOR_VARIANCE = 0.1**2  # Of the first rise, before any step is timed.
_DRIFT_VARIANCE = 0.003**2  # Added at each step, so that the estimates never stop following the machine.
_LARGEST_ERROR = 0.3  # A timing that is further than this from the estimate counts as this far.
_STEEPEST_POWER = 1.2  # A step's time grows no faster than its tokens to this power.


class StepCosts:
    """The relative cost of steps of each size, as estimated by a Kalman filter.

    Its state is the "rises": rise i is how much the logarithm of a step's time grows from i + 1 tokens to i + 2. Only
    consecutive steps are compared, since the machine's speed and the contexts' lengths drift.
    """

    def __init__(self, most_tokens: int, *, is_unquantised: bool = False) -> None:
        sizes = np.arange(1, most_tokens + 1)
        token_cost = _PRIOR_TOKEN_COST * (_UNQUANTISED_SHARE if is_unquantised else 1)
        self._rises = np.diff(np.log1p(token_cost * (sizes - 1)))
        self._steepest_rises = _STEEPEST_POWER * np.diff(np.log(sizes))
        self._variances = _PRIOR_VARIANCE * (self._rises / self._rises[:1]) ** 2
        self._drifts = self._variances * _DRIFT_VARIANCE / _PRIOR_VARIANCE
        self._last_step = (0, 0, 0.0)  # Its sequences, tokens and seconds.

    def relative_costs(self, tokens: int, most_added: int) -> np.ndarray:
        """Returns the cost of a step with 1, 2, 3… more tokens than `tokens`, where a step of `tokens` costs 1."""
        return np.exp(self._rises[tokens - 1 :][:most_added].cumsum())

    def observe(self, sequences: int, tokens: int, seconds: float) -> None:
        """Updates the rises between this step's size and the last one's, taking them as independent."""
        last_sequences, last_tokens, last_seconds = self._last_step
        self._last_step = (sequences, tokens, seconds)
        self._variances += self._drifts
        is_comparable = sequences == last_sequences and tokens != last_tokens
        if not is_comparable or not last_seconds or not seconds:
            return
        between = slice(min(tokens, last_tokens) - 1, max(tokens, last_tokens) - 1)
        measured_rise = math.log(seconds / last_seconds) * (1 if tokens > last_tokens else -1)
        error = measured_rise - self._rises[between].sum()
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        gains = self._variances[between] / (self._variances[between].sum() + _TIMING_VARIANCE)
        self._rises[between] = np.clip(self._rises[between] + gains * error, 0, self._steepest_rises[between])
        self._variances[between] *= 1 - gains
