"""Builds what an engine tells its callers about each model of a plan."""

from dataclasses import replace

from llmctl.adapters import saved
from llmctl.adapters.adapter import Adapter
from llmctl.bases.names import display_name
from llmctl.core.request import BASE
from llmctl.engine.base import AdapterInfo, EngineInfo, ModelInfo, OldFingerprints
from llmctl.fingerprint.answer_key import answer_key
from llmctl.fingerprint.model import model_fingerprint, weight_digests
from llmctl.plan import Plan


def planned_info(plan: Plan) -> EngineInfo:
    """Describes the models of the engine that a plan would give, without loading it. The base must be at hand."""
    weights = weight_digests(plan.base)
    base_name = display_name(plan.base.resolved or BASE)
    return EngineInfo(
        default=plan.adapters[0].name if plan.adapters else base_name,
        base_name=base_name,
        adapters=tuple(AdapterInfo(adapter.name, str(adapter.path)) for adapter in plan.adapters),
        models={name: model_info(plan, model.adapter, weights, is_first=True) for name, model in plan.models.items()},
    )


def model_info(plan: Plan, adapter: Adapter | None, weights: list[str], *, is_first: bool) -> ModelInfo:
    """Returns the defaults, setup and fingerprint of one adapter of a plan, or of the bare base for None.

    `weights` are the digests of the base's weights. `is_first` is false for an adapter that joins a running engine.
    """
    name = adapter.name if adapter else BASE
    model = plan.models[name]
    return ModelInfo(
        defaults=model.sampling,
        fingerprint=model_fingerprint(plan, name, weights),
        system=model.prompt.system,
        images=model.prompt.images.digest if model.prompt.images else "",
        boxes=model.prompt.images.boxes if model.prompt.images else None,
        setup=model.setup,
        facts=saved.to_json(replace(model.record, rows=None, validation=None)) if adapter else None,
        remarks=tuple(map(str, model.problems)) if is_first else (),
        answer_key=answer_key(plan, name, weights),
        head=model.prompt.head,
        classifies=bool(model.record.classifies and model.record.classifies.value),
        wording=next((problem.message for problem in model.problems if problem.code == "questions_worded"), None),
    )


def old_fingerprints(plan: Plan, name: str, *, is_first: bool = True) -> OldFingerprints:
    """Returns the fingerprints that 0.1.0 would have given a model. Only its batches need the code that makes them."""
    from llmctl.fingerprint import old

    return old.of_model(plan, name, is_loaded_at_start=is_first)
