"""Phi-3, 3.5 and 4: Llama with its projections saved fused, RoPE on part of each head, and LongRoPE."""

from dataclasses import replace

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Layer
from llmctl.models.families import parts
from llmctl.models.families.parts import SILU, Config, Family
from llmctl.models.names import LAYERS
from llmctl.models.rope import read_rope, rope_fields


def describe(config: Config) -> Architecture:
    config = config | {"attention_bias": False}
    given = rope_fields(config)
    if given["rope_type"] in ("su", "yarn"):  # The first Phi-3 models' names for LongRoPE.
        given["rope_type"] = "longrope"
    rope = read_rope(config, parts.head_size(config), given)
    hidden = config["hidden_size"]

    def layer(i: int) -> Layer:
        mixer = parts.attention(config, i, rope, window=int(config.get("sliding_window") or 0))
        mixer = replace(mixer, qkv=parts.fused(f"{LAYERS}.{i}.self_attn", {"qkv_proj": mixer.qkv.rows}, hidden))
        mlp = parts.mlp(config, f"{LAYERS}.{i}.mlp", config["intermediate_size"])
        mlp = replace(mlp, gate_up=parts.fused(f"{LAYERS}.{i}.mlp", {"gate_up_proj": mlp.gate_up.rows}, hidden))
        return parts.layer(config, i, mixer=mixer, mlp=mlp)

    return parts.model(config, map(layer, range(config["num_hidden_layers"])))


_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

PHI3 = Family(describe, _DEFAULTS, SILU | {"layer_types": ()}, stock_class="Phi3ForCausalLM")
