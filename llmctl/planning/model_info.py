"""Builds what an engine tells its callers about each model of a plan."""

from dataclasses import replace

from llmctl.adapters import saved
from llmctl.adapters.adapter import Adapter
from llmctl.core.request import BASE
from llmctl.engine.base import ModelInfo
from llmctl.fingerprint.model import model_fingerprint
from llmctl.plan import Plan
from llmctl.planning import old_batches


def model_info(plan: Plan, adapter: Adapter | None, weights: list[str], *, is_first: bool) -> ModelInfo:
    """Returns the defaults, setup and fingerprints of one adapter of a plan, or of the bare base for None.

    `weights` are the digests of the base's weights. `is_first` is false for an adapter that joins a running engine.
    """
    name = adapter.name if adapter else BASE
    model = plan.models[name]
    info = ModelInfo(
        defaults=model.sampling,
        fingerprint=model_fingerprint(plan, name, weights),
        system=model.prompt.system,
        images=model.prompt.images.digest if model.prompt.images else "",
        setup=model.setup,
        facts=saved.to_json(replace(model.record, rows=None, validation=None)) if adapter else None,
        remarks=tuple(map(str, model.problems)) if is_first else (),
    )
    # Only a batch that resumes, here or through a server, has a use for an earlier release's fingerprints.
    if plan.settings.intent.begun or plan.settings.intent.serving:
        return old_batches.with_fingerprints_of_0_1(info, plan, name, is_loaded_at_start=is_first)
    return info
