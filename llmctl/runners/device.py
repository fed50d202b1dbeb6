"""What both torch runners need of a GPU."""

from collections.abc import Iterable

import numpy as np
import torch

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.system import hardware

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "auto": torch.float32}


def open_cards(indices: Iterable[int]) -> None:
    """Where the driver would spill into system memory and crawl, have torch run out of memory instead."""
    if not torch.cuda.is_available():
        raise LlmctlError("torch sees no CUDA device.", "`llmctl doctor` says why. Or pass --device cpu.")
    for index in indices if hardware.driver_spills() else ():
        free, total = torch.cuda.mem_get_info(index)  # Under Windows this leaves out what other programs hold.
        free = min([free, *(card.free_memory for card in hardware.gpus() if card.index == index)])
        allowed = max(0, free + torch.cuda.memory_reserved(index) - limits.GPU_SPARE_BYTES)
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), index)


def send(values: np.ndarray | torch.Tensor, to: torch.device | torch.Tensor) -> torch.Tensor:
    """To a device, or into a tensor on one. A plain copy would first wait for all that the card has yet to do."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    is_card = (to.device if isinstance(to, torch.Tensor) else to).type == "cuda" and tensor.is_cpu
    tensor = tensor.pin_memory() if is_card else tensor
    return to.copy_(tensor, is_card) if isinstance(to, torch.Tensor) else tensor.to(to, non_blocking=is_card)


def lacks_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < hardware.BF16_CAPABILITY


def lacks_flash(tensor: torch.Tensor) -> bool:
    """Whether it is on a card where SDPA has no flash kernel for it, as under Windows and before Ampere."""
    if not tensor.is_cuda:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return not is_built or tensor.dtype == torch.float32 or lacks_bf16(tensor.device)
