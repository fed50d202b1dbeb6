"""Decides which model to keep, and says why in words that need no table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llmctl.core.request import BASE
from llmctl.core.wording import counted, some
from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.forgetting import Forgetting
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.strength_choice import StrengthChoice, choose_strength

_MAX_DIGITS = 8
_MIN_DIGITS = 3
_TRY_STRENGTHS = "To see if a weaker adapter keeps the task and loses less, add --strengths 0.4,0.6,0.8,1."
_TRAIN_OTHERWISE = "An earlier checkpoint may lose less, and so may training with general chats too."
_NO_STRENGTH_MENDS = "None of these strengths both keeps the task and mends that. Training with general chats too may."


Decision = Literal["unranked", "unfit", "no_rival", "keep_adapter", "keep_base"]
FindingCode = Literal[
    "deciding_figures",
    "tie_broken",
    "tie_unbroken",
    "beyond_noise",
    "within_noise",
    "beats_base",
    "beats_base_in_fields",
    "training_not_shown",
    "loss_disagrees",
    "answers_disagree",
    "keeps_task",
    "loses_less",
    "too_weak",
]


@dataclass(frozen=True)
class Finding:
    """A sentence that follows the headline, with what it says as fields."""

    code: FindingCode
    text: str
    models: Sequence[str] = ()  # The other models that it is about.
    metric: str | None = None  # The metric that it is about, if that is not the deciding one.


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Which model to keep, with the sentences that explain the choice."""

    outcome: Decision
    headline: str
    best: Standing | None = None
    metric: str | None = None  # The metric that picked `best`.
    quoted: str | None = None  # The metric in the headline, which may be a plainer one that agrees.
    tied_with: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    forgetting: Forgetting | None = None  # That of the model to keep, or else of the best adapter.
    forgetting_fix: str | None = None  # What to try, if that adapter is called out.

    @property
    def is_broken(self) -> bool:
        """Returns whether even the best model is unfit to use."""
        return self.outcome == "unfit"

    @property
    def remarks(self) -> list[str]:
        """Returns the sentences that follow the headline."""
        return [finding.text for finding in self.findings]

    def to_json(self) -> dict[str, Any]:
        keep = self.best.model if self.best and not self.is_broken else None
        return {
            "keep": keep,
            "by": self.metric,
            "tied_with": self.tied_with,
            "text": " ".join([self.headline, *self.remarks]),
            "warnings": self.warnings,
            "forgetting": self._forgetting_json(),
        }

    def _forgetting_json(self) -> dict[str, Any] | None:
        if not self.forgetting:
            return None
        return {"model": self.forgetting.model, **self.forgetting.to_json(), "fix": self.forgetting_fix}


def judge(comparison: Comparison) -> Verdict:
    """Picks the model to keep, and says why, how sure that is, and whether it has forgotten how to do other things."""
    verdict = _judge_task(comparison)
    if verdict.outcome == "keep_adapter" and verdict.best and verdict.metric and verdict.metric != "drift":
        choice = choose_strength(comparison, verdict.best, verdict.metric)
        if choice:
            verdict = _with_strength_choice(verdict, comparison, choice)
    return _with_forgetting(verdict, comparison)


def _with_strength_choice(verdict: Verdict, comparison: Comparison, choice: StrengthChoice) -> Verdict:
    """Returns the verdict for the strength that keeps the task and loses least, which need not score highest."""
    best = verdict.best
    metric = verdict.metric
    assert best and metric
    kept = choice.kept
    base = next(standing for standing in comparison.standings if standing.model == BASE)
    _, base_figure = _figure_texts(kept, base, metric)
    result = f"It {_describe_result(kept, metric)}, against {base_figure} for the base"
    if kept.badness(metric) != best.badness(metric):
        _, best_figure = _figure_texts(kept, best, metric)
        result += f", and within noise of {best_figure} for {best.model}"
    findings = [Finding("keeps_task", f"{result}.", [BASE])]
    if choice.rival and choice.rival.drift and kept.drift:
        text = _describe_smaller_loss(comparison, kept, choice.rival)
        findings.append(Finding("loses_less", text, [choice.rival.model], "drift"))
    if choice.too_weak:
        text = f"{choice.too_weak.model} is too weak: it {_describe_result(choice.too_weak, metric)}."
        findings.append(Finding("too_weak", text, [choice.too_weak.model]))

    if not choice.rival:
        reason = "no other of these strengths keeps the task"
    elif kept.drift:
        reason = "of the strengths that keep the task, it loses least"
    else:
        reason = "it is the weakest that keeps the task"
    tied = [standing for standing in comparison.standings if standing.badness(metric) == kept.badness(metric)]
    return replace(
        verdict,
        headline=f"Keep {comparison.name(kept)}: {reason}.",
        best=kept,
        quoted=metric,
        tied_with=[standing.model for standing in tied if standing is not kept],
        findings=findings,
    )


def _describe_smaller_loss(comparison: Comparison, kept: Standing, rival: Standing) -> str:
    """Says how much less one strength loses outside the task than another that keeps the task too."""
    ours, theirs = _figure_texts(kept, rival, "drift")
    drift = f"Its drift is {ours}, against {theirs} for {rival.model}"
    our_forgetting = comparison.forgetting.get(kept.model)
    their_forgetting = comparison.forgetting.get(rival.model)
    if not our_forgetting or not their_forgetting or our_forgetting.lost == their_forgetting.lost:
        return f"{drift}."
    return f"{drift}, and it fails {counted(our_forgetting.lost, 'general prompt')}, against {their_forgetting.lost}."


def _with_forgetting(verdict: Verdict, comparison: Comparison) -> Verdict:
    """Returns the verdict with the forgetting of the model to keep, or if that is the base, of the best adapter."""
    in_order = [*filter(None, [verdict.best]), *comparison.ordered(comparison.judged_by)]
    adapter = next((standing.model for standing in in_order if standing.model != BASE), BASE)
    forgetting = comparison.forgetting.get(adapter)
    fix = _forgetting_fix(comparison) if forgetting and forgetting.is_called_out else None
    return replace(verdict, forgetting=forgetting, forgetting_fix=fix)


def _forgetting_fix(comparison: Comparison) -> str:
    """Says what to try for an adapter that has forgotten."""
    if comparison.scaled:
        return _NO_STRENGTH_MENDS
    return _TRY_STRENGTHS if comparison.takes_strengths else _TRAIN_OTHERWISE


def _judge_task(comparison: Comparison) -> Verdict:
    """Picks the model that does the task best, and says why, and how sure that is."""
    if not comparison.judged_by:
        return Verdict(outcome="unranked", headline="The rows have no reference answers, so the models are not ranked.")
    metric = comparison.judged_by[0]
    best, *rivals = (standing for standing in comparison.ordered(comparison.judged_by) if metric in standing.averages)
    tied = [rival for rival in rivals if rival.badness(metric) == best.badness(metric)]
    fault = _unfit_reason(comparison, best, metric)
    quoted = metric
    findings: list[Finding] = []
    outcome: Decision
    if fault:
        outcome = "unfit"
        headline = f"None is ready to ship: even the best, {_in_sentence(comparison.name(best))}, {fault}."
    elif not rivals:
        outcome = "no_rival"
        headline = f"{comparison.name(best)} has nothing to be compared with. It {_describe_result(best, metric)}."
    else:
        outcome = "keep_base" if best.model == BASE else "keep_adapter"
        # An adapter has to beat the base, and the base the best adapter.
        rival = next((standing for standing in rivals if standing.model == BASE), rivals[0])
        quoted = metric if tied else _plainest_metric(comparison, best, rival, metric)
        headline, findings = _recommendation(comparison, best, rival, metric, quoted)
        findings += _tie_findings(comparison, best, tied, rival)
        findings += _noise_findings(comparison, best, rivals, tied, metric)
    return Verdict(
        outcome=outcome,
        headline=headline,
        best=best,
        metric=metric,
        quoted=quoted,
        tied_with=[standing.model for standing in tied],
        findings=findings + _disagreement_findings(comparison, best, metric),
        warnings=_warnings(comparison, best, bool(fault)),
    )


def _recommendation(
    comparison: Comparison, best: Standing, rival: Standing, metric: str, quoted: str
) -> tuple[str, list[Finding]]:
    """Returns the headline, and a finding with the deciding figures if the headline lacks them."""
    is_base = best.model == BASE
    keep = "Keep no adapter" if is_base else f"Keep {comparison.name(best)}"
    subject = "the base" if is_base else "it"
    other = _in_sentence(rival.model)
    if best.badness(metric) == rival.badness(metric):
        tie = f": the base ties with {other}, as" if is_base else f", though it ties with {other}:"
        return f"{keep}{tie} each {_describe_result(best, metric)}.", []
    lead = _describe_lead(best, rival, metric)
    figures = Finding("deciding_figures", f"It {lead}.", [rival.model])
    if quoted != metric:
        return f"{keep}: {subject} {_describe_lead(best, rival, quoted)}.", [figures]
    if rows := _rows_ahead(best, rival, metric):
        does = "predicts the reference" if metric == "loss" else "scores"
        return f"{keep}: {subject} {does} better than {other} in {rows} rows.", [figures]
    return f"{keep}: {subject} {lead}.", []


def _task_metric(comparison: Comparison, for_text: str) -> str:
    """Returns the metric that judges the task's answers. Free text has several, so the caller names one."""
    return for_text if comparison.task.name == "text" else comparison.task.judged_by[0]


def _plainest_metric(comparison: Comparison, best: Standing, rival: Standing, metric: str) -> str:
    """Returns the metric for the headline to quote.

    A count of right answers is plainer than a loss, so it is quoted if the best model leads in it and has at least half
    right.
    """
    count = _task_metric(comparison, for_text="exact_match")
    if metric != "loss" or count not in best.averages:
        return metric
    leads = comparison.leader(count) is best and best.badness(count) < rival.badness(count)
    return count if leads and best.averages[count].mean >= 0.5 else metric


def _rows_ahead(best: Standing, rival: Standing, metric: str) -> str | None:
    """Counts the rows on which the best model beats its rival, as in "21 of 30".

    Returns None unless those are most of the rows, or if the metric is not a plain figure for each row.
    """
    if metric not in ("loss", "rouge_l", "chrf", "score"):
        return None
    badness = METRICS[metric].badness
    pairs = list(zip(best.averages[metric].values, rival.averages[metric].values, strict=True))
    ahead = sum(badness(ours) < badness(theirs) for ours, theirs in pairs)
    return f"{ahead:,} of {len(pairs):,}" if 2 * ahead > len(pairs) else None


def _describe_lead(best: Standing, rival: Standing, metric: str) -> str:
    """Says how the best model leads, as in "gets 6 of 6 right, against 0 of 6 for the base"."""
    definition = METRICS[metric]
    ours, theirs = _figure_texts(best, rival, metric)
    superlative = "lowest" if definition.is_cost else "highest"
    does = (
        definition.counted.format(ours) if definition.is_share else f"has the {superlative} {definition.name}, {ours}"
    )
    return f"{does}, against {theirs} for {_in_sentence(rival.model)}"


def _describe_result(standing: Standing, metric: str) -> str:
    """Says how a model did, as in "gets 6 of 8 right" or "has a loss of 0.412"."""
    definition = METRICS[metric]
    if definition.is_share:
        return definition.counted.format(standing.count(metric))
    return f"has a {definition.name} of {definition.text(standing.averages[metric].mean)}"


def _figure_texts(best: Standing, rival: Standing, metric: str) -> tuple[str, str]:
    """Returns two models' counts, or their figures with as many digits as it takes to tell them apart."""
    if METRICS[metric].is_share:
        return best.count(metric), rival.count(metric)
    ours = best.averages[metric].mean
    theirs = rival.averages[metric].mean
    digits = next(
        (places for places in range(_MIN_DIGITS, _MAX_DIGITS) if round(ours, places) != round(theirs, places)),
        _MAX_DIGITS,
    )
    return f"{ours:.{digits}f}", f"{theirs:.{digits}f}"


def _tie_findings(comparison: Comparison, best: Standing, tied: list[Standing], rival: Standing) -> list[Finding]:
    """Names the models that tie with the best, and the metric that broke each tie."""
    by_breaker: dict[str | None, list[Standing]] = defaultdict(list)
    for other in tied:
        breaker = next(
            (metric for metric in comparison.judged_by if best.badness(metric) != other.badness(metric)), None
        )
        by_breaker[breaker].append(other)
    is_in_headline = len(tied) == 1 and tied[0] is rival
    findings = []
    for breaker, others in by_breaker.items():
        names = [other.model for other in others]
        tie = "The tie" if is_in_headline else f"A tie with {some(map(_in_sentence, names))}"
        if breaker is None:
            text = f"{tie} is broken by nothing that was measured, so the first is named."
            findings.append(Finding("tie_unbroken", text, names))
        else:
            ours, theirs = _figure_texts(best, others[0], breaker)
            whose = f" for {_in_sentence(names[0])}" if len(names) > 1 else ""
            text = f"{tie} is broken by {METRICS[breaker].name}: {ours}, against {theirs}{whose}."
            findings.append(Finding("tie_broken", text, names, breaker))
    return findings


def _noise_findings(
    comparison: Comparison, best: Standing, rivals: list[Standing], tied: list[Standing], metric: str
) -> list[Finding]:
    """Says over which rivals the best model's lead may be chance, and whether the rows show that training helped."""
    tied_names = [rival.model for rival in tied]
    behind = [rival for rival in rivals if rival.model not in tied_names]
    close = [rival.model for rival in behind if comparison.is_close(rival, metric)]
    if not close and not tied:
        return [Finding("beyond_noise", "Its lead is beyond noise.")]
    findings = []
    if close:
        text = f"Its lead over {some(map(_in_sentence, close))} is within noise on these rows."
        findings.append(Finding("within_noise", text, close))
    base = next((rival for rival in rivals if rival.model == BASE), None)
    if base is None:
        return findings
    if BASE not in (*close, *tied_names):
        findings.append(Finding("beats_base", "Its lead over the base is beyond noise."))
    elif metric == "json_match" and _leads_in_fields(best, base):
        findings.append(Finding("beats_base_in_fields", "Counted by fields, its lead over the base is beyond noise."))
    else:
        findings.append(Finding("training_not_shown", "So these rows do not show that training helped."))
    return findings


def _leads_in_fields(best: Standing, base: Standing) -> bool:
    """Returns whether the best model has more fields right than the base, beyond noise.

    Fields show a lead in fewer rows than whole answers do.
    """
    key = "field_accuracy"
    return best.badness(key) < base.badness(key) and not best.averages[key].within_noise(base.averages[key])


def _disagreement_findings(comparison: Comparison, best: Standing, metric: str) -> list[Finding]:
    """Says so if the loss and the answers favour different models."""
    other = "loss"
    if metric == "loss":
        other = _task_metric(comparison, for_text="chrf")
    if other not in best.averages:
        return []
    leader = comparison.leader(other)
    if leader is best:
        return []
    is_close = comparison.is_close(best, other)
    if other == "loss":
        slightly = ", though within noise" if is_close else ""
        text = f"The loss disagrees{slightly}: it is lowest for {_in_sentence(leader.model)}."
        return [Finding("loss_disagrees", text, [leader.model], other)]
    if is_close:
        return []
    text = f"By {METRICS[other].name}, the answers of {_in_sentence(leader.model)} are better."
    return [Finding("answers_disagree", text, [leader.model], other)]


def _unfit_reason(comparison: Comparison, best: Standing, metric: str) -> str | None:
    """Says what makes even the best model unfit, if anything does."""
    # Free text seldom matches exactly, and a scorer's zero may be a fine score.
    task_metric = _task_metric(comparison, for_text="rouge_l")
    is_judged = task_metric in best.averages and metric != "score" and not METRICS[task_metric].is_cost
    if is_judged and not any(standing.averages[task_metric].mean for standing in comparison.standings):
        fields = best.averages.get("field_accuracy")
        if fields and fields.mean:
            return f"gets no answer wholly right, and {best.count('field_accuracy')} fields"
        return f"gets nothing right in {counted(len(best.averages[task_metric].values), 'row')}"
    return "is cut off in most of its answers" if best.is_mostly_cut_off else None


def _warnings(comparison: Comparison, best: Standing, is_broken: bool) -> list[str]:
    """Returns a warning for each thing that limits how far the verdict can be trusted."""
    warnings = []
    if adapters := [model for model in comparison.left_out if model != BASE]:
        warnings.append(f"The verdict does not cover {some(adapters)}, which could not be run.")
    if comparison.skipped:
        warnings.append(f"Rows left out: {comparison.skipped:,}.")
    if comparison.unscored:
        warnings.append(f"Rows that the scorer failed on: {comparison.unscored:,}.")
    if lines := comparison.trained_on:
        verb, noun = ("is", "line") if len(lines) == 1 else ("are", "lines")
        warnings.append(
            f"{len(lines):,} of the {len(comparison.cases):,} rows {verb} among the training rows "
            f"({noun} {some(map(str, lines))}), which flatters the adapters."
        )
    if best.is_mostly_cut_off:
        warnings.append(f"{best.cut_off:.0%} of the answers of {best.model} were cut off; --max-tokens allows more.")
    has_head = any(setup and setup.head for setup in comparison.conditions.setups.values())
    if is_broken and not has_head:  # --probe takes no head.
        warnings.append(
            "If training went well, `llmctl inspect-adapter --probe` checks that it is prompted as trained."
        )
    return warnings


def _in_sentence(model: str) -> str:
    """Returns a model's name as a sentence has it."""
    return "the base" if model == BASE else model
