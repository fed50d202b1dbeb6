"""Gemma 3: norms after each block as well as before, GELU, and windows with their own RoPE in most layers."""

from typing import Any

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Layer
from llmctl.models.families import parts
from llmctl.models.families.parts import WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import FULL, LAYERS, SLIDING
from llmctl.models.rope import Rope, read_rope, rope_fields


def describe(config: Config) -> Architecture:
    ropes = _ropes(config)
    scale = config["query_pre_attn_scalar"] ** -0.5
    layers = []
    for i, kind in enumerate(parts.layer_types(config, SLIDING, config["sliding_window_pattern"])):
        window = int(config["sliding_window"]) if kind == SLIDING else 0
        norms = parts.head_norms(config, i, offset=1)
        mixer = parts.attention(config, i, ropes[kind], window=window, scale=scale, images_see_ahead=True, **norms)
        layers.append(layer(config, i, config["intermediate_size"], offset=1, mixer=mixer))
    return parts.model(config, layers, offset=1, scale=config["hidden_size"] ** 0.5)


def layer(config: Config, index: int, width: int, offset: float, **blocks: Any) -> Layer:
    """Returns a layer with Gemma's four norms, and a GELU MLP of this `width`."""
    name = f"{LAYERS}.{index}"
    return parts.layer(
        config,
        index,
        offset,
        after_mixer=parts.norm(config, f"{name}.post_attention_layernorm", offset=offset),
        mlp_norm=parts.norm(config, f"{name}.pre_feedforward_layernorm", offset=offset),
        mlp=parts.mlp(config, f"{name}.mlp", width, "gelu"),
        after_mlp=parts.norm(config, f"{name}.post_feedforward_layernorm", offset=offset),
        **blocks,
    )


def _ropes(config: Config) -> dict[str, Rope]:
    """Returns each layer type's Rope. Older configs give a theta for each type, and a scaling for full layers alone."""
    given = config.get("rope_parameters") or {}
    if given.keys() - {FULL, SLIDING}:
        raise ValueError("rope_parameters")
    full = (given.get(FULL) or {}) | (config.get("rope_scaling") or {})
    fields = {
        FULL: {"rope_theta": config["rope_theta"], "rope_parameters": full},
        SLIDING: {"rope_theta": config["rope_local_base_freq"], "rope_parameters": given.get(SLIDING)},
    }
    return {kind: read_rope(config, parts.head_size(config), rope_fields(fields[kind])) for kind in fields}


# The larger models' configs leave most of these out.
DEFAULTS: Config = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_OWN_DEFAULTS = {  # Gemma 4 shares DEFAULTS, but not these.
    "vocab_size": 262208,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}
GELU = {"hidden_activation": ("gelu_pytorch_tanh",)}
_ALLOWED = {"use_bidirectional_attention": (False,), "attn_logit_softcapping": (), "final_logit_softcapping": ()}

GEMMA3 = Family(describe, DEFAULTS | _OWN_DEFAULTS, GELU | WHOLE_HEAD_ROPE | _ALLOWED)
