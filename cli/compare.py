"""`llmctl compare`: the base against adapters or checkpoints, on the user's own examples."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from llmctl.cli.batch_common import PromptField, Raw, check_not_input, open_source, print_json
from llmctl.cli.console import ConsoleReporter, out, safe
from llmctl.cli.options import is_from_variable, with_settings
from llmctl.errors import LlmctlError, UsageError
from llmctl.settings import SSH, URL, Settings
from llmctl.settings.chain import with_adapters

if TYPE_CHECKING:
    from llmctl.evaluate.compare import Comparison

_REPORT_MARK = b"<title>llmctl compare"


@with_settings(remote=(URL, SSH))
def compare(
    context: typer.Context,
    settings: Settings,
    input_file: Annotated[
        Path,
        typer.Option("--input", "-i", metavar="FILE", help="Rows with reference answers, as generate reads them."),
    ],
    checkpoints: Annotated[
        Path | None, typer.Option("--checkpoints", metavar="DIR", help="Compare every checkpoint of this training run.")
    ] = None,
    limit: Annotated[int | None, typer.Option("--limit", metavar="N", min=1, help="Use only the first N rows.")] = None,
    prompt_field: PromptField = None,
    raw: Raw = False,
    report: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="Write an HTML page with the answers side by side.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the table as JSON.")] = False,
) -> None:
    """Score the base against adapters or checkpoints on your examples.

    Answers are greedy unless --temperature is given.

    \b
      llmctl compare -i valid.jsonl -a out/run-a -a out/run-b
      llmctl compare -i valid.jsonl --checkpoints out/run-a --report report.html
    """
    from llmctl.evaluate import compare as comparing
    from llmctl.evaluate.report import html_page
    from llmctl.evaluate.scoring import read_examples
    from llmctl.machine import machine_for

    reporter = ConsoleReporter()
    if report:
        _check_report(report, input_file)
    if checkpoints and settings.url:
        if not is_from_variable(context, "checkpoints"):
            raise UsageError("--checkpoints cannot apply with --url.", "Start the server with an --adapter for each.")
        reporter.note("Ignoring LLMCTL_CHECKPOINTS: with --url, the server's own adapters are compared.")
        checkpoints = None
    with open_source(input_file, prompt_field, reporter) as source:
        examples, bad = read_examples(source, reporter, raw, limit)
    if missing := sum(example.reference is None for _, example in examples):
        reporter.warn(f"{missing:,} of {len(examples):,} rows have no reference answer, so they are not scored.")
    with machine_for(settings, reporter) as machine:
        if checkpoints:
            named = () if settings.origin else settings.adapters
            settings = with_adapters(settings, (*machine.checkpoints(str(checkpoints)), *named))
        with machine.open_engine(settings) as engine:
            comparison = comparing.compare(engine, examples, settings.sampling, reporter)
    comparison = replace(comparison, skipped=comparison.skipped + bad)
    if as_json:
        print_json(comparison.to_json())
    else:
        _show(comparison)
    if report:
        report.write_text(html_page(comparison, Path(source.name).name), encoding="utf-8", errors="replace")
        reporter.note(f"The report is in {report}.")
    if comparison.skipped:
        reporter.warn(f"Rows left out: {comparison.skipped:,}.")
        raise typer.Exit(1)


def _check_report(report: Path, input_file: Path) -> None:
    """Before the work and not after it. Only an earlier report may be replaced."""
    check_not_input(report, input_file)
    if report.is_dir():
        raise UsageError(f"{report} is a folder.", "--report takes the name of a file.")
    if report.is_file():
        with report.open("rb") as file:
            start = file.read(1024)
        if start and _REPORT_MARK not in start:
            raise LlmctlError(f"{report} exists, and is not a report of llmctl's.", "Name another file.")
    report.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(report if report.exists() else report.parent, os.W_OK):
        raise LlmctlError(f"Cannot write {report}.", "Name another file.")


def _show(comparison: "Comparison") -> None:
    from llmctl.evaluate.report import HEADINGS, LEGEND, cells

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(HEADINGS[0], overflow="fold")
    for heading in HEADINGS[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    rows = [cells(comparison, standing) for standing in comparison.ranking]
    for row in rows:
        table.add_row(*(Text(safe(cell.text), "bold green" if cell.best else "") for cell in row))
    out.print(table)
    out.print(f"\nRows: {len(comparison.cases):,}. {comparison.verdict()}", soft_wrap=not out.is_terminal)
    if any("≈" in cell.text for row in rows for cell in row[1:]):
        out.print(LEGEND, style="dim", soft_wrap=not out.is_terminal)
