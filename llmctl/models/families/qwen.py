"""Qwen2 and 2.5, with biases on queries, keys and values; and Qwen3, with norms on queries and keys."""

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention
from llmctl.models.families import parts
from llmctl.models.families.parts import SILU, WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import SLIDING
from llmctl.models.rope import Rope, read_rope


def describe(config: Config) -> Architecture:
    rope = read_rope(config, parts.head_size(config))
    count = config["num_hidden_layers"]
    return parts.model(config, (parts.layer(config, i, mixer=_attention(config, i, rope)) for i in range(count)))


def _attention(config: Config, index: int, rope: Rope) -> Attention:
    slides = index >= config["max_window_layers"]
    if config.get("layer_types"):
        slides = parts.layer_types(config, SLIDING, period=1)[index] == SLIDING
    window = int(config["sliding_window"] or 0) if slides and config.get("use_sliding_window") else 0
    if config["model_type"] == "qwen2":
        return parts.attention(config | {"attention_bias": False}, index, rope, window=window, qkv_bias=True)
    return parts.attention(config, index, rope, window=window, **parts.head_norms(config, index))


_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

QWEN2 = Family(describe, _DEFAULTS, SILU | WHOLE_HEAD_ROPE)
QWEN3 = Family(describe, _DEFAULTS | {"head_dim": 128}, SILU | WHOLE_HEAD_ROPE)
