"""How a base's weights are quantised, and the type that it computes in."""

from dataclasses import dataclass, field
from typing import Literal

Dtype = Literal["auto", "bf16", "fp16", "fp32"]
TORCH_DTYPES: dict[str, Dtype] = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}  # As configs name them.


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The quantisation of a base's weights, in bitsandbytes' terms, and the type that it computes in."""

    quant: Literal["nf4", "fp4", "int8", "none"] = "none"
    double_quant: bool = True
    skip_modules: tuple[str, ...] | None = None  # As llm_int8_skip_modules; None leaves just the head unquantised.
    prequantised: bool = False  # The base's files already hold bitsandbytes' codes.
    dtype: Dtype = "auto"  # Stays "auto" only on the fast CPU runner.
    # A mixture's routed experts, which `quant` leaves alone. It is not in the repr, which names the cached weights.
    expert_quant: Literal["nf4", "none"] = field(default="none", repr=False)
    quantises_routers: bool = field(default=False, repr=False)  # `quant` applies to them, as under transformers 4.

    @property
    def is_four_bit(self) -> bool:
        return self.quant in ("nf4", "fp4")
