"""The type that a model computes in, by its device, its runner and its family."""

from collections.abc import Mapping, Sequence
from typing import Any

from llmctl.core.errors import Problem
from llmctl.core.precision import Dtype
from llmctl.models.shape import text_config
from llmctl.system import hardware
from llmctl.system.hardware import Gpu

# The model types whose published weights are reported to pass fp16's largest number, 65,504, while they answer.
# Gemma 3's residual does (transformers issue 36822).
_OVERFLOW_IN_FP16 = {"gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "glm4", "gpt_oss", "plamo2"}


def overflows_fp16(config: Mapping[str, Any] | None) -> bool:
    """Returns whether a base, or the language model inside it, is of a family that fp16 cannot hold."""
    config = config or {}
    return any(str(part.get("model_type")) in _OVERFLOW_IN_FP16 for part in (config, text_config(config)))


def choose_dtype(config: Mapping[str, Any] | None, device: str, cards: Sequence[Gpu], runner: str) -> tuple[Dtype, str]:
    """Returns what `--dtype auto` stands for, and the reason."""
    if old_card := _without_bf16(cards):
        if overflows_fp16(config):
            return "fp32", f"the {old_card.name} has no bf16, and this family overflows in fp16"
        return "fp16", f"the {old_card.name} has no bf16"
    if device == "mps":
        if overflows_fp16(config):
            return "bf16", "this family overflows in fp16"
        return "fp16", "Apple's GPUs are quickest at it"
    if device != "cpu":
        return "bf16", "the GPU is quick at it"
    if runner == "fast":
        return "auto", "the fast runner sums in fp32, and keeps the KV cache and LoRA weights in 16 bits"
    if hardware.cpu_has_bf16():
        return "bf16", "this CPU is quick at it"
    return "fp32", "this CPU is slow at bf16"


def check_dtype(dtype: Dtype, config: Mapping[str, Any] | None, cards: Sequence[Gpu]) -> list[Problem]:
    """Returns an error if the user asked for bf16 on a card that has none."""
    old_card = _without_bf16(cards)
    if dtype != "bf16" or not old_card:
        return []
    instead = "fp32" if overflows_fp16(config) else "fp16"
    return [Problem("error", "no_bf16", f"The {old_card.name} has no bf16.", f"Use --dtype {instead}.")]


def _without_bf16(cards: Sequence[Gpu]) -> Gpu | None:
    return next((card for card in cards if not card.has_bf16), None)
