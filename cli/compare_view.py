"""Shows a comparison in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llmctl.cli.agreement_view import show_agreements
from llmctl.cli.console import out, print_line, safe
from llmctl.cli.forgetting_view import show_forgetting
from llmctl.core.request import BASE
from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.coverage import Thresholds
from llmctl.evaluate.tables import LEGEND, TableCell, interval_line, main_table, parts_table
from llmctl.evaluate.verdict import Verdict

_PARTS_SHOWN = 10
_PIPE_WIDTH = 1000  # The widest table that a pipe gets.


def show_comparison(comparison: Comparison, verdict: Verdict) -> None:
    """Prints the table, the best model's weak spots, the settings that were used, and the verdict."""
    rows = main_table(comparison)
    print_table(rows)
    if any(cell.text.startswith("≈") for row in rows for cell in row[1:]):
        print_line(LEGEND, "dim")
    if verdict.best and verdict.quoted and (interval := interval_line(verdict.best, verdict.quoted)):
        print_line(interval, "dim")
    if verdict.best and verdict.best.summary.parts:
        _show_parts(comparison, verdict.best)
    if comparison.thresholds:
        _show_thresholds(comparison, comparison.thresholds, verdict.best or comparison.ranking[0])
    out.print()
    for line in comparison.conditions.setup_lines():
        print_line(line)
    print_line(" ".join([f"{comparison.rows_text}.", *comparison.conditions.asking_lines()]))
    out.print()
    headline = Text(safe(verdict.headline))
    headline.stylize("bold yellow" if verdict.is_broken else "bold")
    print_line(Text(" ").join([headline, *(Text(safe(remark)) for remark in verdict.remarks)]))
    show_forgetting(verdict)
    show_agreements(comparison)


def _show_thresholds(comparison: Comparison, thresholds: Thresholds, best: Standing) -> None:
    """Prints each threshold of --target-accuracy, and then what the best model's means, or why it has none."""
    out.print()
    if rows := thresholds.table([standing.model for standing in comparison.ranking]):
        print_table([[TableCell(text) for text in row] for row in rows])
    print_line(thresholds.advice(best.model))


def _show_parts(comparison: Comparison, best: Standing) -> None:
    """Prints how the best model did on each label, or on each field of a JSON answer."""
    is_labels = "per_label" in best.summary.details
    parts = "labels" if is_labels else "fields"
    which = f"{_PARTS_SHOWN} worst {parts}" if len(best.summary.parts) > _PARTS_SHOWN else parts
    out.print(f"\nThe {which} of {best.model}:")
    base = [standing for standing in comparison.standings if standing.model == BASE and standing is not best]
    print_table(_label_rows(best) if is_labels else _field_rows([best, *base]))


def _label_rows(standing: Standing) -> list[list[TableCell]]:
    """Returns a table of the labels with the worst F1, and of what each was most often taken for."""
    per_label = standing.summary.details["per_label"]
    confusion = standing.summary.details.get("confusion")  # There is none if a row may have several labels.
    rows = [["label", "rows", "precision", "recall", "most often taken for" if confusion else "F1"]]
    for label in sorted(confusion or per_label, key=lambda label: per_label[label]["f1"])[:_PARTS_SHOWN]:
        figures = per_label[label]
        precision = f"{figures['precision']:.0%}"
        recall = f"{figures['recall']:.0%}"
        last = _commonest_mistake(label, confusion[label]) if confusion else f"{figures['f1']:.0%}"
        rows.append([f"{label:.40}", f"{figures['support']:,}", precision, recall, last])
    return [[TableCell(text) for text in row] for row in rows]


def _commonest_mistake(label: str, answer_counts: dict[str, int]) -> str:
    """Returns the wrong answer that a label's rows got most often, with its count, or "-" if they got none."""
    mistakes = [(count, answer) for answer, count in answer_counts.items() if answer != label]
    if not mistakes:
        return "-"
    count, answer = max(mistakes)
    return f"{answer:.30} ({count})"


def _field_rows(standings: list[Standing]) -> list[list[TableCell]]:
    """Returns a table of the worst fields of JSON answers, with a column for each model."""
    headings = [TableCell("field"), *(TableCell(standing.model) for standing in standings)]
    return [headings, *parts_table(standings, _PARTS_SHOWN)]


def print_table(rows: list[list[TableCell]], console: Console = out) -> None:
    """Prints a table whose first row has the headings."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(rows[0][0].text, overflow="fold")
    for heading in rows[0][1:]:
        table.add_column(heading.text, justify="right", no_wrap=True)
    for row in rows[1:]:
        table.add_row(*(Text(safe(cell.text), "bold green" if cell.best else "") for cell in row))
    if not console.is_terminal:  # A pipe has no width to keep to, and a folded "checkpoint-12" reads as a number.
        table.width = console.measure(table, options=console.options.update_width(_PIPE_WIDTH)).maximum
    console.print(table, crop=False)
