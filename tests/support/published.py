"""The shapes of published models, as bases and adapters that have no files."""

from pathlib import Path

import ml_dtypes
import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.files.tensors import Tensor
from llmctl.models.families import describe


def _text(kind, vocab, hidden, mlp, layers, heads, kv_heads, **more):
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
    } | more


def _with_tower(kind, text, **tower):
    is_tied = text["tie_word_embeddings"]
    return {"model_type": kind, "text_config": text, "vision_config": tower, "tie_word_embeddings": is_tied}


def _qwen3_5(hidden, mlp, layers, heads, kv_heads, tower, **more):
    text = _text("qwen3_5_text", 248320, hidden, mlp, layers, heads, kv_heads, head_dim=256, **more)
    depth, width, tower_mlp = tower
    sizes = {"depth": depth, "hidden_size": width, "intermediate_size": tower_mlp, "out_hidden_size": hidden}
    return _with_tower("qwen3_5", text, **sizes, num_heads=width // 64)


def _gemma3(hidden, mlp, layers, heads, kv_heads):
    text = _text(
        "gemma3_text", 262208, hidden, mlp, layers, heads, kv_heads, head_dim=256, sliding_window=1024, **_TIED
    )
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    return _with_tower("gemma3", text, **tower, image_size=896, patch_size=14, vision_use_head=False)


_TIED = {"tie_word_embeddings": True}
_GEMMA4_E2B = {
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

CONFIGS = {
    "Qwen3.5-0.8B": _qwen3_5(1024, 3584, 24, 8, 2, (12, 768, 3072), linear_num_value_heads=16, **_TIED),
    "Llama-3.2-1B": _text("llama", 128256, 2048, 8192, 16, 32, 8, head_dim=64, **_TIED),
    "gemma-4-E2B": _text("gemma4_text", 262144, 1536, 6144, 35, 8, 1, **_GEMMA4_E2B, **_TIED),
    "Qwen2.5-3B": _text("qwen2", 151936, 2048, 11008, 36, 16, 2, **_TIED),
    "Phi-4-mini": _text("phi3", 200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75, **_TIED),
    "Qwen3.5-4B": _qwen3_5(2560, 9216, 32, 16, 4, (24, 1024, 4096), **_TIED),
    "gemma-3-4b": _gemma3(2560, 10240, 34, 8, 4),
    "Qwen2.5-7B": _text("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "Llama-3.1-8B": _text("llama", 128256, 4096, 14336, 32, 32, 8),
    "Qwen3-8B": _text("qwen3", 151936, 4096, 12288, 36, 32, 8),
    "Qwen3.5-9B": _qwen3_5(4096, 12288, 32, 16, 4, (27, 1152, 4304)),
    "gemma-3-12b": _gemma3(3840, 15360, 48, 16, 8),
    "Qwen3-14B": _text("qwen3", 151936, 5120, 17408, 40, 40, 8),
    "Qwen3-30B-A3B": _text("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, **_EXPERTS),
    "Qwen3-32B": _text("qwen3", 151936, 5120, 25600, 64, 64, 8),
    "Llama-3.3-70B": _text("llama", 128256, 8192, 28672, 80, 64, 8),
}


def zeros(*shape):
    """Returns a tensor of zeros in bf16, which takes no memory even once it is read."""

    def read(*shape):
        return np.lib.stride_tricks.as_strided(np.zeros(1, ml_dtypes.bfloat16), shape, [0] * len(shape))

    return Tensor(shape, ml_dtypes.bfloat16, lambda: read(*shape), lambda start, stop: read(stop - start, *shape[1:]))


def weights_of(config):
    """Returns the tensors that a checkpoint of this config's language model would hold, all zeros."""
    return {key: zeros(*shape) for key, shape in describe(config).tensors.items()}


def lora_for(config, rank=16, use_dora=False):
    """Returns a LoRA of zeros on every linear module but the head and any experts."""
    architecture = describe(config)
    tensors = {}
    modules = [module for module in architecture.linears if module not in architecture.bare_weights]
    for module in modules:
        rows, columns = architecture.linears[module]
        tensors[f"base_model.model.{module}.lora_A.weight"] = zeros(rank, columns)
        tensors[f"base_model.model.{module}.lora_B.weight"] = zeros(rows, rank)
        if use_dora:
            tensors[f"base_model.model.{module}.lora_magnitude_vector"] = zeros(rows)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules, "use_dora": use_dora}
    return Adapter(name="lora", path=Path("lora"), format="peft", config=settings, tensors=tensors, digest="")
