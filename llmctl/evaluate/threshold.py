"""Chooses the lowest confidence above which answers reach a target accuracy, on new rows too.

The lowest threshold that happens to reach the target on these rows would miss it on new ones about half the time.
So thresholds are tested in a fixed order, from the strictest down, each by an exact binomial test, and a run of tests
ends at its first failure. One confident mistake would end a single run, so there are several, each starting at twice
as many rows as the last. They share the 5% risk, and a run that reaches the next one's start hands its share on.

Only the order of the confidences matters here, and not how they were made.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from itertools import groupby

RISK = 0.05  # How often a threshold may fall short of its target on new rows.
_FLOAT_DIGITS = 17
_NEGLIGIBLE = 1e-12
_LEAST_ROWS_TO_PROJECT = 10  # The accuracy of fewer kept rows says too little about a larger file.
_MOST_ROWS_NEEDED = 1_000_000
_GROWTH = 1.1  # From one size of file that is tried to the next.


@dataclass(frozen=True)
class RatedAnswer:
    """An answer's confidence, and whether the answer was right."""

    confidence: float
    is_right: bool


@dataclass(frozen=True)
class Cut:
    """The answers that one threshold keeps, which are those with at least its confidence."""

    confidence: float
    rows: int
    wrong: int
    total: int  # All the rows, kept or not.

    @property
    def kept(self) -> float:
        return self.rows / self.total

    @property
    def accuracy(self) -> float:
        return (self.rows - self.wrong) / self.rows


def cuts_of(answers: Sequence[RatedAnswer]) -> list[Cut]:
    """Returns a cut for each different confidence, the strictest first."""
    surest_first = sorted(answers, key=lambda answer: -answer.confidence)
    cuts = []
    rows = 0
    wrong = 0
    for confidence, equals in groupby(surest_first, key=lambda answer: answer.confidence):
        for answer in equals:
            rows += 1
            wrong += not answer.is_right
        cuts.append(Cut(confidence, rows, wrong, len(answers)))
    return cuts


def proven_cuts(cuts: Sequence[Cut], target: float) -> list[Cut]:
    """Returns the cuts whose accuracy is shown to be at least `target`. The answers must be independent."""
    starts = _run_starts(cuts[-1].total, target) if cuts else []
    risk_of_a_run = RISK / max(len(starts), 1)
    risk = 0.0  # What the run in progress may spend. It is 0 between runs.
    proven = []
    for cut in cuts:
        while starts and starts[0] <= cut.rows:
            starts.pop(0)
            risk += risk_of_a_run
        if target**cut.rows > risk:  # So few rows would fail even if all were right, so they are not tested.
            continue
        if risk and _p_value(cut.rows, cut.wrong, target) <= risk:
            proven.append(cut)
        else:
            risk = 0.0
    return proven


def least_rows(target: float) -> int:
    """Returns the fewest kept rows that can prove a target, which they do only if all are right."""
    return math.ceil(math.log(RISK) / math.log(target))


def rows_needed(cuts: Sequence[Cut], target: float) -> int | None:
    """Returns about how many rows like these would prove a target, or None if more rows are unlikely to help."""
    # Of the cuts with the same number of mistakes, the largest is the best.
    largest_by_mistakes = {cut.wrong: cut for cut in cuts}
    promising = [
        cut
        for cut in largest_by_mistakes.values()
        if cut.accuracy > target and cut.rows >= min(_LEAST_ROWS_TO_PROJECT, cut.total)
    ]
    if not promising:
        return None
    total = max(least_rows(target), cuts[-1].total + 1)
    while total <= _MOST_ROWS_NEEDED:
        if any(_would_be_proven(cut, total, target) for cut in promising):
            return total
        total = _round_up_to_two_digits(total * _GROWTH)
    return None


def short_threshold(lowest_kept: float, highest_dropped: float) -> float:
    """Returns a number with few digits that is above one confidence and no higher than another."""
    for digits in range(2, _FLOAT_DIGITS):
        rounded = float(Context(digits, ROUND_FLOOR).create_decimal(repr(lowest_kept)))
        if rounded > highest_dropped:
            return rounded
    return lowest_kept


def _run_starts(total: int, target: float) -> list[int]:
    """Returns the numbers of kept rows at which a run of tests starts. They do not depend on any answer."""
    starts = []
    rows = least_rows(target)
    while rows <= total:
        starts.append(rows)
        rows *= 2
    return starts


def _would_be_proven(cut: Cut, total: int, target: float) -> bool:
    """Returns whether a cut would pass its test in a file of `total` rows, with the same shares kept and wrong."""
    rows = cut.rows * total // cut.total
    wrong = math.ceil(cut.wrong * total / cut.total)
    starts = _run_starts(total, target)
    is_reached = rows >= starts[0]
    return is_reached and _p_value(rows, wrong, target) <= RISK / len(starts)


def _p_value(rows: int, wrong: int, accuracy: float) -> float:
    """Returns the probability of at most `wrong` mistakes in `rows` answers that have just this accuracy.

    If that is no fewer mistakes than are expected, it returns 1, since no test would pass.
    """
    error_rate = 1 - accuracy
    if wrong >= rows * error_rate:
        return 1.0
    log_ways = math.lgamma(rows + 1) - math.lgamma(wrong + 1) - math.lgamma(rows - wrong + 1)
    term = math.exp(log_ways + wrong * math.log(error_rate) + (rows - wrong) * math.log(accuracy))
    total = term
    for mistakes in range(wrong, 0, -1):
        term *= mistakes * accuracy / ((rows - mistakes + 1) * error_rate)
        total += term
        if term <= _NEGLIGIBLE * total:
            break
    return total


def _round_up_to_two_digits(number: float) -> int:
    unit: int = 10 ** max(0, len(str(int(number))) - 2)
    return math.ceil(number / unit) * unit
