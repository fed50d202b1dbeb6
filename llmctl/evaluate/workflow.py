"""Runs compare from start to end: from a file of rows to a Comparison."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.facts import Setup
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE, Form
from llmctl.core.training import Head
from llmctl.data.examples import Example
from llmctl.data.input_file import InputFile
from llmctl.evaluate import checks
from llmctl.evaluate.against.copies import Copies
from llmctl.evaluate.against.target import Target
from llmctl.evaluate.answers import Answers, AskOptions
from llmctl.evaluate.compare import Comparison
from llmctl.evaluate.general_prompts import GeneralPrompt
from llmctl.evaluate.heads import HeadComparison, models_with_heads
from llmctl.evaluate.load_groups import LoadGroups, prompt_key
from llmctl.evaluate.loads import Loads, ModelHost
from llmctl.evaluate.marking import mark_answers, sum_up
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.scorer import Scorer
from llmctl.evaluate.scoring import read_rows
from llmctl.evaluate.setups import Conditions, conditions_of
from llmctl.evaluate.target_accuracy import check_target, find_thresholds
from llmctl.evaluate.tasks.heads import Pairs, Regression
from llmctl.evaluate.tasks.labels import Labels
from llmctl.prompts.messages import has_images
from llmctl.settings.chain import with_adapters
from llmctl.settings.intent import LoadSettings, with_intent

_HEAD_METRICS = (*Pairs.metrics, *Regression.metrics, "accuracy", "macro_f1")


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The options of `llmctl compare`, beside those that choose and load the models."""

    checkpoints: str | None = None  # A run's folder, on the machine that has the models.
    against: Sequence[Target] = ()  # The deployed copies.
    limit: int | None = None
    task: str = "auto"
    scorer: Scorer | None = None
    rank_by: str | None = None
    target_accuracy: float | None = None
    loss_only: bool = False
    raw: bool = False
    form: Form = field(default_factory=Form)
    temperature: float = 0  # The settings' temperature is not used: it may be from a file, and meant for chat.
    with_drift_examples: bool = False
    general: tuple[GeneralPrompt, ...] = ()  # The user's own prompts for drift.

    def __post_init__(self) -> None:
        check_target(self.target_accuracy, self.loss_only)
        needs_answers = {"--scorer": self.scorer, "--schema": self.form.schema, "--choices": self.form.choices}
        for flag, value in needs_answers.items():
            if self.loss_only and value is not None:
                raise UsageError(f"{flag} needs answers, and --loss-only generates none.")
        if self.loss_only and self.general:
            raise UsageError("--general needs answers, and --loss-only generates none.")


def compare_models(
    settings: LoadSettings,
    source: InputFile,
    options: CompareOptions,
    connect: Callable[[], ModelHost],
    reporter: Reporter,
) -> Comparison:
    """Has the base and each adapter answer the rows of `source`, and scores them.

    `connect` reaches the machine that has the models. It is not called until the rows have been checked.
    """
    workflow = Workflow(settings, source, options, reporter)
    with closing(Loads(connect, reporter)) as loads:
        if options.checkpoints:
            named = () if settings.intent.origin else settings.adapters
            settings = with_adapters(settings, (*loads.host.checkpoints(options.checkpoints), *named))
        groups, answers = workflow.answer(loads, settings)
    if loads.cached:
        reporter.note(f"Answers and losses that were in the cache already: {loads.cached:,}.")
    return workflow.sum_up(groups, answers, settings)


class Workflow:
    """The steps of a comparison on one file of rows. `--watch` repeats them for each checkpoint."""

    def __init__(self, settings: LoadSettings, source: InputFile, options: CompareOptions, reporter: Reporter) -> None:
        """Reads and checks the rows, and chooses the task. No model is needed for that."""
        self._options = options
        self._reporter = reporter
        self._is_prompt_chosen = bool(source.chosen.prompt)
        self._rows, self._bad_rows = read_rows(source, reporter, options.raw, options.limit)
        self._examples = [row.examples[0] for row in self._rows]
        has_scorer = options.scorer is not None
        checks.check_prompts(self._rows, options.loss_only)
        checks.check_references(self._examples, has_scorer, options.loss_only, reporter)
        self._task = checks.choose_task(options.task, self._examples, options.form, SILENT)
        self._heads: HeadComparison | None = None
        if options.rank_by not in _HEAD_METRICS:  # Those wait until it is known whether the models have heads.
            checks.check_rank_by(options.rank_by, self._task, has_scorer, options.loss_only)
        self._copies = Copies(options.against, options.form, reporter)
        self._copies.prepare(self._rows, source)

        sampling = replace(settings.sampling, temperature=options.temperature)
        self._ask_options = AskOptions(
            sampling, options.form, options.loss_only, options.with_drift_examples, options.general, raw=options.raw
        )

    def answer(self, loads: Loads, settings: LoadSettings) -> tuple[LoadGroups, Answers]:
        """Has the base and the settings' adapters answer the rows."""
        needs_images = all(has_images(example.request.messages) for example in self._examples)
        settings = with_intent(settings, comparing=True, needs_images=needs_images)
        groups = _load_groups(loads.host, settings, self._examples)
        self._settle_task(groups)
        checks.check_text_pairs(self._examples, groups)
        checks.check_wording(self._examples, groups, is_prompt_chosen=self._is_prompt_chosen)
        ask_options = replace(self._ask_options, longest_label=self._longest_label() if groups.order else None)
        answers = loads.answer(settings, groups, self._examples, ask_options)
        examples = self._examples
        if any(example.grounding for example in examples):  # Only now is it known how their boxes are written.
            examples = answers.as_given(examples)
            self._task = checks.choose_task(self._options.task, examples, self._options.form, SILENT)
        self._copies.add_answers(answers, examples, groups)
        self._copies.diagnose(answers, examples, loads, groups, settings)
        return groups, answers

    def _settle_task(self, groups: LoadGroups) -> None:
        """Says which task the rows are marked for, now that the models are known. Heads decide it for themselves."""
        options = self._options
        heads = models_with_heads({name: Head.from_json(head) for name, head in groups.heads.items()})
        if heads:
            self._heads = HeadComparison.of(heads, groups.order, self._examples)
            self._task = self._heads.task()
            _check_options_suit_heads(options, self._heads)
            asks_base = BASE in heads or not self._heads.has_only_heads
            self._ask_options = replace(self._ask_options, heads=self._heads, asks_base=asks_base)
        elif not options.loss_only:
            checks.choose_task(options.task, self._examples, options.form, self._reporter)
        checks.check_rank_by(options.rank_by, self._task, options.scorer is not None, options.loss_only)

    def _longest_label(self) -> int | None:
        """Returns the length of the task's longest label, or None if the rest of a longer answer could matter."""
        task = self._task
        is_judged_by_label = self._options.scorer is None and self._options.rank_by in (None, *task.judged_by)
        return task.longest if isinstance(task, Labels) and is_judged_by_label else None

    def sum_up(self, groups: LoadGroups, answers: Answers, settings: LoadSettings) -> Comparison:
        """Marks the answers, and returns each model's figures."""
        options = self._options
        reporter = self._reporter
        heads = self._heads
        rows = [heads.with_reference(row) for row in self._rows] if heads else self._rows
        task = self._task
        marked_by = None if options.loss_only else task
        marked = mark_answers(rows, answers, groups.order, marked_by, options.scorer, reporter)
        compared = [case.example for case in marked.cases]
        lines = [row.record.line for row in rows]
        local_models = [model for model in marked.models if model not in self._copies.names]
        agreements = self._copies.agreements(marked)
        samplings = {model: answers.samplings[model] for model in local_models}
        conditions = conditions_of(groups, samplings, compared, self._ask_options, settings)
        if any(answer.is_abandoned for case in marked.cases for answer in case.answers.values()):
            remark = "The base was cut off once its answer was too long to be a label."
            conditions = replace(conditions, remarks=[*conditions.remarks, remark])
        standings = [sum_up(model, marked.cases, task, answers.drifts.get(model)) for model in local_models]
        if heads and heads.has_only_heads:  # Nothing was sampled or cut off, and the rows set no template aside.
            standings = [replace(standing, cut_off=None) for standing in standings]
            setups = {name: Setup.from_json(groups.setups[name]) for name in local_models}
            conditions = Conditions(setups, samplings={}, remarks=[], rows_differ=False)
        comparison = Comparison(
            task=task,
            standings=standings,
            copies=[sum_up(name, marked.cases, task, None) for name in agreements],
            agreements=agreements,
            cases=marked.cases,
            base_name=answers.base_name,
            conditions=conditions,
            skipped=self._bad_rows + len(rows) - len(marked.cases),
            unscored=marked.unscored,
            left_out=answers.left_out | marked.left_out,
            rank_by=options.rank_by,
            duplicates=groups.duplicates,
            steps=groups.steps,
            scaled=groups.scaled,
            takes_strengths=groups.takes_strengths,
            trained_on=_lines_trained_on(groups, lines, {case.line for case in marked.cases}),
        )
        if options.target_accuracy is not None:
            comparison = replace(comparison, thresholds=find_thresholds(comparison, options.target_accuracy))
        if not heads:
            _check_ranking(comparison, options, reporter)
        return comparison


def _check_options_suit_heads(options: CompareOptions, heads: HeadComparison) -> None:
    """Raises UsageError for an option that these heads would leave without effect."""
    only_heads = heads.has_only_heads
    unsuited = {
        "--against": options.against,
        "--task": options.task not in ("auto", heads.task().name),
        "--schema": options.form.schema is not None,
        "--choices": only_heads and options.form.choices,
        "--general": only_heads and options.general,
        "--temperature": only_heads and options.temperature,
        "--loss-only": not only_heads and options.loss_only,
        "--target-accuracy": options.target_accuracy and isinstance(heads.task(), Regression),
    }
    if flag := next((flag for flag, is_given in unsuited.items() if is_given), None):
        raise UsageError(f"{flag} does not apply to {heads.head.description}.", code="unsupported")


def _load_groups(host: ModelHost, settings: LoadSettings, examples: Sequence[Example]) -> LoadGroups:
    if settings.url:
        with closing(host.engines([settings])) as engines:
            return LoadGroups.from_server(next(engines).info)
    return LoadGroups(**host.group_loads(settings, [prompt_key(example) for example in examples]))


def _lines_trained_on(groups: LoadGroups, lines: list[int], compared: set[int]) -> list[int] | None:
    """Returns the line numbers of the compared rows that are training rows, or None if that is not known."""
    if groups.trained_on is None:
        return None
    return [lines[index] for index in groups.trained_on if lines[index] in compared]


def _check_ranking(comparison: Comparison, options: CompareOptions, reporter: Reporter) -> None:
    """Says so if the table cannot be ordered as was expected."""
    ranked_by = comparison.ranked_by
    no_loss = "This engine cannot score a reference, so there is no loss"
    if options.loss_only and not ranked_by:
        raise LlmctlError(f"{no_loss}.", "Leave out --loss-only.")
    if options.rank_by and options.rank_by != ranked_by:
        reporter.warn(f"There is no {options.rank_by} to rank by.")
    elif not options.rank_by and ranked_by not in (None, "loss", "score"):
        reporter.warn(f"{no_loss}; the ranking is by {METRICS[str(ranked_by)].name}.")
