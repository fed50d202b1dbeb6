"""The deployed copies of one comparison: has each answer the rows, and sets it beside the closest local model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Form, Json
from llmctl.data.examples import Example
from llmctl.data.input_file import InputFile
from llmctl.data.rows import Row
from llmctl.engine.base import Engine
from llmctl.evaluate.against.diagnose import LocalModel, Pair, diagnose
from llmctl.evaluate.against.saved import SavedAnswers
from llmctl.evaluate.against.target import Outcome, Target, client_request
from llmctl.evaluate.against.ties import is_same
from llmctl.evaluate.agreement import Agreement, Diagnosis
from llmctl.evaluate.answers import Answers, Prediction
from llmctl.evaluate.load_groups import LoadGroups, leave_out
from llmctl.evaluate.loads import Loads
from llmctl.evaluate.marking import Marked
from llmctl.settings.intent import LoadSettings, with_intent


class Copies:
    """The copies that --against names. One that fails is named and left out, and the others go on."""

    def __init__(self, targets: Sequence[Target], form: Form, reporter: Reporter) -> None:
        self._targets = list(targets)
        self._form = form
        self._reporter = reporter
        self._left_out: dict[str, Json] = {}
        self._compared_with: dict[str, str] = {}  # By copy, its closest local model.
        self._diagnoses: dict[str, Diagnosis | None] = {}

    @property
    def names(self) -> list[str]:
        return [target.name for target in self._targets]

    def prepare(self, rows: Sequence[Row], source: InputFile) -> None:
        """Checks each copy before any model is loaded. Raises for a file of answers that cannot be used."""
        drawn = next((row for row in rows if row.examples[0].request.sampling.temperature), None)
        if drawn and self._targets:
            message = f"--against compares greedy answers, and the row on line {drawn.record.line} has a temperature."
            raise UsageError(message, "Take it out of the row's sampling.", code="conflicting_options")
        for target in self._targets:
            try:
                target.prepare(rows, source, self._reporter)
            except LlmctlError as error:
                if isinstance(target, SavedAnswers):
                    raise
                self._left_out[target.name] = leave_out(target.name, error, self._reporter)

    def add_answers(self, answers: Answers, examples: Sequence[Example], groups: LoadGroups) -> None:
        """Adds each copy's answers to those of the local models. A copy gets their limit on tokens."""
        if not self._targets:
            return
        max_tokens = list(answers.samplings.values())[-1].max_tokens
        requests = [client_request(example.request, self._form, max_tokens) for example in examples]
        local_by_row = list(zip(*answers.by_model.values(), strict=True))
        local_names = {BASE, *groups.order, *answers.left_out}
        for target in self._targets:
            failure = self._left_out.get(target.name)
            if target.name in local_names:  # A server often has the adapter under its own name.
                target.name = f"{target.name} (deployed)"
            if failure is None:
                try:
                    outcomes = target.answer(requests, self._reporter)
                    answers.by_model[target.name] = list(map(_if_comparable, outcomes, local_by_row))
                    continue
                except LlmctlError as error:
                    failure = leave_out(target.name, error, self._reporter)
            answers.left_out[target.name] = failure

    def diagnose(
        self, answers: Answers, examples: Sequence[Example], loads: Loads, groups: LoadGroups, settings: LoadSettings
    ) -> None:
        """Finds each copy's closest local model. If any answer differs from that model's, it looks for the cause."""
        adapters = [model for model in groups.order if model in answers.by_model]
        for target in self._targets:
            if target.name not in answers.by_model:
                continue
            pairs = {model: self._pairs(answers, examples, model, target.name) for model in adapters or [BASE]}
            same_counts = {model: sum(pair.is_same for pair in pairs[model]) for model in pairs}
            model = max(reversed(same_counts), key=same_counts.__getitem__)  # Of equals, the latest checkpoint.
            self._compared_with[target.name] = model
            if same_counts[model] < len(pairs[model]):
                local = _local_model(model, loads, groups, settings)
                self._diagnoses[target.name] = self._find_cause(local, pairs[model], target)

    def agreements(self, marked: Marked) -> dict[str, Agreement]:
        """Returns how far each copy agrees with its local model, on the rows that every model answered."""
        agreements = {}
        for copy, model in self._compared_with.items():
            if copy in marked.models and model in marked.models:
                changed = [case.line for case in marked.cases if not is_same(case.answers[model], case.answers[copy])]
                diagnosis = self._diagnoses.get(copy) if changed else None
                agreements[copy] = Agreement(copy, model, len(marked.cases), changed, diagnosis)
        return agreements

    def _pairs(self, answers: Answers, examples: Sequence[Example], model: str, copy: str) -> list[Pair]:
        """Returns the two answers to each row that both a local model and a copy answered."""
        pairs = []
        for example, ours, theirs in zip(examples, answers.by_model[model], answers.by_model[copy], strict=True):
            if isinstance(ours, Prediction) and isinstance(theirs, Prediction):
                sampling = example.request.sampling.over(answers.samplings[model])
                pairs.append(Pair(replace(self._form.on(example.request), sampling=sampling), ours, theirs))
        return pairs

    def _find_cause(self, local: LocalModel, pairs: list[Pair], target: Target) -> Diagnosis | None:
        try:
            return diagnose(local, pairs, target.program, self._reporter)
        except LlmctlError as error:  # The figures are worth having all the same.
            return Diagnosis("unknown", f"The usual faults could not be tried. {error.message}", error.fix or "")


def _if_comparable(outcome: Outcome, local_outcomes: Sequence[Outcome]) -> Outcome:
    """Returns a copy's outcome on a row, or the local error if no local model answered that row.

    Otherwise the local models could all be left out, for answering fewer rows than the copy.
    """
    is_answered = any(isinstance(local, Prediction) for local in local_outcomes)
    return outcome if is_answered else local_outcomes[-1]


def _local_model(model: str, loads: Loads, groups: LoadGroups, settings: LoadSettings) -> LocalModel:
    if model == BASE:
        return LocalModel(BASE, partial(_open, loads, settings))
    return LocalModel(
        groups.loaded_names([model])[model], partial(_open, loads, groups.settings_for(settings, [model]))
    )


@contextmanager
def _open(loads: Loads, settings: LoadSettings, quant: str | None) -> Iterator[Engine]:
    """Loads a model on the machine of the comparison, with another --quant if one is given."""
    if quant is not None:
        given = settings.intent.given_options
        settings = replace(settings, quant=quant)  # type: ignore[arg-type]
        settings = with_intent(settings, given_options=None if given is None else (*given, "quant"))
    try:
        with loads.open_engine(settings) as engine:
            yield engine
    except LlmctlError:
        loads.close()  # A load that fails over SSH takes its connection with it.
        raise
