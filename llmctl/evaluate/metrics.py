"""The figures that compare gives each model, by their keys in --json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    heading: str
    is_share: bool = False
    is_cost: bool = False  # Lower is better.
    told: str = ""  # What a model with this figure does, for the verdict.

    def text(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:.3f}"

    def badness(self, value: float) -> float:
        return value if self.is_cost else -value


METRICS = {
    "loss": Metric("loss", is_cost=True),
    "exact_match": Metric("exact match", True, told="matches {} of the references exactly"),
    "rouge_l": Metric("ROUGE-L"),
    "chrf": Metric("chrF"),
    "accuracy": Metric("accuracy", True, told="gets {} of the labels right"),
    "macro_f1": Metric("macro F1"),
    "invalid_label": Metric("no label", True, is_cost=True, told="answers with no label in {} of the rows"),
    "json_valid": Metric("valid", True, told="writes valid JSON in {} of the rows"),
    "json_match": Metric("all right", True, told="gets {} of the answers wholly right"),
    "field_accuracy": Metric("fields right", True, told="gets {} of the fields right"),
    "number_match": Metric("right number", True, told="gets {} of the final answers right"),
    "score": Metric("score"),
    "drift": Metric("drift", is_cost=True),
}
