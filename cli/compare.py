"""`llmctl compare`: the base against adapters or checkpoints, on the user's own examples."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from llmctl.cli.console import ConsoleReporter, print_json
from llmctl.cli.failures import INTERRUPTED_EXIT_CODE
from llmctl.cli.options import flagged_temperature, is_from_variable, with_settings
from llmctl.cli.row_options import Choices, Encoding, PromptField, Raw, ReferenceField, SchemaFile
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
    against: Annotated[
        list[str] | None,
        typer.Option(
            "--against",
            metavar="[NAME=]TARGET",
            help="Check a deployed copy: a server's address, a GGUF file or saved answers. May be repeated.",
        ),
    ] = None,
    strengths: Annotated[
        str | None,
        typer.Option("--strengths", metavar="X,Y", help="Compare each adapter at these strengths, as in 0.5,0.75,1."),
    ] = None,
    general: Annotated[
        Path | None,
        typer.Option("--general", metavar="FILE", help="Rows outside the task, to check for forgetting on."),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Score each checkpoint as it is saved, on the CPU, until the run ends.")
    ] = False,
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
    target_accuracy: Annotated[
        float | None,
        typer.Option(
            "--target-accuracy", metavar="A", help="Find the confidence above which answers are this accurate, as 0.95."
        ),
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

    Answers are greedy unless --temperature is given. A classifier's head is marked by each row's label, and a reward
    model by its chosen and rejected answers.

    \b
      llmctl compare -i valid.jsonl -a out/run-a -a out/run-b
      llmctl compare -i valid.jsonl --checkpoints out/run-a --report report.html
      llmctl compare -i valid.jsonl -a out/run-a --against my-model=http://localhost:11434
      llmctl compare -i valid.jsonl --checkpoints out/run-a --watch
      llmctl compare -i tickets.xlsx --checkpoints out/run-a --choices billing,bug,other
    """
    from llmctl.api import compare as api
    from llmctl.cli.compare_view import show_comparison
    from llmctl.cli.watch_view import show_history, show_progress
    from llmctl.system import hardware

    def show(result: api.CompareResult) -> None:
        if as_json:
            print_json(result.to_json())
        else:
            if result.history:
                show_history(result.history)
            show_comparison(result.comparison, result.verdict)

    reporter = ConsoleReporter()
    if checkpoints and settings.url and is_from_variable(context, "checkpoints"):
        reporter.note("Ignoring LLMCTL_CHECKPOINTS: with --url, the server's own adapters are compared.")
        checkpoints = None
    if watch and not settings.ssh:
        hardware.lower_priority()
    result = api.compare(
        settings=settings,
        reporter=reporter,
        input=input_file,
        checkpoints=checkpoints,
        watch=watch,
        against=against or (),
        strengths=strengths,
        general=general,
        limit=limit,
        task=task_name,
        scorer=scorer_file,
        rank_by=rank_by,
        target_accuracy=target_accuracy,
        loss_only=loss_only,
        prompt_field=prompt_field,
        reference_field=reference_field,
        encoding=encoding,
        raw=raw,
        schema=schema_file,
        choices=choices,
        temperature=flagged_temperature(context),
        report=report,
        rows=rows_file,
        on_scored=show,
        on_checkpoint=show_progress,
    )
    if result.history and result.history.is_interrupted:
        raise typer.Exit(INTERRUPTED_EXIT_CODE)
    if not result.comparison.is_whole:
        raise typer.Exit(1)
