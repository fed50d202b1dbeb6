"""A tiny random model of each family that is not a plain Llama, alone and inside its multimodal class."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from llmctl.models.blocks import Attention, DeltaNet, Experts, Mlp, ShortConvolution
from support.tiny import SHAPE, make_tokenizer

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_GEMMA = {"pad_token_id": 0, "head_dim": 32, "sliding_window": 24}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 259}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}


def layers(*types):
    return {"layer_types": list(types), "num_hidden_layers": len(types)}


# By name: the text model's type, and how its config differs from `tiny.SHAPE`.
FAMILIES = {
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | layers(SLIDING, FULL, SLIDING)
        | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        layers(LINEAR, FULL, LINEAR)
        | {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 24, "linear_value_head_dim": 16},
    ),
    "gemma4 small": (
        "gemma4_text",
        _GEMMA4
        | layers(SLIDING, SLIDING, FULL, SLIDING, FULL)
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 64},
    ),
    "gemma4 large": (
        "gemma4_text",
        _GEMMA4
        | layers(SLIDING, FULL)
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "phi3": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 160}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "lfm2": ("lfm2", layers("conv", FULL, "conv") | {"intermediate_size": 160, "block_multiple_of": 64}),
}
ON_CARDS = list(FAMILIES)  # Those that the fast runner also runs on a GPU.
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
FAMILIES["gemma2"] = ("gemma2", _GEMMA | _CAPS | {"query_pre_attn_scalar": 20})
DENSE = list(FAMILIES)
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
FAMILIES |= {
    "qwen2 moe": ("qwen2_moe", _SHARED),
    "qwen3 moe": ("qwen3_moe", _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", FAMILIES["qwen3.5"][1] | _SHARED),
    "mixtral moe": ("mixtral", {"num_local_experts": 6, "intermediate_size": 64}),
}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MIXTURES = [name for name in FAMILIES if name not in DENSE]

_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_PATCHES = {"image_size": 28, "patch_size": 14}
# By the text model's type: the multimodal one, and its tower.
MULTIMODAL = {
    "gemma3_text": ("gemma3", _TOWER | _PATCHES),
    "qwen3_5_text": ("qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN_TOWER),
    "gemma4_text": ("gemma4", _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "ministral3": ("mistral3", _TOWER | _PATCHES | {"head_dim": 8}),
}


def features(architecture):
    """Returns the names of the features that a model has and Llama lacks."""
    attentions = architecture.find(Attention)
    attention_kinds = {(block.rope, block.head_size, block.kv_heads) for block in attentions}
    needs = {
        "Gated DeltaNet": architecture.find(DeltaNet),
        "short convolutions": architecture.find(ShortConvolution),
        "experts": architecture.find(Experts),
        "per-layer embeddings": architecture.layer_embedding,
        "norms after blocks": any(layer.after_mixer or layer.after_mlp for layer in architecture.layers),
        "GELU": any(mlp.activation == "gelu" for mlp in architecture.find(Mlp)),
        "scaled embeddings": architecture.embedding.scale != 1,
        "capped logits": architecture.logit_cap,
        "gated attention": any(block.gated for block in attentions),
        "shared keys and values": any(block.projected != "qkv" for block in attentions),
        "normalised values": any(block.normalises_values for block in attentions),
        "attention that differs by layer": len(attention_kinds) > 1,
        "partial RoPE": any(block.rope.size < block.head_size for block in attentions),
        "queries scaled by position": any(block.rope.query_growth for block in attentions),
        "LongRoPE": architecture.long_after,
    }
    return [name for name, is_needed in needs.items() if is_needed]


def auto_class(multimodal):
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def make_family(folder, name, *, multimodal=False, dtype=torch.float32, **changes):
    """Save a model with a tokenizer. Norms, decays and layer scales are random too, so that dropping one shows."""
    torch.manual_seed(0)
    kind, fields = FAMILIES[name]
    config = AutoConfig.for_model(kind, **copy.deepcopy(SHAPE | fields | changes))
    if multimodal:
        kind, tower = MULTIMODAL[kind]
        ties = {"tie_word_embeddings": config.tie_word_embeddings}
        config = AutoConfig.for_model(kind, text_config=config, vision_config=dict(tower), **ties)
    randomise(auto_class(multimodal).from_config(config), kind).to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def randomise(model, kind):
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))  # From long memories to short ones.
        elif tensor.ndim == 1:
            tensor.add_(0.2 * torch.randn_like(tensor))
        elif tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        if kind.startswith("gemma4") and key.endswith("q_norm.weight"):
            tensor.mul_(len(tensor) ** -0.5)  # Its scores have no other scale.
    return model
