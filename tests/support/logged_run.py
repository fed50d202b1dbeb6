"""Runs that transformers' own Trainer trains and logs, as it does under a script. They record nothing else."""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from support.tiny import reference_model

SYSTEM = "Odd or even?"


def chats(numbers, system=SYSTEM):
    start = [{"role": "system", "content": system}] if system else []
    return [
        {
            "messages": [
                *start,
                {"role": "user", "content": f"{n}" + "!" * (n % 7)},
                {"role": "assistant", "content": ("even", "odd")[n % 2]},
            ]
        }
        for n in numbers
    ]


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return file


def encoded(tokenizer, row, answers_only=False):
    messages = row["messages"]
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    masked = len(prompt) if answers_only else 0
    return {"input_ids": ids, "labels": [-100] * masked + ids[masked:]}


class CountingTrainer(Trainer):
    """Logs a running count of tokens, as TRL's trainers do."""

    tokens = 0

    def training_step(self, model, inputs, *args):
        self.tokens += int(inputs["attention_mask"].sum())
        return super().training_step(model, inputs, *args)

    def log(self, logs, *args):
        super().log(logs | {"num_tokens": float(self.tokens)} if "loss" in logs else logs, *args)


def train(folder, base, training, validation, quant="none", *, double_quant=True, answers_only=False, **arguments):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(str(base), pad_token="<|endoftext|>")
    lora = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(reference_model(base, quant=quant, double_quant=double_quant), lora)
    usual = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_only_model": True}
    trainer = CountingTrainer(
        model,
        TrainingArguments(str(folder), learning_rate=0.02, **usual | each_epoch | quiet | arguments),
        DataCollatorForSeq2Seq(tokenizer),
        [encoded(tokenizer, row, answers_only) for row in training],
        [encoded(tokenizer, row, answers_only) for row in validation],
    )
    trainer.train()
    trainer.save_model()
    return folder
