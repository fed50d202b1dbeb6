"""Which rung a card gets: the fast runner with CUDA graphs, without them, or transformers."""

from dataclasses import replace

from llmctl.core.errors import Problem, raise_errors
from llmctl.core.reporter import Reporter
from llmctl.plan import Plan
from llmctl.planning.selfcheck import verdict as verdicts
from llmctl.planning.selfcheck.trial import trial_for
from llmctl.planning.selfcheck.verdict import GRAPHS, PLAIN, RUNGS, TRANSFORMERS, Verdict

_UNCHECKED = "it supports all of this model, and the first load checks it on this card"
_CODE = "self_check"
_AGAIN = "`llmctl doctor` has the details, and `llmctl cache clear` has it checked again."


def as_remembered(plan: Plan) -> Plan:
    """The plan, with what an earlier self-check found."""
    if not (plan.cards and plan.runner == "fast"):
        return plan
    if verdict := verdicts.recall(plan.cards[0], trial_for(plan)):
        return _with_verdict(plan, verdict)
    return replace(plan, reasons={**plan.reasons, "runner": _UNCHECKED}) if plan.settings.runner == "auto" else plan


def checked(plan: Plan, reporter: Reporter) -> Plan:
    """Runs the self-check, if the plan still waits for one. Raises if no runner gives right numbers on the card."""
    if not _awaits_check(plan):
        return plan
    from llmctl.planning.selfcheck.supervisor import check

    card, trial = plan.cards[0], trial_for(plan)
    verdict = check(trial, reporter, f"Checking the {card.name} (first load only)")
    verdicts.remember(card, trial, verdict)
    plan = _with_verdict(plan, verdict)
    raise_errors(plan.problems)
    return plan


def _awaits_check(plan: Plan) -> bool:
    """A runner that the user named is not checked. For any other, a verdict always leaves a problem in the plan."""
    has_verdict = any(problem.code == _CODE for problem in plan.problems)
    return bool(plan.cards) and plan.runner == "fast" and plan.settings.runner == "auto" and not has_verdict


def _with_verdict(plan: Plan, verdict: Verdict) -> Plan:
    if plan.settings.runner == "fast":
        return _without_faulty_graphs(plan, verdict)
    return replace(
        plan,
        runner="transformers" if verdict.rung == TRANSFORMERS else "fast",
        graphs=verdict.rung == GRAPHS,
        reasons={**plan.reasons, "runner": verdict.reason},
        problems=(*plan.problems, _explained(verdict)),
    )


def _without_faulty_graphs(plan: Plan, verdict: Verdict) -> Plan:
    results = verdict.results
    if not results[GRAPHS].fault:
        return plan
    if results[PLAIN].is_wrong:
        message = f"In this card's self-check, {RUNGS[PLAIN]} {results[PLAIN].fault}."
        refusal = Problem("error", _CODE, message, f"Leave out --runner fast. {_AGAIN}")
        return replace(plan, problems=(*plan.problems, refusal))
    rung = PLAIN if results[PLAIN].fault else GRAPHS
    message = f"In this card's self-check, {RUNGS[rung]} {results[rung].fault}. It runs without graphs."
    return replace(plan, graphs=False, problems=(*plan.problems, Problem("warning", _CODE, message, _AGAIN)))


def _explained(verdict: Verdict) -> Problem:
    if verdict.is_wrong:
        message = f"No runner gives right answers on this card: {verdict.reason}."
        return Problem("error", _CODE, message, f"Use --device cpu, or try another --dtype. {_AGAIN}")
    message = f"Running on {RUNGS[verdict.rung]}: {verdict.reason}."
    if verdict.results[verdict.rung].fault:
        return Problem("warning", _CODE, message, f"If it fails or answers badly, use --device cpu. {_AGAIN}")
    has_fallen_back = verdict.rung != GRAPHS and any(result.fault for result in verdict.results.values())
    return Problem("note", _CODE, message, _AGAIN if has_fallen_back else None)
