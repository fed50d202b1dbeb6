"""What both torch runners need of a GPU."""

from collections.abc import Iterable

import numpy as np
import torch

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.system import hardware

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "auto": torch.float32}


def open_cards(indices: Iterable[int]) -> None:
    """Raises if torch sees no card. Where the driver would spill into system memory, limits torch to the free memory.

    Spilling is many times slower, and gives no error that a runner could act on.
    """
    if not torch.cuda.is_available():
        raise LlmctlError(
            "torch sees no CUDA device.", "`llmctl doctor` says why. Or pass --device cpu.", code="no_cuda"
        )
    if not hardware.driver_spills():
        return
    for index in indices:
        free, total = torch.cuda.mem_get_info(index)  # Under Windows this leaves out what other programs hold.
        free = min([free, *(card.free_memory for card in hardware.gpus() if card.index == index)])
        allowed = max(0, free + torch.cuda.memory_reserved(index) - limits.GPU_SPARE_BYTES)
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), index)


def send(values: np.ndarray | torch.Tensor, to: torch.device | torch.Tensor) -> torch.Tensor:
    """Copies values to a device, or into a tensor on one, and returns the result.

    A copy to a card goes through pinned memory. A plain one would first wait for all that the card has yet to do.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    device = to.device if isinstance(to, torch.Tensor) else to
    is_upload = device.type == "cuda" and tensor.is_cpu
    if is_upload:
        tensor = tensor.pin_memory()
    if isinstance(to, torch.Tensor):
        return to.copy_(tensor, non_blocking=is_upload)
    return tensor.to(device, non_blocking=is_upload)


def lacks_bf16(device: torch.device) -> bool:
    """Returns whether a device is a card from before Ampere."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < hardware.BF16_CAPABILITY


def lacks_flash(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is on a card where SDPA has no flash kernel for it, as under Windows or on a T4."""
    if not tensor.is_cuda:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return not is_built or tensor.dtype == torch.float32 or lacks_bf16(tensor.device)
