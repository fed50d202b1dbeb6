"""The fingerprint that a batch keeps: that of the models which its rows use, and of no others."""

from pathlib import Path

from llmctl.core.digest import digest
from llmctl.engine.base import EngineInfo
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


def models_used(info: EngineInfo, demands: Demands) -> set[str]:
    """Returns the names of the loaded models that a batch's rows ask for."""
    names = {info.find(model_for(info, required, hint)) for required, hint in demands.names}
    return {name for name in names if name}


def batch_fingerprint(info: EngineInfo, demands: Demands) -> str:
    """Returns the fingerprint that a batch on this engine keeps."""
    return combined({name: info.model(name).fingerprint for name in models_used(info, demands)}, info, demands)


def combined(fingerprints: dict[str, str], info: EngineInfo, demands: Demands) -> str:
    """Returns one digest of the models' fingerprints, and of how they prepare images if the batch has any."""
    images = {name: info.model(name).images if demands.has_images else "" for name in fingerprints}
    return digest({name: fingerprint + images[name] for name, fingerprint in fingerprints.items()})
