datasets:
  - path: json
    data_files: data/chats.jsonl
output_dir: outputs/trl-sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
bf16: false
use_peft: true
lora_r: 2
per_device_train_batch_size: 1
use_cpu: true
report_to: none
max_steps: 2
save_steps: 1
save_only_model: true
learning_rate: 0.01
