"""A comparison for people to read: the cells of its table, and one HTML page that needs nothing else."""

from dataclasses import dataclass
from importlib.resources import files

import jinja2

from llmctl import limits
from llmctl.evaluate.compare import METRICS, Case, Comparison, Standing
from llmctl.request import BASE

HEADINGS = ("model", *METRICS.values(), "cut off", "same as base")
LEGEND = "≈ marks a figure within noise of the best in its column (paired t-test over rows, 95%)."
_WIDTH, _HEIGHT, _MARGIN = 760, 200, 60  # Of the chart's plotting area, and around it.


@dataclass(frozen=True)
class Cell:
    text: str
    best: bool = False


def cells(comparison: Comparison, standing: Standing) -> list[Cell]:
    """One model's row, under HEADINGS."""
    row = [Cell(standing.model)]
    for metric in METRICS:
        if metric not in standing.averages:
            row.append(Cell("-"))
            continue
        mean = standing.averages[metric].mean
        text = f"{mean:.1%}" if metric == "exact_match" else f"{mean:.3f}"
        is_best = len(comparison.ranking) > 1 and comparison.leader(metric) is standing
        row.append(Cell("≈ " * comparison.is_close(standing, metric) + text, is_best))
    same = "-" if standing.same_as_base is None or standing.model == BASE else f"{standing.same_as_base:.1%}"
    return [*row, Cell(f"{standing.cut_off:.1%}"), Cell(same)]


def html_page(comparison: Comparison, title: str) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    judged = next((standing.model for standing in comparison.ranking if standing.model != BASE), BASE)
    worst_first = sorted(comparison.cases, key=lambda case: _badness(case, judged), reverse=True)
    return template.render(
        title=title,
        comparison=comparison,
        headings=HEADINGS,
        legend=LEGEND,
        table=[cells(comparison, standing) for standing in comparison.ranking],
        chart=_chart(comparison) if comparison.ranked_by == "loss" else None,
        judged=judged,
        cases=worst_first[: limits.REPORT_ROWS],
    )


def _badness(case: Case, model: str) -> float:
    answer = case.answers[model]
    return answer.loss.mean if answer.loss else -answer.scores.get("chrf", 2)


def _chart(comparison: Comparison) -> dict[str, object]:
    """Loss by model, in the order given: for a run's checkpoints, that of their steps."""
    losses = {standing.model: standing.averages["loss"].mean for standing in comparison.ranking}
    low, high = min(losses.values()), max(losses.values())
    span = high - low or 1.0
    step = _WIDTH / len(losses)

    def height(loss: float) -> float:
        return round(24 + _HEIGHT * (1 - (loss - low) / span), 1)

    points = [
        {
            "model": model,
            "loss": losses[model],
            "x": round(_MARGIN + step * (index + 0.5), 1),
            "y": height(losses[model]),
        }
        for index, model in enumerate(comparison.models)
    ]
    ticks = [{"loss": low + span * part / 4, "y": height(low + span * part / 4)} for part in range(5)]
    return {"points": points, "ticks": ticks, "left": _MARGIN, "right": _MARGIN + _WIDTH, "bottom": 24 + _HEIGHT}
