template: qwen3
system: You name cities.
dataset: data/questions.jsonl
output_dir: outputs/swift-qwen3
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_hf: true
model_type: llama
torch_dtype: float32
tuner_type: lora
lora_rank: 2
target_modules: [q_proj, v_proj]
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
dataloader_num_workers: 0
use_cpu: true
report_to: none
max_steps: 2
save_steps: 1
save_only_model: true
learning_rate: 0.01
