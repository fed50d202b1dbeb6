"""Which rung a card gets: the fast runner with CUDA graphs, without them, or transformers."""

from dataclasses import replace

from llmctl.errors import Problem
from llmctl.plan import Plan
from llmctl.reporter import Reporter
from llmctl.selfcheck import verdict as verdicts
from llmctl.selfcheck.trial import trial_for
from llmctl.selfcheck.verdict import GRAPHS, PLAIN, RUNGS, TRANSFORMERS, Verdict

_UNCHECKED = "it supports all of this model, and the first load checks it on this card"


def as_remembered(plan: Plan) -> Plan:
    """The plan, with what an earlier self-check found."""
    if not (plan.cards and plan.runner == "fast"):
        return plan
    if verdict := verdicts.recall(plan.cards[0], trial_for(plan)):
        return _with_verdict(plan, verdict)
    return replace(plan, reasons={**plan.reasons, "runner": _UNCHECKED}) if plan.settings.runner == "auto" else plan


def checked(plan: Plan, reporter: Reporter) -> Plan:
    """Runs the self-check, if the plan still waits for one."""
    if plan.reasons.get("runner") != _UNCHECKED:
        return plan
    from llmctl.selfcheck.supervisor import check

    card, trial = plan.cards[0], trial_for(plan)
    verdict = check(trial, reporter, f"Checking the {card.name} (first load only)")
    verdicts.remember(card, trial, verdict)
    return _with_verdict(plan, verdict)


def _with_verdict(plan: Plan, verdict: Verdict) -> Plan:
    results, again = verdict.results, "`llmctl doctor` has the details, and `llmctl cache clear` has it checked again."
    if plan.settings.runner == "fast":
        if not results[GRAPHS].fault:
            return plan
        rung = PLAIN if results[PLAIN].fault else GRAPHS
        message = f"In this card's self-check, {RUNGS[rung]} {results[rung].fault}. It runs without graphs."
        return replace(plan, graphs=False, problems=(*plan.problems, Problem("warning", "self_check", message, again)))
    rung, is_faulty = verdict.rung, any(result.fault for result in results.values())
    message = f"Running on {RUNGS[rung]}: {verdict.reason}."
    if results[rung].fault:
        problem = Problem("warning", "self_check", message, f"If it fails or answers badly, use --device cpu. {again}")
    else:
        problem = Problem("note", "self_check", message, again if is_faulty and rung != GRAPHS else None)
    return replace(
        plan,
        runner="transformers" if rung == TRANSFORMERS else "fast",
        graphs=rung == GRAPHS,
        reasons={**plan.reasons, "runner": verdict.reason},
        problems=(*plan.problems, problem),
    )
