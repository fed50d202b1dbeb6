"""Whether the fast runner can run a model as transformers would, and if not, why."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from llmctl.models.architecture import read_architecture
from llmctl.models.rope import Unsupported
from llmctl.plan import Adapter, Precision
from llmctl.runners.fast.updates import read_updates


def has_kernels() -> bool:
    return find_spec("llmctl.runners.fast._kernels") is not None


def why_not(
    config: dict[str, Any] | None, adapters: Iterable[Adapter], precision: Precision, device: str
) -> str | None:
    if config is None:
        return "the base's config is not at hand"
    try:
        architecture = read_architecture(config)
        for adapter in adapters:
            read_updates(adapter, architecture)
    except Unsupported as reason:
        return str(reason)
    if config.get("quantization_config") and not (precision.prequantised and precision.quant in ("nf4", "fp4")):
        return "the base's files are quantised, and not to bitsandbytes' 4 bits"
    if device == "cuda":
        return "it runs on one NVIDIA card, and does not spread a model over several"
    if device.startswith("cuda:"):
        return "on a GPU it runs NF4, FP4 and floats, and not int8" if precision.quant == "int8" else None
    if device != "cpu":
        return f"it does not run on {device}"
    return None if has_kernels() else "its C kernels were not compiled at install"
