"""Each metric's interval, against scipy's and against the truth of simulated rows."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from llmctl.data.conversations import Answer
from llmctl.evaluate.intervals import interval_of
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.noise import Average
from llmctl.evaluate.tasks.labels import Labels
from support.given import compare_given, right_in

TRIALS = 400
LABELS = "abcd"
LABEL_SHARES = [0.5, 0.3, 0.12, 0.08]


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 8), (8, 8), (1, 2), (6, 8), (103, 120), (3, 1000)])
@pytest.mark.parametrize("metric", ["accuracy", "invalid_label", "score"])
def test_a_share_has_wilsons_interval_however_often_its_rows_are_repeated(metric, right, rows):
    values = [1.0] * right + [0.0] * (rows - right)
    expected = pytest.approx(tuple(stats.binomtest(right, rows).proportion_ci(method="wilson")), abs=1e-9)
    assert interval_of(metric, Average.unweighted(values)) == expected
    assert interval_of(metric, Average.unweighted(values * 5, [f"p{row}" for row in range(rows)] * 5)) == expected


@pytest.mark.parametrize("rows", [2, 5, 6, 40])
def test_a_users_score_has_students_interval(rows):
    values = np.random.default_rng(rows).normal(-3, 2, rows)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    found = interval_of("score", Average.unweighted(values.tolist()))
    assert found == pytest.approx(tuple(expected), abs=0.005 * (expected.high - expected.low))


def keys(prompts):
    return [f"p{prompt}" for prompt in prompts]


def shares(rng, prompts=30):
    """Each prompt has its own chance of a right answer, and from one to eight rows."""
    prompt = np.repeat(range(prompts), rng.integers(1, 9, prompts))
    right = rng.random(len(prompt)) < rng.beta(1.6, 0.4, prompts)[prompt]
    return Average.unweighted(right.astype(float).tolist(), keys(prompt))


def fields(rng, prompts=30):
    counts = rng.integers(1, 12, prompts)
    right = rng.binomial(counts, rng.beta(2.7, 0.3, prompts))
    return Average((right / counts).tolist(), counts.tolist())


def overlaps(rng, prompts=20):
    prompt = np.repeat(range(prompts), 3)
    values = 0.8 * rng.beta(4, 1, prompts)[prompt] + 0.2 * rng.random(len(prompt))
    return Average.unweighted(values.tolist(), keys(prompt))


def losses(rng, prompts=60):
    prompt = np.repeat(range(prompts), 2)
    values = rng.gamma(0.5, 0.8, prompts)[prompt] * rng.uniform(0.8, 1.2, len(prompt))
    return Average(values.tolist(), rng.integers(2, 20, len(prompt)).tolist(), prompts=keys(prompt))


def drifts(rng):
    return Average(rng.gamma(3, 0.1, 12).tolist(), [32] * 12)


def label_pairs(rng, rows):
    expected = rng.choice(4, rows, p=LABEL_SHARES)
    return expected, np.where(rng.random(rows) < 0.75, expected, rng.choice(4, rows))


def macro_f1_of(expected, given):
    task = Labels(LABELS)
    marks = [task.mark(Answer(LABELS[one]), Answer(LABELS[other])) for one, other in zip(expected, given, strict=True)]
    return task.summarise(marks).averages["macro_f1"]


def macro_f1(rng):
    return macro_f1_of(*label_pairs(rng, 80))


TRUE_F1 = f1_score(*label_pairs(np.random.default_rng(0), 200_000), average="macro")


@pytest.mark.parametrize(
    ("metric", "draw", "truth"),
    [
        ("accuracy", shares, 0.8),
        ("field_accuracy", fields, 0.9),
        ("chrf", overlaps, 0.74),
        ("loss", losses, 0.4),
        ("drift", drifts, 0.3),
        ("macro_f1", macro_f1, TRUE_F1),
    ],
)
def test_the_interval_holds_the_truth_about_95_times_in_100(metric, draw, truth):
    rng = np.random.default_rng(1)
    intervals = [interval_of(metric, draw(rng)) for _ in range(TRIALS)]
    coverage = np.mean([low <= truth <= high for low, high in intervals])
    print(metric, coverage)
    assert 0.92 <= coverage <= 0.985


def test_a_loss_and_an_f1_have_about_the_interval_that_resampling_gives():
    rng = np.random.default_rng(2)
    loss = losses(rng, prompts=600)
    tokens = np.reshape(loss.weights, (-1, 2))
    by_prompt = ((np.reshape(loss.values, (-1, 2)) * tokens).sum(1), tokens.sum(1))
    pairs = label_pairs(rng, 600)

    def f1(expected, given):
        counts = np.bincount(4 * expected + given, minlength=16).reshape(4, 4)
        return np.mean(2 * counts.diagonal() / (counts.sum(0) + counts.sum(1)))

    for found, data, statistic in [
        (interval_of("loss", loss), by_prompt, lambda nats, tokens: nats.sum() / tokens.sum()),
        (interval_of("macro_f1", macro_f1_of(*pairs)), pairs, f1),
    ]:
        expected = stats.bootstrap(data, statistic, paired=True, n_resamples=2000, rng=rng).confidence_interval
        assert found == pytest.approx(tuple(expected), abs=0.08 * (expected.high - expected.low))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("values", [[0.0, 0.0], [1.0, 1.0, 1.0], [0.1] * 3, [0.0, 1.0], [1e-300, 0.0], [0.3]])
def test_rows_that_hardly_vary_give_an_interval_around_their_mean(metric, values):
    average = Average.unweighted(values)
    interval = interval_of(metric, average)
    if interval is None:
        assert len(values) == 1 and metric in ("loss", "drift", "score", "mean_error")
    else:
        assert interval.low <= average.mean <= interval.high < float("inf")


def test_compare_gives_every_metric_its_interval_in_each_output(tmp_path):
    models = {"lora": right_in(24, 0.5)}
    done = compare_given(tmp_path, models, "--json", "--report", "report.html")
    for model in json.loads(done.stdout)["models"]:
        assert model["interval"].keys() == {metric for metric in METRICS if model[metric] is not None}
        assert all(low <= model[metric] <= high for metric, (low, high) in model["interval"].items())
    low, high = stats.binomtest(24, 30).proportion_ci(method="wilson")
    assert json.loads(done.stdout)["models"][0]["interval"]["accuracy"] == pytest.approx([low, high])
    for shown in ((tmp_path / "report.html").read_text(encoding="utf-8"), compare_given(tmp_path, models).stdout):
        assert f"{low:.1%} to {high:.1%}" in shown
