"""Llama, which the other families vary."""

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Layer
from llmctl.models.families import parts
from llmctl.models.families.parts import SILU, WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import LAYERS
from llmctl.models.rope import Rope, read_rope


def describe(config: Config) -> Architecture:
    rope = read_rope(config, parts.head_size(config))
    return parts.model(config, (layer(config, i, rope) for i in range(config["num_hidden_layers"])))


def layer(config: Config, index: int, rope: Rope) -> Layer:
    mlp = parts.mlp(config, f"{LAYERS}.{index}.mlp", config["intermediate_size"], has_bias=bool(config["mlp_bias"]))
    return parts.layer(config, index, mixer=parts.attention(config, index, rope), mlp=mlp)


LLAMA = Family(describe, {"max_position_embeddings": 2048, "mlp_bias": False}, SILU | WHOLE_HEAD_ROPE)
