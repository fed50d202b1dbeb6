"""The tasks that only a head does: preferring one answer of a pair, and giving a number on a scale."""

from llmctl.data.conversations import Answer
from llmctl.evaluate.tasks.base import Mark, Task

CHOSEN = "chosen"


class Pairs(Task):
    """The task of scoring a row's "chosen" above its "rejected". An answer starts with the one that scored higher."""

    name = "pair"
    metrics = ("pair_accuracy",)
    judged_by = ("pair_accuracy", "loss")

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        return Mark({"pair_accuracy": (answer.text or "").startswith(CHOSEN)})


class Regression(Task):
    """The task of giving a number that is near the reference."""

    name = "regression"
    metrics = ("mean_error",)
    judged_by = ("mean_error", "loss")

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        return Mark({"mean_error": abs(float(answer.text or "") - float(reference.text or ""))})
