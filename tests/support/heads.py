"""Tiny classifiers and reward models, and what transformers + peft makes of a text with them."""

import json

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from support.tiny import VOCAB, make_tokenizer

LABELS = ["billing", "bug", "other"]


def make_encoder(folder, model_type="bert", auto=AutoModel, **config):
    """Saves a random encoder with no head, whose tokenizer puts a token on each side of a text."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    sizes |= {"vocab_size": VOCAB, "max_position_embeddings": 200, "pad_token_id": 0, "initializer_range": 0.3}
    auto.from_config(AutoConfig.for_model(model_type, **sizes | config)).save_pretrained(folder)
    tokenizer = make_tokenizer(None)
    ends = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    single = "<|im_start|> $A <|im_end|>"
    pair = f"{single} $B:1 <|im_end|>:1"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, ends)
    tokenizer.save_pretrained(folder)
    return folder


def make_head(folder, base, outputs=3, *, seed=1, facts=None, **lora):
    """Saves a LoRA with a head, and any `facts` of its training in llmctl.json."""
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(str(base), num_labels=outputs, dtype=torch.float32)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "SEQ_CLS"}
    model = get_peft_model(model, LoraConfig(**defaults | lora))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    if facts:
        entries = {name: {"value": value} for name, value in facts.items()}
        (folder / "llmctl.json").write_text(json.dumps({"version": 1, "facts": entries}))
    return folder


class Reference:
    """A head as transformers + peft runs it, in fp32."""

    def __init__(self, base, adapter, outputs=3, **config):
        self.tokenizer = AutoTokenizer.from_pretrained(str(base))
        model = AutoModelForSequenceClassification.from_pretrained(
            str(base), num_labels=outputs, dtype=torch.float32, **config
        )
        self.model = (PeftModel.from_pretrained(model, str(adapter)) if adapter else model).eval()

    def logits(self, text, **options):
        """Returns the outputs for a plain text, or for a list of messages."""
        if not isinstance(text, str):
            text = self.tokenizer.apply_chat_template(text, tokenize=False, **options)
        with torch.no_grad():
            return self.model(input_ids=torch.tensor([self.tokenizer(text)["input_ids"]])).logits[0]

    def probabilities(self, text, **options):
        return self.logits(text, **options).softmax(-1).tolist()


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def chat(question, answer=None):
    closing = [] if answer is None else [{"role": "assistant", "content": answer}]
    return [{"role": "user", "content": question}, *closing]
