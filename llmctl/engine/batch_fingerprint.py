"""The fingerprint that a batch keeps: that of the models which its rows use, and of no others."""

from pathlib import Path

from llmctl.core.digest import digest
from llmctl.engine.base import EngineInfo, ModelInfo
from llmctl.settings.begun import Demands


def model_for(info: EngineInfo, required: str | None, hint: str | None) -> str | None:
    """Returns the name under which a row is submitted. None is the default model.

    As on the server, a hint that names no loaded model passes while there is only one adapter that it could mean.
    """
    name = required or hint
    if name is None or info.find(name):
        return name
    for adapter in info.adapters:
        if Path(adapter.path) == Path(name):
            return adapter.name
    if required or len(info.adapters) > 1:
        return name  # The engine will refuse it, and list the names that it has.
    return None


def models_used(info: EngineInfo, demands: Demands) -> dict[str, ModelInfo]:
    """Returns the loaded models that a batch's rows ask for, by name."""
    names = {info.find(model_for(info, required, hint)) for required, hint in demands.names}
    return {name: info.model(name) for name in names if name}


def fingerprints(info: EngineInfo, demands: Demands) -> list[str]:
    """Returns today's fingerprint, and then those that earlier releases gave an engine that answers the same."""
    models = models_used(info, demands)

    def combined(field: str) -> str:
        images = {name: model.images if demands.has_images else "" for name, model in models.items()}
        return digest({name: getattr(model, field) + images[name] for name, model in models.items()})

    accepted = [combined("fingerprint")]
    if all(model.fingerprint_v2 for model in models.values()):
        accepted.append(combined("fingerprint_v2"))
    if version_1 := _shared_v1_fingerprint(models, demands):
        accepted.append(version_1)
    return accepted


def _shared_v1_fingerprint(models: dict[str, ModelInfo], demands: Demands) -> str | None:
    """Returns the version 1 fingerprint, if all the models have the same. That version covered a whole engine."""
    if demands.has_tools and not all(model.tools_as_v1 for model in models.values()):
        return None
    distinct = {model.fingerprint_v1 for model in models.values()}
    return distinct.pop() if len(distinct) == 1 else None
