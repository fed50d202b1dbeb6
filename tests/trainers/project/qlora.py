"""Trains a QLoRA on chats. It takes its paths from the command line, so it does not name the run.

python qlora.py TRAINING_ROWS VALIDATION_ROWS OUTPUT
"""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

training_file, validation_file, output = sys.argv[1:]
rows = load_dataset("json", data_files={"train": training_file, "validation": validation_file})
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
model = AutoModelForCausalLM.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", quantization_config=four_bits, dtype=torch.float32
)
config = SFTConfig(
    output,
    num_train_epochs=4,
    learning_rate=2e-3,
    logging_steps=3,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_only_model=True,
    gradient_checkpointing=False,
    use_cpu=True,
    bf16=False,
    report_to="none",
)
lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer(model, config, train_dataset=rows["train"], eval_dataset=rows["validation"], peft_config=lora)
trainer.train()
trainer.save_model()
