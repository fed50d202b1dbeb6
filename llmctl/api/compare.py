"""Compares the base with adapters or checkpoints on the user's own examples. This is all that `llmctl compare` does."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from llmctl.api.against import read_targets
from llmctl.api.compare_blocks import comparison_blocks, history_blocks
from llmctl.api.head_columns import with_heads_columns
from llmctl.api.keywords import check_switches, checked, sampling_from, settings_for
from llmctl.api.machine import machine_for
from llmctl.api.row_files import (
    AnyPath,
    Choices,
    Rows,
    Schema,
    canonical_encoding,
    check_replaceable,
    checked_path,
    chosen_fields,
    open_rows,
    path_of_rows,
    read_form,
)
from llmctl.api.stderr_reporter import reporter_or_stderr
from llmctl.core.display import Block, Displayed
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.reporter import Recorder, Reporter, Unrepeated
from llmctl.core.request import Json
from llmctl.data.columns import UNCHOSEN
from llmctl.evaluate import report as html_report
from llmctl.evaluate import rows_file
from llmctl.evaluate.compare import Comparison
from llmctl.evaluate.general_prompts import GeneralPrompt, read_general_prompts
from llmctl.evaluate.history import History
from llmctl.evaluate.loads import Loads
from llmctl.evaluate.scorer import Scorer
from llmctl.evaluate.strengths import with_strengths
from llmctl.evaluate.verdict import Verdict, judge
from llmctl.evaluate.watch import Watch, check_watchable
from llmctl.evaluate.workflow import CompareOptions, Workflow, compare_models
from llmctl.settings import SSH, URL, Settings
from llmctl.settings.options import plain_value

TaskOption = Literal["auto", "label", "json", "number", "text"]


@dataclass(frozen=True, repr=False)
class CompareResult(Displayed):
    """Each model's scores, and the verdict on which model to keep."""

    comparison: Comparison
    verdict: Verdict
    history: History | None = None  # The run's checkpoints in order, if it was watched.

    def to_json(self) -> Json:
        """Returns the object that `compare --json` prints."""
        watched = {"watch": self.history.to_json()} if self.history else {}
        return self.comparison.to_json() | {"verdict": self.verdict.to_json()} | watched

    def _blocks(self) -> Iterator[Block]:
        if self.history:
            yield from history_blocks(self.history)
        yield from comparison_blocks(self.comparison, self.verdict)


def compare(
    adapter: AnyPath | Sequence[AnyPath] | None = None,
    *,
    input: Rows,
    checkpoints: AnyPath | None = None,
    against: AnyPath | Sequence[AnyPath] = (),
    strengths: str | float | Sequence[float] | None = None,
    general: Rows | None = None,
    watch: bool = False,
    limit: int | None = None,
    task: str = "auto",
    scorer: AnyPath | None = None,
    rank_by: str | None = None,
    target_accuracy: float | None = None,
    loss_only: bool = False,
    prompt_field: str | None = None,
    reference_field: str | None = None,
    encoding: str | None = None,
    raw: bool = False,
    schema: Schema | None = None,
    choices: Choices | None = None,
    temperature: float | None = None,
    report: AnyPath | None = None,
    rows: AnyPath | None = None,
    on_scored: Callable[[CompareResult], None] | None = None,
    on_checkpoint: Callable[[History, Verdict], None] | None = None,
    settings: Settings | None = None,
    reporter: Reporter | None = None,
    **model_options: Any,
) -> CompareResult:
    """Scores the base and each adapter on the rows of `input`, and writes the `report` and `rows` files if named.

    The keywords are the command's flags, and `settings` may stand in for those that choose and load the models.
    Rows are a path, a list or a DataFrame. Notes, warnings and progress go to stderr, unless a `reporter` is given.

    Answers are greedy unless `temperature` is given: the settings' own temperature is not used, since it may come from
    a file and be meant for chat.

    `on_scored` gets the result before the files are written, so that a failure to write them does not lose it.

    With `watch`, it returns when the run ends or on Ctrl-C. After each checkpoint, it writes the files again and calls
    `on_checkpoint`, which by default gives the reporter the table so far.
    """
    reporter = reporter_or_stderr(reporter)
    targets = checked("against", against, list[str])
    temperature = sampling_from({"temperature": temperature}).temperature
    keywords = model_options | {"adapter": adapter, "temperature": temperature if settings is None else None}
    settings = settings_for(
        "compare", keywords, reporter, given=settings, remote=(*URL, *SSH), has_other_server=bool(targets)
    )
    check_switches(watch=watch, loss_only=loss_only, raw=raw)
    encoding = canonical_encoding(encoding)
    run_folder = checked("checkpoints", checkpoints, str)
    if checkpoints is not None and settings.url:
        raise UsageError("--checkpoints cannot apply with --url.", "Start the server with an --adapter for each.")
    scorer_path = checked_path("scorer", scorer)
    settings = with_strengths(settings, plain_value(strengths))
    options = CompareOptions(
        checkpoints=run_folder,
        limit=checked("limit", limit, int, low=1),
        task=checked("task", task, TaskOption),
        scorer=Scorer(scorer_path, remembers=watch) if scorer_path else None,
        rank_by=checked("rank_by", rank_by, str),
        target_accuracy=plain_value(target_accuracy),
        loss_only=loss_only,
        raw=raw,
        form=read_form(schema, choices, reporter),
        temperature=temperature or 0,
        with_drift_examples=report is not None,
        general=() if general is None else _read_general(general, encoding, reporter),
    )
    if targets:
        options = replace(options, against=read_targets(targets, settings, options, encoding))
        settings = replace(settings, api_key=None)
    if watch:
        check_watchable(settings, options)
    input_path = path_of_rows(input)
    general_path = None if general is None else path_of_rows(general)
    report_path = checked_path("report", report)
    rows_path = checked_path("rows", rows)
    if report_path:
        check_replaceable(report_path, "--report", html_report.START, input_path, general_path, rows_path)
    if rows_path:
        check_replaceable(rows_path, "--rows", rows_file.START, input_path, general_path)

    recorder = Recorder(reporter, sys.maxsize)  # The report repeats every warning.
    reporter = Unrepeated(recorder)
    connect = partial(machine_for, settings, reporter)
    chosen = chosen_fields(prompt_field, reference_field)
    with open_rows(input, with_heads_columns(chosen, settings, run_folder), reporter, encoding) as source:
        files = _ResultFiles(report_path, rows_path, Path(source.name).name, recorder)
        if watch:
            workflow = Workflow(settings, source, options, reporter)
            with closing(Loads(connect, reporter)) as loads:
                watcher = Watch(str(run_folder), workflow, loads, settings, reporter)
                result = _judge_history(watcher.follow(partial(_update, files, on_checkpoint, reporter)))
        else:
            comparison = compare_models(settings, source, options, connect, reporter)
            result = CompareResult(comparison, judge(comparison))
    if on_scored:
        on_scored(result)
    for warning in result.verdict.warnings:
        reporter.warn(warning)
    files.write(result, reporter)
    return result


@dataclass(frozen=True)
class _ResultFiles:
    """The files of --report and --rows."""

    report: Path | None
    rows: Path | None
    title: str
    recorder: Recorder  # It has heard the warnings that the report repeats.

    def write(self, result: CompareResult, reporter: Reporter) -> None:
        if self.report:
            said = [text for severity, text in self.recorder.said if severity == "warning"]
            warnings = list(dict.fromkeys([*said, *result.verdict.warnings]))
            html_report.write_report(
                self.report, result.comparison, result.verdict, self.title, warnings, result.history
            )
            reporter.note(f"The report is in {self.report}.")
        if self.rows:
            rows_file.write_rows(result.comparison, self.rows)
            reporter.note(f"The answers are in {self.rows}.")


def _judge_history(history: History) -> CompareResult:
    """Returns the result of a watched run so far. Its verdict warns if the model to keep has been deleted."""
    verdict = judge(history.comparison)
    if warning := history.deletion_warning(verdict.best):
        verdict = replace(verdict, warnings=[warning, *verdict.warnings])
    return CompareResult(history.comparison, verdict, history)


def _update(
    files: _ResultFiles, on_checkpoint: Callable[[History, Verdict], None] | None, reporter: Reporter, history: History
) -> None:
    """Brings the files and the caller up to date with a watched run."""
    result = _judge_history(history)
    try:
        files.write(result, reporter)
    except LlmctlError as error:  # Excel locks a file that it shows. The next checkpoint tries again.
        reporter.warn(str(error))
    if on_checkpoint:
        on_checkpoint(history, result.verdict)
    else:
        reporter.note("\n".join([*map(str, history_blocks(history)), f"So far: {result.verdict.headline}"]))


def _read_general(rows: Rows, encoding: str | None, reporter: Reporter) -> tuple[GeneralPrompt, ...]:
    with open_rows(rows, UNCHOSEN, reporter, encoding, "general") as source:
        return read_general_prompts(source, reporter)
