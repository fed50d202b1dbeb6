"""Descriptions against the models that transformers builds from the same configs, written as they are published."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from llmctl.core.precision import Precision
from llmctl.models.blocks import Attention, Experts
from llmctl.models.families import FAMILIES, read_architecture
from llmctl.models.shape import shape_of
from llmctl.runners.fast.support import why_not


def sizes(hidden, mlp, layers, **more):
    return {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, **more}


def heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


def multimodal(kind, text, **outer):
    return {"model_type": kind, "text_config": {"model_type": f"{kind}_text"} | text, **outer}


GEMMA4 = {
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}
QWEN = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}
PUBLISHED = {
    "gemma-3-1b": sizes(1152, 6912, 26, model_type="gemma3_text", vocab_size=262144, sliding_window=512)
    | heads(4, 1)
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None, "sliding_window_pattern": 6},
    "gemma-3-4b": multimodal(
        "gemma3", sizes(2560, 10240, 34, sliding_window=1024, rope_scaling={"factor": 8.0, "rope_type": "linear"})
    ),
    "gemma-4-E2B": multimodal(
        "gemma4",
        sizes(1536, 6144, 35, num_kv_shared_layers=20, use_double_wide_mlp=True, num_global_key_value_heads=None)
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
        | heads(8, 1)
        | GEMMA4,
    ),
    "gemma-4-31B": multimodal(
        "gemma4",
        sizes(5376, 21504, 60, attention_k_eq_v=True, num_global_key_value_heads=4, hidden_size_per_layer_input=0)
        | {"sliding_window": 1024, "use_bidirectional_attention": "vision"}
        | heads(32, 16)
        | GEMMA4,
    ),
    "gemma-4-12B": multimodal(
        "gemma4_unified",
        sizes(3840, 15360, 48, attention_k_eq_v=True, num_global_key_value_heads=1) | heads(16, 8) | GEMMA4,
    ),
    "Qwen3.5-0.8B": multimodal(
        "qwen3_5",
        sizes(1024, 3584, 24, linear_num_value_heads=16, tie_word_embeddings=True) | heads(8, 2) | QWEN,
        tie_word_embeddings=True,
    ),
    "Qwen3.5-9B": multimodal("qwen3_5", sizes(4096, 12288, 32) | heads(16, 4) | QWEN, tie_word_embeddings=False),
    "Qwen3.5-35B-A3B": multimodal(
        "qwen3_5_moe",
        {"hidden_size": 2048, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | heads(16, 2)
        | QWEN,
    ),
    "Qwen3-30B-A3B": sizes(2048, 6144, 48, model_type="qwen3_moe", vocab_size=151936, head_dim=128, rope_theta=1e6)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    | heads(32, 4),
    "Ministral-3-3B": multimodal(
        "mistral3",
        sizes(3072, 9216, 26, model_type="ministral3", vocab_size=131072, tie_word_embeddings=True)
        | heads(32, 8)
        | {
            "rope_parameters": {"type": "yarn", "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384}
            | {"llama_4_scaling_beta": 0.1}
        },
    ),
    "Phi-4-mini": sizes(3072, 8192, 32, model_type="phi3", vocab_size=200064, tie_word_embeddings=True)
    | heads(24, 8)
    | {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "sliding_window": 262144}
    | {"partial_rotary_factor": 0.75, "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [*map(float, range(1, 49))]}},
}


def stacked(architecture):
    """Its tensors, with the experts' as transformers holds them."""
    shapes = {key: shape for key, shape in architecture.tensors.items() if ".experts." not in key}
    for block in architecture.find(Experts):
        shapes |= {f"{block.name}.{key}": (len(own), own[0].rows, own[0].columns) for key, own in block.stacks.items()}
    return shapes


@pytest.mark.parametrize("name", PUBLISHED)
def test_tensors_windows_and_angles_are_those_of_transformers(name):
    fields = copy.deepcopy(PUBLISHED[name].get("text_config", PUBLISHED[name]))
    fields.pop("auto_map", None)
    config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    saved = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del saved["lm_head.weight"]
    rotary = type(model.model.rotary_emb)(config)

    assert why_not(PUBLISHED[name], [], Precision(), "cpu") is None
    assert shape_of(PUBLISHED[name]).parameters == pytest.approx(model.num_parameters(), rel=1e-3)
    for written in (PUBLISHED[name], config.to_diff_dict()):  # As published, and as transformers saves it again.
        ours = read_architecture(written)
        assert stacked(ours) == saved and ours.context == config.max_position_embeddings
        for layer, theirs in zip(ours.layers, model.model.layers, strict=True):
            if isinstance(block := layer.mixer, Attention):
                kind = getattr(theirs.self_attn, "layer_type", None)
                prefix = f"{kind}_" if kind else ""
                window = getattr(theirs.self_attn, "sliding_window", getattr(config, "sliding_window", None))
                assert (block.window, block.scale) == (window or 0, pytest.approx(theirs.self_attn.scaling))
                assert np.allclose(block.rope.frequencies, getattr(rotary, f"{prefix}inv_freq"), rtol=1e-5, atol=0)
                assert block.rope.scale == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


def test_per_layer_embeddings_take_no_memory_where_they_stay_on_disk():
    shape = shape_of(PUBLISHED["gemma-4-E2B"])
    assert shape.memory("nf4") - shape.memory("nf4", maps_tables=True) == pytest.approx(1.05 * 2 * 262144 * 35 * 256)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gemma-3-4b", "attn_logit_softcapping", 50.0),
        ("gemma-3-4b", "use_bidirectional_attention", True),
        ("gemma-3-4b", "hidden_activation", "gelu"),
        ("gemma-3-4b", "per_layer_config", {"0": {"head_dim": 64}}),
        ("gemma-4-E2B", "enable_moe_block", True),
        ("gemma-4-E2B", "use_bidirectional_attention", "all"),
        ("gemma-4-E2B", "per_layer_config", {"4": {"sliding_window": 64}}),
        ("Qwen3.5-9B", "attn_output_gate", False),
        ("Qwen3.5-9B", "layer_types", ["sliding_attention"] * 32),
        ("Qwen3.5-9B", "num_hidden_layers", 10**9),
        ("Qwen3.5-35B-A3B", "num_experts", 10**9),
        ("Ministral-3-3B", "is_causal", False),
    ],
)
def test_a_field_that_is_not_understood_is_named(name, field, value):
    config = copy.deepcopy(PUBLISHED[name])
    config["text_config"][field] = value
    assert field in why_not(config, [], Precision(), "cpu")


def test_own_code_under_another_name_is_not_taken_for_the_stock_class():
    config = PUBLISHED["Phi-4-mini"] | {"auto_map": {"AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM"}}
    assert "auto_map" in why_not(config, [], Precision(), "cpu")


# Every field of the families' config classes that has been weighed: it is read, refused, or changes no answer.
WEIGHED = """
    attention_bias attention_dropout attention_k_eq_v attn_logit_softcapping bos_token_id embd_pdrop enable_moe_block
    eos_token_id final_logit_softcapping head_dim hidden_act hidden_activation hidden_size hidden_size_per_layer_input
    initializer_range intermediate_size layer_types linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads
    linear_num_value_heads linear_value_head_dim max_position_embeddings max_window_layers mlp_bias
    moe_intermediate_size num_attention_heads num_experts num_hidden_layers num_key_value_heads num_kv_shared_layers
    original_max_position_embeddings pad_token_id pretraining_tp query_pre_attn_scalar resid_pdrop rms_norm_eps
    rope_parameters sliding_window tie_word_embeddings top_k_experts use_bidirectional_attention use_cache
    use_double_wide_mlp use_sliding_window vocab_size vocab_size_per_layer_input
    decoder_sparse_step mlp_only_layers norm_topk_prob num_experts_per_tok output_router_logits qkv_bias
    router_aux_loss_coef shared_expert_intermediate_size
    no_rope_layer_interval no_rope_layers num_local_experts router_jitter_noise
    block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of conv_L_cache conv_bias full_attn_idxs norm_eps
"""


@pytest.mark.parametrize("kind", FAMILIES)
def test_transformers_has_no_field_that_has_not_been_weighed_and_agrees_on_the_defaults(kind):
    own = {field.name: field.default for field in dataclasses.fields(CONFIG_MAPPING[kind])}
    common = {field.name for field in dataclasses.fields(CONFIG_MAPPING[kind].__base__)}
    assert own.keys() - common <= set(WEIGHED.split())
    assert {name: own.get(name, value) for name, value in FAMILIES[kind].defaults.items()} == FAMILIES[kind].defaults
