datasets:
  - path: data/instructions.jsonl
    type: alpaca:chat
output_dir: outputs/axolotl-alpaca
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_r: 2
lora_alpha: 4
lora_target_modules: [q_proj, v_proj]
sequence_len: 256
micro_batch_size: 1
gradient_accumulation_steps: 1
dataset_num_proc: 1
dataloader_num_workers: 0
optimizer: adamw_torch
bf16: false
max_steps: 2
save_steps: 1
save_only_model: true
learning_rate: 0.01
