"""Keeps the model libraries from printing warnings, and from downloading, compiling or hoarding kernels."""

import importlib
import logging
import os
import sys
import warnings

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "huggingface_hub", "kernels")
_DEFAULTS = {
    "TORCH_DISABLE_NATIVE_JIT": "1",  # torch would give some operations to Triton, which needs a C compiler.
    # oneDNN, and torch's wrapper of it, each keep a bf16 kernel for up to 1,024 shapes, of about a megabyte each.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def quiet_libraries() -> None:
    """Call before importing torch, transformers or bitsandbytes. TRANSFORMERS_VERBOSITY turns their logs back on."""
    silence()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if "bitsandbytes" not in sys.modules:
        # On some CPUs importing it fetches a kernel from the Hub and runs it, unless that package seems to be absent.
        imported = {"kernels": sys.modules["kernels"]} if "kernels" in sys.modules else {}
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules.update(imported)
        silence()  # Importing torch resets its logger.


def silence() -> None:
    """Enough for tokenizers, which spares them the seconds that importing bitsandbytes takes."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical") != "critical":
        return
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # A warning may be attributed to the library's caller.
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|transformers_modules|llmctl)(\.|$)")
