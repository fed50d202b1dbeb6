"""Compares the base with adapters or checkpoints on the user's own examples. This is all that `llmctl compare` does."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llmctl.api.against import read_targets
from llmctl.api.machine import machine_for
from llmctl.api.row_files import AnyPath, canonical_encoding, check_replaceable, open_rows, read_form
from llmctl.core.errors import UsageError
from llmctl.core.reporter import SILENT, Recorder, Reporter, Unrepeated
from llmctl.core.request import Json
from llmctl.data.columns import UNCHOSEN, Chosen
from llmctl.evaluate import report as html_report
from llmctl.evaluate import rows_file
from llmctl.evaluate.compare import Comparison
from llmctl.evaluate.general_prompts import GeneralPrompt, read_general_prompts
from llmctl.evaluate.scorer import Scorer
from llmctl.evaluate.strengths import with_strengths
from llmctl.evaluate.verdict import Verdict, judge
from llmctl.evaluate.workflow import CompareOptions, compare_models
from llmctl.settings.intent import LoadSettings


@dataclass(frozen=True)
class CompareResult:
    """Each model's scores, and the verdict on which model to keep."""

    comparison: Comparison
    verdict: Verdict

    def to_json(self) -> Json:
        """Returns the object that `compare --json` prints."""
        return self.comparison.to_json() | {"verdict": self.verdict.to_json()}


def compare(
    settings: LoadSettings,
    reporter: Reporter = SILENT,
    *,
    input: AnyPath,
    checkpoints: AnyPath | None = None,
    against: AnyPath | Sequence[AnyPath] = (),
    strengths: str | float | Sequence[float] | None = None,
    general: AnyPath | None = None,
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
    schema: AnyPath | None = None,
    choices: str | Sequence[str] | None = None,
    temperature: float | None = None,
    report: AnyPath | None = None,
    rows: AnyPath | None = None,
    on_scored: Callable[[CompareResult], None] | None = None,
) -> CompareResult:
    """Scores the base and each adapter on the rows of `input`, and writes the `report` and `rows` files if named.

    The keywords are the command's flags. Answers are greedy unless `temperature` is given: the settings' own
    temperature is not used, since it may come from a file and be meant for chat.

    `on_scored` gets the result before the files are written, so that a failure to write them does not lose it.
    """
    encoding = canonical_encoding(encoding)
    if checkpoints is not None and settings.url:
        raise UsageError("--checkpoints cannot apply with --url.", "Start the server with an --adapter for each.")
    general_path = Path(general) if general else None
    settings = with_strengths(settings, strengths)
    options = CompareOptions(
        checkpoints=None if checkpoints is None else str(checkpoints),
        limit=limit,
        task=task,
        scorer=Scorer(Path(scorer)) if scorer else None,
        rank_by=rank_by,
        target_accuracy=target_accuracy,
        loss_only=loss_only,
        raw=raw,
        form=read_form(schema, choices, reporter),
        temperature=temperature or 0,
        with_drift_examples=report is not None,
        general=_read_general(general_path, encoding, reporter) if general_path else (),
    )
    if against:
        options = replace(options, against=read_targets(against, settings, options))
        settings = replace(settings, api_key=None)
    input_path = Path(input)
    report_path = Path(report) if report else None
    rows_path = Path(rows) if rows else None
    if report_path:
        check_replaceable(report_path, "--report", html_report.START, input_path, general_path, rows_path)
    if rows_path:
        check_replaceable(rows_path, "--rows", rows_file.START, input_path, general_path)

    recorder = Recorder(reporter, sys.maxsize)  # The report repeats every warning.
    reporter = Unrepeated(recorder)
    with open_rows(input_path, Chosen(prompt_field, reference_field), reporter, encoding) as source:
        comparison = compare_models(settings, source, options, partial(machine_for, settings, reporter), reporter)
    result = CompareResult(comparison, judge(comparison))
    if on_scored:
        on_scored(result)
    for warning in result.verdict.warnings:
        reporter.warn(warning)

    if report_path:
        warnings = [text for severity, text in recorder.said if severity == "warning"]
        html_report.write_report(report_path, comparison, result.verdict, Path(source.name).name, warnings)
        reporter.note(f"The report is in {report_path}.")
    if rows_path:
        rows_file.write_rows(comparison, rows_path)
        reporter.note(f"The answers are in {rows_path}.")
    return result


def _read_general(path: Path, encoding: str | None, reporter: Reporter) -> tuple[GeneralPrompt, ...]:
    with open_rows(path, UNCHOSEN, reporter, encoding) as source:
        return read_general_prompts(source, reporter)
