"""Whether the fast runner can run a model as transformers would, and if not, why."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import LlmctlError
from llmctl.core.precision import Precision
from llmctl.models import Unsupported
from llmctl.models.families import read_architecture
from llmctl.runners.fast.checkpoint import check_readable
from llmctl.runners.fast.updates import read_updates

_DENSE = {
    *("Gated DeltaNet", "per-layer embeddings", "norms after blocks", "GELU", "scaled embeddings", "capped logits"),
    *("gated attention", "shared keys and values", "normalised values", "attention that differs by layer"),
    *("partial RoPE", "queries scaled by position", "LongRoPE"),
}
# What each device can do, of the things that `Architecture.operations` may ask for.
OPERATIONS = {"cpu": _DENSE | {"experts"}, "cuda": _DENSE}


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
        check_readable(config, precision)
    except Unsupported as reason:
        return str(reason)
    if device == "cuda":
        return "it runs on one NVIDIA card, and does not spread a model over several"
    kind = device.partition(":")[0]
    if kind not in OPERATIONS:
        return f"it does not run on {device}"
    if lacking := [name for name in architecture.operations if name not in OPERATIONS[kind]]:
        return f"on a {'CPU' if kind == 'cpu' else 'GPU'} it has no operation for {', '.join(lacking)}"
    if kind == "cuda":
        return "on a GPU it runs NF4, FP4 and floats, and not int8" if precision.quant == "int8" else None
    return None if has_kernels() else "its C kernels were not compiled at install"


@contextmanager
def applying(adapter: Adapter) -> Iterator[None]:
    """For an adapter that comes after the runner was chosen."""
    try:
        yield
    except Unsupported as reason:
        message = f"The fast runner cannot apply {adapter.name}: {reason}."
        raise LlmctlError(message, "Start llmctl with --runner transformers.", code="unsupported") from reason
