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
_STRAYS_KEPT = 10
_Pair = tuple[str, str]  # The label that was expected, and the one given.


class Labels(Task):
    name = "label"
    metrics = ("accuracy", "macro_f1", "invalid_label")
    judged_by = ("accuracy", "macro_f1", "loss")

    def __init__(self, labels: Iterable[str]) -> None:
        self._spellings: dict[str, str] = {}
        for label in labels:
            self._spellings.setdefault(key_of(label), label)

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        expected, text = self._spellings[key_of(without_thought(reference.shown))], (answer.shown or "").strip()
        label = self._spellings.get(key_of(text))
        return Mark({"accuracy": label == expected, "invalid_label": label is None}, expected, label or text)

    def summarise(self, marks: Sequence[Mark]) -> Summary:
        pairs = [(x.expected or "", NO_LABEL if x.scores["invalid_label"] else x.given or "") for x in marks]
        counts, labels = _Counts(pairs), sorted(self._spellings.values())
        seen = [label for label in labels if counts.expected[label] or counts.given[label]]
        strays = Counter(mark.given for mark in marks if mark.scores["invalid_label"])
        confusion: dict[str, dict[str, int]] = {}
        for (expected, given), count in sorted(Counter(pairs).items()):
            confusion.setdefault(expected, {})[given] = count
        details = {"per_label": {label: counts.figures(label) for label in seen}, "confusion": confusion}
        prompts = [mark.prompt for mark in marks]
        expected_labels = [label for label in labels if counts.expected[label]]
        return Summary(
            {"macro_f1": _jackknifed(pairs, prompts, partial(counts.macro_f1, seen))},
            {label: _jackknifed(pairs, prompts, partial(counts.f1, label)) for label in expected_labels},
            details | {"invalid_answers": dict(strays.most_common(_STRAYS_KEPT))},
        )


class _Counts:
    def __init__(self, pairs: list[_Pair]) -> None:
        self.expected, self.given = (Counter(side) for side in zip(*pairs, strict=True))
        self._right = Counter(expected for expected, given in pairs if expected == given)

    def figures(self, label: str) -> dict[str, float]:
        right, support = self._right[label], self.expected[label]
        precision, recall = right / (self.given[label] or 1), right / (support or 1)
        return {"precision": precision, "recall": recall, "f1": self.f1(label), "support": support}

    def f1(self, label: str, without: _Pair | None = None) -> float:
        rows = self.expected[label] + self.given[label] - (without or ()).count(label)
        return 2 * (self._right[label] - (without == (label, label))) / (rows or 1)

    def macro_f1(self, labels: list[str], without: _Pair | None = None) -> float:
        return statistics.fmean(self.f1(label, without) for label in labels)


def _jackknifed(pairs: list[_Pair], prompts: list[str | None], figure: Callable[[_Pair | None], float]) -> Jackknifed:
    return Jackknifed([*map(cache(figure), pairs)], [1] * len(pairs), figure(None), prompts=prompts)
