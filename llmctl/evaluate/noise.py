"""Averages over rows, and whether two of them differ by more than the choice of rows would explain."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # Student's t, two-sided, by degrees of freedom.


@dataclass(frozen=True)
class Average:
    """Each row's value and weight: for a loss, the row's mean and its number of tokens."""

    values: Sequence[float]
    weights: Sequence[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Average":
        return cls(values, [1] * len(values))

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values, self.weights)

    def margin(self, other: "Average") -> float:
        """Half of the 95% interval of the difference, for averages over the same rows (a paired t-test)."""
        rows = len(self.values)
        if rows < 2:
            return math.inf
        gaps = [ours - theirs for ours, theirs in zip(self._pulls(), other._pulls(), strict=True)]
        t = _T_95.get(rows - 1, 1.96 + 2.4 / (rows - 1) + 3 / (rows - 1) ** 2)  # Within 0.5% from five on.
        return t * statistics.stdev(gaps) / math.sqrt(rows)

    def within_noise(self, other: "Average") -> bool:
        if {*self.values, *other.values} <= {0, 1} and len({*self.weights}) == 1:
            return _mcnemar(self.values, other.values) >= 0.05
        return abs(self.mean - other.mean) <= self.margin(other)

    def _pulls(self) -> list[float]:
        """How far each row moves the mean."""
        mean, typical = self.mean, statistics.fmean(self.weights)
        return [(value - mean) * weight / typical for value, weight in zip(self.values, self.weights, strict=True)]


@dataclass(frozen=True)
class Jackknifed(Average):
    """A figure that is no mean over rows, such as an F1. `values` holds what it is with each row left out."""

    whole: float

    @property
    def mean(self) -> float:
        return self.whole

    def within_noise(self, other: Average) -> bool:
        return abs(self.mean - other.mean) <= self.margin(other)

    def _pulls(self) -> list[float]:
        centre = statistics.fmean(self.values)
        return [(len(self.values) - 1) * (centre - value) for value in self.values]


def _mcnemar(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The exact two-sided p-value. With right or wrong answers, a t-test would trust a lead of just four rows."""
    leads = [a > b for a, b in zip(ours, theirs, strict=True) if a != b]
    total, ways = 0, 1
    for wins in range(min(sum(leads), len(leads) - sum(leads)) + 1):
        total, ways = total + ways, ways * (len(leads) - wins) // (wins + 1)
    return 2 * total / 2 ** len(leads)
