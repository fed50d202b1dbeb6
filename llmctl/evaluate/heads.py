"""Compares models with heads: chooses their task, reads the rows' labels, and has each head answer a row."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from llmctl.batch.window import Job
from llmctl.core.errors import RequestError, UsageError
from llmctl.core.events import Generation
from llmctl.core.request import BASE
from llmctl.core.training import NAME_THE_LABELS, Head
from llmctl.core.wording import some
from llmctl.data import columns
from llmctl.data.answer_kinds import key_of, parsed
from llmctl.data.conversations import NO_ANSWER, Answer
from llmctl.data.examples import Example
from llmctl.data.head_rows import for_head, is_pair, side_of_pair
from llmctl.data.rows import Row
from llmctl.engine.base import ModelInfo
from llmctl.evaluate.answers import Prediction
from llmctl.evaluate.scoring import Loss
from llmctl.evaluate.tasks.base import Task
from llmctl.evaluate.tasks.heads import CHOSEN, Pairs, Regression, SeveralLabels
from llmctl.evaluate.tasks.labels import Labels

_LEAST_PROBABILITY = 1e-30  # So that a loss is finite.


@dataclass(frozen=True)
class HeadComparison:
    """How the heads of a comparison are asked and marked."""

    head: Head  # The first. The others do the same task.
    are_pairs: bool
    has_only_heads: bool  # No model writes. Only then is there a loss, since a head's is not that of tokens.
    labels: tuple[str, ...]  # What the table calls each output.

    @classmethod
    def of(cls, heads: Mapping[str, Head], adapters: Sequence[str], examples: Sequence[Example]) -> "HeadComparison":
        """Returns the comparison of these heads, by their models' names. Raises UsageError if they cannot share one."""
        first, *others = heads.values()
        writers = [name for name in adapters if name not in heads]
        kinds = {(head.kind if head.has_labels else "score", len(head.labels)) for head in heads.values()}
        if len(kinds) > 1 or (writers and first.kind != "single_label"):
            described = [f"{name} is {head.description}" for name, head in heads.items()]
            described += [f"{name} writes text" for name in writers]
            raise UsageError(f"These models do different tasks: {some(described)}.", code="tasks_differ")
        if not first.has_labels and len(first.labels) > 1:
            raise UsageError("compare has no metric for a regression of several outputs.", code="unsupported")
        numbers = tuple(map(str, range(len(first.labels))))
        names = {head.labels for head in (first, *others)} - {numbers}
        if len(names) > 1:
            raise UsageError(f"{some(heads)} do not have the same labels in the same order.", code="tasks_differ")
        # A model that writes answers as the rows spell a label, which may be by its number.
        has_numbers = any(example.reference in numbers for example in examples)
        labels = names.pop() if names and not (writers and has_numbers) else numbers
        return cls(first, not first.has_labels and any(map(is_pair, examples)), not writers, labels)

    def task(self) -> Task:
        if self.head.kind == "single_label":
            task = Labels(self.labels)
            if self.has_only_heads:  # A head always gives one of its labels.
                task.metrics = tuple(metric for metric in task.metrics if metric != "invalid_label")
            return task
        if self.head.kind == "multi_label":
            return SeveralLabels(self.labels)
        return Pairs() if self.are_pairs else Regression()

    def with_reference(self, row: Row) -> Row:
        """Returns a row with its reference spelled as the heads' answers are. A bad one fails when it is asked."""
        example = row.examples[0]
        with suppress(RequestError):
            example = replace(example, answer=self._spelled(self._expected(example)))
        return replace(row, examples=[example])

    def predict(self, example: Example, model: str, info: ModelInfo, raw: bool) -> Job[Prediction]:
        """Has a head answer a row. Raises RequestError, also if the row's reference is none that the head can give."""
        assert info.head
        if self.are_pairs:
            return (yield from _prefer(example, model, info))
        expected = self._expected(example)
        request = for_head(example, info.head, is_input_guessed=info.is_template_guessed, raw=raw).request
        generation = yield replace(request, model=model, confidence=True)
        outputs = _outputs(generation)
        loss = Loss(_loss(self.head, outputs, expected), 1) if expected and self.has_only_heads else None
        probabilities = dict(zip(self.labels, outputs, strict=True)) if self.head.has_labels else None
        return Prediction(
            loss,
            self._spelled(outputs),
            probabilities=probabilities,
            warning=generation.finish.warning,
            confidence=generation.confidence,
        )

    def _spelled(self, outputs: list[float] | None) -> Answer:
        """Returns the answer that a head's probabilities or its score stand for."""
        if outputs is None:
            return NO_ANSWER
        if self.head.kind == "single_label":
            return Answer(self.labels[outputs.index(max(outputs))])
        if self.head.kind == "multi_label":
            likely = [label for label, output in zip(self.labels, outputs, strict=True) if output >= 0.5]
            return Answer(json.dumps(likely, ensure_ascii=False))
        return Answer(repr(outputs[0]))

    def _expected(self, example: Example) -> list[float] | None:
        """Returns the outputs that a row's label asks for, or None if it has none. Raises RequestError."""
        if self.are_pairs:
            raise RequestError("A pair has no label.")
        head = self.head
        reference = for_head(example, head, is_input_guessed=False).reference
        if reference is None:
            has_empty_list = any(example.values.get(name) in ([], "[]") for name in columns.LABEL)
            return [0.0] * len(head.labels) if head.kind == "multi_label" and has_empty_list else None
        value = parsed(reference, fenced=False)
        if not head.has_labels:
            if not isinstance(value, int | float):
                raise RequestError(f"The reference {reference!r:.40} is not a number.", code="unknown_label")
            return [float(value)]
        named = [reference]
        if head.kind == "multi_label":
            if _is_one_for_each(value, head):
                return [float(each) for each in value]
            named = list(map(str, value)) if isinstance(value, list) else reference.split(",")
        numbers = set(map(self._number_of, named))
        return [float(number in numbers) for number in range(len(head.labels))]

    def _number_of(self, label: str) -> int:
        """Returns the output that a label stands for, by its name or by its number. Raises RequestError."""
        numbers = tuple(map(str, range(len(self.labels))))
        for spellings in (self.labels, self.head.labels, numbers):
            keys = [key_of(spelling) for spelling in spellings]
            if key_of(label) in keys:
                return keys.index(key_of(label))
        message = f"The label {label!r:.40} is none of the head's: {some(self.labels)}."
        fix = NAME_THE_LABELS if self.head.labels == numbers else None
        raise RequestError(message, fix, code="unknown_label")


def models_with_heads(heads: Mapping[str, Head]) -> dict[str, Head]:
    """Returns the heads that are compared: the adapters', and the base's own if they do its task."""
    adapters = {name: head for name, head in heads.items() if name != BASE}
    base = heads.get(BASE)
    is_base_alike = base and base.labels and all(head.labels == base.labels for head in adapters.values())
    return dict(heads) if is_base_alike else adapters


def _is_one_for_each(value: object, head: Head) -> bool:
    """Returns whether a list has a 0 or a 1 for each label. ms-swift, which reads chats, lists labels' numbers."""
    if not isinstance(value, list) or len(value) != len(head.labels) or any(each not in (0, 1) for each in value):
        return False
    return not head.input.is_chat or len(set(value)) < len(value) or any(isinstance(each, float) for each in value)


def _outputs(generation: Generation) -> list[float]:
    if generation.probabilities:
        return list(generation.probabilities.values())
    assert isinstance(generation.score, float)
    return [generation.score]


def _loss(head: Head, outputs: list[float], expected: list[float]) -> float:
    """Returns the loss that transformers trains such a head with: cross-entropy, or the squared error."""
    if not head.has_labels:
        return (outputs[0] - expected[0]) ** 2
    if head.kind == "single_label":
        of_right = [outputs[expected.index(1)]]
    else:
        of_right = [output if wanted else 1 - output for output, wanted in zip(outputs, expected, strict=True)]
    return -sum(math.log(max(probability, _LEAST_PROBABILITY)) for probability in of_right) / len(of_right)


def _prefer(example: Example, model: str, info: ModelInfo) -> Job[Prediction]:
    """Scores both answers of a pair. The loss and the confidence are Bradley and Terry's, as in training."""
    assert info.head
    if not is_pair(example):
        raise RequestError('The row lacks "chosen" or "rejected".', code="invalid_row")
    scores = []
    for side in ("chosen", "rejected"):
        generation = yield replace(side_of_pair(example, side, info.head, info.is_template_guessed), model=model)
        scores += _outputs(generation)
    margin = scores[0] - scores[1]
    winner = CHOSEN if margin > 0 else "rejected" if margin < 0 else "neither"
    surprise = math.log1p(math.exp(-abs(margin)))  # At the answer that it prefers.
    return Prediction(
        Loss(surprise + max(-margin, 0), 1),
        Answer(f"{winner} ({max(scores):.4g} against {min(scores):.4g})"),
        confidence=math.exp(-surprise),
    )
