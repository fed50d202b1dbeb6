"""Llama, which the other families vary."""

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Layer
from llmctl.models.families import parts
from llmctl.models.families.parts import SILU, WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import LAYERS
from llmctl.models.rope import read_rope


def describe(config: Config) -> Architecture:
    rope = read_rope(config, parts.head_size(config))

    def layer(i: int) -> Layer:
        mlp = parts.mlp(config, f"{LAYERS}.{i}.mlp", config["intermediate_size"], has_bias=bool(config["mlp_bias"]))
        return parts.layer(config, i, mixer=parts.attention(config, i, rope), mlp=mlp)

    return parts.model(config, map(layer, range(config["num_hidden_layers"])))


LLAMA = Family(describe, {"max_position_embeddings": 2048, "mlp_bias": False}, SILU | WHOLE_HEAD_ROPE)
