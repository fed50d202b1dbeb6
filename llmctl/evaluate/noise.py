"""Averages over rows, and whether two of them differ by more than the choice of prompts would explain."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

_T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # Student's t, two-sided, by degrees of freedom.
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Average:
    """A weighted mean that keeps each row's value and weight: for a loss, the row's mean and its number of tokens.

    Rows that share a prompt rise and fall together, so the tests take them as one observation. `prompts` has a key for
    each row's prompt. A row without a key stands alone.
    """

    values: Sequence[float]
    weights: Sequence[float]
    prompts: Sequence[str | None] = field(default=(), kw_only=True)

    @classmethod
    def unweighted(cls, values: Sequence[float], prompts: Sequence[str | None] = ()) -> "Average":
        return cls(values, [1] * len(values), prompts=prompts)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values, self.weights)

    @cached_property
    def prompt_count(self) -> int:
        return len(self._summed_by_prompt(self.weights))

    @property
    def weighted_prompt_count(self) -> float:
        """Returns Kish's effective number of prompts, which is lower where a few prompts have most of the weight."""
        weights = self._summed_by_prompt(self.weights)
        return sum(weights) ** 2 / sum(weight**2 for weight in weights)

    @cached_property
    def standard_error(self) -> float:
        """Returns the standard error of the mean, clustered by prompt. It takes at least two prompts."""
        influences = self._summed_by_prompt(self._influences())
        return statistics.stdev(influences) * math.sqrt(len(influences)) / len(self.values)

    def margin(self, other: "Average") -> float:
        """Returns half of the 95% interval of the difference, for averages over the same rows.

        It is a paired t-test, with the standard error clustered by prompt.
        """
        gaps = self._summed_by_prompt(
            ours - theirs for ours, theirs in zip(self._influences(), other._influences(), strict=True)
        )
        if len(gaps) < 2:
            return math.inf
        return t_95(len(gaps) - 1) * statistics.stdev(gaps) * math.sqrt(len(gaps)) / len(self.values)

    def within_noise(self, other: "Average") -> bool:
        """Returns whether the difference from another average over the same rows may be chance, at 95%."""
        is_right_or_wrong = {*self.values, *other.values} <= {0, 1}
        has_equal_weights = len({*self.weights, *other.weights}) == 1
        if is_right_or_wrong and has_equal_weights:
            leads = (ours - theirs for ours, theirs in zip(self.values, other.values, strict=True))
            return _sign_test(self._summed_by_prompt(leads)) >= _SIGNIFICANCE
        return abs(self.mean - other.mean) <= self.margin(other)

    def _influences(self) -> list[float]:
        """Returns how far each row moves the mean."""
        mean = self.mean
        typical = statistics.fmean(self.weights)
        return [(value - mean) * weight / typical for value, weight in zip(self.values, self.weights, strict=True)]

    def _summed_by_prompt(self, by_row: Iterable[float]) -> list[float]:
        sums: dict[str | int, float] = defaultdict(float)
        for row, value in enumerate(by_row):
            prompt = self.prompts[row] if self.prompts else None
            sums[prompt or row] += value
        return list(sums.values())


@dataclass(frozen=True)
class Jackknifed(Average):
    """A figure that is no mean over rows, such as an F1. `values` holds what it is with each row left out."""

    whole: float

    @property
    def mean(self) -> float:
        return self.whole

    def within_noise(self, other: Average) -> bool:
        return abs(self.mean - other.mean) <= self.margin(other)

    def _influences(self) -> list[float]:
        centre = statistics.fmean(self.values)
        return [(len(self.values) - 1) * (centre - value) for value in self.values]


def t_95(freedom: int) -> float:
    """Returns Student's t for a two-sided 95% interval. From five degrees of freedom on, it is within 0.5%."""
    return _T_95.get(freedom, 1.96 + 2.4 / freedom + 3 / freedom**2)


def _sign_test(leads: Sequence[float]) -> float:
    """Returns the exact two-sided p-value of the leads' signs. With one row to a prompt, it is McNemar's test.

    With right or wrong answers, a t-test would trust a lead of just four rows.
    """
    wins = sum(lead > 0 for lead in leads)
    losses = sum(lead < 0 for lead in leads)
    total = 0
    ways = 1  # The binomial coefficient of wins + losses over count.
    for count in range(min(wins, losses) + 1):
        total += ways
        ways = ways * (wins + losses - count) // (count + 1)
    return 2 * total / 2 ** (wins + losses)
