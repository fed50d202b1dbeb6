"""SmolLM3: Llama, with some layers that have no RoPE."""

from dataclasses import replace

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Layer
from llmctl.models.families import llama, parts
from llmctl.models.families.parts import SILU, WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import FULL
from llmctl.models.rope import read_rope


def describe(config: Config) -> Architecture:
    if set(config.get("layer_types") or ()) - {FULL}:
        raise ValueError("layer_types")
    rope = read_rope(config, parts.head_size(config))
    no_rope = replace(rope, frequencies=0 * rope.frequencies, scale=1.0, long_after=0, long_frequencies=None)
    indices = range(config["num_hidden_layers"])
    # Despite its name, this list has a 1 for each layer that does have RoPE.
    has_rope = config.get("no_rope_layers") or [(i + 1) % config["no_rope_layer_interval"] for i in indices]

    def layer(i: int) -> Layer:
        return llama.layer(config, i, rope if has_rope[i] else no_rope)

    return parts.model(config, map(layer, indices))


_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2_000_000,
    "no_rope_layer_interval": 4,
    "mlp_bias": False,
    "tie_word_embeddings": True,
}

SMOLLM3 = Family(describe, _DEFAULTS, SILU | WHOLE_HEAD_ROPE | {"use_sliding_window": (False,)})
