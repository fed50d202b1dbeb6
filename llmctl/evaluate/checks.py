"""The checks that compare makes of its rows and options, before any model is loaded."""

from collections.abc import Sequence

from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.facts import Setup
from llmctl.core.reporter import Reporter
from llmctl.core.request import Form
from llmctl.core.training import RAW_TEMPLATE
from llmctl.core.wording import some
from llmctl.data.answer_kinds import guess_kind, key_of
from llmctl.data.conversations import Answer
from llmctl.data.examples import INCOMPLETE, WORD_ALIKE, Example
from llmctl.data.rows import Row
from llmctl.data.training import is_chat
from llmctl.evaluate.load_groups import LoadGroups
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.tasks import make_task
from llmctl.evaluate.tasks.base import Task


def check_prompts(rows: Sequence[Row], loss_only: bool) -> None:
    """Refuses prompts that lack a part of their row, or hold their own answer: a verdict on them would mislead."""
    for row in rows:
        example = row.examples[0]
        is_scored_whole = example.is_text_only and loss_only
        if not example.is_incomplete or is_scored_whole:
            continue
        if example.is_text_only:
            fix = "To compare by the loss of each whole text, pass --loss-only. To have each continued, pass --raw."
        else:
            fix = "If the prompt is whole as it is, say so by naming it with --prompt-field."
        message = f"Answers to the prompt on line {row.record.line} would not show which model is better."
        raise LlmctlError(f"{message} {example.caveat}", fix, code=INCOMPLETE)


def check_text_pairs(examples: Sequence[Example], groups: LoadGroups) -> None:
    """Refuses to guess a chat template for rows that TRL trains on with none."""
    if not any(example.is_text_pair for example in examples):
        return
    for name in groups.order:
        template = Setup.from_json(groups.setups[name]).template if name in groups.setups else None
        if template is None or (template.is_guess and template.value != RAW_TEMPLATE):
            raise LlmctlError(
                f'The rows are a plain "prompt" and "completion", and nothing shows if {name} was trained on such '
                "rows with a chat template. TRL uses none.",
                "Pass --raw for no template, or --prompt-field prompt for the chat template.",
                code=INCOMPLETE,
            )


def check_wording(examples: Sequence[Example], groups: LoadGroups, is_prompt_chosen: bool) -> None:
    """Refuses bare questions for an adapter whose script worded each one. Messages are taken to be worded already."""
    if groups.wording and not is_prompt_chosen and not all(map(is_chat, examples)):
        raise LlmctlError(f"{groups.wording} These rows would be sent without that.", WORD_ALIKE, code=INCOMPLETE)


def check_references(examples: Sequence[Example], has_scorer: bool, loss_only: bool, reporter: Reporter) -> None:
    """Warns of rows that cannot be scored, and refuses a loss with nothing to take it of."""
    lacking = [example for example in examples if example.reference is None and not example.is_text_only]
    all_lack = len(lacking) == len(examples)
    if not lacking or (has_scorer and all_lack):
        return
    unused = lacking[0].keys.unused
    fix = f"If one of {some(map(repr, unused))} holds it, name that with --reference-field." if unused else ""
    if loss_only and all_lack:
        raise LlmctlError("No row has a reference answer, so there is no loss.", fix or None)
    reporter.warn(
        f"{len(lacking):,} of {len(examples):,} rows have no reference answer, so they are not scored. {fix}".strip()
    )


def choose_task(name: str, examples: Sequence[Example], form: Form, reporter: Reporter) -> Task:
    """Returns the named task, or for "auto" the task that the references suggest. Warns of unfit references."""
    references = [example.answer for example in examples if example.reference is not None]
    if name == "auto" and references:
        name, why = ("label", "--choices is given") if form.choices else guess_kind(references)
        reporter.note(f"Task: {name}, since {why}. --task overrules that.")
    has_tools = any(example.request.tools for example in examples)
    task = make_task(name, references, form.choices or (), has_tools)
    if task.name != "text":
        unfit = sum(not task.mark(reference, reference).scores for reference in references)
        if unfit:
            reporter.warn(
                f"{unfit:,} of {len(references):,} references hold no {name}, so that metric leaves them out."
            )
    if form.choices:
        _warn_of_missing_choices(references, form.choices, reporter)
    return task


def _warn_of_missing_choices(references: Sequence[Answer], choices: Sequence[str], reporter: Reporter) -> None:
    allowed = {key_of(choice) for choice in choices}
    labels = dict.fromkeys(reference.shown or "" for reference in references)
    missing = [f"{label!r:.40}" for label in labels if key_of(label) not in allowed]
    if missing:
        reporter.warn(f"No model can get the references that --choices lacks: {some(missing)}.")


def check_rank_by(key: str | None, task: Task, has_scorer: bool, loss_only: bool) -> None:
    """Refuses a metric that this comparison will not measure."""
    measured = {"loss"} if loss_only else {"loss", "drift", *Task.metrics, *task.metrics}
    if has_scorer:
        measured.add("score")
    if key is None or key in measured:
        return
    fix = f"Use one of: {', '.join(metric for metric in METRICS if metric in measured)}."
    raise UsageError(f"--rank-by cannot be {key!r} here.", f"{fix} Or change --task." if key in METRICS else fix)
