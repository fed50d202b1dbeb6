"""A comparison in the terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from llmctl.cli.console import out, safe
from llmctl.core.request import BASE
from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.tables import LEGEND, Cell, main_table, parts_table
from llmctl.evaluate.verdict import Verdict

_PARTS = 10
_PIPE_WIDTH = 1000


def show(comparison: Comparison, verdict: Verdict) -> None:
    """Prints the table, the best model's weak spots, the settings that were used, and the verdict."""
    rows = main_table(comparison)
    _print(rows)
    if any(cell.text.startswith("≈") for row in rows for cell in row[1:]):
        _say(LEGEND, "dim")
    if verdict.best and verdict.best.summary.parts:
        _show_parts(comparison, verdict.best)
    out.print()
    for line in comparison.conditions.setup_lines():
        _say(line)
    _say(" ".join([f"{comparison.rows_text}.", *comparison.conditions.asking_lines()]))
    out.print()
    headline = Text(safe(verdict.headline))
    headline.stylize("bold yellow" if verdict.is_broken else "bold")
    _say(Text(" ").join([headline, *(Text(safe(remark)) for remark in verdict.remarks)]))


def _say(text: str | Text, style: str | None = None) -> None:
    out.print(text, style=style, soft_wrap=not out.is_terminal)


def _show_parts(comparison: Comparison, best: Standing) -> None:
    is_labels = comparison.task.name == "label"
    parts = "labels" if is_labels else "fields"
    which = f"{_PARTS} worst {parts}" if len(best.summary.parts) > _PARTS else parts
    out.print(f"\nThe {which} of {best.model}:")
    base = [each for each in comparison.standings if each.model == BASE and each is not best]
    _print(_labels(best) if is_labels else _fields([best, *base]))


def _labels(standing: Standing) -> list[list[Cell]]:
    figures = standing.summary.details["per_label"]
    confusion = standing.summary.details["confusion"]
    rows = [["label", "rows", "precision", "recall", "most often taken for"]]
    for label in sorted(confusion, key=lambda label: figures[label]["f1"])[:_PARTS]:
        own = figures[label]
        mistakes = [(count, other) for other, count in confusion[label].items() if other != label]
        taken = "{1:.30} ({0})".format(*max(mistakes)) if mistakes else "-"
        rows.append([f"{label:.40}", f"{own['support']:,}", f"{own['precision']:.0%}", f"{own['recall']:.0%}", taken])
    return [[*map(Cell, row)] for row in rows]


def _fields(standings: list[Standing]) -> list[list[Cell]]:
    return [[Cell("field"), *(Cell(each.model) for each in standings)], *parts_table(standings, _PARTS)]


def _print(rows: list[list[Cell]]) -> None:
    """Prints a table whose first row has the headings."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(rows[0][0].text, overflow="fold")
    for heading in rows[0][1:]:
        table.add_column(heading.text, justify="right", no_wrap=True)
    for row in rows[1:]:
        table.add_row(*(Text(safe(cell.text), "bold green" if cell.best else "") for cell in row))
    if not out.is_terminal:  # A pipe has no width to keep to, and a folded "checkpoint-12" reads as a number.
        table.width = out.measure(table, options=out.options.update_width(_PIPE_WIDTH)).maximum
    out.print(table, crop=False)
