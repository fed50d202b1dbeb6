"""LFM2 and 2.5: a gated short convolution in most layers, and attention in the rest."""

import math
from dataclasses import replace

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, Layer, Mlp, Parameter, ShortConvolution
from llmctl.models.families import parts
from llmctl.models.families.parts import WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import CONVOLUTION, FULL, LAYERS
from llmctl.models.rope import Rope, read_rope


def describe(config: Config) -> Architecture:
    is_tied = config.get("tie_embedding", config["tie_word_embeddings"])
    config = config | {"rms_norm_eps": config["norm_eps"], "attention_bias": False, "tie_word_embeddings": is_tied}
    rope = read_rope(config, parts.head_size(config))
    layers = [
        Layer(
            index=i,
            mixer_norm=parts.norm(config, f"{LAYERS}.{i}.operator_norm"),
            mixer=_attention(config, i, rope) if kind == FULL else _convolution(config, f"{LAYERS}.{i}.conv"),
            mlp_norm=parts.norm(config, f"{LAYERS}.{i}.ffn_norm"),
            mlp=_mlp(config, f"{LAYERS}.{i}.feed_forward"),
        )
        for i, kind in enumerate(_layer_types(config))
    ]
    return replace(parts.model(config, layers), final_norm=parts.norm(config, "model.embedding_norm"))


def _layer_types(config: Config) -> list[str]:
    """Returns each layer's type. The first models' configs list only the layers that have attention."""
    attending = config.get("full_attn_idxs")
    if not config.get("layer_types") and attending is not None:
        listed = [FULL if i in attending else CONVOLUTION for i in range(config["num_hidden_layers"])]
        config = config | {"layer_types": listed}
    types = parts.layer_types(config, CONVOLUTION, period=1)
    if FULL not in types:
        raise ValueError("layer_types")
    return types


def _attention(config: Config, index: int, rope: Rope) -> Attention:
    block = f"{LAYERS}.{index}.self_attn"
    size = parts.head_size(config)
    return parts.attention(
        config,
        index,
        rope,
        output=parts.fused(block, {"out_proj": config["hidden_size"]}, config["num_attention_heads"] * size),
        query_norm=parts.norm(config, f"{block}.q_layernorm", size),
        key_norm=parts.norm(config, f"{block}.k_layernorm", size),
    )


def _convolution(config: Config, block: str) -> ShortConvolution:
    hidden = int(config["hidden_size"])
    taps = int(config["conv_L_cache"])
    if taps < 2:
        raise ValueError("conv_L_cache")
    return ShortConvolution(
        input=parts.fused(block, {"in_proj": 3 * hidden}, hidden),
        output=parts.fused(block, {"out_proj": hidden}, hidden),
        convolution=Parameter(f"{block}.conv.weight", (hidden, 1, taps)),
    )


def _mlp(config: Config, block: str) -> Mlp:
    hidden = config["hidden_size"]
    width = int(config.get("block_ff_dim") or config["intermediate_size"])
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if config["block_ffn_dim_multiplier"] is not None:
            unit = config["block_multiple_of"]
            width = unit * math.ceil(int(config["block_ffn_dim_multiplier"] * width) / unit)
    gate_up = parts.fused(block, {"w1": width, "w3": width}, hidden)
    return Mlp(gate_up, parts.fused(block, {"w2": hidden}, width), "silu")


_DEFAULTS = {
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1_000_000,
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
    "tie_word_embeddings": True,
}

LFM2 = Family(describe, _DEFAULTS, WHOLE_HEAD_ROPE | {"conv_bias": (False,)})
