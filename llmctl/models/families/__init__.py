"""Describes the model that a config.json stands for, as transformers reads it. A family is a file, and a line here."""

from collections.abc import Mapping
from typing import Any

from llmctl.core import limits
from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention
from llmctl.models.families import (
    gemma2,
    gemma3,
    gemma4,
    lfm2,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
)
from llmctl.models.families.multimodal import MULTIMODAL
from llmctl.models.families.parts import Config, Family
from llmctl.models.rope import KINDS, rope_fields

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "mixtral": mixtral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen2_moe": qwen_moe.QWEN2_MOE,
    "qwen3_moe": qwen_moe.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "gemma2": gemma2.GEMMA2,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "phi3": phi3.PHI3,
    "smollm3": smollm3.SMOLLM3,
    "lfm2": lfm2.LFM2,
}
# As `Family.allowed`, for every family.
_ALWAYS_ALLOWED: dict[str, tuple[Any, ...]] = {"attention_chunk_size": (), "is_causal": (True,)}


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Returns a config's Architecture. Raises Unsupported if transformers would compute the model differently."""
    architecture = describe(config)
    family, text = text_half(config)
    fields = text | {"partial_rotary_factor": rope_fields(text)["partial_rotary_factor"]}
    for name, values in (_ALWAYS_ALLOWED | family.allowed).items():
        if fields.get(name) not in (None, {}, [], *values):
            raise Unsupported(f"the config's {name} is {fields[name]}" if values else f"the config sets {name}")
    auto_map = config.get("auto_map")
    remote_class = str(auto_map.get("AutoModelForCausalLM")) if isinstance(auto_map, dict) else ""
    if auto_map and remote_class.rpartition(".")[2] != family.stock_class:
        raise Unsupported("the config sets auto_map")
    for block in architecture.find(Attention):
        if block.rope.kind not in KINDS:
            raise Unsupported(f"the config's RoPE scaling is {block.rope.kind}")
    return architecture


def describe(config: Mapping[str, Any]) -> Architecture:
    """Returns an Architecture with the right names and shapes. Only `read_architecture` vouches for its arithmetic."""
    family, text = text_half(config)
    try:
        if not 0 < text["num_hidden_layers"] <= limits.MODEL_LAYERS:
            raise ValueError("num_hidden_layers")
        if text.get("per_layer_config") and family.describe is not gemma4.describe:
            raise ValueError("per_layer_config")
        return family.describe(text)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError, MemoryError) as error:
        raise Unsupported(f"the config has a missing or odd field ({error})") from error


def text_half(config: Mapping[str, Any]) -> tuple[Family, Config]:
    """Returns the language model's family, and its config with the defaults filled in."""
    multimodal = MULTIMODAL.get(str(config.get("model_type")))
    text = multimodal.text_config(config) if multimodal else dict(config)
    family = FAMILIES.get(str(text.get("model_type")))
    if not family:
        raise Unsupported(f"it does not know the {text.get('model_type')} architecture")
    return family, family.defaults | text
