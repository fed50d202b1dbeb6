"""Chooses a card's backend, the fast runner or transformers, by the self-check."""

from dataclasses import replace

from llmctl.core.errors import Problem, raise_errors
from llmctl.core.reporter import Reporter
from llmctl.plan import Plan
from llmctl.planning.selfcheck import verdict as verdicts
from llmctl.planning.selfcheck.spec import spec_for
from llmctl.planning.selfcheck.verdict import CardVerdict

_NOT_YET_CHECKED = "it supports all of this model, and the first load checks it on this card"
_CODE = "self_check"
_SEE_DOCTOR = "`llmctl doctor` has the details, and `llmctl cache clear` has it checked again."


def as_remembered(plan: Plan) -> Plan:
    """Returns the plan with what an earlier self-check found, if there was one. It starts no check."""
    if not (plan.cards and plan.runner == "fast"):
        return plan
    if verdict := verdicts.recall(plan.cards[0], spec_for(plan)):
        return _with_verdict(plan, verdict)
    if plan.settings.runner == "auto":
        return replace(plan, reasons={**plan.reasons, "runner": _NOT_YET_CHECKED})
    return plan


def run_self_check(plan: Plan, reporter: Reporter) -> Plan:
    """Returns the plan with the self-check's backend, if it still waits for one. Raises if all give wrong numbers."""
    if not _awaits_check(plan):
        return plan
    from llmctl.planning.selfcheck.supervisor import check

    card = plan.cards[0]
    spec = spec_for(plan)
    verdict = check(spec, reporter, f"Checking the {card.name} (first load only)")
    verdicts.remember(card, spec, verdict)
    plan = _with_verdict(plan, verdict)
    raise_errors(plan.problems)
    return plan


def _awaits_check(plan: Plan) -> bool:
    """Returns whether llmctl chose the fast runner for a card that has no verdict yet."""
    has_verdict = any(problem.code == _CODE for problem in plan.problems)  # Under `auto`, each verdict leaves one.
    return bool(plan.cards) and plan.runner == "fast" and plan.settings.runner == "auto" and not has_verdict


def _with_verdict(plan: Plan, verdict: CardVerdict) -> Plan:
    if plan.settings.runner == "fast":
        return replace(plan, problems=(*plan.problems, *_problems_of_named_runner(verdict)))
    return replace(
        plan,
        runner=verdict.backend,
        reasons={**plan.reasons, "runner": verdict.reason},
        problems=(*plan.problems, _explain_choice(verdict)),
    )


def _problems_of_named_runner(verdict: CardVerdict) -> list[Problem]:
    """Returns what a user who gives --runner fast must hear of an earlier check. Wrong numbers stop the load."""
    result = verdict.results["fast"]
    if result.status == "passed":
        return []
    message = f"In this card's self-check, the fast runner {result.fault}."
    fix = f"Leave out --runner fast. {_SEE_DOCTOR}"
    return [Problem("error" if result.status == "wrong" else "warning", _CODE, message, fix)]


def _explain_choice(verdict: CardVerdict) -> Problem:
    """Returns the note, warning or refusal that says which backend runs, and why."""
    result = verdict.result
    if result.status == "wrong":
        message = f"No runner gives right answers on this card: {verdict.reason}."
        return Problem("error", _CODE, message, f"Use --device cpu, or try another --dtype. {_SEE_DOCTOR}")
    message = f"Running on the {verdict.backend} runner: {verdict.reason}."
    if result.status != "passed":
        fix = result.fix or f"If it fails or answers badly, use --device cpu. {_SEE_DOCTOR}"
        return Problem("warning", _CODE, message, fix)
    return Problem("note", _CODE, message, None if verdict.backend == "fast" else _SEE_DOCTOR)
