"""Keeps the model libraries from printing warnings and from downloading kernels."""

import importlib
import logging
import os
import sys
import warnings

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "huggingface_hub", "kernels")


def quiet_libraries() -> None:
    """Call before importing torch, transformers or bitsandbytes. TRANSFORMERS_VERBOSITY turns their logs back on."""
    silence()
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
