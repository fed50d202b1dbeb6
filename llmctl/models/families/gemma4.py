"""Gemma 4: Gemma 3's layers, with wider heads where they see everything.

The small models give each layer an embedding of its own, and their later layers read earlier ones' keys and values.
The large ones use their keys as values.
"""

from dataclasses import replace
from typing import Any

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, LayerEmbedding, LayerInput, Parameter, Table
from llmctl.models.families import gemma3, parts
from llmctl.models.families.parts import WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import FULL, LAYERS, SLIDING
from llmctl.models.rope import Rope, read_rope, rope_fields


def describe(config: Config) -> Architecture:
    if config.get("enable_moe_block"):
        raise ValueError("enable_moe_block")
    layers = []
    unused = []
    for i, mixer in enumerate(_attentions(config)):
        name = f"{LAYERS}.{i}"
        shares_kv = mixer.projected == "q"
        width = config["intermediate_size"] * (2 if shares_kv and config.get("use_double_wide_mlp") else 1)
        scale = Parameter(f"{name}.layer_scalar", (1,))
        own_input = _layer_input(config, name)
        layers.append(gemma3.layer(config, i, width, offset=0, mixer=mixer, own_input=own_input, scale=scale))
        if shares_kv:
            unused += [f"{name}.self_attn.k_proj", f"{name}.self_attn.v_proj"]
    return parts.model(
        config,
        layers,
        scale=config["hidden_size"] ** 0.5,
        layer_embedding=_layer_embedding(config),
        logit_cap=float(config.get("final_logit_softcapping") or 0),
        unused=frozenset(unused),
    )


def _attentions(config: Config) -> list[Attention]:
    """Returns each layer's attention.

    A sharing layer reads the keys and values of the last layer of its type that has its own.
    """
    types = [*parts.layer_types(config, SLIDING, period=6)[:-1], FULL]  # The last layer is always full.
    first_sharing = len(types) - (config.get("num_kv_shared_layers") or 0)
    kv_layers = {kind: i for i, kind in enumerate(types[:first_sharing])}
    configs = {kind: _type_config(config, types, kind) for kind in types}
    ropes = {kind: _rope(configs[kind], kind) for kind in configs}
    blocks = []
    for i, kind in enumerate(types):
        variant: dict[str, Any] = parts.head_norms(configs[kind], i) | {"scale": 1, "normalises_values": True}
        if i >= first_sharing:
            variant |= {"projected": "q", "kv_layer": kv_layers[kind], "key_norm": None}
        elif kind == FULL and config.get("attention_k_eq_v"):
            variant["projected"] = "qk"
        window = int(config["sliding_window"]) if kind == SLIDING else 0
        variant["images_see_ahead"] = _images_see_ahead(config, kind)
        blocks.append(parts.attention(configs[kind], i, ropes[kind], window=window, **variant))
    return blocks


def _images_see_ahead(config: Config, kind: str) -> bool:
    """Returns whether an image's tokens see each other in layers of this type.

    That is so only in the sliding layers, except that the unified model's training pass has it in all of them.
    """
    if config.get("use_bidirectional_attention") != "vision":
        return False
    return kind == SLIDING or config["model_type"] == "gemma4_unified_text"


def _type_config(config: Config, types: list[str], kind: str) -> Config:
    """Returns the config as layers of one type see it.

    Published configs have `global_` fields for the full layers, which transformers saves as `per_layer_config`.
    """
    if "per_layer_config" in config:
        changes = {int(index): fields for index, fields in (config["per_layer_config"] or {}).items()}
        first, *others = (changes.get(i, {}) for i, layer_type in enumerate(types) if layer_type == kind)
        if first.keys() - {"head_dim", "num_key_value_heads"} or any(other != first for other in others):
            raise ValueError("per_layer_config")
        return config | dict(first)
    if kind == SLIDING:
        return config
    full_config = config | {"head_dim": config["global_head_dim"]}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        full_config["num_key_value_heads"] = config["num_global_key_value_heads"]
    return full_config


def _rope(config: Config, kind: str) -> Rope:
    given = (config.get("rope_parameters") or _ROPES)[kind]
    return read_rope(config, parts.head_size(config), rope_fields({"rope_parameters": given}))


def _layer_embedding(config: Config) -> LayerEmbedding | None:
    size = config["hidden_size_per_layer_input"]
    if not size:
        return None
    hidden = config["hidden_size"]
    width = config["num_hidden_layers"] * size
    table = Table("model.embed_tokens_per_layer", int(config["vocab_size_per_layer_input"]), width, size**0.5)
    if table.rows < config["vocab_size"]:
        raise ValueError("vocab_size_per_layer_input")
    # The projection is divided by sqrt(hidden) before its norm, which is the same as this eps.
    norm = parts.norm(config, "model.per_layer_projection_norm", size)
    norm = replace(norm, eps=norm.eps * hidden)
    projection = parts.fused("model", {"per_layer_model_projection": width}, hidden)
    return LayerEmbedding(table, projection, norm, 0.5**0.5, image_id=int(config.get("pad_token_id") or 0))


def _layer_input(config: Config, layer: str) -> LayerInput | None:
    size = config["hidden_size_per_layer_input"]
    if not size:
        return None
    gate = parts.fused(layer, {"per_layer_input_gate": size}, config["hidden_size"])
    output = parts.fused(layer, {"per_layer_projection": config["hidden_size"]}, size)
    return LayerInput(gate, output, parts.norm(config, f"{layer}.post_per_layer_input_norm"), "gelu")


_ROPES = {
    SLIDING: {"rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}
_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
_UNIFIED = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
# With "vision", only an image's tokens see ahead.
_ALLOWED = gemma3.GELU | WHOLE_HEAD_ROPE | {"use_bidirectional_attention": ("vision", False), "rope_scaling": ()}

GEMMA4 = Family(describe, _DEFAULTS, _ALLOWED)
GEMMA4_UNIFIED = Family(describe, _DEFAULTS | _UNIFIED, _ALLOWED | {"hidden_size_per_layer_input": (0,)})
