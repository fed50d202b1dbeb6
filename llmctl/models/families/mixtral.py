"""Mixtral: Mistral, with a mixture of experts in place of each MLP."""

from dataclasses import replace

from llmctl.models.architecture import Architecture
from llmctl.models.families import mistral, parts
from llmctl.models.families.parts import Config, Family


def describe(config: Config) -> Architecture:
    dense = mistral.describe(config)
    config = config | {"moe_intermediate_size": config["intermediate_size"]}
    layers = (
        replace(layer, mlp=parts.experts(config, layer.index, renormalises=True, has_shared=False))
        for layer in dense.layers
    )
    return parts.model(config, layers)


_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 1_000_000,
    "rms_norm_eps": 1e-5,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}

MIXTRAL = Family(describe, _DEFAULTS, mistral.MISTRAL.allowed)
