"""Finds the plan with which a batch began, so that its later rows are answered like its first."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmctl.bases.names import display_name
from llmctl.core.errors import Problem, has_errors
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE
from llmctl.engine.base import AdapterInfo, EngineInfo
from llmctl.engine.batch_fingerprint import fingerprints
from llmctl.fingerprint.model import of_weights
from llmctl.plan import Plan
from llmctl.planning import planner
from llmctl.planning.model_info import model_info
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent


def as_begun(today: Plan, reporter: Reporter = SILENT) -> Plan:
    """Returns the plan with which a resuming batch began, if today's differs and that one can still be made."""
    if not today.settings.intent.begun:
        return today
    if not has_errors(today.problems):
        today = planner.fetch(today, reporter)
    if not has_errors(today.problems) and _is_as_begun(today):
        return today
    for settings in _earlier_settings(today):
        earlier = planner.make_plan(settings)
        if not has_errors(earlier.problems):
            earlier = planner.fetch(earlier, reporter)
        if not has_errors(earlier.problems) and _is_as_begun(earlier):
            if news := _what_is_new(earlier, today):
                message = f"The batch goes on as it began. More is known now, and a new batch would run with {news}."
                problem = Problem("warning", "as_begun", message, "--overwrite starts it again that way.")
            else:
                problem = Problem(
                    "note", "as_begun", f"The batch goes on with the {earlier.runner} runner, as it began."
                )
            return replace(earlier, problems=(*earlier.problems, problem))
    return today


def _is_as_begun(plan: Plan) -> bool:
    begun = plan.settings.intent.begun
    assert begun
    weights = of_weights(plan.base)
    models = {
        each.name if each else BASE: model_info(plan, each, weights, is_first=True) for each in (*plan.adapters, None)
    }
    base_name = display_name(plan.base.resolved or BASE)
    info = EngineInfo(
        default=plan.adapters[0].name if plan.adapters else base_name,
        base_name=base_name,
        adapters=tuple(AdapterInfo(each.name, str(each.path)) for each in plan.adapters),
        models=models,
    )
    return begun.fingerprint in fingerprints(info, begun.demands)


def _what_is_new(earlier: Plan, today: Plan) -> str:
    """Names what today's plan would run the default model with, where that differs. Empty if nothing does."""
    old = earlier.setup.parts()
    news = [today.setup.describe(part) for part, fact in today.setup.parts().items() if fact.value != old[part].value]
    if today.sampling != earlier.sampling:
        news.append(f"temperature {today.sampling.temperature:g}")
    then, now = (plan.models[plan.default_name].prompt for plan in (earlier, today))
    if not news and (then != now or then.images != now.images):
        news.append("prompts or images that are nearer to those of training")
    return ", ".join(news)


def _earlier_settings(today: Plan) -> Iterator[Settings]:
    """Yields settings that follow the batch's record, the likeliest first. What an option sets is never changed."""
    settings = today.settings
    assert settings.intent.begun
    begun = settings.intent.begun
    for runner, dtype in _runners(today):
        kept: dict[str, Any] = {
            "runner": runner if settings.runner == "auto" else settings.runner,
            "dtype": dtype if settings.dtype == "auto" else settings.dtype,
        }
        yield with_intent(replace(settings, **kept), begun=replace(begun, is_followed=True))


def _runners(today: Plan) -> list[tuple[str, str]]:
    """Returns each runner that the batch may have begun on, with its dtype."""
    begun = today.settings.intent.begun
    if begun and begun.runner and begun.dtype:
        return [("transformers" if begun.runner == "transformers" else "auto", begun.dtype)]
    # Families move to the fast runner from one release to the next, and transformers' dtype goes by the CPU.
    return [("auto", "auto"), ("transformers", "auto"), ("transformers", "fp32"), ("transformers", "bf16")]
