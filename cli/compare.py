"""`llmctl compare`: the base against adapters or checkpoints, on the user's own examples."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from llmctl.cli.batch_common import (
    Choices,
    PromptField,
    Raw,
    ReferenceField,
    SchemaFile,
    check_replaceable,
    open_source,
    read_form,
)
from llmctl.cli.console import ConsoleReporter, print_json
from llmctl.cli.options import is_from_variable, with_settings
from llmctl.data.columns import Chosen
from llmctl.errors import LlmctlError, UsageError
from llmctl.evaluate.metrics import METRICS
from llmctl.prompts.messages import has_images
from llmctl.reporter import Reporter, Unrepeated
from llmctl.request import Form
from llmctl.settings import SSH, URL, Settings
from llmctl.settings.chain import with_adapters
from llmctl.wording import some

if TYPE_CHECKING:
    from llmctl.data.examples import Example
    from llmctl.evaluate.answers import Answers, Asking
    from llmctl.evaluate.lineup import Lineup
    from llmctl.evaluate.tasks.base import Task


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
    from llmctl.cli.compare_view import show
    from llmctl.evaluate import compare as comparing
    from llmctl.evaluate import report as page
    from llmctl.evaluate import rows_file as listing
    from llmctl.evaluate.answers import Asking
    from llmctl.evaluate.scorer import Scorer
    from llmctl.evaluate.scoring import read_rows
    from llmctl.evaluate.verdict import judge

    reporter, form = Unrepeated(ConsoleReporter()), read_form(schema_file, choices)
    if loss_only and (
        flag := "--scorer" if scorer_file else "--schema" if schema_file else "--choices" * bool(choices)
    ):
        raise UsageError(f"{flag} needs answers, and --loss-only generates none.")
    if report:
        check_replaceable(report, "--report", page.START, input_file, rows_file)
    if rows_file:
        check_replaceable(rows_file, "--rows", listing.START, input_file)
    scorer = Scorer(scorer_file) if scorer_file else None
    with open_source(input_file, Chosen(prompt_field, reference_field), reporter) as source:
        rows, bad = read_rows(source, reporter, raw, limit)
    examples = [row.examples[0] for row in rows]
    _check_references(examples, scorer is not None, loss_only, reporter)
    task = _task(task_name, examples, form, Reporter() if loss_only else reporter)
    _check_rank_by(rank_by, task, scorer is not None, loss_only)
    asking = Asking(settings.sampling, form, loss_only, with_examples=report is not None)
    settings = replace(settings, only_images=all(has_images(each.request.messages) for each in examples))
    lineup, answers = _answer(
        settings, _run_folder(context, settings, checkpoints, reporter), examples, asking, reporter
    )

    comparison = comparing.compare(rows, answers, lineup.order, task, scorer, loss_only, reporter)
    lines = {case.line for case in comparison.cases}
    known = lineup.trained_on and [line for index in lineup.trained_on if (line := rows[index].record.line) in lines]
    comparison = replace(
        comparison, skipped=comparison.skipped + bad, rank_by=rank_by, twins=lineup.twins, trained_on=known
    )
    if loss_only and not comparison.ranked_by:
        raise LlmctlError("This engine cannot score a reference, so there is no loss.", "Leave out --loss-only.")
    if rank_by and rank_by != comparison.ranked_by:
        reporter.warn(f"There is no {rank_by} to rank by.")
    elif not rank_by and comparison.ranked_by == "chrf":
        reporter.warn("This engine cannot score a reference, so there is no loss; the ranking is by chrF.")
    verdict = judge(comparison)
    if as_json:
        print_json(comparison.to_json() | {"verdict": verdict.to_json()})
    else:
        show(comparison, verdict)
    for warning in verdict.warnings:
        reporter.warn(warning)
    if rows_file:
        listing.write_rows(comparison, rows_file)
        reporter.note(f"The answers are in {rows_file}.")
    if report:
        report.write_text(
            page.html_page(comparison, verdict, Path(source.name).name), encoding="utf-8", errors="replace"
        )
        reporter.note(f"The report is in {report}.")
    for what, count in (("left out", comparison.skipped), ("that the scorer failed on", comparison.unscored)):
        if count:
            reporter.warn(f"Rows {what}: {count:,}.")
    if comparison.skipped or comparison.unscored:
        raise typer.Exit(1)


def _check_references(examples: "list[Example]", has_scorer: bool, loss_only: bool, reporter: Reporter) -> None:
    from llmctl.data.examples import TEXT_ONLY

    lacking = [each for each in examples if each.reference is None and each.caveat != TEXT_ONLY]
    if not lacking or (has_scorer and len(lacking) == len(examples)):
        return
    unused = lacking[0].keys.unused
    fix = f"If one of {some(map(repr, unused))} holds it, name that with --reference-field." if unused else ""
    if loss_only and len(lacking) == len(examples):
        raise LlmctlError("No row has a reference answer, so there is no loss.", fix or None)
    reporter.warn(
        f"{len(lacking):,} of {len(examples):,} rows have no reference answer, so they are not scored. {fix}".strip()
    )


def _task(name: str, examples: "list[Example]", form: Form, reporter: Reporter) -> "Task":
    from llmctl.evaluate.tasks import guess_task, make_task
    from llmctl.evaluate.tasks.labels import key_of

    references = [each.answer for each in examples if each.reference is not None]
    if name == "auto" and references:
        name, why = ("label", "--choices is given") if form.choices else guess_task(references)
        reporter.note(f"Task: {name}, since {why}. --task overrules that.")
    task = make_task(name, references, form.choices or (), any(each.request.tools for each in examples))
    if task.name != "text" and (unfit := sum(not task.mark(each, each).scores for each in references)):
        reporter.warn(f"{unfit:,} of {len(references):,} references hold no {name}, so that metric leaves them out.")
    allowed = {*map(key_of, form.choices or ())}
    if allowed and (
        others := {each.shown or "": None for each in references if key_of(each.shown or "") not in allowed}
    ):
        reporter.warn(f"No model can get the references that --choices lacks: {some(f'{x!r:.40}' for x in others)}.")
    return task


def _check_rank_by(key: str | None, task: "Task", has_scorer: bool, loss_only: bool) -> None:
    from llmctl.evaluate.tasks.base import Task

    measured = {"loss"} if loss_only else {"loss", "drift", *Task.metrics, *task.metrics, *["score"] * has_scorer}
    if key is not None and key not in measured:
        keys = ", ".join(metric for metric in METRICS if metric in measured)
        raise UsageError(
            f"--rank-by cannot be {key!r} here.", f"Use one of: {keys}." + " Or change --task." * (key in METRICS)
        )


def _run_folder(
    context: typer.Context, settings: Settings, checkpoints: Path | None, reporter: Reporter
) -> Path | None:
    if not (checkpoints and settings.url):
        return checkpoints
    if not is_from_variable(context, "checkpoints"):
        raise UsageError("--checkpoints cannot apply with --url.", "Start the server with an --adapter for each.")
    reporter.note("Ignoring LLMCTL_CHECKPOINTS: with --url, the server's own adapters are compared.")
    return None


def _answer(
    settings: Settings, run: Path | None, examples: "list[Example]", asking: "Asking", reporter: Reporter
) -> "tuple[Lineup, Answers]":
    from llmctl.evaluate.answers import gather
    from llmctl.evaluate.lineup import Lineup, prompt_key
    from llmctl.machine import machine_for

    with machine_for(settings, reporter) as machine:
        if run:
            named = () if settings.origin else settings.adapters
            settings = with_adapters(settings, (*machine.checkpoints(str(run)), *named))
        lineup = Lineup() if settings.url else Lineup(**machine.line_up(settings, [*map(prompt_key, examples)]))
        with closing(machine.engines(lineup.settings(settings))) as engines:
            return lineup, gather(engines, examples, asking, lineup.system, reporter)
