"""Answers that are one of a few labels."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from llmctl.data.answer_kinds import key_of, without_thought
from llmctl.data.conversations import Answer
from llmctl.evaluate.noise import Jackknifed
from llmctl.evaluate.tasks.base import Mark, Summary, Task

NO_LABEL = "(no label)"
_INVALID_ANSWERS_KEPT = 10
_Pair = tuple[str, str]  # The label that was expected, and the one given.


class Labels(Task):
    """The task of giving one label. An answer matches a label if `key_of` gives both the same key."""

    name = "label"
    metrics: tuple[str, ...] = ("accuracy", "macro_f1", "invalid_label")
    judged_by = ("accuracy", "macro_f1", "loss")

    def __init__(self, labels: Iterable[str]) -> None:
        self._spellings: dict[str, str] = {}
        for label in labels:
            self._spellings.setdefault(key_of(label), label)

    @property
    def longest(self) -> int:
        """The length of the longest label, in bytes."""
        return max((len(key.encode(errors="replace")) for key in self._spellings), default=0)

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        expected = self._spellings[key_of(without_thought(reference.shown))]
        text = (answer.shown or "").strip()
        label = self._spellings.get(key_of(text))
        return Mark({"accuracy": label == expected, "invalid_label": label is None}, expected, given=label or text)

    def summarise(self, marks: Sequence[Mark]) -> Summary:
        pairs = [_label_pair(mark) for mark in marks]
        counts = LabelCounts(pairs)
        labels = sorted(self._spellings.values())
        seen = [label for label in labels if counts.expected[label] or counts.given[label]]
        invalid_answers = Counter(mark.given for mark in marks if mark.scores["invalid_label"])
        confusion: dict[str, dict[str, int]] = {}
        for (expected, given), count in sorted(Counter(pairs).items()):
            confusion.setdefault(expected, {})[given] = count
        details = {"per_label": {label: counts.figures(label) for label in seen}, "confusion": confusion}
        prompts = [mark.prompt for mark in marks]
        expected_labels = [label for label in labels if counts.expected[label]]
        return Summary(
            {"macro_f1": jackknifed(pairs, prompts, partial(counts.macro_f1, seen))},
            {label: jackknifed(pairs, prompts, partial(counts.f1, label)) for label in expected_labels},
            details | {"invalid_answers": dict(invalid_answers.most_common(_INVALID_ANSWERS_KEPT))},
        )


def _label_pair(mark: Mark) -> _Pair:
    given = NO_LABEL if mark.scores["invalid_label"] else mark.given
    return mark.expected or "", given or ""


class LabelCounts:
    """How often each label was expected, given, and rightly given."""

    def __init__(self, pairs: list[_Pair]) -> None:
        self.expected = Counter(expected for expected, _ in pairs)
        self.given = Counter(given for _, given in pairs)
        self._right = Counter(expected for expected, given in pairs if expected == given)

    def figures(self, label: str) -> dict[str, float]:
        support = self.expected[label]
        precision = self._right[label] / max(self.given[label], 1)
        recall = self._right[label] / max(support, 1)
        return {"precision": precision, "recall": recall, "f1": self.f1(label), "support": support}

    def f1(self, label: str, without: _Pair | None = None) -> float:
        """Returns a label's F1. `without` is the pair of one row to leave out."""
        right = self._right[label]
        mentions = self.expected[label] + self.given[label]
        if without:
            mentions -= without.count(label)
            if without == (label, label):
                right -= 1
        return 2 * right / max(mentions, 1)

    def macro_f1(self, labels: list[str], without: _Pair | None = None) -> float:
        return statistics.fmean(self.f1(label, without) for label in labels)


def jackknifed(pairs: list[_Pair], prompts: list[str | None], figure: Callable[[_Pair | None], float]) -> Jackknifed:
    """Computes a figure on all the rows, and with each left out. `figure` takes the pair to leave out, or None."""
    figure_without = cache(figure)
    values = [figure_without(pair) for pair in pairs]
    return Jackknifed(values, weights=[1] * len(pairs), whole=figure(None), prompts=prompts)
