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
        *) options='--version --debug --install-completion --help -h' words='chat generate inspect-adapter serve adapters compare merge cache' ;;
        esac ;;
    chat)
        case ${COMP_WORDS[before]} in
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto alpaca chatglm4 chatml deepseek3 deepseek_r1 deepseek_v2_5 deepseek_v3 deepseekr1 default dummy empty fewshot gemma gemma2 gemma3 gemma3_text gemma4 glm4 intern2 llama llama2 llama2_zh llama3 llama3_2 markers ministral mistral mistral_2501 mistral_nemo mistral_small phi phi3 phi4 phi4_mini phi_3 phi_35 pretrain qwen qwen2_5 qwen2_vl qwen3 qwen3_5 qwen3_nothink qwen3_nothinking qwen3_thinking qwen_25 smollm smollm2 vicuna yi' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic' ;;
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
        *) options='--adapter -a --model -m --model-path --tokenizer --trained-with --quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-batch --threads --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --url --api-key --ssh --ssh-command --ssh-config --debug --help -h' ;;
        esac ;;
    generate)
        case ${COMP_WORDS[before]} in
        --input|-i) paths=file ;;
        --output|-o) paths=file ;;
        --prompt-field) ;;
        --schema) paths=file ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto alpaca chatglm4 chatml deepseek3 deepseek_r1 deepseek_v2_5 deepseek_v3 deepseekr1 default dummy empty fewshot gemma gemma2 gemma3 gemma3_text gemma4 glm4 intern2 llama llama2 llama2_zh llama3 llama3_2 markers ministral mistral mistral_2501 mistral_nemo mistral_small phi phi3 phi4 phi4_mini phi_3 phi_35 pretrain qwen qwen2_5 qwen2_vl qwen3 qwen3_5 qwen3_nothink qwen3_nothinking qwen3_thinking qwen_25 smollm smollm2 vicuna yi' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic' ;;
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
        *) options='--input -i --output -o --overwrite --prompt-field --raw --schema --json --adapter -a --model -m --model-path --tokenizer --trained-with --quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-batch --threads --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --url --api-key --ssh --ssh-command --ssh-config --ray --replicas --debug --help -h' ;;
        esac ;;
    inspect-adapter)
        case ${COMP_WORDS[before]} in
        --probe) paths=file ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto alpaca chatglm4 chatml deepseek3 deepseek_r1 deepseek_v2_5 deepseek_v3 deepseekr1 default dummy empty fewshot gemma gemma2 gemma3 gemma3_text gemma4 glm4 intern2 llama llama2 llama2_zh llama3 llama3_2 markers ministral mistral mistral_2501 mistral_nemo mistral_small phi phi3 phi4 phi4_mini phi_3 phi_35 pretrain qwen qwen2_5 qwen2_vl qwen3 qwen3_5 qwen3_nothink qwen3_nothinking qwen3_thinking qwen_25 smollm smollm2 vicuna yi' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic' ;;
        --ssh) ;;
        --ssh-command) ;;
        --ssh-config) paths=file ;;
        *) options='--json --probe --save --adapter -a --model -m --model-path --tokenizer --trained-with --quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-batch --threads --rope-scaling --trust-remote-code --ssh --ssh-command --ssh-config --debug --help -h' paths=adapter ;;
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
        --quant) words='auto nf4 fp4 int8 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto alpaca chatglm4 chatml deepseek3 deepseek_r1 deepseek_v2_5 deepseek_v3 deepseekr1 default dummy empty fewshot gemma gemma2 gemma3 gemma3_text gemma4 glm4 intern2 llama llama2 llama2_zh llama3 llama3_2 markers ministral mistral mistral_2501 mistral_nemo mistral_small phi phi3 phi4 phi4_mini phi_3 phi_35 pretrain qwen qwen2_5 qwen2_vl qwen3 qwen3_5 qwen3_nothink qwen3_nothinking qwen3_thinking qwen_25 smollm smollm2 vicuna yi' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic' ;;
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
        *) options='--host --port --api-key --no-auth --allow-host --cors-origin --adapter-dir --stream --no-stream --lang --max-queue --adapter -a --model -m --model-path --tokenizer --trained-with --quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-batch --threads --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --ray --replicas --debug --help -h' ;;
        esac ;;
    adapters)
        case ${COMP_WORDS[before]} in
        --ssh) ;;
        --ssh-command) ;;
        --ssh-config) paths=file ;;
        *) options='--all --json --ssh --ssh-command --ssh-config --debug --help -h' paths=folder ;;
        esac ;;
    compare)
        case ${COMP_WORDS[before]} in
        --input|-i) paths=file ;;
        --checkpoints) paths=folder ;;
        --limit) ;;
        --prompt-field) ;;
        --report) paths=file ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto alpaca chatglm4 chatml deepseek3 deepseek_r1 deepseek_v2_5 deepseek_v3 deepseekr1 default dummy empty fewshot gemma gemma2 gemma3 gemma3_text gemma4 glm4 intern2 llama llama2 llama2_zh llama3 llama3_2 markers ministral mistral mistral_2501 mistral_nemo mistral_small phi phi3 phi4 phi4_mini phi_3 phi_35 pretrain qwen qwen2_5 qwen2_vl qwen3 qwen3_5 qwen3_nothink qwen3_nothinking qwen3_thinking qwen_25 smollm smollm2 vicuna yi' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic' ;;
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
        *) options='--input -i --checkpoints --limit --prompt-field --raw --report --json --adapter -a --model -m --model-path --tokenizer --trained-with --quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-batch --threads --rope-scaling --trust-remote-code --max-tokens --temperature --top-p --top-k --min-p --repetition-penalty --seed --stop --url --api-key --ssh --ssh-command --ssh-config --debug --help -h' ;;
        esac ;;
    merge)
        case ${COMP_WORDS[before]} in
        --output|-o) paths=folder ;;
        --adapter|-a) paths=adapter ;;
        --model|-m|--model-path) paths=file ;;
        --tokenizer) paths=file ;;
        --trained-with) paths=file ;;
        --quant) words='auto nf4 fp4 int8 none' ;;
        --dtype) words='auto bf16 fp16 fp32' ;;
        --device) words='auto cpu cuda mps' ;;
        --runner) words='auto fast transformers' ;;
        --template) words='auto alpaca chatglm4 chatml deepseek3 deepseek_r1 deepseek_v2_5 deepseek_v3 deepseekr1 default dummy empty fewshot gemma gemma2 gemma3 gemma3_text gemma4 glm4 intern2 llama llama2 llama2_zh llama3 llama3_2 markers ministral mistral mistral_2501 mistral_nemo mistral_small phi phi3 phi4 phi4_mini phi_3 phi_35 pretrain qwen qwen2_5 qwen2_vl qwen3 qwen3_5 qwen3_nothink qwen3_nothinking qwen3_thinking qwen_25 smollm smollm2 vicuna yi' paths=file ;;
        --system) ;;
        --max-seq) ;;
        --max-batch) ;;
        --threads) ;;
        --rope-scaling) words='yarn linear dynamic' ;;
        *) options='--output -o --adapter -a --model -m --model-path --tokenizer --trained-with --quant --dtype --device --runner --template --system --strip-system --think --no-think --max-seq --max-batch --threads --rope-scaling --trust-remote-code --debug --help -h' ;;
        esac ;;
    cache)
        case ${COMP_WORDS[before]} in
        *) options='--json --debug --help -h' words='list clear' ;;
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
