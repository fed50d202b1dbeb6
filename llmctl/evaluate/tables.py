"""A comparison's figures as cells, for the terminal and the report."""

from dataclasses import dataclass

from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.metrics import METRICS
from llmctl.request import BASE

LEGEND = "≈ marks a figure within noise of the best of its kind (a paired test over rows, at 95%)."


@dataclass(frozen=True)
class Cell:
    text: str
    best: bool = False
    share: float | None = None  # From 0 to 1, where the cell is drawn as a bar.


def main_table(comparison: Comparison) -> list[list[Cell]]:
    """The headings, and then a row for each model."""
    wanted = dict.fromkeys(["loss", "score", *comparison.task.metrics, comparison.rank_by or "loss", "drift"])
    metrics = [metric for metric in wanted if any(metric in each.averages for each in comparison.standings)]
    shares = {"cut_off": "cut off"} | ({"same_as_base": "same as base"} if comparison.task.name == "text" else {})
    shares = shares if comparison.standings[0].cut_off is not None else {}
    rows = [[*map(Cell, ["model", *(METRICS[metric].heading for metric in metrics), *shares.values()])]]
    for each in comparison.ranking:
        figures = [_figure(comparison, each, metric) for metric in metrics]
        rows.append([Cell(comparison.name(each)), *figures, *(_share(each, name) for name in shares)])
    return rows


def parts_table(standings: list[Standing], most: int) -> list[list[Cell]]:
    """Each label's F1 or field's accuracy, for some models: the first one's worst parts first."""
    parts, rows = standings[0].summary.parts, []
    for part in sorted(parts, key=lambda name: parts[name].mean)[:most]:
        figures = [each.summary.parts[part] for each in standings]
        best = max(figures, key=lambda figure: figure.mean)
        marks = ["≈ " * (figure.mean < best.mean and figure.within_noise(best)) for figure in figures]
        cells = [
            Cell(f"{mark}{x.mean:.0%}", x.mean == best.mean > 0, x.mean) for mark, x in zip(marks, figures, strict=True)
        ]
        rows.append([Cell(part), *cells])
    return rows


def _figure(comparison: Comparison, standing: Standing, metric: str) -> Cell:
    if metric not in standing.averages:
        return Cell("-")
    is_best = (
        sum(metric in each.averages for each in comparison.standings) > 1 and comparison.leader(metric) is standing
    )
    return Cell(
        "≈ " * comparison.is_close(standing, metric) + METRICS[metric].text(standing.averages[metric].mean), is_best
    )


def _share(standing: Standing, name: str) -> Cell:
    value = None if (name, standing.model) == ("same_as_base", BASE) else getattr(standing, name)
    return Cell("-" if value is None else f"{value:.1%}")
