"""Mistral, whose every layer may have a window, and Ministral 3, whose queries also grow with their position."""

from dataclasses import replace

from llmctl.models.architecture import Architecture
from llmctl.models.families import parts
from llmctl.models.families.parts import SILU, WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.rope import Rope, read_rope, rope_fields


def describe(config: Config, rope: Rope | None = None) -> Architecture:
    config = config | {"attention_bias": False}
    rope = rope or read_rope(config, parts.head_size(config))
    window = int(config.get("sliding_window") or 0)
    mixers = (parts.attention(config, i, rope, window=window) for i in range(config["num_hidden_layers"]))
    return parts.model(config, (parts.layer(config, i, mixer=mixer) for i, mixer in enumerate(mixers)))


def describe_ministral3(config: Config) -> Architecture:
    given = rope_fields(config)
    rope = read_rope(config, parts.head_size(config))
    growth = float(given["llama_4_scaling_beta"])
    period = int(given["original_max_position_embeddings"])
    return describe(config, replace(rope, query_growth=growth, growth_period=period))


_ALLOWED = SILU | WHOLE_HEAD_ROPE | {"layer_types": ()}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MINISTRAL3 = {"num_key_value_heads": 8, "max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5}

MISTRAL = Family(describe, _MISTRAL, _ALLOWED)
MINISTRAL3 = Family(describe_ministral3, _MINISTRAL3, _ALLOWED)
