"""Continues an adapter with DPO, for which TRL keeps a frozen copy of it in ref/."""

from datasets import load_dataset
from peft import AutoPeftModelForCausalLM
from trl import DPOConfig, DPOTrainer

model = AutoPeftModelForCausalLM.from_pretrained("outputs/trl-sft", is_trainable=True, dtype="float32")
rows = load_dataset("json", data_files="data/preferences.jsonl", split="train")
steps = {"max_steps": 2, "save_steps": 1, "save_only_model": True, "per_device_train_batch_size": 1}
config = DPOConfig("outputs/trl-dpo", learning_rate=0.01, use_cpu=True, bf16=False, report_to="none", **steps)
trainer = DPOTrainer(model, args=config, train_dataset=rows)
trainer.train()
trainer.save_model()
