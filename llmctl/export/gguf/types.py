"""The types that a file's weights can have."""

from llmctl.core.errors import UsageError

DEFAULT = "Q8_0"
FLOATS = ("F32", "F16", "BF16")
BUILT_IN = (*FLOATS, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
K_QUANTS = ("Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K")  # By llama-quantize.
_ALIASES = {
    "Q8": "Q8_0",
    "Q5": "Q5_0",
    "Q4": "Q4_0",
    "Q5_K": "Q5_K_M",
    "Q4_K": "Q4_K_M",
    "Q3_K": "Q3_K_M",
    "FP16": "F16",
}


def read_type(text: str) -> str:
    """Returns the full name of the type that --type names."""
    name = _ALIASES.get(text.upper(), text.upper())
    if name not in (*BUILT_IN, *K_QUANTS):
        fix = f"Use {', '.join(BUILT_IN)}; or with llama-quantize installed, {', '.join(K_QUANTS)}."
        raise UsageError(f"--type cannot be {text!r:.40}.", fix, code="invalid_value")
    return name
