"""The threshold of --target-accuracy holds on rows that it was not chosen on."""

import math

import numpy as np
import pytest

from llmctl.evaluate.threshold import RISK, RatedAnswer, cuts_of, proven_cuts, rows_needed, short_threshold

TRIALS = 400
# How often an answer of some confidence is right.
MODELS = {
    "calibrated": lambda confidence: confidence,
    "overconfident": lambda confidence: confidence**3,
    "just short, at any confidence": lambda confidence: np.full_like(confidence, 0.895),
    "with wrong references": lambda confidence: 0.96 * confidence,
    "worst when surest": lambda confidence: np.where(confidence > 0.97, 0.85, 0.92),
}


def draw(model, rows, rng, decimals):
    confidence = rng.beta(4, 0.7, rows).round(decimals)
    return confidence, rng.random(rows) < MODELS[model](confidence)


def cuts_for(confidence, is_right):
    return cuts_of([*map(RatedAnswer, np.asarray(confidence).tolist(), np.asarray(is_right).tolist())])


def held_out_misses(model, rows, decimals, choose):
    """Returns the shares of trials whose threshold misses 90% on held-out rows, and that have a threshold."""
    rng = np.random.default_rng(rows)
    new_confidence, new_is_right = draw(model, 100_000, rng, decimals)
    accuracies = []
    for _ in range(TRIALS):
        if chosen := choose(cuts_for(*draw(model, rows, rng, decimals))):
            accuracies.append(new_is_right[new_confidence >= chosen[-1].confidence].mean())
    return sum(accuracy < 0.9 for accuracy in accuracies) / TRIALS, len(accuracies) / TRIALS


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("rows", "decimals"), [(50, 9), (300, 9), (300, 2)])
def test_it_holds_on_held_out_rows(model, rows, decimals):
    missed, found = held_out_misses(model, rows, decimals, lambda cuts: proven_cuts(cuts, 0.9))
    assert missed <= RISK + 2 * math.sqrt(RISK * (1 - RISK) / TRIALS)
    if (model, rows) == ("calibrated", 300):
        assert found > 0.9


def test_the_threshold_that_merely_fits_these_rows_does_not():
    missed, _ = held_out_misses("calibrated", 300, 9, lambda cuts: [cut for cut in cuts if cut.accuracy >= 0.9])
    assert missed > 0.3


@pytest.mark.parametrize(("rows", "wrong"), [(29, 0), (46, 1), (61, 2), (1013, 85)])
def test_the_test_is_the_exact_binomial_one(rows, wrong):
    def is_proven(rows):
        return bool(proven_cuts(cuts_for([1] * rows, [False] * wrong + [True] * (rows - wrong)), 0.9))

    def p_value(rows):
        return sum(math.comb(rows, count) * 0.1**count * 0.9 ** (rows - count) for count in range(wrong + 1))

    sizes = range(rows - 10, rows + 10)
    assert [is_proven(size) for size in sizes] == [p_value(size) <= RISK for size in sizes]
    assert is_proven(sizes[-1]) and not is_proven(sizes[0])


def test_one_confident_mistake_does_not_lose_the_threshold():
    cuts = cuts_for(np.linspace(1, 0.5, 500), [False] + [True] * 499)
    assert proven_cuts(cuts, 0.95)[-1].kept == 1


def test_the_rows_that_it_asks_for_would_do():
    assert rows_needed(cuts_for([0.9] * 20, [True] * 20), 0.95) == 59
    assert rows_needed(cuts_for([0.9] * 20, [True, False] * 10), 0.95) is None
    is_right = [True] * 19 + [False]
    needed = rows_needed(cuts_for([0.9] * 20, is_right), 0.9)
    copies = math.ceil(needed / 20)
    assert 100 < needed < 400 and proven_cuts(cuts_for([0.9] * 20 * copies, is_right * copies), 0.9)


@pytest.mark.parametrize(
    ("kept", "dropped", "expected"),
    [(0.9371, 0.91, 0.93), (0.999871, 0.99983, 0.99987), (3.14e-40, 0, 3.1e-40), (1.0, 0.5, 1), (0.0, -1, 0)],
)
def test_a_threshold_is_short_and_keeps_the_same_rows(kept, dropped, expected):
    assert short_threshold(kept, dropped) == expected
