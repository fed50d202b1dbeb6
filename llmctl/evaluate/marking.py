"""Marks every model's answers, and sums them up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Json
from llmctl.core.wording import counted
from llmctl.data.conversations import NO_ANSWER
from llmctl.data.examples import Example
from llmctl.data.rows import Row
from llmctl.evaluate.answers import Answers, Prediction
from llmctl.evaluate.compare import Case, Standing
from llmctl.evaluate.drift import Drift
from llmctl.evaluate.load_groups import leave_out
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scorer import Scorer
from llmctl.evaluate.scoring import average_loss
from llmctl.evaluate.tasks.base import Mark, Summary, Task
from llmctl.evaluate.tasks.text import measure

_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Marked:
    """The rows that every model answered, with their marks."""

    models: list[str]
    cases: list[Case]
    left_out: dict[str, Json]
    unscored: int


def mark_answers(
    rows: Sequence[Row],
    answers: Answers,
    order: Sequence[str],
    task: Task | None,
    scorer: Scorer | None,
    reporter: Reporter,
) -> Marked:
    """Marks each answer for the task, which is None if there are only losses. `order` has the adapters' names."""
    left_out = _failed_models(answers, reporter)
    models = [model for model in answers.by_model if model not in left_out]
    models.sort(key=lambda model: order.index(model) if model in order else -1)
    cases = _common_cases(rows, models, answers, reporter)
    for model in models:
        warnings = [case.answers[model].warning for case in cases if case.answers[model].warning]
        if warnings:
            reporter.warn(f"{model}, in {len(warnings)} of {len(cases)} rows: {warnings[0]}")
    if task:
        cases = [replace(case, marks={model: _mark(task, case, model) for model in models}) for case in cases]
    unscored = _add_scores(scorer, cases, reporter) if scorer else 0
    return Marked(models, cases, left_out, unscored)


def _failed_models(answers: Answers, reporter: Reporter) -> dict[str, Json]:
    """Leaves out each model that answered under half as many rows as another: the rest would lose those rows too."""
    answered = {
        model: sum(isinstance(outcome, Prediction) for outcome in outcomes)
        for model, outcomes in answers.by_model.items()
    }
    most = max(answered.values())
    if not most:
        errors_of_last_model = list(answers.by_model.values())[-1]
        raise LlmctlError(f"No row could be answered. {errors_of_last_model[0]}")
    left_out = {}
    for model, outcomes in answers.by_model.items():
        if 2 * answered[model] < most:
            error = next(outcome for outcome in outcomes if isinstance(outcome, LlmctlError))
            message = f"It answered {answered[model]:,} of {counted(len(outcomes), 'row')}. {error.message}"
            left_out[model] = leave_out(model, LlmctlError(message, error.fix, code=error.code), reporter)
    return left_out


def _common_cases(rows: Sequence[Row], models: list[str], answers: Answers, reporter: Reporter) -> list[Case]:
    """Returns the rows that every model answered: averages over different rows would not be comparable."""
    cases = []
    failures = []
    for index, row in enumerate(rows):
        outcomes = {model: answers.by_model[model][index] for model in models}
        predictions = {model: outcome for model, outcome in outcomes.items() if isinstance(outcome, Prediction)}
        failed = next((model for model in models if model not in predictions), None)
        if failed:
            failures.append(f"Line {row.record.line} is left out, as {failed} failed on it: {outcomes[failed]}")
        else:
            cases.append(Case(row, _full_prompt_key(row.examples[0]), predictions))
    if not cases:
        raise LlmctlError(f"No row was answered by every model. {failures[0]}")
    for failure in failures[:_FAILURES_SHOWN]:
        reporter.warn(failure)
    return cases


def _full_prompt_key(example: Example) -> str:
    """Returns a key of all that the model is shown. The system prompt counts, as it may hold the row's document."""
    request = example.request
    turns = [
        (message.get("role"), message.get("content"), message.get("tool_calls")) for message in request.messages or ()
    ]
    return digest(repr((turns, request.prompt, request.tools)))


def _mark(task: Task, case: Case, model: str) -> Mark:
    """Marks a model's answer to a row by the task's metrics, and by those of free text."""
    reference = case.example_for(model).answer
    prediction = case.answers[model]
    if reference == NO_ANSWER:
        return Mark(prompt=case.prompt)
    mark = task.mark(reference, prediction.answer)
    scores = measure(prediction.text, reference.shown or "") | mark.scores
    return replace(mark, scores={metric: float(value) for metric, value in scores.items()}, prompt=case.prompt)


def _add_scores(scorer: Scorer, cases: list[Case], reporter: Reporter) -> int:
    """Adds the scorer's marks, and returns on how many rows it failed. Those get no score for any model."""
    failures = []
    with_reference = [case for case in cases if case.example.reference is not None]
    for case in with_reference or cases:  # If no row has a reference, the scorer must need none.
        scores = {}
        try:
            for model, answer in case.answers.items():
                scores[model] = scorer(answer.text, case.example_for(model).reference, case.row.record.fields)
        except LlmctlError as error:
            failures.append(f"The row on line {case.line} has no score: on the answer of {model}, {error}")
            continue
        for model, value in scores.items():
            case.marks[model].scores["score"] = value
    for failure in failures[:_FAILURES_SHOWN]:
        reporter.warn(failure)
    return len(failures)


def sum_up(model: str, cases: list[Case], task: Task, drift: Drift | None) -> Standing:
    """Returns one model's figures over all the rows."""
    averages = {}
    scored = [case for case in cases if case.has_losses and case.answers[model].loss]
    if scored:
        losses = [loss for case in scored if (loss := case.answers[model].loss)]
        averages["loss"] = replace(average_loss(losses), prompts=[case.prompt for case in scored])
    if not cases[0].marks:  # Nothing was generated.
        return Standing(model, averages, Summary(), cut_off=None, same_as_base=None, drift=None)

    marks = [case.marks[model] for case in cases]
    for metric in METRICS:
        having = [mark for mark in marks if metric in mark.scores]
        if having:
            values = [mark.scores[metric] for mark in having]
            averages[metric] = Average.unweighted(values, [mark.prompt for mark in having])
    task_marks = [mark for mark in marks if not mark.scores.keys().isdisjoint(task.metrics)]
    summary = task.summarise(task_marks) if task_marks else Summary()
    averages |= summary.averages
    if drift:
        averages["drift"] = drift.kl

    cut_off = sum(case.answers[model].cut_off for case in cases) / len(cases)
    same = [case.answers[BASE].matches(case.answers[model]) for case in cases if BASE in case.answers]
    same_as_base = sum(same) / len(same) if same else None
    return Standing(model, averages, summary, cut_off, same_as_base, drift)
