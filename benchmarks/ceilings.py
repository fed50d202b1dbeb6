"""The most that this machine's memory and arithmetic allow, and the speeds that they would give a model."""

import math
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from models import EMBEDDING, RANK, Model


@dataclass(frozen=True)
class Ceilings:
    """The machine's limits, each in billions a second. The last two are infinite if they could not be measured."""

    memory_bytes: float
    integer_products: float = math.inf  # Multiply-adds of bytes.
    float_products: float = math.inf  # Multiply-adds of bf16, or of fp32 where the kernels have no bf16.

    def tokens_per_second(self, model: Model, quant: str, tokens: int, with_logits: int) -> float:
        """Returns the speed of steps of `tokens` tokens, if they took no longer than the slower of memory and products.

        `with_logits` of the tokens go through the head. Only the products of the base's matrices are counted.
        """
        layers = sum(map(math.prod, model.linears.values()))
        products = (layers * tokens + math.prod(model.tensors[EMBEDDING]) * with_logits) / 1e9
        peak = self.float_products if quant == "none" else self.integer_products
        return tokens / max(weights_gb(model, quant) / self.memory_bytes, products / peak)


def measure(folder: Path, threads: int, instruction_set: str) -> Ceilings:
    """Returns the ceilings for this many threads, of which the arithmetic's are for one set of kernels."""
    outputs = [
        subprocess.run([_program(name, folder), str(threads), instruction_set], check=True, capture_output=True).stdout
        for name in ("bandwidth", "peaks")
    ]
    return Ceilings(*map(float, b" ".join(outputs).split()))


def weights_gb(model: Model, quant: str) -> float:
    """Returns what a token reads: the layers, the head and the 16-bit LoRA. NF4 has an 8-bit head and 16-bit scales."""
    layer_bits, head_bits = (16, 16) if quant == "none" else (4 + 16 / 64, 8 + 16 / 64)
    layers = sum(map(math.prod, model.linears.values())) * layer_bits
    lora = sum(map(sum, model.adapted.values())) * RANK * 16
    return (layers + lora + math.prod(model.tensors[EMBEDDING]) * head_bits) / 8e9


@cache
def _program(name: str, folder: Path) -> Path:
    program = folder.absolute() / name
    subprocess.run(["cc", "-O2", "-fopenmp", Path(__file__).with_name(f"{name}.c"), "-o", program], check=True)
    return program
