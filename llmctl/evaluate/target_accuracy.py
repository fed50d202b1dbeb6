"""compare --target-accuracy: finds each model's threshold of confidence."""

from collections.abc import Sequence
from dataclasses import replace

from llmctl.core.errors import UsageError
from llmctl.evaluate import threshold
from llmctl.evaluate.compare import Case, Comparison
from llmctl.evaluate.coverage import Coverage, Thresholds
from llmctl.evaluate.metrics import RIGHT_OR_WRONG
from llmctl.evaluate.threshold import RatedAnswer
from llmctl.settings.options import wrong_value


def check_target(target: float | None, loss_only: bool) -> None:
    if target is None:
        return
    if loss_only:
        raise UsageError("--target-accuracy needs answers, and --loss-only generates none.")
    if not isinstance(target, int | float):
        raise wrong_value("target_accuracy", "a number", f"{target!r:.60}")
    if not 0 < target < 1:
        message = f"--target-accuracy must be above 0 and below 1, not {target:g}."
        raise UsageError(message, "For 95%, give 0.95. No number of rows can prove 100%.")


def find_thresholds(comparison: Comparison, target: float) -> Thresholds:
    """Chooses each model's threshold. Training rows are left out, since they say nothing of new ones."""
    metric = _deciding_metric(comparison)
    models = [standing.model for standing in comparison.standings]
    marked = [case for case in comparison.cases if all(metric in mark.scores for mark in case.marks.values())]
    training_lines = set(comparison.trained_on or ())
    cases = [case for case in marked if case.line not in training_lines]
    return Thresholds(
        target=target,
        metric=metric,
        by_model={model: _coverage(cases, model, metric, target) for model in models},
        prompts=len({case.prompt for case in cases}),
        training_rows=len(marked) - len(cases),
    )


def _deciding_metric(comparison: Comparison) -> str:
    """Returns the user's own score if that is always 0 or 1, or else the task's right-or-wrong metric."""
    scores = {
        mark.scores["score"] for case in comparison.cases for mark in case.marks.values() if "score" in mark.scores
    }
    if scores and scores <= {0, 1}:
        return "score"
    return next((metric for metric in comparison.task.metrics if metric in RIGHT_OR_WRONG), "exact_match")


def _coverage(cases: Sequence[Case], model: str, metric: str, target: float) -> Coverage:
    answers = []
    by_prompt: dict[str, RatedAnswer] = {}  # Rows that share a prompt are one observation, which any of them can fail.
    for case in cases:
        confidence = case.answers[model].confidence
        if confidence is None:
            return Coverage()
        answer = RatedAnswer(confidence, is_right=case.marks[model].scores[metric] == 1)
        answers.append(answer)
        if case.prompt not in by_prompt or not answer.is_right:
            by_prompt[case.prompt] = answer

    cuts = threshold.cuts_of(answers)
    independent_cuts = threshold.cuts_of(list(by_prompt.values()))
    proven = {cut.confidence for cut in threshold.proven_cuts(independent_cuts, target)}
    usable = [index for index, cut in enumerate(cuts) if cut.confidence in proven and cut.accuracy >= target]
    if not usable:
        return Coverage(cuts, rows_needed=threshold.rows_needed(independent_cuts, target))
    chosen, *dropped = cuts[usable[-1] :]
    highest_dropped = dropped[0].confidence if dropped else -1
    return Coverage(cuts, replace(chosen, confidence=threshold.short_threshold(chosen.confidence, highest_dropped)))
