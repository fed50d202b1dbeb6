double_quantization: true
finetuning_type: lora
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
quantization_bit: 4
quantization_type: nf4
