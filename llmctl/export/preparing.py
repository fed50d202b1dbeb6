"""The one place where the settings of export and merge become a plan."""

from dataclasses import replace
from typing import Literal

from llmctl import loader
from llmctl.core.errors import LlmctlError, UsageError, has_errors
from llmctl.core.reporter import Reporter
from llmctl.evaluate.verify import is_in_doubt, with_guesses_verified
from llmctl.plan import Plan
from llmctl.planning import planner
from llmctl.planning.planner import make_plan
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent


def prepared_plan(settings: Settings, command: Literal["export", "merge"], reporter: Reporter) -> Plan:
    """Plans the model that is to be written, refuses what cannot be, and fetches the base."""
    if len(settings.adapters) > 1:
        raise UsageError(f"{command} takes one adapter.", "Give --adapter once.", code="too_many_adapters")
    _verify_guesses(settings, reporter)
    if settings.device == "auto":  # Neither command needs a GPU, and a small card must not change the precision.
        settings = replace(settings, device="cpu")
    if command == "merge" and settings.expert_quant == "auto":  # transformers cannot quantise them.
        settings = replace(settings, expert_quant="none")
    plan = make_plan(with_intent(settings, exporting=True), reporter)
    if command == "export":
        _refuse_head(plan)
    if command == "merge" and not has_errors(plan.problems) and (refusal := merge_refusal(plan)):
        raise refusal
    plan = loader.prepare(plan, reporter)
    if command == "export":
        _refuse_head(plan)  # A base's own head shows only once its config has been fetched.
    return plan


def _refuse_head(plan: Plan) -> None:
    if head := plan.models[plan.default_name].prompt.head:
        message = f"{plan.default_name} is {head.description}, and export writes only models that write text."
        raise LlmctlError(message, "Run it as it is, with `llmctl serve`.", code="classifier")


def _verify_guesses(settings: Settings, reporter: Reporter) -> None:
    """Checks a guessed setup against the trainer's log, on the quickest runner. Later plans find the result."""
    plan = make_plan(replace(settings, runner="auto", dtype="auto"), reporter)
    if plan.adapters and is_in_doubt(plan, plan.default_name) and not has_errors(plan.problems):
        with_guesses_verified(planner.fetch(plan, reporter, weights=False), reporter)


def merge_refusal(plan: Plan) -> LlmctlError | None:
    """Returns the error that `merge` gives a plan before it loads anything, or None."""
    if not plan.adapters and not plan.base.checkpoint:
        return UsageError("There is no adapter to merge.", "Name one with --adapter.")
    if any("prompt_embeddings" in adapter.tensors for adapter in plan.adapters):
        message = "Prompt and prefix tuning add to the input and not to the weights, so they cannot be merged."
        return LlmctlError(message, "Run the adapter as it is, with `llmctl serve`.", code="not_mergeable")
    if plan.precision.expert_quant != "none":
        return UsageError(
            "merge works through transformers, which cannot quantise experts.", "Leave out --expert-quant."
        )
    return None
