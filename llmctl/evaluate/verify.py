"""Proves how a run was trained, by finding the precision and prompt that reproduce its logged validation loss.

The lowest loss would not do: early in training, an unquantised base beats the one that a QLoRA is trained on.
"""

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainer_log import TrainerLog, log_of
from llmctl.core import limits
from llmctl.core.errors import has_errors
from llmctl.core.reporter import Reporter
from llmctl.core.training import TrainingRecord
from llmctl.evaluate.log_check import LogCheck
from llmctl.evaluate.log_search import LogSearch
from llmctl.files.folders import shown
from llmctl.plan import Plan
from llmctl.planning import fact_cache, planner, verified
from llmctl.planning.nearby_rows import BY_TOKENS


def with_guesses_verified(plan: Plan, reporter: Reporter) -> Plan:
    """Checks the log of each run whose setup is a guess, and returns the plan with what that proved.

    The base's small files must have been fetched. What is proved is remembered for later loads.
    """
    if has_errors(problem for problem in plan.problems if problem.code != "runs_alone"):
        return plan
    runs: dict[str, tuple[Adapter, TrainerLog]] = {}
    for adapter in plan.adapters:
        log = log_of(adapter.path) if is_in_doubt(plan, adapter.name) else None
        if log and log.evaluations:
            runs.setdefault(log.identity, (adapter, log))
    max_tokens = limits.PROBED_TOKENS if plan.cards else limits.VERIFIED_TOKENS
    is_changed = False
    for adapter, log in runs.values():
        search = LogSearch(plan, adapter, log, reporter)
        if fact_cache.recall(search.cache_key) is not None:  # This was tried, on the same files.
            continue
        run_name = shown(find.run_of(adapter.path))
        if not search.prepare(max_tokens):
            continue
        reporter.note(f"Computing the logged validation loss of {run_name} again, once, to settle how it was trained.")
        check = search.run()
        fact_cache.keep(search.cache_key, TrainingRecord())
        is_changed |= check.is_reproduced
        if not check.is_reproduced:
            reporter.note("Nothing that was tried gives the logged loss. `llmctl inspect-adapter --probe` shows more.")
    return planner.replan(plan, reporter) if is_changed else plan


def is_in_doubt(plan: Plan, name: str) -> bool:
    """Returns whether the logged loss could add to what is known of a model.

    It can if anything is a guess, or if the system prompt rests on a count of tokens, which proves only its length.
    """
    if plan.models[name].prompt.head:  # Its loss is not one of tokens.
        return False
    record = plan.models[name].record
    system = plan.models[name].setup.system
    is_counted = bool(record.rows and record.rows.source == BY_TOKENS)
    rests_on_count = is_counted and system.status == "verified" and system.source != verified.BY_LOSS
    return bool(plan.models[name].setup.guesses) or rests_on_count


def check_log(plan: Plan, reporter: Reporter) -> LogCheck | None:
    """Tries to reproduce the validation loss that the plan's first adapter logged.

    Returns None if it logged none, or if the validation rows cannot be found and scored.
    """
    log = log_of(plan.adapters[0].path) if plan.adapters else None
    if not log or not log.evaluations:
        return None
    search = LogSearch(plan, plan.adapters[0], log, reporter)
    return search.run() if search.prepare(limits.PROBED_TOKENS) else None
