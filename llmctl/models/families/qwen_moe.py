"""Qwen3-MoE, and Qwen2-MoE, which has a shared expert. The mixtures of MiniMind 3 and 2 have these layouts."""

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Layer
from llmctl.models.families import parts
from llmctl.models.families.parts import SILU, WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.rope import read_rope


def describe(config: Config) -> Architecture:
    rope = read_rope(config, parts.head_size(config))
    is_qwen2 = config["model_type"] == "qwen2_moe"

    def layer(i: int) -> Layer:
        if is_qwen2:
            mixer = parts.attention(config | {"attention_bias": False}, i, rope, qkv_bias=bool(config["qkv_bias"]))
        else:
            mixer = parts.attention(config, i, rope, **parts.head_norms(config, i))
        is_sparse_step = (i + 1) % config["decoder_sparse_step"] == 0
        if i in (config.get("mlp_only_layers") or ()) or not is_sparse_step:
            return parts.layer(config, i, mixer=mixer)
        experts = parts.experts(config, i, renormalises=bool(config["norm_topk_prob"]), has_shared=is_qwen2)
        return parts.layer(config, i, mixer=mixer, mlp=experts)

    return parts.model(config, map(layer, range(config["num_hidden_layers"])))


_DEFAULTS = {"max_position_embeddings": 32768, "decoder_sparse_step": 1, "norm_topk_prob": False}
_QWEN2 = {"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True}
_QWEN3 = {"num_key_value_heads": 4, "num_experts_per_tok": 8}
_ALLOWED = SILU | WHOLE_HEAD_ROPE | {"use_sliding_window": (False,)}

QWEN2_MOE = Family(describe, _DEFAULTS | _QWEN2, _ALLOWED)
QWEN3_MOE = Family(describe, _DEFAULTS | _QWEN3, _ALLOWED)
