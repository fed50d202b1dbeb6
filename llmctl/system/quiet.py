"""Keeps the model libraries from printing warnings, and from downloading, compiling or hoarding kernels."""

import importlib
import logging
import os
import sys
import warnings

from llmctl.system.broken_imports import hide_broken_packages, naming_broken_package

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "huggingface_hub", "kernels")
_ENVIRONMENT = {
    "TORCH_DISABLE_NATIVE_JIT": "1",  # torch would give some operations to Triton, which needs a C compiler.
    # oneDNN, and torch's wrapper of it, each keep a bf16 kernel for up to 1,024 shapes, of about a megabyte each.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def quiet_libraries() -> None:
    """Imports torch and bitsandbytes so that they log nothing and fetch no kernel from the Hub.

    Call it before importing torch, transformers or bitsandbytes. TRANSFORMERS_VERBOSITY turns their logs back on.
    """
    silence()
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if "bitsandbytes" not in sys.modules:
        with naming_broken_package():
            _import_bitsandbytes()
        silence()  # Importing torch resets its logger.
    hide_broken_packages()
    # On macOS 26 and later, the first 4-bit operation on the GPU fetches a kernel, unless an earlier try has failed.
    if mps_backend := sys.modules.get("bitsandbytes.backends.mps.ops"):
        mps_backend._kernel_load_failed = True  # type: ignore[attr-defined]


def _import_bitsandbytes() -> None:
    """Imports bitsandbytes with the package `kernels` hidden, or on some CPUs it would fetch a kernel and run it."""
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def silence() -> None:
    """Turns off the libraries' logs and warnings, and transformers' kernels from the Hub.

    It imports nothing, so code that needs only a tokenizer is spared the seconds that `quiet_libraries` takes.
    """
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical") != "critical":
        return
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # A warning may be attributed to the library's caller.
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|transformers_modules|llmctl)(\.|$)")
