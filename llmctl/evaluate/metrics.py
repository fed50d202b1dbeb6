"""The figures that compare gives each model, by their keys in --json."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Metric:
    """How a figure is named, explained and shown."""

    heading: str  # The heading of the metric's column.
    meaning: str  # One line, for a reader who does not know the field.
    in_words: str = ""  # Its name in a sentence, where the heading would not do.
    is_cost: bool = False  # Lower is better.
    is_bounded: bool = False  # It runs from 0 to 1, though it is no share.
    counted: str = ""  # For a share: what a model does, around a count such as "6 of 8".

    @property
    def is_share(self) -> bool:
        return bool(self.counted)

    @property
    def name(self) -> str:
        return self.in_words or self.heading

    def text(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:.3f}"

    def badness(self, value: float) -> float:
        """Returns the value, signed so that lower is better."""
        return value if self.is_cost else -value


METRICS = {
    "loss": Metric(
        heading="loss",
        meaning="How surprised the model is by the reference answers. At 0 it would write every word of them.",
        is_cost=True,
    ),
    "exact_match": Metric(
        heading="exact match",
        meaning="The share of answers that equal their reference, apart from spacing.",
        counted="gets {} exactly right",
    ),
    "rouge_l": Metric(
        heading="ROUGE-L",
        meaning="How many words an answer and its reference share, in the same order, from 0 to 1.",
        is_bounded=True,
    ),
    "chrf": Metric(
        heading="chrF",
        meaning="How many short runs of characters an answer and its reference share, from 0 to 1.",
        is_bounded=True,
    ),
    "accuracy": Metric(
        heading="accuracy",
        meaning="The share of rows that get the right label, or all the right ones and no other.",
        counted="gets {} right",
    ),
    "macro_f1": Metric(
        heading="macro F1",
        meaning="How well each label is recognised, from 0 to 1. A rare label counts as much as a common one.",
        is_bounded=True,
    ),
    "invalid_label": Metric(
        heading="no label",
        meaning="The share of answers that are none of the labels.",
        in_words="the share of answers with no label",
        is_cost=True,
        counted="answers with no label in {} rows",
    ),
    "json_valid": Metric(
        heading="valid",
        meaning="The share of answers that a program can read as JSON.",
        in_words="the share of valid JSON",
        counted="writes valid JSON in {} rows",
    ),
    "json_match": Metric(
        heading="all right",
        meaning="The share of answers in which every value is right, and none is missing or made up.",
        in_words="the share of wholly right answers",
        counted="gets {} wholly right",
    ),
    "field_accuracy": Metric(
        heading="fields right",
        meaning="The share of single values that are right. One that is missing or made up counts as wrong.",
        in_words="the share of right fields",
        counted="gets {} fields right",
    ),
    "number_match": Metric(
        heading="right number",
        meaning="The share of answers whose final number is the reference's.",
        in_words="the share of right numbers",
        counted="gets {} right",
    ),
    "pair_accuracy": Metric(
        heading="pairs right",
        meaning="The share of pairs in which the chosen answer scores higher than the rejected one.",
        in_words="the share of right pairs",
        counted="gets {} pairs right",
    ),
    "mean_error": Metric(
        heading="mean error",
        meaning="How far the model's number is from the reference, on average.",
        is_cost=True,
    ),
    "score": Metric(heading="score", meaning="The mean of what your own scorer gave the answers."),
    "drift": Metric(
        heading="drift",
        meaning="How far training has changed the answers to general questions, outside its task. 0 is no change.",
        is_cost=True,
    ),
}

# The metrics that call a whole answer right or wrong. A task has at most one of them.
RIGHT_OR_WRONG = ("accuracy", "json_match", "number_match", "pair_accuracy")

# Shares that describe a model's answers, and rank nothing. The keys are fields of a Standing.
TRAITS = {
    "cut_off": Metric(heading="cut off", meaning="The share of answers that reached the token limit before their end."),
    "same_as_base": Metric(heading="same as base", meaning="The share of answers that are the same as the base's."),
}
AGREEMENT = Metric(heading="agrees", meaning="The share of a deployed copy's answers that equal the local model's.")
