"""Tiny random models and adapters, and the transformers + peft reference that llmctl is held to."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Ids 0, 1 and 2; the 256 bytes follow.
VOCAB = 259
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def make_tokenizer(template=CHATML):
    """One token per byte, so every emoji and CJK character spans tokens."""
    vocab = {piece: i for i, piece in enumerate(SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def make_base(folder, model_type="llama", *, template=CHATML, dtype=torch.float32, seed=0, **config):
    """Save a random model with a tokenizer. Biases and norms are random too, so that dropping one shows."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def make_adapter(folder, base, config=None, *, seed=1, auto=AutoModelForCausalLM, **lora):
    """Save an adapter whose every trained tensor has moved, lora_B included."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = auto.from_pretrained(str(base), dtype=torch.float32)
    model = get_peft_model(model, config or LoraConfig(**defaults | lora))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.08 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def reference_model(base, adapter=None, quant="none", double_quant=True, auto=AutoModelForCausalLM):
    """transformers + peft in fp32, on the weights that bitsandbytes' codes stand for."""
    model = auto.from_pretrained(str(base), dtype=torch.float32)
    if quant != "none":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
                # With AVX-512, bitsandbytes expands wider rows wrongly if they end inside a block.
                pairs = module.weight.data.reshape(-1, 2)
                packed = quantize_4bit(pairs, quant_type=quant, compress_statistics=double_quant)
                module.weight.data = dequantize_4bit(*packed).reshape(module.weight.shape)
    return (PeftModel.from_pretrained(model, str(adapter)) if adapter else model).eval()


def reference_logprobs(model, ids):
    """[len(ids), vocabulary]: row i is the distribution of the token after ids[i]."""
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0, -len(ids) :].float().log_softmax(-1).numpy()
