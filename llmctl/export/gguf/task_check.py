"""Measures the task's own metric on all the rows of --check: before the export, and in the programs that run it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmctl import loader
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import SILENT, OnlyProgress, Reporter
from llmctl.core.request import Form, Request
from llmctl.data.input_file import InputFile
from llmctl.data.rows import Row
from llmctl.evaluate import checks
from llmctl.evaluate.against.server import ask_engine, ask_server
from llmctl.evaluate.against.target import Outcome, client_request
from llmctl.evaluate.against.ties import is_same
from llmctl.evaluate.answers import Answers
from llmctl.evaluate.load_groups import leave_out
from llmctl.evaluate.marking import mark_answers, sum_up
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.scoring import read_rows
from llmctl.export.gguf.contents import GgufContents
from llmctl.export.gguf.serving import serving

_UNMERGED = "the unmerged model"


@dataclass(frozen=True)
class ProgramScore:
    """The task's metric of the written file, in one program."""

    program: str
    value: float
    changed_answers: int
    within_noise: bool  # The difference from the unmerged model may be chance.


@dataclass(frozen=True)
class TaskScores:
    """The task's metric before the export, and after it in each program that is installed."""

    metric: str  # A key of METRICS.
    rows: int
    before: float
    after: list[ProgramScore] = field(default_factory=list)


def score_task(
    contents: GgufContents, check_rows: InputFile, file: Path, programs: Sequence[str], reporter: Reporter
) -> TaskScores | None:
    """Scores the rows that have references, or returns None if there are none.

    The file is written by now, so a failure here is only a warning.
    """
    try:
        rows, _ = read_rows(check_rows, SILENT)
        rows = [row for row in rows if row.examples[0].reference is not None]
        return _score_rows(contents, rows, file, programs, reporter) if rows else None
    except LlmctlError as error:
        reporter.warn(f"The task's metric was not measured. {error.message}")
        return None


def _score_rows(
    contents: GgufContents, rows: list[Row], file: Path, programs: Sequence[str], reporter: Reporter
) -> TaskScores:
    checks.check_prompts(rows, loss_only=False)
    examples = [row.examples[0] for row in rows]
    task = checks.choose_task("auto", examples, Form(), SILENT)
    metric = next(key for key in task.judged_by if key != "loss")
    requests = [_greedy(example.request) for example in examples]
    answers = Answers(by_model=_ask_all(contents, requests, file, programs, reporter))
    marked = mark_answers(rows, answers, list(answers.by_model), task, None, reporter)
    if _UNMERGED not in marked.models:
        raise LlmctlError("The unmerged model could not answer most of the rows.")

    averages = {model: sum_up(model, marked.cases, task, None).averages[metric] for model in marked.models}
    before = averages.pop(_UNMERGED)
    after = []
    for program, average in averages.items():
        changed = sum(not is_same(case.answers[_UNMERGED], case.answers[program]) for case in marked.cases)
        after.append(ProgramScore(program, average.mean, changed, average.within_noise(before)))
    scores = TaskScores(metric, len(before.values), before.mean, after)
    _warn_of_loss(scores, reporter)
    return scores


def _greedy(request: Request) -> Request:
    return replace(request, model=None, sampling=replace(request.sampling, temperature=0))


def _ask_all(
    contents: GgufContents, requests: list[Request], file: Path, programs: Sequence[str], reporter: Reporter
) -> dict[str, list[Outcome]]:
    """Returns the answers of the unmerged model, and of the file in each program that can run it."""
    plan = contents.plan
    with loader.load(plan, OnlyProgress(reporter)) as engine:
        answers = {_UNMERGED: ask_engine(engine, requests, "Scoring the unmerged model", reporter)}
    sent = [client_request(request, Form(), plan.sampling.max_tokens) for request in requests]
    for program in programs:
        try:
            with serving(file, program, contents.threads, contents.server_options(file.absolute())) as settings:
                answers[program] = ask_server(settings, sent, f"Scoring the file in {program}", reporter)
        except LlmctlError as error:
            leave_out(program, error, reporter)
    return answers


def _warn_of_loss(scores: TaskScores, reporter: Reporter) -> None:
    metric = METRICS[scores.metric]
    for score in scores.after:
        if score.value < scores.before and not score.within_noise:
            reporter.warn(
                f"In {score.program}, {metric.name} falls from {metric.text(scores.before)} to "
                f"{metric.text(score.value)}, which is beyond noise. `llmctl compare --against` shows the answers "
                "that changed, and looks for the cause."
            )
