"""Lays out the report's chart of accuracy against coverage, as positions in percent."""

import math
from dataclasses import dataclass

from llmctl.evaluate.charts import Point
from llmctl.evaluate.coverage import Thresholds
from llmctl.evaluate.threshold import Cut

_MOST_POINTS = 200
_GRID_BANDS = 4
_AXIS_STEP = 20  # The accuracy axis starts at a multiple of this, in percent, so that its grid lines are round.


@dataclass(frozen=True)
class CoverageChart:
    """One model's accuracy as more and more of its answers are kept, the surest first."""

    model: str
    advice: str
    points: list[Point]  # The threshold's point is the one that `is_kept`.
    levels: list[tuple[float, str]]  # Each grid line's place and label.
    target_y: float


def coverage_charts(thresholds: Thresholds, models: list[str]) -> list[CoverageChart]:
    """Charts the models on one scale. A model whose answers have no confidence gets no points."""
    curves = {model: _thinned(thresholds.by_model[model].cuts) for model in models}
    lowest = min([thresholds.target, *(cut.accuracy for cuts in curves.values() for cut in cuts)])
    bottom = math.floor(100 * lowest / _AXIS_STEP) * _AXIS_STEP

    def height(accuracy: float) -> float:
        return round(100 * (100 - 100 * accuracy) / (100 - bottom), 2)

    def point(cut: Cut, is_threshold: bool) -> Point:
        title = f"{cut.kept:.0%} kept, {cut.accuracy:.1%} right"
        return Point(round(100 * cut.kept, 2), height(cut.accuracy), title, is_threshold)

    percents = range(bottom, 101, (100 - bottom) // _GRID_BANDS)
    levels = [(height(percent / 100), f"{percent}%") for percent in percents]
    charts = []
    for model, cuts in curves.items():
        points = [point(cut, is_threshold=False) for cut in cuts]
        if chosen := thresholds.by_model[model].threshold:
            points.append(point(chosen, is_threshold=True))
        points.sort(key=lambda each: each.x)
        charts.append(CoverageChart(model, thresholds.advice(model), points, levels, height(thresholds.target)))
    return charts


def _thinned(cuts: list[Cut]) -> list[Cut]:
    """Returns the last cut in each narrow band of coverage."""
    by_band = {math.ceil(cut.kept * _MOST_POINTS): cut for cut in cuts}
    return list(by_band.values())
