"""Trains a LoRA on an unquantised base, on prompts and completions as plain text."""

from pathlib import Path

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

DATA = Path("data")
OUTPUT = Path("outputs") / "trl-plain"

training = load_dataset("json", data_files=str(DATA / "queues.jsonl"), split="train")
validation = load_dataset("json", data_files=str(DATA / "queues-held-out.jsonl"), split="train")
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
config = SFTConfig(
    str(OUTPUT),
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
lora = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer(model, config, train_dataset=training, eval_dataset=validation, peft_config=lora)
trainer.train()
trainer.save_model()
