from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained("base", quantization_config=four_bits)
rows = load_dataset("json", data_files="data/train.jsonl", split="train")
lora = LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj", "v_proj"])
trainer = SFTTrainer(model, args=SFTConfig(output_dir="out/scripted"), train_dataset=rows, peft_config=lora)
trainer.train()
trainer.save_model()
