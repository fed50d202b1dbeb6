"""Which model to keep, in words that need no table."""

from dataclasses import dataclass, field
from typing import Any

from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.metrics import METRICS
from llmctl.request import BASE
from llmctl.wording import some


@dataclass(frozen=True)
class Verdict:
    headline: str
    best: Standing | None = None
    metric: str | None = None
    is_broken: bool = False
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        keep = self.best.model if self.best and not self.is_broken else None
        return {
            "keep": keep,
            "by": self.metric,
            "text": " ".join([self.headline, *self.remarks]),
            "warnings": self.warnings,
        }


def judge(comparison: Comparison) -> Verdict:
    if not (metrics := comparison.judged_by):
        return Verdict("The rows have no reference answers, so the models are not ranked.")
    (best, *others), metric = comparison.ordered(metrics), metrics[0]
    fault, warnings = _fault(comparison, best, metric), _leak(comparison)
    if best.cut_off and best.cut_off > 0.5:
        warnings.append(f"{best.cut_off:.0%} of the answers of {best.model} were cut off; --max-tokens allows more.")
    if fault:
        warnings.append(
            "If training went well, `llmctl inspect-adapter --probe` checks that it is prompted as trained."
        )
        headline = f"None is ready to ship: even the best, {comparison.name(best)}, {fault}."
        return Verdict(headline, best, metric, True, _of_loss(comparison, best, metric), warnings)
    remarks = [*_of_noise(comparison, best, metric), *_of_loss(comparison, best, metric)] if others else []
    return Verdict(_headline(comparison, best, others, metric), best, metric, False, remarks, warnings)


def _headline(comparison: Comparison, best: Standing, others: list[Standing], metric: str) -> str:
    if not others:
        return f"{comparison.name(best)} has nothing to be compared with. It {_does(best, metric, is_best=False)}."
    if best.model == BASE:
        against = f"{_figure(others[0], metric)} for {others[0].model}"
        return f"Keep no adapter: the base {_does(best, metric)}, against {against}."
    base = next((each for each in others if each.model == BASE and metric in each.averages), None)
    against = f", against {_figure(base, metric)} for the base" if base else ""
    return f"Keep {comparison.name(best)}: it {_does(best, metric)}{against}."


def _does(standing: Standing, metric: str, is_best: bool = True) -> str:
    kind, figure = METRICS[metric], _figure(standing, metric)
    if kind.told:
        return kind.told.format(figure)
    return (
        f"has the {'lowest' if kind.is_cost else 'highest'} {kind.heading}, {figure}"
        if is_best
        else f"has a {kind.heading} of {figure}"
    )


def _figure(standing: Standing, metric: str) -> str:
    return (
        METRICS[metric].text(standing.averages[metric].mean).replace(".0%", "%")
        if metric in standing.averages
        else "none"
    )


def _fault(comparison: Comparison, best: Standing, metric: str) -> str | None:
    """Free text seldom matches exactly, and a scorer's zero may be a fine score."""
    own = "rouge_l" if comparison.task.name == "text" else comparison.task.judged_by[0]
    is_judged = own in best.averages and metric != "score"
    if is_judged and not any(each.averages[own].mean for each in comparison.standings):
        fields = best.averages.get("field_accuracy")
        return (
            f"gets no answer wholly right, and {fields.mean:.0%} of the fields"
            if fields and fields.mean
            else "gets nothing right"
        )
    if best.cut_off and best.cut_off > 0.5:
        return "is cut off in most of its answers"
    return None


def _of_noise(comparison: Comparison, best: Standing, metric: str) -> list[str]:
    rivals = [each for each in comparison.ordered(comparison.judged_by) if each is not best and metric in each.averages]
    close = [each.model for each in rivals if comparison.is_close(each, metric)]
    if not close:
        return ["Its lead is beyond noise."] if rivals else []
    beats = f" It does beat {BASE}." if any(each.model == BASE for each in rivals) and BASE not in close else ""
    unproven = " So these rows do not show that training helped." if BASE in close else ""
    return [f"Its lead over {some(close)} is within noise on these rows.{beats}{unproven}"]


def _of_loss(comparison: Comparison, best: Standing, metric: str) -> list[str]:
    """Or, where the loss is what judges, of the answers' likeness to the references."""
    other = "chrf" if metric == "loss" else "loss"
    if other not in best.averages or (leader := comparison.leader(other)) is best:
        return []
    if other == "loss":
        slightly = ", though within noise" if comparison.is_close(best, other) else ""
        return [f"The loss disagrees{slightly}: it is lowest for {leader.model}."]
    return (
        []
        if comparison.is_close(best, other)
        else [f"The answers of {leader.model} are nearer the references, by chrF."]
    )


def _leak(comparison: Comparison) -> list[str]:
    if not (lines := comparison.trained_on):
        return []
    which = f"line{'s' * (len(lines) > 1)} {some(map(str, lines))}"
    counts = f"{len(lines):,} of the {len(comparison.cases):,} rows {'is' if len(lines) == 1 else 'are'}"
    return [f"{counts} among the training rows ({which}), which flatters the adapters."]
