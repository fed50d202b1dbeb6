"""`llmctl compare`: the base against adapters or checkpoints, on the user's own examples."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from llmctl.cli.batch_common import (
    Choices,
    Encoding,
    PromptField,
    Raw,
    ReferenceField,
    SchemaFile,
    check_replaceable,
    open_source,
    read_form,
)
from llmctl.cli.console import ConsoleReporter, print_json
from llmctl.cli.options import flagged_temperature, is_from_variable, with_settings
from llmctl.core.errors import UsageError
from llmctl.core.reporter import Recorder, Reporter, Unrepeated
from llmctl.data.columns import Chosen
from llmctl.settings import SSH, URL
from llmctl.settings.intent import LoadSettings


@with_settings(remote=(URL, SSH))
def compare(
    context: typer.Context,
    settings: LoadSettings,
    input_file: Annotated[
        Path,
        typer.Option("--input", "-i", metavar="FILE", help="Rows with reference answers, as generate reads them."),
    ],
    checkpoints: Annotated[
        Path | None, typer.Option("--checkpoints", metavar="DIR", help="Compare every checkpoint of this training run.")
    ] = None,
    limit: Annotated[int | None, typer.Option("--limit", metavar="N", min=1, help="Use only the first N rows.")] = None,
    task_name: Annotated[
        Literal["auto", "label", "json", "number", "text"],
        typer.Option("--task", help="How answers are marked. auto goes by the references.", show_default=False),
    ] = "auto",
    scorer_file: Annotated[
        Path | None,
        typer.Option("--scorer", metavar="FILE", help="Judge by a Python file's score(answer, reference, row)."),
    ] = None,
    rank_by: Annotated[
        str | None, typer.Option("--rank-by", metavar="KEY", help="Order and judge by this metric, such as macro_f1.")
    ] = None,
    loss_only: Annotated[bool, typer.Option("--loss-only", help="Generate nothing, which is far quicker.")] = False,
    prompt_field: PromptField = None,
    reference_field: ReferenceField = None,
    encoding: Encoding = None,
    raw: Raw = False,
    schema_file: SchemaFile = None,
    choices: Choices = None,
    report: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="Write an HTML page with charts and the answers.")
    ] = None,
    rows_file: Annotated[
        Path | None, typer.Option("--rows", metavar="FILE", help="Write every answer and its scores, as JSONL or .csv.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the table as JSON.")] = False,
) -> None:
    """Score the base against adapters or checkpoints on your examples, and say which to keep.

    Answers are greedy unless --temperature is given.

    \b
      llmctl compare -i valid.jsonl -a out/run-a -a out/run-b
      llmctl compare -i valid.jsonl --checkpoints out/run-a --report report.html
      llmctl compare -i tickets.xlsx --checkpoints out/run-a --choices billing,bug,other
    """
    from llmctl.api.machine import machine_for
    from llmctl.cli.compare_view import show
    from llmctl.evaluate import report as page
    from llmctl.evaluate import rows_file as listing
    from llmctl.evaluate.scorer import Scorer
    from llmctl.evaluate.verdict import judge
    from llmctl.evaluate.workflow import CompareOptions, compare_models

    recorder = Recorder(ConsoleReporter(), sys.maxsize)
    reporter = Unrepeated(recorder)
    options = CompareOptions(
        checkpoints=_run_folder(context, settings, checkpoints, reporter),
        limit=limit,
        task=task_name,
        scorer=Scorer(scorer_file) if scorer_file else None,
        rank_by=rank_by,
        loss_only=loss_only,
        raw=raw,
        form=read_form(schema_file, choices),
        # From the flag or its variable. With --url or --ssh, the settings cannot tell a file's from those.
        temperature=flagged_temperature(context) or 0,
        with_drift_examples=report is not None,
    )
    if report:
        check_replaceable(report, "--report", page.START, input_file, rows_file)
    if rows_file:
        check_replaceable(rows_file, "--rows", listing.START, input_file)
    with open_source(input_file, Chosen(prompt_field, reference_field), reporter, encoding) as source:
        comparison = compare_models(settings, source, options, partial(machine_for, settings, reporter), reporter)

    verdict = judge(comparison)
    if as_json:
        print_json(comparison.to_json() | {"verdict": verdict.to_json()})
    else:
        show(comparison, verdict)
    for warning in verdict.warnings:
        reporter.warn(warning)
    if report:
        warnings = [text for severity, text in recorder.said if severity == "warning"]
        page.write_report(report, comparison, verdict, Path(source.name).name, warnings)
        reporter.note(f"The report is in {report}.")
    if rows_file:
        listing.write_rows(comparison, rows_file)
        reporter.note(f"The answers are in {rows_file}.")
    if not comparison.is_whole:
        raise typer.Exit(1)


def _run_folder(
    context: typer.Context, settings: LoadSettings, checkpoints: Path | None, reporter: Reporter
) -> str | None:
    if checkpoints is None:
        return None
    if not settings.url:
        return str(checkpoints)
    if not is_from_variable(context, "checkpoints"):
        raise UsageError("--checkpoints cannot apply with --url.", "Start the server with an --adapter for each.")
    reporter.note("Ignoring LLMCTL_CHECKPOINTS: with --url, the server's own adapters are compared.")
    return None
