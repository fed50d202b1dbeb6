"""A comparison's figures as cells, for the terminal and the report."""

from dataclasses import dataclass

from llmctl.core.request import BASE
from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.intervals import interval_text
from llmctl.evaluate.metrics import AGREEMENT, METRICS, TRAITS, Metric

LEGEND = "≈ marks a figure within noise of the best of its kind (a paired test over prompts, at 95%)."


@dataclass(frozen=True)
class TableCell:
    """One cell of a table. `best` marks the best figure of its column or row."""

    text: str
    best: bool = False
    share: float | None = None  # From 0 to 1, where the cell is drawn as a bar.
    interval: str = ""  # The figure's 95% interval, for where there is room.


def columns_of(comparison: Comparison) -> dict[str, Metric]:
    """Returns the figures that the main table shows, by their keys."""
    wanted = dict.fromkeys(["loss", "score", *comparison.task.metrics, comparison.rank_by or "loss", "drift"])
    columns = {
        key: METRICS[key] for key in wanted if any(key in standing.averages for standing in comparison.standings)
    }
    if comparison.standings[0].cut_off is not None:
        columns["cut_off"] = TRAITS["cut_off"]
        if comparison.task.name == "text":
            columns["same_as_base"] = TRAITS["same_as_base"]
    if comparison.copies:
        columns["agreement"] = AGREEMENT
    return columns


def main_table(comparison: Comparison) -> list[list[TableCell]]:
    """Returns the headings, and then a row for each model."""
    columns = columns_of(comparison)
    rows = [[TableCell("model"), *(TableCell(column.heading) for column in columns.values())]]
    for standing in [*comparison.ranking, *comparison.copies]:
        figures = [_cell(comparison, standing, key) for key in columns]
        rows.append([TableCell(comparison.name(standing)), *figures])
    return rows


def parts_table(standings: list[Standing], most: int) -> list[list[TableCell]]:
    """Returns each label's F1 or field's accuracy for some models, the first model's worst parts first."""
    parts = standings[0].summary.parts
    rows = []
    for part in sorted(parts, key=lambda name: parts[name].mean)[:most]:
        figures = [standing.summary.parts[part] for standing in standings]
        best = max(figures, key=lambda figure: figure.mean)
        cells = [TableCell(part)]
        for figure in figures:
            is_close = figure.mean < best.mean and figure.within_noise(best)
            text = _mark_if_close(f"{figure.mean:.0%}", is_close)
            cells.append(TableCell(text, best=figure.mean == best.mean > 0, share=figure.mean))
        rows.append(cells)
    return rows


def interval_line(standing: Standing, metric: str) -> str | None:
    """Returns a sentence that gives the interval of one model's metric, or None if it has none."""
    if metric not in standing.intervals:
        return None
    interval = interval_text(metric, standing.intervals[metric])
    return f"The 95% interval of {METRICS[metric].name} is {interval} for {standing.model}."


def _cell(comparison: Comparison, standing: Standing, key: str) -> TableCell:
    if key == "agreement":
        agreement = comparison.agreements.get(standing.model)
        return TableCell(f"{agreement.share:.1%}" if agreement else "-")
    return _trait_cell(standing, key) if key in TRAITS else metric_cell(comparison, standing, key)


def metric_cell(comparison: Comparison, standing: Standing, metric: str) -> TableCell:
    if metric not in standing.averages:
        return TableCell("-")
    measured = [other.badness(metric) for other in comparison.standings if metric in other.averages]
    is_level_with_best = standing.badness(metric) == min(measured)
    is_close = not is_level_with_best and comparison.is_close(standing, metric)
    text = _mark_if_close(METRICS[metric].text(standing.averages[metric].mean), is_close)
    interval = interval_text(metric, standing.intervals[metric]) if metric in standing.intervals else ""
    return TableCell(text, best=is_level_with_best and len(set(measured)) > 1, interval=interval)


def _mark_if_close(text: str, is_close: bool) -> str:
    return f"≈ {text}" if is_close else text


def _trait_cell(standing: Standing, name: str) -> TableCell:
    if name == "same_as_base" and standing.model == BASE:
        return TableCell("-")
    value = getattr(standing, name)
    return TableCell("-" if value is None else f"{value:.1%}")
