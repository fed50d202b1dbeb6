"""A peft config of each kind that users train, for tiny Llama-like bases."""

from functools import partial

import peft
import torch
from transformers import AutoModelForCausalLM

ATTENTION = ["q_proj", "v_proj"]
_lora = partial(peft.LoraConfig, r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
_virtual = {"num_virtual_tokens": 5, "task_type": "CAUSAL_LM"}

MERGEABLE = {
    "lora": _lora,
    "rslora": partial(_lora, use_rslora=True, target_modules=ATTENTION),
    "patterns": partial(_lora, rank_pattern={"q_proj": 2}, alpha_pattern={"layers.1.mlp.up_proj": 3}),
    "dora": partial(_lora, use_dora=True),
    "embedding": partial(_lora, target_modules=["embed_tokens", "q_proj"]),
    "head": partial(_lora, target_modules=["lm_head", "q_proj"]),
    "saved": partial(_lora, modules_to_save=["lm_head", "embed_tokens", "norm"]),
    "saved_head": partial(_lora, modules_to_save=["lm_head"]),
    "saved_tied": partial(_lora, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "tokens": partial(_lora, trainable_token_indices=list(range(100, 200))),
    "biases": partial(_lora, bias="all"),
    "lora_bias": partial(_lora, target_modules=ATTENTION, lora_bias=True),
    "pissa": partial(_lora, init_lora_weights="pissa"),
    "olora": partial(_lora, init_lora_weights="olora"),
    "adalora": partial(peft.AdaLoraConfig, init_r=4, total_step=10, target_modules=ATTENTION, task_type="CAUSAL_LM"),
    "ia3": partial(
        peft.IA3Config, target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], task_type="CAUSAL_LM"
    ),
}
KINDS = MERGEABLE | {
    "prompt": partial(peft.PromptTuningConfig, **_virtual),
    "prefix": partial(peft.PrefixTuningConfig, **_virtual),
    "p_tuning": partial(peft.PromptEncoderConfig, encoder_hidden_size=8, **_virtual),
}


def _resized(base, rows):
    model = AutoModelForCausalLM.from_pretrained(str(base), dtype=torch.float32)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def make_resized(folder, base, rows):
    """A LoRA trained after the vocabulary was resized, which peft saves with both whole tables."""
    model = peft.get_peft_model(_resized(base, rows), _lora())
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or "embed_tokens" in name or "lm_head" in name:
                parameter.add_(0.08 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=True)
    return folder


def resized_reference(base, adapter, rows):
    return peft.PeftModel.from_pretrained(_resized(base, rows), str(adapter)).eval()
