"""Chooses among the strengths of one adapter: the one that keeps the task and loses least outside it."""

import math
from dataclasses import dataclass

from llmctl.core.request import BASE
from llmctl.evaluate.compare import Comparison, Standing

# On a few rows even a large drop is within noise, so a strength must also keep this much of the gain over the base.
_GAIN_KEPT = 0.95


@dataclass(frozen=True)
class StrengthChoice:
    """The strength to keep, and those that were passed over."""

    kept: Standing
    rival: Standing | None  # The strongest of the others that keep the task.
    too_weak: Standing | None  # The strongest of the weaker ones that do not keep the task.


def choose_strength(comparison: Comparison, best: Standing, metric: str) -> StrengthChoice | None:
    """Chooses a strength of the adapter that does the task best, by `metric`.

    Returns None if no strengths were compared, or if the rows do not show that even the best one beats the base.
    """
    base = next((standing for standing in comparison.standings if standing.model == BASE), None)
    if best.model not in comparison.scaled or base is None or metric not in base.averages:
        return None
    if base.averages[metric].within_noise(best.averages[metric]):
        return None
    adapter = comparison.scaled[best.model]["adapter"]
    strengths = {name: model["strength"] for name, model in comparison.scaled.items() if model["adapter"] == adapter}
    candidates = [
        standing for standing in comparison.standings if standing.model in strengths and metric in standing.averages
    ]
    candidates.sort(key=lambda standing: strengths[standing.model])
    keeping = [standing for standing in candidates if _keeps_task(standing, best, base, metric)]
    kept = min(keeping, key=lambda standing: _loss_outside_task(comparison, standing))  # The weakest wins a tie.
    too_weak = [standing for standing in candidates[: candidates.index(kept)] if standing not in keeping]
    rivals = [standing for standing in keeping if standing is not kept]
    return StrengthChoice(kept, rivals[-1] if rivals else None, too_weak[-1] if too_weak else None)


def _keeps_task(standing: Standing, best: Standing, base: Standing, metric: str) -> bool:
    """Returns whether a model is within noise of the best, and has nearly all of its gain over the base."""
    if standing is best:
        return True
    gain = base.badness(metric) - standing.badness(metric)
    best_gain = base.badness(metric) - best.badness(metric)
    is_within_noise = standing.averages[metric].within_noise(best.averages[metric])
    return is_within_noise and gain >= _GAIN_KEPT * best_gain and not standing.is_mostly_cut_off


def _loss_outside_task(comparison: Comparison, standing: Standing) -> tuple[bool, float, float]:
    """Returns a key to sort by: whether a model has forgotten, the general prompts that it fails, and its drift."""
    forgetting = comparison.forgetting.get(standing.model)
    if not forgetting:
        return True, math.inf, math.inf
    return forgetting.is_called_out, forgetting.lost, standing.badness("drift")
