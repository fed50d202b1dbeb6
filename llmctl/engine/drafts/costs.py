"""What a step of n tokens costs on this machine, beside a step of one. It is learnt from the steps that run anyway."""

import math

import numpy as np

_FIRST_GUESS = 0.15  # Of a step of one token, for each further token.
_NOISE = 0.1**2  # Variances, of logarithms.
_DOUBT = 0.1**2
_DRIFT = 0.003**2
_OUTLIER = 0.3


class StepCosts:
    """Only neighbouring steps are compared, since the machine's speed and the contexts' lengths drift."""

    def __init__(self, most_tokens: int) -> None:
        sizes = np.arange(1, most_tokens + 1)
        self._rises = np.diff(np.log1p(_FIRST_GUESS * (sizes - 1)))  # Of the logarithm, from 1 token to 2, and so on.
        self._steepest = 1.2 * np.diff(np.log(sizes))
        self._doubts = _DOUBT * (self._rises / self._rises[:1]) ** 2
        self._drifts = self._doubts * _DRIFT / _DOUBT
        self._last = (0, 0, 0.0)

    def beside(self, tokens: int, most_added: int) -> np.ndarray:
        """The cost of a step with 1, 2, 3… more tokens than `tokens`, where a step of `tokens` costs 1."""
        return np.exp(self._rises[tokens - 1 :][:most_added].cumsum())

    def observe(self, sequences: int, tokens: int, seconds: float) -> None:
        """A Kalman filter's update, with the rises taken as independent."""
        (earlier_sequences, earlier, before), self._last = self._last, (sequences, tokens, seconds)
        self._doubts += self._drifts
        if sequences != earlier_sequences or tokens == earlier or not (before and seconds):
            return
        between = slice(min(tokens, earlier) - 1, max(tokens, earlier) - 1)
        seen = math.log(seconds / before) * (1 if tokens > earlier else -1)
        surprise = min(max(seen - self._rises[between].sum(), -_OUTLIER), _OUTLIER)
        gains = self._doubts[between] / (self._doubts[between].sum() + _NOISE)
        self._rises[between] = np.clip(self._rises[between] + gains * surprise, 0, self._steepest[between])
        self._doubts[between] *= 1 - gains
