"""Lays out a comparison as tables and paragraphs, for a notebook and for its `repr`."""

from collections.abc import Iterator

from llmctl.core.display import Block, Table
from llmctl.core.wording import on_one_line
from llmctl.evaluate.agreement import Agreement
from llmctl.evaluate.compare import Comparison
from llmctl.evaluate.history import History
from llmctl.evaluate.tables import LEGEND, TableCell, interval_line, main_table
from llmctl.evaluate.verdict import Verdict

_CHANGES_SHOWN = 3
_ANSWER_CHARS_SHOWN = 200


def history_blocks(history: History) -> Iterator[Block]:
    """Yields a watched run's checkpoints in order, and whether they have stopped improving."""
    yield _as_table(history.table())
    if history.plateau:
        yield history.plateau.text


def comparison_blocks(comparison: Comparison, verdict: Verdict) -> Iterator[Block]:
    """Yields the table, any thresholds, the settings that were used, the verdict, and how each copy differs."""
    cells = main_table(comparison)
    yield _as_table(cells)
    if any(cell.text.startswith("≈") for row in cells for cell in row[1:]):
        yield LEGEND
    if verdict.best and verdict.quoted and (interval := interval_line(verdict.best, verdict.quoted)):
        yield interval
    if thresholds := comparison.thresholds:
        if rows := thresholds.table([standing.model for standing in comparison.ranking]):
            yield Table(list(rows[0]), [list(row) for row in rows[1:]])
        yield thresholds.advice((verdict.best or comparison.ranking[0]).model)
    conditions = comparison.conditions
    yield "\n".join([*conditions.setup_lines(), " ".join([f"{comparison.rows_text}.", *conditions.asking_lines()])])
    yield " ".join([verdict.headline, *verdict.remarks])
    yield from _forgetting_blocks(verdict)
    for agreement in comparison.agreements.values():
        yield from _agreement_blocks(comparison, agreement)


def _forgetting_blocks(verdict: Verdict) -> Iterator[Block]:
    forgetting = verdict.forgetting
    if not forgetting:
        return
    yield forgetting.text
    worst = forgetting.worst
    if worst and forgetting.outcome != "kept":
        texts = [("Asked", worst.prompt.text), ("base", worst.base.shown), (forgetting.model, worst.adapter.shown)]
        yield Table([], [[label, _shortened(text)] for label, text in texts])
    if verdict.forgetting_fix:
        yield verdict.forgetting_fix


def _agreement_blocks(comparison: Comparison, agreement: Agreement) -> Iterator[Block]:
    yield agreement.headline
    models = [agreement.compared_with, agreement.model]
    rows = []
    for case in comparison.changed_cases(agreement)[:_CHANGES_SHOWN]:
        rows.append([str(case.line), *(_shortened(case.answers[model].text) for model in models)])
    if rows:
        yield Table(["line", *models], rows)
    if agreement.diagnosis:
        yield f"{agreement.diagnosis.explanation} {agreement.diagnosis.fix}"


def _as_table(cells: list[list[TableCell]]) -> Table:
    headings, *rows = ([cell.text for cell in row] for row in cells)
    return Table(headings, rows)


def _shortened(text: str) -> str:
    return on_one_line(text, _ANSWER_CHARS_SHOWN) or "(nothing)"
