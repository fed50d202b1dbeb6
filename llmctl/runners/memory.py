"""How much memory a device has left, and what to do when it runs out."""

import gc
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from llmctl.core import limits
from llmctl.system import hardware

T = TypeVar("T")
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that memory ran out. Allocators other than CUDA's raise a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


def if_it_fits(work: Callable[[], T]) -> T | None:
    """Returns `work()`, or None if the device runs out of memory."""
    try:
        return work()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    give_back()  # Out here, no traceback holds the failed work's tensors.
    return None


def free_bytes(devices: Iterable[torch.device]) -> int:
    """Returns the bytes that are free on these devices. Of several, the fullest sets the limit."""
    free = [_free_on(device) for device in set(devices)]
    return min(free) * len(free)


def usable_bytes(device: torch.device) -> int:
    """Returns the bytes that new tensors may take on a device, which leaves GPU_SPARE_BYTES for CUDA's own growth."""
    return _free_on(device, spare=limits.GPU_SPARE_BYTES)


def _free_on(device: torch.device, spare: int = 0) -> int:
    """Returns the bytes that are free, less `spare`. A limit that `open_cards` gave torch has left that out already."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device) - spare, allowed) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory() - spare)
    return hardware.available_memory() - spare


def give_back() -> None:
    """Returns unused memory to the device. Modules hold reference cycles, and allocators keep what was freed."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
