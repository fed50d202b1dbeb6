import os

import pytest

from llmctl.system import hardware

# Sends a large card down the paths that small ones take. "fp16" stands for Turing, and implies "no-flash".
VARIANTS = set(filter(None, os.environ.get("CARD_VARIANTS", "").split(",")))
_SMALL_CARD_BYTES = 6.5e9


def has_card():
    return hardware.torch_build() == "cuda" and bool(hardware.gpus())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_card():
        pytest.skip("needs an NVIDIA card and a CUDA build of torch")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this runs on the CPU with a stand-in for graphs, and on a card with real ones."""
    return request.param


@pytest.fixture(autouse=True)
def variants(monkeypatch):
    assert {"fused", "fp16", "no-flash", "capped"} >= VARIANTS
    if not VARIANTS:
        return
    import torch

    if "fused" in VARIANTS:  # RTX cards get bitsandbytes' own matmul for up to 128 rows, and an H100 for 4.
        from bitsandbytes.backends.cuda import ops

        monkeypatch.setattr(ops, "_gemm_4bit_use_custom_fn", lambda device, dtype, rows, *sizes: rows <= 128)
    if "fp16" in VARIANTS:
        monkeypatch.setattr(hardware, "BF16_CAPABILITY", (99, 0))
    if VARIANTS & {"fp16", "no-flash"} and has_card():
        from llmctl.runners.fast.gpu import model

        torch.backends.cuda.enable_flash_sdp(False)
        monkeypatch.setattr(model, "_KERNELS", model._KERNELS[1:])
    if "capped" in VARIANTS and has_card():
        torch.cuda.set_per_process_memory_fraction(min(1.0, _SMALL_CARD_BYTES / torch.cuda.mem_get_info(0)[1]), 0)
