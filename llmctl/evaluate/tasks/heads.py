"""The tasks that only a head does: preferring one answer of a pair, giving several labels, and giving a number."""

import json
import statistics
from collections.abc import Sequence
from functools import partial

from llmctl.data.conversations import Answer
from llmctl.evaluate.noise import Average, Jackknifed
from llmctl.evaluate.tasks.base import Mark, Summary, Task
from llmctl.evaluate.tasks.labels import LabelCounts, jackknifed

CHOSEN = "chosen"


class Pairs(Task):
    """The task of scoring a row's "chosen" above its "rejected". An answer starts with the one that scored higher."""

    name = "pair"
    metrics = ("pair_accuracy",)
    judged_by = ("pair_accuracy", "loss")

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        return Mark({"pair_accuracy": (answer.text or "").startswith(CHOSEN)})


class SeveralLabels(Task):
    """The task of giving all the labels that apply. An answer is a JSON list of them, in the order of `labels`."""

    name = "multi_label"
    metrics = ("accuracy", "macro_f1")
    judged_by = ("accuracy", "macro_f1", "loss")

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        return Mark({"accuracy": answer.text == reference.text}, reference.text, answer.text)

    def summarise(self, marks: Sequence[Mark]) -> Summary:
        """Takes each label as a task of its own, in which a row either has that label or lacks it."""
        rows = [(json.loads(mark.expected or "[]"), json.loads(mark.given or "[]")) for mark in marks]
        prompts = [mark.prompt for mark in marks]
        per_label = {}
        f1: dict[str, Average] = {}
        for label in self._labels:
            pairs = [(label if label in wanted else "", label if label in given else "") for wanted, given in rows]
            if any(label in pair for pair in pairs):
                counts = LabelCounts(pairs)
                per_label[label] = counts.figures(label)
                f1[label] = jackknifed(pairs, prompts, partial(counts.f1, label))
        if not f1:
            return Summary()
        without_each_row = list(map(statistics.fmean, zip(*(figure.values for figure in f1.values()), strict=True)))
        whole = statistics.fmean(figure.mean for figure in f1.values())
        macro_f1 = Jackknifed(without_each_row, weights=[1] * len(rows), whole=whole, prompts=prompts)
        return Summary({"macro_f1": macro_f1}, f1, {"per_label": per_label})


class Regression(Task):
    """The task of giving a number that is near the reference."""

    name = "regression"
    metrics = ("mean_error",)
    judged_by = ("mean_error", "loss")

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        return Mark({"mean_error": abs(float(answer.text or "") - float(reference.text or ""))})
