"""Train the example QLoRA adapter: SmolLM2 learns to answer as Mabel, a lighthouse keeper.

python examples/train.py out/mabel
"""

import argparse
import json
import random
from pathlib import Path

import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPOCHS, BATCH, LEARNING_RATE = 4, 4, 2e-3
IGNORED = -100  # A label that the loss skips.


def encode(tokenizer, messages):
    """The conversation's ids, and labels for its answer alone."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(messages[-1]["content"], add_special_tokens=False), tokenizer.eos_token_id]
    return torch.tensor(prompt + answer), torch.tensor([IGNORED] * len(prompt) + answer)


def train(model, examples):
    steps = EPOCHS * len(range(0, len(examples), BATCH))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0.1, total_iters=steps)
    model.train()
    for _ in range(EPOCHS):
        random.shuffle(examples)
        for start in range(0, len(examples), BATCH):
            ids, labels = zip(*examples[start : start + BATCH], strict=True)
            # Padding comes last, where causal attention cannot see it, so no mask is needed.
            ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
            labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED)
            loss = model(input_ids=ids.to(model.device), labels=labels.to(model.device), use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            print(f"step {schedule.last_epoch}/{steps}: loss {loss.item():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder for the adapter")
    parser.add_argument("--rows", type=Path, default=Path(__file__).with_name("train.jsonl"), help="other chats")
    arguments = parser.parse_args()
    if (output := arguments.output).exists():
        parser.error(f"{output} already exists")
    random.seed(0)
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    rows = [line for line in arguments.rows.read_bytes().splitlines() if line.strip()]
    # fp32, because most CPUs are slow at bf16.
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(BASE, quantization_config=nf4, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    train(model, [encode(tokenizer, json.loads(row)["messages"]) for row in rows])

    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()  # Halves the file.
    model.save_pretrained(output)
    (output / "README.md").unlink()  # peft's blank model card.
    # peft does not record that the base was quantised. This is how LLaMA-Factory does, and llmctl reads it.
    record = {"model_name_or_path": BASE, "finetuning_type": "lora", "quantization_bit": 4, "quantization_type": "nf4"}
    (output / "training_args.yaml").write_text(yaml.safe_dump(record | {"double_quantization": True}), encoding="utf-8")
    # Nor does it record that the rows had no system prompt.
    facts = {"system": {"value": None, "status": "recorded", "source": "train.py"}}
    (output / "llmctl.json").write_text(json.dumps({"version": 1, "facts": facts}, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
