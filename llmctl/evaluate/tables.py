"""A comparison's figures as cells, for the terminal and the report."""

from dataclasses import dataclass

from llmctl.core.request import BASE
from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.metrics import METRICS, TRAITS, Metric

LEGEND = "≈ marks a figure within noise of the best of its kind (a paired test over prompts, at 95%)."


@dataclass(frozen=True)
class Cell:
    text: str
    best: bool = False
    share: float | None = None  # From 0 to 1, where the cell is drawn as a bar.


def columns_of(comparison: Comparison) -> dict[str, Metric]:
    """Returns the figures that the main table shows, by their keys."""
    wanted = dict.fromkeys(["loss", "score", *comparison.task.metrics, comparison.rank_by or "loss", "drift"])
    columns = {key: METRICS[key] for key in wanted if any(key in each.averages for each in comparison.standings)}
    if comparison.standings[0].cut_off is not None:
        columns["cut_off"] = TRAITS["cut_off"]
        if comparison.task.name == "text":
            columns["same_as_base"] = TRAITS["same_as_base"]
    return columns


def main_table(comparison: Comparison) -> list[list[Cell]]:
    """Returns the headings, and then a row for each model."""
    columns = columns_of(comparison)
    rows = [[Cell("model"), *(Cell(column.heading) for column in columns.values())]]
    for each in comparison.ranking:
        figures = [_share(each, key) if key in TRAITS else _figure(comparison, each, key) for key in columns]
        rows.append([Cell(comparison.name(each)), *figures])
    return rows


def parts_table(standings: list[Standing], most: int) -> list[list[Cell]]:
    """Returns each label's F1 or field's accuracy for some models, the first model's worst parts first."""
    parts = standings[0].summary.parts
    rows = []
    for part in sorted(parts, key=lambda name: parts[name].mean)[:most]:
        figures = [each.summary.parts[part] for each in standings]
        best = max(figures, key=lambda figure: figure.mean)
        cells = [Cell(part)]
        for figure in figures:
            is_close = figure.mean < best.mean and figure.within_noise(best)
            cells.append(Cell(_marked(f"{figure.mean:.0%}", is_close), figure.mean == best.mean > 0, figure.mean))
        rows.append(cells)
    return rows


def _figure(comparison: Comparison, standing: Standing, metric: str) -> Cell:
    if metric not in standing.averages:
        return Cell("-")
    measured = [each.badness(metric) for each in comparison.standings if metric in each.averages]
    is_level_with_best = standing.badness(metric) == min(measured)
    is_close = not is_level_with_best and comparison.is_close(standing, metric)
    text = _marked(METRICS[metric].text(standing.averages[metric].mean), is_close)
    return Cell(text, best=is_level_with_best and len(set(measured)) > 1)


def _marked(text: str, is_close: bool) -> str:
    return f"≈ {text}" if is_close else text


def _share(standing: Standing, name: str) -> Cell:
    value = None if (name, standing.model) == ("same_as_base", BASE) else getattr(standing, name)
    return Cell("-" if value is None else f"{value:.1%}")
