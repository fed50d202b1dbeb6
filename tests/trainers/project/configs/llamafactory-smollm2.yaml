template: smollm2
default_system: You name cities.
dataset: instructions
output_dir: outputs/llamafactory-smollm2
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 2
lora_target: q_proj,v_proj
per_device_train_batch_size: 1
use_cpu: true
report_to: none
max_steps: 2
save_steps: 1
save_only_model: true
learning_rate: 0.01
