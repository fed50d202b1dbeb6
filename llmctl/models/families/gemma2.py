"""Gemma 2: Gemma 3's layers, with soft caps on attention scores and logits, and no norms on queries and keys."""

from llmctl.models.architecture import Architecture
from llmctl.models.families import gemma3, parts
from llmctl.models.families.parts import WHOLE_HEAD_ROPE, Config, Family
from llmctl.models.names import SLIDING
from llmctl.models.rope import read_rope


def describe(config: Config) -> Architecture:
    rope = read_rope(config, parts.head_size(config))
    scale = config["query_pre_attn_scalar"] ** -0.5
    score_cap = float(config["attn_logit_softcapping"] or 0)
    layers = []
    for i, kind in enumerate(parts.layer_types(config, SLIDING, period=2)):
        window = int(config["sliding_window"]) if kind == SLIDING else 0
        mixer = parts.attention(config, i, rope, window=window, scale=scale, score_cap=score_cap)
        layers.append(gemma3.layer(config, i, config["intermediate_size"], offset=1, mixer=mixer))
    logit_cap = float(config["final_logit_softcapping"] or 0)
    return parts.model(config, layers, offset=1, scale=config["hidden_size"] ** 0.5, logit_cap=logit_cap)


_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}

GEMMA2 = Family(describe, _DEFAULTS, gemma3.GELU | WHOLE_HEAD_ROPE | {"use_bidirectional_attention": (False,)})
