"""Makes the fingerprints of the last release of 0.1.0, so that the batches which it began still resume."""

from llmctl.bases.base import Base
from llmctl.bases.weights import weight_files
from llmctl.core.digest import digest
from llmctl.fingerprint.model import prompt_traits, sampled_digest
from llmctl.fingerprint.templates import built_in_source
from llmctl.plan import Plan

_PIECES = 16
_PIECE_BYTES = 4096


def model_fingerprint(plan: Plan, name: str, weights: list[str]) -> str:
    """Returns that release's fingerprint of one model of a plan. `weights` is from this module's `weight_digests`."""
    model = plan.models[name]
    prompt = prompt_traits(model.prompt, is_built_in=bool(built_in_source(model.prompt)))
    rope = {key: value for key, value in (plan.base.config or {}).items() if "rope" in key}
    adapter_digest = model.adapter.digest if model.adapter else None
    return digest(weights, rope, plan.precision, plan.context, adapter_digest, prompt, model.sampling)


def weight_digests(base: Base) -> list[str]:
    """Returns a digest of each weight file as 0.1.0 made it, from a few evenly spaced pieces."""
    return [sampled_digest(file, range(_PIECES), _PIECES, _PIECE_BYTES) for file in weight_files(base)]
