"""Finds the plan with which a batch began, so that its later rows are answered like its first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from llmctl.core.errors import Problem, has_errors
from llmctl.core.reporter import SILENT, Reporter
from llmctl.fingerprint.batch import can_resume
from llmctl.plan import Plan
from llmctl.planning import experts, old_batches, planner
from llmctl.planning.model_info import old_fingerprints, planned_info
from llmctl.settings.begun import Begun
from llmctl.settings.intent import LoadSettings, with_intent


def as_begun(current: Plan, reporter: Reporter = SILENT) -> Plan:
    """Returns the plan to run a resuming batch with: one whose fingerprint is that in the batch's .resume file.

    The current plan may differ from the first, as when a training script has been found since. Plans that follow the
    .resume file are then tried in turn. The current plan is returned if no batch resumes, or if no plan matches.
    """
    begun = current.settings.intent.begun
    if not begun:
        return current
    current = _fetched_if_sound(current, reporter)
    if _matches_batch(current, begun) and not old_batches.may_have_left_transformers(current, begun):
        return current
    for settings in _settings_to_try(current, begun):
        earlier = _fetched_if_sound(planner.make_plan(settings), reporter)
        if _matches_batch(earlier, begun):
            return replace(earlier, problems=(*earlier.problems, _resumed_notice(earlier, current)))
    return current


def _fetched_if_sound(plan: Plan, reporter: Reporter) -> Plan:
    """Returns the plan with its base downloaded, which a fingerprint needs. A plan with errors is returned as it is."""
    return plan if has_errors(plan.problems) else planner.fetch(plan, reporter)


def _matches_batch(plan: Plan, begun: Begun) -> bool:
    """Returns whether an engine that ran this plan would have the fingerprint that the batch began with."""
    if has_errors(plan.problems):
        return False
    return can_resume(begun, planned_info(plan), partial(old_fingerprints, plan))


def _settings_to_try(current: Plan, begun: Begun) -> Iterator[LoadSettings]:
    """Yields settings that follow the batch's .resume file, the likeliest first. No option of the user's is changed."""
    settings = current.settings
    # The memory may have decided on the experts otherwise when the batch began.
    is_by_memory = settings.expert_quant == "auto" and experts.is_mixture(current.base)
    expert_quants = ("none", "nf4") if is_by_memory else (settings.expert_quant,)
    for (runner, dtype), expert_quant in product(_possible_runners_and_dtypes(begun), expert_quants):
        options: dict[str, Any] = {
            "runner": runner if settings.runner == "auto" else settings.runner,
            "dtype": dtype if settings.dtype == "auto" else settings.dtype,
            "expert_quant": expert_quant,
        }
        yield with_intent(replace(settings, **options), begun=replace(begun, is_followed=True))


def _possible_runners_and_dtypes(begun: Begun) -> Sequence[tuple[str, str]]:
    """Returns the values of --runner and --dtype that may reproduce the batch: one pair, if the batch recorded them."""
    if not begun.runner or not begun.dtype:
        return old_batches.possible_runners_and_dtypes(begun)
    runner = "transformers" if begun.runner == "transformers" else "auto"
    return [(runner, begun.dtype)]


def _resumed_notice(earlier: Plan, current: Plan) -> Problem:
    """Returns the notice that a batch keeps its earlier plan: a warning, if a new batch would be set up better."""
    if changes := _changes_since(earlier, current):
        message = (
            f"The batch goes on as it began. More is known now, and a new batch would run with {', '.join(changes)}."
        )
        return Problem("warning", "as_begun", message, "--overwrite starts it again that way.")
    kept = f"the {earlier.runner} runner"
    if earlier.precision.expert_quant != current.precision.expert_quant:
        kept += f" and --expert-quant {earlier.precision.expert_quant}"
    return Problem("note", "as_begun", f"The batch goes on with {kept}, as it began.")


def _changes_since(earlier: Plan, current: Plan) -> list[str]:
    """Returns a phrase, such as "NF4", for each thing that the current plan gives the default model differently."""
    earlier_parts = earlier.setup.parts()
    changes = [
        current.setup.describe(part)
        for part, fact in current.setup.parts().items()
        if fact.value != earlier_parts[part].value
    ]
    if current.sampling != earlier.sampling:
        changes.append(f"temperature {current.sampling.temperature:g}")
    earlier_prompt = earlier.models[earlier.default_name].prompt
    current_prompt = current.models[current.default_name].prompt
    # Comparing two prompt specs leaves out their images.
    if not changes and (earlier_prompt != current_prompt or earlier_prompt.images != current_prompt.images):
        changes.append("prompts or images that are nearer to those of training")
    return changes
