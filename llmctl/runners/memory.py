"""How much memory a device has left, and what to do when it runs out."""

import gc
from collections.abc import Iterable

import torch

from llmctl import hardware

_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception for it; the other allocators raise a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


def free_bytes(devices: Iterable[torch.device]) -> int:
    """Layers are spread about evenly over several cards, so the fullest one sets the limit."""
    free = [_free_on(device) for device in set(devices)]
    return min(free) * len(free)


def _free_on(device: torch.device) -> int:
    if device.type == "cuda":
        pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + pooled
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return hardware.available_memory()


def give_back() -> None:
    """Modules hold reference cycles, and the device allocators keep what was freed."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
