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
    if by_path := next((each.name for each in info.adapters if Path(each.path) == Path(name)), None):
        return by_path
    return name if required or len(info.adapters) > 1 else None  # The engine refuses a name, and lists its own.


def models_used(info: EngineInfo, demands: Demands) -> dict[str, ModelInfo]:
    names = {info.find(model_for(info, required, hint)) for required, hint in demands.names}
    return {name: info.model(name) for name in names if name}


def fingerprints(info: EngineInfo, demands: Demands) -> list[str]:
    """Returns today's fingerprint, and then those that earlier releases gave an engine that answers the same."""
    models = models_used(info, demands)

    def of_all(field: str) -> str:
        images = {name: model.images if demands.has_images else "" for name, model in models.items()}
        return digest({name: getattr(model, field) + images[name] for name, model in models.items()})

    found = [of_all("fingerprint")]
    if all(model.fingerprint_v2 for model in models.values()):
        found.append(of_all("fingerprint_v2"))
    first = {model.fingerprint_v1 if model.tools_as_v1 or not demands.has_tools else "" for model in models.values()}
    return found + [each for each in first if each and len(first) == 1]
