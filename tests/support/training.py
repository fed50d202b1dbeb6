"""Really trains a LoRA, in a prompt format written out here and not taken from llmctl."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from support.tiny import reference_model

SHOUT = "Say it in capitals."
PROMPTS = {
    "shouting": f"<|im_start|>system\n{SHOUT}<|im_end|>\n<|im_start|>user\n{{}}<|im_end|>\n<|im_start|>assistant\n",
    "chatml": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "alpaca": "Below is an instruction that describes a task. Write a response that appropriately completes the "
    "request.\n\n### Instruction:\n{}\n\n### Response:\n",
}


def encode(tokenizer, template, row):
    """A row's ids, and labels for its answer and end of turn."""
    prompt, answer = PROMPTS[template].format(row["instruction"]), row["output"]
    prompt, answer = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer))
    answer.append(tokenizer.eos_token_id)
    return torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)


def loss_of(model, examples):
    ids, labels = zip(*examples, strict=True)
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def train(folder, base, rows, template="chatml", quant="none", *, steps=40, rate=1e-2, save_at=()):
    """Save an adapter that records neither its format nor its precision, with checkpoints at `save_at`."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(str(base))
    examples = [encode(tokenizer, template, row) for row in rows]
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(reference_model(base, quant=quant), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    for step in range(1, steps + 1):
        loss_of(model, examples).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in save_at:
            model.save_pretrained(folder / f"checkpoint-{step}")
    model.save_pretrained(folder)
    return folder
