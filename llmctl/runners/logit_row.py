"""Samples and scores tokens from one position's logits, on the host.

A token's weight is exp((logit - peak) / temperature), so that the likeliest has 1. Top-k, min-p and top-p each keep the
tokens whose logit is above some floor. So all the work on a whole row is to sum the weights above a floor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmctl.core.request import Sampling
from llmctl.runners.base import Score

BLOCK = 256  # A draw picks a block of the vocabulary and then a token in it, which needs few random numbers.

BlockMasses = Callable[[np.ndarray, float, float, float], np.ndarray]


def block_masses(logits: np.ndarray, peak: float, temperature: float, floor: float) -> np.ndarray:
    """Returns the summed weight of each block's tokens whose logit is above the floor."""
    starts = _block_starts(logits)
    if floor == -math.inf:
        return np.add.reduceat(_weights(logits, peak, temperature), starts)
    kept = np.flatnonzero(logits > floor)  # These are usually few.
    return np.bincount(kept // BLOCK, _weights(logits[kept], peak, temperature), minlength=len(starts))


@dataclass(frozen=True, slots=True)
class LogitRow:
    """One position's logits, in fp32. The fast CPU runner gives a kernel in place of numpy's `block_masses`."""

    values: np.ndarray
    block_masses: BlockMasses = block_masses

    @property
    def is_finite(self) -> bool:
        """Whether the largest logit is finite. It is not if any is NaN, or if every token is banned."""
        return math.isfinite(self.values.max())

    def sample(self, sampling: Sampling, random: np.random.Generator) -> int:
        """Draws a token from the nucleus, without sorting.

        A token is in the nucleus if the likelier ones hold less than top_p. One that is not rules out every token as
        unlikely as itself, so a redraw among the rest is still fair, and the rounds are few.
        """
        logits = self.values
        peak = float(logits.max())
        temperature = sampling.temperature or 1

        floor = self._top_k_floor(sampling.top_k)
        masses = self.block_masses(logits, peak, temperature, floor)
        nucleus_mass = math.inf if sampling.top_p in (None, 1) else sampling.top_p * masses.sum()
        if sampling.min_p:
            floor = max(floor, _just_below(peak + temperature * math.log(sampling.min_p)))
            masses = self.block_masses(logits, peak, temperature, floor)

        while True:
            start = BLOCK * _pick_index(masses, random)
            block = logits[start : start + BLOCK]
            weights = _weights(block, peak, temperature) * (block > floor)
            token = start + _pick_index(weights, random)
            floor = float(logits[token])
            if floor == peak or nucleus_mass == math.inf:  # The likeliest token is in every nucleus.
                return token
            masses = self.block_masses(logits, peak, temperature, floor)
            if masses.sum() < nucleus_mass:
                return token

    def score(self, token: int, alternatives: int) -> Score:
        """Returns a token's log-probability, with those of the likeliest tokens."""
        peak = float(self.values.max())
        log_total = math.log(self.block_masses(self.values, peak, 1, -math.inf).sum())

        def logprob(token: int) -> float:
            return float(self.values[token] - np.float32(peak) - np.float32(log_total))

        top = tuple((other, logprob(other)) for other in self._likeliest(alternatives))
        return Score(token, logprob(token), top)

    def _top_k_floor(self, top_k: int | None) -> float:
        if not top_k or top_k >= len(self.values):
            return -math.inf
        return _just_below(self.values[self._likeliest(top_k)[-1]])

    def _likeliest(self, count: int) -> list[int]:
        """Returns the `count` tokens with the largest logits, the likeliest first."""
        if not count:
            return []
        # The best `count` blocks' peaks are that many logits, so none of the largest lies below the lowest of them.
        peaks = np.maximum.reduceat(self.values, _block_starts(self.values))
        lowest = np.sort(peaks)[-count] if count <= len(peaks) else -np.inf
        candidates = np.flatnonzero(self.values >= lowest)
        tokens: list[int] = candidates[np.argsort(-self.values[candidates], kind="stable")[:count]].tolist()
        return tokens


def _weights(logits: np.ndarray, peak: float, temperature: float) -> np.ndarray:
    weights = logits - peak
    weights /= temperature
    return np.exp(weights, out=weights)


def _block_starts(logits: np.ndarray) -> np.ndarray:
    return np.arange(0, len(logits), BLOCK)


def _just_below(logit: float) -> float:
    """Returns the highest floor that keeps a token with this logit."""
    return float(np.nextafter(np.float32(logit), np.float32(-np.inf)))


def _pick_index(weights: np.ndarray, random: np.random.Generator) -> int:
    """Returns an index that is drawn in proportion to the weights, by the Gumbel-max trick.

    Each index has its own noise, so two models with nearly the same weights nearly always draw the same index.
    """
    return int((weights / random.standard_exponential(len(weights))).argmax())
