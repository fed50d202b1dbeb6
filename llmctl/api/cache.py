"""Clears what llmctl keeps to make later loads quick. This is all that `llmctl cache clear` does."""

from llmctl.bases import untrained
from llmctl.core.errors import LlmctlError
from llmctl.evaluate import answer_cache
from llmctl.planning import fact_cache
from llmctl.planning.selfcheck import verdict
from llmctl.runners.fast.cpu.weight_cache import CachedWeights, list_packed, remove_packed


def clear_cache(base: str | None = None) -> list[CachedWeights]:
    """Removes the packed weights of the bases whose names contain `base`, and returns what was removed.

    With no `base`, it removes them all, along with the self-checks' verdicts, found facts and compare's answers.
    """
    packed = list_packed()
    if base:
        packed = [weights for weights in packed if base.casefold() in (weights.base or "").casefold()]
        if not packed:
            raise LlmctlError(f"No packed weights are of a base named {base!r}.", "See `llmctl cache list`.")
    for weights in packed:
        remove_packed(weights)
    if base is None:
        verdict.forget_all()
        fact_cache.forget_all()
        untrained.forget_all()
        answer_cache.forget_all()
    return packed
