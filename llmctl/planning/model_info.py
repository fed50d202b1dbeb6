"""What an engine tells its callers about each model of a plan."""

from dataclasses import replace

from llmctl.adapters import saved
from llmctl.adapters.adapter import Adapter
from llmctl.core.request import BASE
from llmctl.engine.base import ModelInfo
from llmctl.fingerprint import v1
from llmctl.fingerprint.model import of_model, of_model_v2, of_weights_as_released
from llmctl.fingerprint.templates import shows_tools_as_released
from llmctl.plan import Plan


def model_info(plan: Plan, adapter: Adapter | None, weights: list[str], *, is_first: bool) -> ModelInfo:
    """Describes one model. `is_first` is false for an adapter that joins a running engine."""
    name = adapter.name if adapter else BASE
    spec = plan.models[name].prompt
    info = ModelInfo(
        defaults=plan.models[name].sampling,
        fingerprint=of_model(plan, adapter, weights),
        system=spec.system,
        images=spec.images.digest if spec.images else "",
        setup=plan.models[name].setup,
        facts=saved.to_json(replace(plan.models[name].record, rows=None, validation=None)) if adapter else None,
        remarks=tuple(map(str, plan.models[name].problems)) if is_first else (),
    )
    # Only a batch that an earlier release began has a use for that release's fingerprint, here or through a server.
    if not (plan.settings.intent.begun or plan.settings.intent.serving):
        return info
    weights = of_weights_as_released(plan.base)
    info = replace(info, fingerprint_v2=of_model_v2(plan, adapter, weights))
    if is_first and plan.models[name].sampling == plan.sampling:  # 0.1.0 gave all models the first one's defaults.
        info = replace(info, fingerprint_v1=v1.of_plan(plan, weights), tools_as_v1=shows_tools_as_released(spec))
    return info
