"""Lays out the report's charts, as positions in percent. Every scale includes zero, and a share's ends at 100%."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llmctl.core.request import BASE
from llmctl.evaluate.compare import Comparison
from llmctl.evaluate.metrics import METRICS, Metric

_MAX_BARS = 12  # The best models that get a bar, beside the base.
_MIN_TREND_STEPS = 3
_MAX_STEP_LABELS = 5
_GRID_BANDS = 4


@dataclass(frozen=True)
class Bar:
    model: str
    text: str
    start: float
    length: float
    is_kept: bool


@dataclass(frozen=True)
class BarChart:
    """A bar chart of one metric, with a bar for each model."""

    metric: Metric
    bars: list[Bar]
    hidden: int  # How many models have no bar.


@dataclass(frozen=True)
class Point:
    x: float
    y: float  # From the top.
    title: str
    is_kept: bool


@dataclass(frozen=True)
class Trend:
    """A line chart of one metric over the checkpoints of one run, each placed by its step."""

    metric: Metric
    run: str
    points: list[Point]
    levels: list[tuple[float, str]]  # Each grid line's place and label.
    steps: list[tuple[float, str]]  # The place and text of each label under the chart.


def bars_of(comparison: Comparison, key: str, kept: str | None) -> BarChart:
    """Charts a metric for the best models and the base, in the order that the verdict ranks them."""
    metric = METRICS[key]
    measured = [standing for standing in comparison.ordered(comparison.judged_by) if key in standing.averages]
    shown = [standing for rank, standing in enumerate(measured) if rank < _MAX_BARS or standing.model == BASE]
    low, high = _axis_range(metric, [standing.averages[key].mean for standing in shown])
    bars = []
    for standing in shown:
        value = standing.averages[key].mean
        text = f"{standing.count(key)} · {metric.text(value)}" if metric.is_share else metric.text(value)
        start = _percent(min(value, 0) - low, high - low)
        length = _percent(abs(value), high - low)
        bars.append(Bar(comparison.name(standing), text, start, length, standing.model == kept))
    return BarChart(metric, bars, len(measured) - len(shown))


def trends_of(comparison: Comparison, key: str, kept: str | None) -> list[Trend]:
    """Charts a metric over each run that has enough checkpoints. Adapters of different runs are never joined."""
    metric = METRICS[key]
    values = {
        standing.model: standing.averages[key].mean for standing in comparison.standings if key in standing.averages
    }
    trends = []
    for run, all_steps in comparison.steps.items():
        steps = sorted((step, model) for model, step in all_steps.items() if model in values)
        if len({step for step, _ in steps}) < _MIN_TREND_STEPS:
            continue
        first = steps[0][0]
        span = steps[-1][0] - first
        low, high = _axis_range(metric, [values[model] for _, model in steps])
        points = [
            Point(
                x=_percent(step - first, span),
                y=_percent(high - values[model], high - low),
                title=f"{model}: {metric.text(values[model])}",
                is_kept=model == kept,
            )
            for step, model in steps
        ]
        labels = [(point.x, f"{step:,}") for point, (step, _) in zip(points, steps, strict=True)]
        trends.append(Trend(metric, run, points, _grid_lines(metric, low, high), _thin_labels(labels)))
    return trends


def _axis_range(metric: Metric, values: Sequence[float]) -> tuple[float, float]:
    """Returns the ends of an axis that holds zero and the values."""
    if metric.is_share or metric.is_bounded:
        return 0, 1
    low = -_round_up(-min(values))
    high = _round_up(max(values))
    return low, high if high > low else 1


def _round_up(value: float) -> float:
    """Rounds up to one significant digit, as from 2.3 to 3. Returns 0 for a value that is not positive."""
    if value <= 0:
        return 0
    unit = 10.0 ** math.floor(math.log10(value))
    return math.ceil(value / unit) * unit


def _grid_lines(metric: Metric, low: float, high: float) -> list[tuple[float, str]]:
    """Returns the place and label of each horizontal grid line."""
    levels = [low + (high - low) * line / _GRID_BANDS for line in range(_GRID_BANDS + 1)]
    return [
        (_percent(high - level, high - low), f"{level:.0%}" if metric.is_share else f"{level:.3g}") for level in levels
    ]


def _thin_labels(labels: list[tuple[float, str]]) -> list[tuple[float, str]]:
    """Keeps the first and last labels of an axis, and those between that have room."""
    room = 100 / _MAX_STEP_LABELS
    kept = labels[:1]
    for place, text in labels[1:-1]:
        if kept[-1][0] + room <= place <= 100 - room:
            kept.append((place, text))
    return kept + labels[-1:]


def _percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 2)
