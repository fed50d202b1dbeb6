"""Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention with partial RoPE in the rest; dense or MoE."""

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Parameter
from llmctl.models.families import parts
from llmctl.models.families.parts import SILU, Config, Family
from llmctl.models.names import FULL, LAYERS, LINEAR
from llmctl.models.rope import read_rope, rope_fields


def describe(config: Config) -> Architecture:
    layers = (parts.layer(config, i, offset=1, mixer=mixer) for i, mixer in enumerate(_mixers(config)))
    return parts.model(config, layers, offset=1)


def describe_moe(config: Config) -> Architecture:
    layers = (
        parts.layer(config, i, offset=1, mixer=mixer, mlp=parts.experts(config, i, renormalises=True, has_shared=True))
        for i, mixer in enumerate(_mixers(config))
    )
    return parts.model(config, layers, offset=1)


def _mixers(config: Config) -> list[Attention | DeltaNet]:
    given = {"mrope_section": [11, 11, 10]} | rope_fields(config) | {"mrope_interleaved": True}
    rope = read_rope(config, parts.head_size(config), given)
    types = parts.layer_types(config, LINEAR, config["full_attention_interval"])
    if FULL not in types:
        raise ValueError("layer_types")
    return [
        parts.attention(config, i, rope, gated=True, **parts.head_norms(config, i, offset=1))
        if kind == FULL
        else _delta_net(config, f"{LAYERS}.{i}.linear_attn")
        for i, kind in enumerate(types)
    ]


def _delta_net(config: Config, block: str) -> DeltaNet:
    key_heads = int(config["linear_num_key_heads"])
    value_heads = int(config["linear_num_value_heads"])
    key_size = int(config["linear_key_head_dim"])
    value_size = int(config["linear_value_head_dim"])
    if value_heads % key_heads or key_size % 2:
        raise ValueError("linear attention's heads")
    hidden = config["hidden_size"]
    values = value_heads * value_size
    channels = 2 * key_heads * key_size + values
    return DeltaNet(
        qkvz=parts.fused(block, {"in_proj_qkv": channels, "in_proj_z": values}, hidden),
        gates=parts.fused(block, {"in_proj_b": value_heads, "in_proj_a": value_heads}, hidden),
        output=parts.fused(block, {"out_proj": hidden}, values),
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=key_size,
        value_size=value_size,
        convolution=Parameter(f"{block}.conv1d.weight", (channels, 1, int(config["linear_conv_kernel_dim"]))),
        decay=Parameter(f"{block}.A_log", (value_heads,)),
        decay_bias=Parameter(f"{block}.dt_bias", (value_heads,)),
        norm=parts.norm(config, f"{block}.norm", value_size),
    )


_DEFAULTS = {
    "vocab_size": 248320,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_ALLOWED = SILU | {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}

QWEN3_5 = Family(describe, _DEFAULTS, _ALLOWED)
QWEN3_5_MOE = Family(describe_moe, _DEFAULTS | {"num_key_value_heads": 2, "num_experts_per_tok": 8}, _ALLOWED)
