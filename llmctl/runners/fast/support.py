"""Whether the fast runner can run a model as transformers would, and if not, why."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import LlmctlError
from llmctl.core.precision import Precision
from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, Experts
from llmctl.models.families import read_architecture
from llmctl.runners.fast.checkpoint import check_readable
from llmctl.runners.fast.updates import read_updates

KERNELS_VERSION = "3"  # As in csrc/module.c. Raise both when a call or its arguments change.


def has_kernels() -> bool:
    """Returns whether the CPU's C kernels were compiled for this version. A clone's may be older than its code."""
    try:
        kernels = import_module("llmctl.runners.fast._kernels")
    except ImportError:
        return False
    return hasattr(kernels, "version") and kernels.version() == KERNELS_VERSION


def why_not(
    config: dict[str, Any] | None, adapters: Iterable[Adapter], precision: Precision, device: str
) -> str | None:
    """Returns what keeps the fast runner from running this on a device, or None if nothing does."""
    if config is None:
        return "the base's config is not at hand"
    try:
        architecture = read_architecture(config)
        for adapter in adapters:
            read_updates(adapter, architecture)
        check_readable(config, precision)
    except Unsupported as reason:
        return str(reason)
    return _why_not_on_device(architecture, precision, device)


def _why_not_on_device(architecture: Architecture, precision: Precision, device: str) -> str | None:
    if device == "cuda":
        return "it runs on one NVIDIA card, and does not spread a model over several"
    if device == "cpu":
        return None if has_kernels() else "its C kernels were not compiled for this version of llmctl"
    if not device.startswith("cuda:"):
        return f"it does not run on {device}"
    if architecture.find(Experts):
        return "on a GPU it has no operation for experts"
    if any(block.score_cap for block in architecture.find(Attention)):
        return "on a GPU it has no operation for capped attention scores"
    if precision.quant == "int8":
        return "on a GPU it runs NF4, FP4 and floats, and not int8"
    return None


@contextmanager
def applying(adapter: Adapter) -> Iterator[None]:
    """Turns Unsupported into an error for the user, for an adapter that comes after the runner was chosen."""
    try:
        yield
    except Unsupported as reason:
        message = f"The fast runner cannot apply {adapter.name}: {reason}."
        raise LlmctlError(message, "Start llmctl with --runner transformers.", code="unsupported") from reason
