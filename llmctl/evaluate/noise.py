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
        return abs(self.mean - other.mean) <= self.margin(other)

    def _pulls(self) -> list[float]:
        """How far each row moves the mean."""
        mean, typical = self.mean, statistics.fmean(self.weights)
        return [(value - mean) * weight / typical for value, weight in zip(self.values, self.weights, strict=True)]
