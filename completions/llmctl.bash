# bash completion for llmctl. Generated from the commands; do not edit.

_llmctl() {
    local typed=${COMP_WORDS[COMP_CWORD]} before=$((COMP_CWORD - 1)) command= options= words= paths= word
    # bash splits --quant=nf4 and NAME=PATH at the equals sign.
    if [[ $typed == = ]]; then typed= before=$COMP_CWORD; fi
    while [[ ${COMP_WORDS[before]} == = ]]; do
        before=$((before - 2))
        if [[ ${COMP_WORDS[before + 1]} == -* ]]; then before=$((before + 1)); fi
    done
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        if [[ $word != -* ]]; then command=$word; break; fi
    done

    case $command in
    '')
        case ${COMP_WORDS[before]} in
        --install-completion) words='bash zsh fish powershell' ;;
        *) options='--version --debug --install-completion --help -h --help-all' words='chat generate inspect-adapter serve adapters compare merge export cache doctor' ;;
        esac ;;
    chat)
        case ${COMP_WORDS[before]} in
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --strength) ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --expert-quant) words='auto nf4 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto aeva alpaca alpaca_chat alpaca_chat.load_camel_ai alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_chat.load_qa alpaca_instruct alpaca_instruct.load_no_prompt bailing bailing_v2 breeze chatglm4 chatml chatml_de cohere completion cpm4 dbrx deepseek deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3 deepseek_v3_1 deepseekcoder deepseekr1 default dots_ocr dummy empty ernie ernie_nothink ernie_vl exaone falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3_text gemma3_vision gemma3n gemma4 gemma4_nothinking gemma4n glm4 glm4_5 glm4_5v glm4_7 glm4_moe glm4v glm5_1 glm5_2 glm_ocr glmz1 gpt_oss gpteacher granite3 granite3_vision granite4 hunyuan hunyuan_moe hunyuan_small hy3 index intern2 intern_s1 intern_vl internlm2 internvl2 internvl2_5 internvl3_5 internvl_hf keye_vl kimi_k2 kimi_vl lfm2 lfm2_vl ling ling2 llama llama2 llama2_zh llama3 llama3_2 llama3_2_vision llama4 llava llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi markers mimo mimo_rl mimo_v2 mimo_vl minicpm minicpm5 minicpm5_2b minicpm_o minicpm_v minicpm_v_4_6 minicpmv2_6 minicpmv4 minicpmv4_5 minicpmv4_6 minimax1 minimax2 minimax_m2 minimax_m2_1 minimax_m2_5 minimax_m2_7 minimind ministral ministral3 mistral mistral_2501 mistral_2503 mistral_nemo mistral_small mllama moonlight nemotron_h olmo olmoe openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi3 phi4 phi4_mini phi_3 phi_35 phi_small pixtral pretrain qvq qwen qwen2_5 qwen2_5_math qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_omni qwen3_omni_nothink qwen3_thinking qwen3_vl qwen3_vl_nothink qwen_25 qwq qwq_preview sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 user_defined vicuna video_llava xuanyuan yi yi_coder yi_vl youtu youtu_vl zephyr' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-pixels) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic none' ;;
        --max-tokens) ;;
        --temperature) ;;
        --top-p) ;;
        --top-k) ;;
        --min-p) ;;
        --repetition-penalty) ;;
        --seed) ;;
        --stop) ;;
        --url) ;;
        --api-key) ;;
        --ssh) ;;
        --ssh-command) ;;
        --ssh-config) paths=file ;;
        *) options='--no-history --adapter -a --model -m --model-path --tokenizer --trained-with --strength --quant --expert-quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-pixels --max-batch --threads --draft --no-draft --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --url --api-key --ssh --ssh-command --ssh-config --debug --help -h --help-all' ;;
        esac ;;
    generate)
        case ${COMP_WORDS[before]} in
        --image) paths=file ;;
        --input|-i) paths=file ;;
        --output|-o) paths=file ;;
        --table) paths=file ;;
        --prompt-field) ;;
        --reference-field) ;;
        --encoding) ;;
        --schema) paths=file ;;
        --choices) ;;
        --min-confidence) ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --strength) ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --expert-quant) words='auto nf4 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto aeva alpaca alpaca_chat alpaca_chat.load_camel_ai alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_chat.load_qa alpaca_instruct alpaca_instruct.load_no_prompt bailing bailing_v2 breeze chatglm4 chatml chatml_de cohere completion cpm4 dbrx deepseek deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3 deepseek_v3_1 deepseekcoder deepseekr1 default dots_ocr dummy empty ernie ernie_nothink ernie_vl exaone falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3_text gemma3_vision gemma3n gemma4 gemma4_nothinking gemma4n glm4 glm4_5 glm4_5v glm4_7 glm4_moe glm4v glm5_1 glm5_2 glm_ocr glmz1 gpt_oss gpteacher granite3 granite3_vision granite4 hunyuan hunyuan_moe hunyuan_small hy3 index intern2 intern_s1 intern_vl internlm2 internvl2 internvl2_5 internvl3_5 internvl_hf keye_vl kimi_k2 kimi_vl lfm2 lfm2_vl ling ling2 llama llama2 llama2_zh llama3 llama3_2 llama3_2_vision llama4 llava llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi markers mimo mimo_rl mimo_v2 mimo_vl minicpm minicpm5 minicpm5_2b minicpm_o minicpm_v minicpm_v_4_6 minicpmv2_6 minicpmv4 minicpmv4_5 minicpmv4_6 minimax1 minimax2 minimax_m2 minimax_m2_1 minimax_m2_5 minimax_m2_7 minimind ministral ministral3 mistral mistral_2501 mistral_2503 mistral_nemo mistral_small mllama moonlight nemotron_h olmo olmoe openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi3 phi4 phi4_mini phi_3 phi_35 phi_small pixtral pretrain qvq qwen qwen2_5 qwen2_5_math qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_omni qwen3_omni_nothink qwen3_thinking qwen3_vl qwen3_vl_nothink qwen_25 qwq qwq_preview sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 user_defined vicuna video_llava xuanyuan yi yi_coder yi_vl youtu youtu_vl zephyr' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-pixels) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic none' ;;
        --max-tokens) ;;
        --temperature) ;;
        --top-p) ;;
        --top-k) ;;
        --min-p) ;;
        --repetition-penalty) ;;
        --seed) ;;
        --stop) ;;
        --url) ;;
        --api-key) ;;
        --ssh) ;;
        --ssh-command) ;;
        --ssh-config) paths=file ;;
        --ray) words=local ;;
        --replicas) ;;
        *) options='--image --input -i --output -o --table --overwrite --prompt-field --reference-field --encoding --raw --schema --choices --min-confidence --json --adapter -a --model -m --model-path --tokenizer --trained-with --strength --quant --expert-quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-pixels --max-batch --threads --draft --no-draft --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --url --api-key --ssh --ssh-command --ssh-config --ray --replicas --debug --help -h --help-all' ;;
        esac ;;
    inspect-adapter)
        case ${COMP_WORDS[before]} in
        --probe) paths=file ;;
        --prompt-field) ;;
        --reference-field) ;;
        --encoding) ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --strength) ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --expert-quant) words='auto nf4 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto aeva alpaca alpaca_chat alpaca_chat.load_camel_ai alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_chat.load_qa alpaca_instruct alpaca_instruct.load_no_prompt bailing bailing_v2 breeze chatglm4 chatml chatml_de cohere completion cpm4 dbrx deepseek deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3 deepseek_v3_1 deepseekcoder deepseekr1 default dots_ocr dummy empty ernie ernie_nothink ernie_vl exaone falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3_text gemma3_vision gemma3n gemma4 gemma4_nothinking gemma4n glm4 glm4_5 glm4_5v glm4_7 glm4_moe glm4v glm5_1 glm5_2 glm_ocr glmz1 gpt_oss gpteacher granite3 granite3_vision granite4 hunyuan hunyuan_moe hunyuan_small hy3 index intern2 intern_s1 intern_vl internlm2 internvl2 internvl2_5 internvl3_5 internvl_hf keye_vl kimi_k2 kimi_vl lfm2 lfm2_vl ling ling2 llama llama2 llama2_zh llama3 llama3_2 llama3_2_vision llama4 llava llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi markers mimo mimo_rl mimo_v2 mimo_vl minicpm minicpm5 minicpm5_2b minicpm_o minicpm_v minicpm_v_4_6 minicpmv2_6 minicpmv4 minicpmv4_5 minicpmv4_6 minimax1 minimax2 minimax_m2 minimax_m2_1 minimax_m2_5 minimax_m2_7 minimind ministral ministral3 mistral mistral_2501 mistral_2503 mistral_nemo mistral_small mllama moonlight nemotron_h olmo olmoe openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi3 phi4 phi4_mini phi_3 phi_35 phi_small pixtral pretrain qvq qwen qwen2_5 qwen2_5_math qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_omni qwen3_omni_nothink qwen3_thinking qwen3_vl qwen3_vl_nothink qwen_25 qwq qwq_preview sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 user_defined vicuna video_llava xuanyuan yi yi_coder yi_vl youtu youtu_vl zephyr' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-pixels) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic none' ;;
        --max-tokens) ;;
        --temperature) ;;
        --top-p) ;;
        --top-k) ;;
        --min-p) ;;
        --repetition-penalty) ;;
        --seed) ;;
        --stop) ;;
        --ssh) ;;
        --ssh-command) ;;
        --ssh-config) paths=file ;;
        *) options='--json --probe --prompt-field --reference-field --encoding --save --adapter -a --model -m --model-path --tokenizer --trained-with --strength --quant --expert-quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-pixels --max-batch --threads --draft --no-draft --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --ssh --ssh-command --ssh-config --debug --help -h --help-all' paths=adapter ;;
        esac ;;
    serve)
        case ${COMP_WORDS[before]} in
        --host) ;;
        --port) ;;
        --api-key) ;;
        --allow-host) ;;
        --cors-origin) ;;
        --adapter-dir) paths=folder ;;
        --lang) words='en zh' ;;
        --max-queue) ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --strength) ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --expert-quant) words='auto nf4 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto aeva alpaca alpaca_chat alpaca_chat.load_camel_ai alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_chat.load_qa alpaca_instruct alpaca_instruct.load_no_prompt bailing bailing_v2 breeze chatglm4 chatml chatml_de cohere completion cpm4 dbrx deepseek deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3 deepseek_v3_1 deepseekcoder deepseekr1 default dots_ocr dummy empty ernie ernie_nothink ernie_vl exaone falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3_text gemma3_vision gemma3n gemma4 gemma4_nothinking gemma4n glm4 glm4_5 glm4_5v glm4_7 glm4_moe glm4v glm5_1 glm5_2 glm_ocr glmz1 gpt_oss gpteacher granite3 granite3_vision granite4 hunyuan hunyuan_moe hunyuan_small hy3 index intern2 intern_s1 intern_vl internlm2 internvl2 internvl2_5 internvl3_5 internvl_hf keye_vl kimi_k2 kimi_vl lfm2 lfm2_vl ling ling2 llama llama2 llama2_zh llama3 llama3_2 llama3_2_vision llama4 llava llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi markers mimo mimo_rl mimo_v2 mimo_vl minicpm minicpm5 minicpm5_2b minicpm_o minicpm_v minicpm_v_4_6 minicpmv2_6 minicpmv4 minicpmv4_5 minicpmv4_6 minimax1 minimax2 minimax_m2 minimax_m2_1 minimax_m2_5 minimax_m2_7 minimind ministral ministral3 mistral mistral_2501 mistral_2503 mistral_nemo mistral_small mllama moonlight nemotron_h olmo olmoe openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi3 phi4 phi4_mini phi_3 phi_35 phi_small pixtral pretrain qvq qwen qwen2_5 qwen2_5_math qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_omni qwen3_omni_nothink qwen3_thinking qwen3_vl qwen3_vl_nothink qwen_25 qwq qwq_preview sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 user_defined vicuna video_llava xuanyuan yi yi_coder yi_vl youtu youtu_vl zephyr' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-pixels) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic none' ;;
        --max-tokens) ;;
        --temperature) ;;
        --top-p) ;;
        --top-k) ;;
        --min-p) ;;
        --repetition-penalty) ;;
        --seed) ;;
        --stop) ;;
        --ray) words=local ;;
        --replicas) ;;
        *) options='--host --port --api-key --no-auth --allow-host --cors-origin --adapter-dir --stream --no-stream --lang --max-queue --adapter -a --model -m --model-path --tokenizer --trained-with --strength --quant --expert-quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-pixels --max-batch --threads --draft --no-draft --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --ray --replicas --debug --help -h --help-all' ;;
        esac ;;
    adapters)
        case ${COMP_WORDS[before]} in
        --ssh) ;;
        --ssh-command) ;;
        --ssh-config) paths=file ;;
        *) options='--all --json --ssh --ssh-command --ssh-config --debug --help -h --help-all' paths=folder ;;
        esac ;;
    compare)
        case ${COMP_WORDS[before]} in
        --input|-i) paths=file ;;
        --checkpoints) paths=folder ;;
        --against) ;;
        --strengths) ;;
        --general) paths=file ;;
        --limit) ;;
        --task) words='auto label json number text' ;;
        --scorer) paths=file ;;
        --rank-by) ;;
        --target-accuracy) ;;
        --prompt-field) ;;
        --reference-field) ;;
        --encoding) ;;
        --schema) paths=file ;;
        --choices) ;;
        --report) paths=file ;;
        --rows) paths=file ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --strength) ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --expert-quant) words='auto nf4 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto aeva alpaca alpaca_chat alpaca_chat.load_camel_ai alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_chat.load_qa alpaca_instruct alpaca_instruct.load_no_prompt bailing bailing_v2 breeze chatglm4 chatml chatml_de cohere completion cpm4 dbrx deepseek deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3 deepseek_v3_1 deepseekcoder deepseekr1 default dots_ocr dummy empty ernie ernie_nothink ernie_vl exaone falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3_text gemma3_vision gemma3n gemma4 gemma4_nothinking gemma4n glm4 glm4_5 glm4_5v glm4_7 glm4_moe glm4v glm5_1 glm5_2 glm_ocr glmz1 gpt_oss gpteacher granite3 granite3_vision granite4 hunyuan hunyuan_moe hunyuan_small hy3 index intern2 intern_s1 intern_vl internlm2 internvl2 internvl2_5 internvl3_5 internvl_hf keye_vl kimi_k2 kimi_vl lfm2 lfm2_vl ling ling2 llama llama2 llama2_zh llama3 llama3_2 llama3_2_vision llama4 llava llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi markers mimo mimo_rl mimo_v2 mimo_vl minicpm minicpm5 minicpm5_2b minicpm_o minicpm_v minicpm_v_4_6 minicpmv2_6 minicpmv4 minicpmv4_5 minicpmv4_6 minimax1 minimax2 minimax_m2 minimax_m2_1 minimax_m2_5 minimax_m2_7 minimind ministral ministral3 mistral mistral_2501 mistral_2503 mistral_nemo mistral_small mllama moonlight nemotron_h olmo olmoe openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi3 phi4 phi4_mini phi_3 phi_35 phi_small pixtral pretrain qvq qwen qwen2_5 qwen2_5_math qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_omni qwen3_omni_nothink qwen3_thinking qwen3_vl qwen3_vl_nothink qwen_25 qwq qwq_preview sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 user_defined vicuna video_llava xuanyuan yi yi_coder yi_vl youtu youtu_vl zephyr' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-pixels) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic none' ;;
        --max-tokens) ;;
        --temperature) ;;
        --top-p) ;;
        --top-k) ;;
        --min-p) ;;
        --repetition-penalty) ;;
        --seed) ;;
        --stop) ;;
        --url) ;;
        --api-key) ;;
        --ssh) ;;
        --ssh-command) ;;
        --ssh-config) paths=file ;;
        *) options='--input -i --checkpoints --against --strengths --general --watch --limit --task --scorer --rank-by --target-accuracy --loss-only --prompt-field --reference-field --encoding --raw --schema --choices --report --rows --json --adapter -a --model -m --model-path --tokenizer --trained-with --strength --quant --expert-quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-pixels --max-batch --threads --draft --no-draft --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --url --api-key --ssh --ssh-command --ssh-config --debug --help -h --help-all' ;;
        esac ;;
    merge)
        case ${COMP_WORDS[before]} in
        --output|-o) paths=folder ;;
        --check) paths=file ;;
        --prompt-field) ;;
        --reference-field) ;;
        --encoding) ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --strength) ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --expert-quant) words='auto nf4 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto aeva alpaca alpaca_chat alpaca_chat.load_camel_ai alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_chat.load_qa alpaca_instruct alpaca_instruct.load_no_prompt bailing bailing_v2 breeze chatglm4 chatml chatml_de cohere completion cpm4 dbrx deepseek deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3 deepseek_v3_1 deepseekcoder deepseekr1 default dots_ocr dummy empty ernie ernie_nothink ernie_vl exaone falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3_text gemma3_vision gemma3n gemma4 gemma4_nothinking gemma4n glm4 glm4_5 glm4_5v glm4_7 glm4_moe glm4v glm5_1 glm5_2 glm_ocr glmz1 gpt_oss gpteacher granite3 granite3_vision granite4 hunyuan hunyuan_moe hunyuan_small hy3 index intern2 intern_s1 intern_vl internlm2 internvl2 internvl2_5 internvl3_5 internvl_hf keye_vl kimi_k2 kimi_vl lfm2 lfm2_vl ling ling2 llama llama2 llama2_zh llama3 llama3_2 llama3_2_vision llama4 llava llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi markers mimo mimo_rl mimo_v2 mimo_vl minicpm minicpm5 minicpm5_2b minicpm_o minicpm_v minicpm_v_4_6 minicpmv2_6 minicpmv4 minicpmv4_5 minicpmv4_6 minimax1 minimax2 minimax_m2 minimax_m2_1 minimax_m2_5 minimax_m2_7 minimind ministral ministral3 mistral mistral_2501 mistral_2503 mistral_nemo mistral_small mllama moonlight nemotron_h olmo olmoe openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi3 phi4 phi4_mini phi_3 phi_35 phi_small pixtral pretrain qvq qwen qwen2_5 qwen2_5_math qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_omni qwen3_omni_nothink qwen3_thinking qwen3_vl qwen3_vl_nothink qwen_25 qwq qwq_preview sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 user_defined vicuna video_llava xuanyuan yi yi_coder yi_vl youtu youtu_vl zephyr' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-pixels) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic none' ;;
        *) options='--output -o --check --prompt-field --reference-field --encoding --no-check --adapter -a --model -m --model-path --tokenizer --trained-with --strength --quant --expert-quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-pixels --max-batch --threads --draft --no-draft --rope-scaling --trust-remote-code --debug --help -h --help-all' ;;
        esac ;;
    export)
        case ${COMP_WORDS[before]} in
        --output|-o) paths=file ;;
        --type) ;;
        --check) paths=file ;;
        --prompt-field) ;;
        --reference-field) ;;
        --encoding) ;;
        --ollama) ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --strength) ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --expert-quant) words='auto nf4 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto aeva alpaca alpaca_chat alpaca_chat.load_camel_ai alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_chat.load_qa alpaca_instruct alpaca_instruct.load_no_prompt bailing bailing_v2 breeze chatglm4 chatml chatml_de cohere completion cpm4 dbrx deepseek deepseek3 deepseek_coder deepseek_r1 deepseek_v2_5 deepseek_v3 deepseek_v3_1 deepseekcoder deepseekr1 default dots_ocr dummy empty ernie ernie_nothink ernie_vl exaone falcon falcon_h1 fewshot gemma gemma2 gemma3 gemma3_text gemma3_vision gemma3n gemma4 gemma4_nothinking gemma4n glm4 glm4_5 glm4_5v glm4_7 glm4_moe glm4v glm5_1 glm5_2 glm_ocr glmz1 gpt_oss gpteacher granite3 granite3_vision granite4 hunyuan hunyuan_moe hunyuan_small hy3 index intern2 intern_s1 intern_vl internlm2 internvl2 internvl2_5 internvl3_5 internvl_hf keye_vl kimi_k2 kimi_vl lfm2 lfm2_vl ling ling2 llama llama2 llama2_zh llama3 llama3_2 llama3_2_vision llama4 llava llava_next llava_next_llama3 llava_next_mistral llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi markers mimo mimo_rl mimo_v2 mimo_vl minicpm minicpm5 minicpm5_2b minicpm_o minicpm_v minicpm_v_4_6 minicpmv2_6 minicpmv4 minicpmv4_5 minicpmv4_6 minimax1 minimax2 minimax_m2 minimax_m2_1 minimax_m2_5 minimax_m2_7 minimind ministral ministral3 mistral mistral_2501 mistral_2503 mistral_nemo mistral_small mllama moonlight nemotron_h olmo olmoe openchat openchat-3.6 opencoder paligemma paligemma_chat phi phi3 phi4 phi4_mini phi_3 phi_35 phi_small pixtral pretrain qvq qwen qwen2_5 qwen2_5_math qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_omni qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder qwen3_nothink qwen3_nothinking qwen3_omni qwen3_omni_nothink qwen3_thinking qwen3_vl qwen3_vl_nothink qwen_25 qwq qwq_preview sailor seed_coder seed_oss smollm smollm2 solar starchat telechat2 user_defined vicuna video_llava xuanyuan yi yi_coder yi_vl youtu youtu_vl zephyr' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-pixels) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic none' ;;
        --max-tokens) ;;
        --temperature) ;;
        --top-p) ;;
        --top-k) ;;
        --min-p) ;;
        --repetition-penalty) ;;
        --seed) ;;
        --stop) ;;
        *) options='--output -o --type --check --prompt-field --reference-field --encoding --no-check --ollama --overwrite --json --adapter -a --model -m --model-path --tokenizer --trained-with --strength --quant --expert-quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-pixels --max-batch --threads --draft --no-draft --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --debug --help -h --help-all' ;;
        esac ;;
    cache)
        case ${COMP_WORDS[before]} in
        *) options='--json --debug --help -h --help-all' words='list clear' ;;
        esac ;;
    doctor)
        case ${COMP_WORDS[before]} in
        *) options='--json --debug --help -h --help-all' ;;
        esac ;;
    esac
    if [[ $options && ($typed == -* || ! $words$paths) ]]; then words=$options paths=; fi

    typed=${typed#[\"\']}
    typed=${typed//\\/}
    COMPREPLY=()
    while IFS= read -r word; do COMPREPLY+=("${word%$'\r'}"); done < <(
        for word in $words; do [[ $word == "$typed"* ]] && echo "$word"; done
        case $paths in
        adapter) "${COMP_WORDS[0]}" --complete-adapter="$typed" 2>/dev/null || compgen -f -- "$typed" ;;
        folder) compgen -d -- "$typed" ;;
        file) compgen -f -- "$typed" ;;
        esac
    )
    if [[ $paths ]]; then compopt -o filenames 2>/dev/null; fi
    return 0
}

complete -F _llmctl llmctl
