"""The 95% interval of each metric: where it would lie on many more rows like these.

Rows that share a prompt rise and fall together, so every method counts prompts, and not rows.
"""

import math
import statistics
from typing import NamedTuple

from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.noise import Average, Jackknifed, t_95

_Z_95 = statistics.NormalDist().inv_cdf(0.975)
_ROUNDING = 1e-12  # A standard error below this is zero but for rounding.


class Interval(NamedTuple):
    low: float
    high: float


def interval_of(metric: str, average: Average) -> Interval | None:
    """Returns a metric's interval by the method that suits it, or None if a single prompt leaves it unknown."""
    definition = METRICS[metric]
    is_right_or_wrong = set(average.values) <= {0, 1} and not definition.is_cost
    if definition.is_share or is_right_or_wrong or isinstance(average, Jackknifed):
        return _wilson(average.mean, _independent_rows(average))
    if definition.is_bounded:
        return _for_bounded_mean(average)
    if average.prompt_count < 2:
        return None
    mean = average.mean
    margin = t_95(average.prompt_count - 1) * average.standard_error
    if definition.is_cost and mean > 0:
        # A loss is positive, and a few rows hold most of it. On a log scale its interval reaches further upwards.
        factor = math.exp(margin / mean)
        return Interval(mean / factor, mean * factor)
    return Interval(mean - margin, mean + margin)


def interval_text(metric: str, interval: Interval) -> str:
    """Returns an interval in the metric's own format, as in "78.4% to 91.0%"."""
    return f"{METRICS[metric].text(interval.low)} to {METRICS[metric].text(interval.high)}"


def _wilson(share: float, count: float) -> Interval:
    """Returns Wilson's interval for a share of `count` independent rows. It has a width at 0 and at 1 too."""
    pull = _Z_95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(max(0, pull * share * (1 - share)) + pull**2 / 4) / (1 + pull)
    # Rounding must not leave the share outside its interval, or the interval outside 0 to 1.
    return Interval(max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin)))


def _independent_rows(average: Average) -> float:
    """Returns how many independent rows would measure a share as precisely as these rows do.

    This is an effective sample size, as in surveys. If each row has its own prompt, it is the number of rows.
    """
    fewest = average.weighted_prompt_count  # If the rows of a prompt always agreed.
    most = sum(average.weights)  # If they had nothing in common.
    by_spread = _count_by_spread(average)
    if by_spread is None:
        return fewest
    if isinstance(average, Jackknifed):  # A rare label can make an F1 less sure than any share of the rows.
        return min(by_spread, most)
    # Mistakes come in clumps, and a sample that misses the large clumps looks too sure. So the variance allows for
    # one more prompt, with even odds, whose answers all go the rarer way.
    share = average.mean
    unseen_variance = (max(share, 1 - share) / average.prompt_count) ** 2 / 2
    with_unseen = 1 / (1 / by_spread + unseen_variance / (share * (1 - share)))
    return max(fewest, min(with_unseen, most))


def _for_bounded_mean(average: Average) -> Interval:
    """Returns the interval of a mean of scores from 0 to 1. Away from those ends, it is close to Student's."""
    return _wilson(average.mean, _count_by_spread(average) or average.weighted_prompt_count)


def _count_by_spread(average: Average) -> float | None:
    """Returns the number of right or wrong rows whose share would vary as this average does, or None if it does not.

    The number is lowered where few prompts leave the variation itself unsure.
    """
    variance_of_a_row = average.mean * (1 - average.mean)
    if average.prompt_count < 2 or average.standard_error < _ROUNDING or variance_of_a_row <= 0:
        return None
    standard_error = average.standard_error * t_95(average.prompt_count - 1) / _Z_95
    return variance_of_a_row / standard_error**2
