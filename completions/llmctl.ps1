# PowerShell completion for llmctl. Generated from the commands; do not edit.

Register-ArgumentCompleter -Native -CommandName llmctl, llmctl.exe -ScriptBlock {
    param($typed, $ast, $cursor)
    # Each command's argument, then its options.
    $commands = @{
        '' = @(
            @{ Flags = @(); Value = $true; Words = @('chat', 'generate', 'inspect-adapter', 'serve', 'adapters', 'compare', 'merge', 'export', 'cache', 'doctor'); Paths = ''; Help = '' }
            @{ Flags = @('--version'); Value = $false; Words = @(); Paths = ''; Help = 'Show the version and exit' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--install-completion'); Value = $true; Words = @('bash', 'zsh', 'fish', 'powershell'); Paths = ''; Help = 'Set up Tab completion' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'chat' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = ''; Help = '' }
            @{ Flags = @('--no-history'); Value = $false; Words = @(); Paths = ''; Help = 'Do not keep what you type on disk, where Up finds it in later chats' }
            @{ Flags = @('--adapter', '-a'); Value = $true; Words = @(); Paths = 'adapter'; Help = 'An adapter''s folder or Hub id' }
            @{ Flags = @('--model', '-m', '--model-path'); Value = $true; Words = @(); Paths = 'file'; Help = 'The adapter''s base, or a full model' }
            @{ Flags = @('--tokenizer'); Value = $true; Words = @(); Paths = 'file'; Help = 'A tokenizer in place of the adapter''s or the base''s' }
            @{ Flags = @('--trained-with'); Value = $true; Words = @(); Paths = 'file'; Help = 'The script, notebook or config that trained it, or its rows' }
            @{ Flags = @('--strength'); Value = $true; Words = @(); Paths = ''; Help = 'Scale each adapter''s update: 1 is as trained, and 0 is the base' }
            @{ Flags = @('--quant'); Value = $true; Words = @('auto', 'nf4', 'fp4', 'int8', 'none'); Paths = ''; Help = 'How the base''s weights are quantised' }
            @{ Flags = @('--expert-quant'); Value = $true; Words = @('auto', 'nf4', 'none'); Paths = ''; Help = 'How a mixture''s experts are quantised' }
            @{ Flags = @('--dtype'); Value = $true; Words = @('auto', 'bf16', 'fp16', 'fp32'); Paths = ''; Help = 'The precision to compute in' }
            @{ Flags = @('--device'); Value = $true; Words = @('auto', 'cpu', 'cuda', 'mps'); Paths = ''; Help = 'Where the model runs' }
            @{ Flags = @('--runner'); Value = $true; Words = @('auto', 'fast', 'transformers'); Paths = ''; Help = 'auto takes the fast runner if it supports the model' }
            @{ Flags = @('--template'); Value = $true; Words = @('auto', 'aeva', 'alpaca', 'alpaca_chat', 'alpaca_chat.load_camel_ai', 'alpaca_chat.load_concise', 'alpaca_chat.load_no_prompt', 'alpaca_chat.load_qa', 'alpaca_instruct', 'alpaca_instruct.load_no_prompt', 'bailing', 'bailing_v2', 'breeze', 'chatglm4', 'chatml', 'chatml_de', 'cohere', 'completion', 'cpm4', 'dbrx', 'deepseek', 'deepseek3', 'deepseek_coder', 'deepseek_r1', 'deepseek_v2_5', 'deepseek_v3', 'deepseek_v3_1', 'deepseekcoder', 'deepseekr1', 'default', 'dots_ocr', 'dummy', 'empty', 'ernie', 'ernie_nothink', 'ernie_vl', 'exaone', 'falcon', 'falcon_h1', 'fewshot', 'gemma', 'gemma2', 'gemma3', 'gemma3_text', 'gemma3_vision', 'gemma3n', 'gemma4', 'gemma4_nothinking', 'gemma4n', 'glm4', 'glm4_5', 'glm4_5v', 'glm4_7', 'glm4_moe', 'glm4v', 'glm5_1', 'glm5_2', 'glm_ocr', 'glmz1', 'gpt_oss', 'gpteacher', 'granite3', 'granite3_vision', 'granite4', 'hunyuan', 'hunyuan_moe', 'hunyuan_small', 'hy3', 'index', 'intern2', 'intern_s1', 'intern_vl', 'internlm2', 'internvl2', 'internvl2_5', 'internvl3_5', 'internvl_hf', 'keye_vl', 'kimi_k2', 'kimi_vl', 'lfm2', 'lfm2_vl', 'ling', 'ling2', 'llama', 'llama2', 'llama2_zh', 'llama3', 'llama3_2', 'llama3_2_vision', 'llama4', 'llava', 'llava_next', 'llava_next_llama3', 'llava_next_mistral', 'llava_next_qwen', 'llava_next_video', 'llava_next_video_mistral', 'llava_next_video_yi', 'llava_next_yi', 'markers', 'mimo', 'mimo_rl', 'mimo_v2', 'mimo_vl', 'minicpm', 'minicpm5', 'minicpm5_2b', 'minicpm_o', 'minicpm_v', 'minicpm_v_4_6', 'minicpmv2_6', 'minicpmv4', 'minicpmv4_5', 'minicpmv4_6', 'minimax1', 'minimax2', 'minimax_m2', 'minimax_m2_1', 'minimax_m2_5', 'minimax_m2_7', 'minimind', 'ministral', 'ministral3', 'mistral', 'mistral_2501', 'mistral_2503', 'mistral_nemo', 'mistral_small', 'mllama', 'moonlight', 'nemotron_h', 'olmo', 'olmoe', 'openchat', 'openchat-3.6', 'opencoder', 'paligemma', 'paligemma_chat', 'phi', 'phi3', 'phi4', 'phi4_mini', 'phi_3', 'phi_35', 'phi_small', 'pixtral', 'pretrain', 'qvq', 'qwen', 'qwen2_5', 'qwen2_5_math', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_audio', 'qwen2_omni', 'qwen2_vl', 'qwen3', 'qwen3_5', 'qwen3_5_nothink', 'qwen3_6', 'qwen3_8', 'qwen3_coder', 'qwen3_nothink', 'qwen3_nothinking', 'qwen3_omni', 'qwen3_omni_nothink', 'qwen3_thinking', 'qwen3_vl', 'qwen3_vl_nothink', 'qwen_25', 'qwq', 'qwq_preview', 'sailor', 'seed_coder', 'seed_oss', 'smollm', 'smollm2', 'solar', 'starchat', 'telechat2', 'user_defined', 'vicuna', 'video_llava', 'xuanyuan', 'yi', 'yi_coder', 'yi_vl', 'youtu', 'youtu_vl', 'zephyr'); Paths = 'file'; Help = 'The prompt format: auto, chatml, alpaca, markers and others, or a file' }
            @{ Flags = @('--system'); Value = $true; Words = @(); Paths = ''; Help = 'The system prompt, for requests that bring none' }
            @{ Flags = @('--strip-system'); Value = $false; Words = @(); Paths = ''; Help = 'Leave system messages out of the prompt' }
            @{ Flags = @('--think', '--no-think'); Value = $false; Words = @(); Paths = ''; Help = 'Think before answering, unless a request says' }
            @{ Flags = @('--max-seq'); Value = $true; Words = @(); Paths = ''; Help = 'The context, in tokens: prompt and answer together' }
            @{ Flags = @('--max-pixels'); Value = $true; Words = @(); Paths = ''; Help = 'The most pixels of an image that the model sees' }
            @{ Flags = @('--max-batch'); Value = $true; Words = @(); Paths = ''; Help = 'How many requests run at once' }
            @{ Flags = @('--threads'); Value = $true; Words = @(); Paths = ''; Help = 'CPU threads' }
            @{ Flags = @('--draft', '--no-draft'); Value = $false; Words = @(); Paths = ''; Help = 'Check several guessed tokens in a step' }
            @{ Flags = @('--rope-scaling'); Value = $true; Words = @('yarn', 'linear', 'dynamic', 'none'); Paths = ''; Help = 'Stretch the context' }
            @{ Flags = @('--trust-remote-code'); Value = $false; Words = @(); Paths = ''; Help = 'Run Python code that comes with the model' }
            @{ Flags = @('--max-tokens'); Value = $true; Words = @(); Paths = ''; Help = 'The longest answer, in tokens' }
            @{ Flags = @('--temperature'); Value = $true; Words = @(); Paths = ''; Help = '0 is greedy; higher is more varied' }
            @{ Flags = @('--top-p'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from the likeliest tokens that add up to this probability' }
            @{ Flags = @('--top-k'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from this many of the likeliest tokens; 0 turns it off' }
            @{ Flags = @('--min-p'); Value = $true; Words = @(); Paths = ''; Help = 'Drop tokens less likely than this share of the likeliest' }
            @{ Flags = @('--repetition-penalty'); Value = $true; Words = @(); Paths = ''; Help = 'Above 1, makes tokens that have appeared less likely' }
            @{ Flags = @('--seed'); Value = $true; Words = @(); Paths = ''; Help = 'Makes sampling repeatable' }
            @{ Flags = @('--stop'); Value = $true; Words = @(); Paths = ''; Help = 'End the answer at this text' }
            @{ Flags = @('--url'); Value = $true; Words = @(); Paths = ''; Help = 'Use a running OpenAI-compatible server' }
            @{ Flags = @('--api-key'); Value = $true; Words = @(); Paths = ''; Help = 'That server''s key' }
            @{ Flags = @('--ssh'); Value = $true; Words = @(); Paths = ''; Help = 'Run on this host, through ssh' }
            @{ Flags = @('--ssh-command'); Value = $true; Words = @(); Paths = ''; Help = 'How that host''s shell starts llmctl, as in .venv/bin/llmctl' }
            @{ Flags = @('--ssh-config'); Value = $true; Words = @(); Paths = 'file'; Help = 'A config for ssh, in place of ~/.ssh/config' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'generate' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = ''; Help = 'The prompt' }
            @{ Flags = @('--image'); Value = $true; Words = @(); Paths = 'file'; Help = 'Show a vision model this image with the prompt' }
            @{ Flags = @('--input', '-i'); Value = $true; Words = @(); Paths = 'file'; Help = 'Rows to answer: JSONL, CSV, .xlsx, Parquet, text and more; - is stdin' }
            @{ Flags = @('--output', '-o'); Value = $true; Words = @(); Paths = 'file'; Help = 'Where they go; - is stdout' }
            @{ Flags = @('--table'); Value = $true; Words = @(); Paths = 'file'; Help = 'Also write the input''s columns and the answers as CSV, for Excel' }
            @{ Flags = @('--overwrite'); Value = $false; Words = @(); Paths = ''; Help = 'Start the output again, and do not resume' }
            @{ Flags = @('--prompt-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the prompt, or several: "{context}\n{question}"' }
            @{ Flags = @('--reference-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the right answer' }
            @{ Flags = @('--encoding'); Value = $true; Words = @(); Paths = ''; Help = 'The input''s encoding, such as gbk or cp1251, where it cannot be told' }
            @{ Flags = @('--raw'); Value = $false; Words = @(); Paths = ''; Help = 'Send the prompt as it is, with no template' }
            @{ Flags = @('--schema'); Value = $true; Words = @(); Paths = 'file'; Help = 'A JSON schema that every answer must fit' }
            @{ Flags = @('--choices'); Value = $true; Words = @(); Paths = ''; Help = 'Hold each answer to one of these, and give their probabilities' }
            @{ Flags = @('--min-confidence'); Value = $true; Words = @(); Paths = ''; Help = 'Mark each answer with a lower confidence as needs_review' }
            @{ Flags = @('--json'); Value = $false; Words = @(); Paths = ''; Help = 'Print the answer as JSON, with its prompt and usage' }
            @{ Flags = @('--adapter', '-a'); Value = $true; Words = @(); Paths = 'adapter'; Help = 'An adapter''s folder or Hub id' }
            @{ Flags = @('--model', '-m', '--model-path'); Value = $true; Words = @(); Paths = 'file'; Help = 'The adapter''s base, or a full model' }
            @{ Flags = @('--tokenizer'); Value = $true; Words = @(); Paths = 'file'; Help = 'A tokenizer in place of the adapter''s or the base''s' }
            @{ Flags = @('--trained-with'); Value = $true; Words = @(); Paths = 'file'; Help = 'The script, notebook or config that trained it, or its rows' }
            @{ Flags = @('--strength'); Value = $true; Words = @(); Paths = ''; Help = 'Scale each adapter''s update: 1 is as trained, and 0 is the base' }
            @{ Flags = @('--quant'); Value = $true; Words = @('auto', 'nf4', 'fp4', 'int8', 'none'); Paths = ''; Help = 'How the base''s weights are quantised' }
            @{ Flags = @('--expert-quant'); Value = $true; Words = @('auto', 'nf4', 'none'); Paths = ''; Help = 'How a mixture''s experts are quantised' }
            @{ Flags = @('--dtype'); Value = $true; Words = @('auto', 'bf16', 'fp16', 'fp32'); Paths = ''; Help = 'The precision to compute in' }
            @{ Flags = @('--device'); Value = $true; Words = @('auto', 'cpu', 'cuda', 'mps'); Paths = ''; Help = 'Where the model runs' }
            @{ Flags = @('--runner'); Value = $true; Words = @('auto', 'fast', 'transformers'); Paths = ''; Help = 'auto takes the fast runner if it supports the model' }
            @{ Flags = @('--template'); Value = $true; Words = @('auto', 'aeva', 'alpaca', 'alpaca_chat', 'alpaca_chat.load_camel_ai', 'alpaca_chat.load_concise', 'alpaca_chat.load_no_prompt', 'alpaca_chat.load_qa', 'alpaca_instruct', 'alpaca_instruct.load_no_prompt', 'bailing', 'bailing_v2', 'breeze', 'chatglm4', 'chatml', 'chatml_de', 'cohere', 'completion', 'cpm4', 'dbrx', 'deepseek', 'deepseek3', 'deepseek_coder', 'deepseek_r1', 'deepseek_v2_5', 'deepseek_v3', 'deepseek_v3_1', 'deepseekcoder', 'deepseekr1', 'default', 'dots_ocr', 'dummy', 'empty', 'ernie', 'ernie_nothink', 'ernie_vl', 'exaone', 'falcon', 'falcon_h1', 'fewshot', 'gemma', 'gemma2', 'gemma3', 'gemma3_text', 'gemma3_vision', 'gemma3n', 'gemma4', 'gemma4_nothinking', 'gemma4n', 'glm4', 'glm4_5', 'glm4_5v', 'glm4_7', 'glm4_moe', 'glm4v', 'glm5_1', 'glm5_2', 'glm_ocr', 'glmz1', 'gpt_oss', 'gpteacher', 'granite3', 'granite3_vision', 'granite4', 'hunyuan', 'hunyuan_moe', 'hunyuan_small', 'hy3', 'index', 'intern2', 'intern_s1', 'intern_vl', 'internlm2', 'internvl2', 'internvl2_5', 'internvl3_5', 'internvl_hf', 'keye_vl', 'kimi_k2', 'kimi_vl', 'lfm2', 'lfm2_vl', 'ling', 'ling2', 'llama', 'llama2', 'llama2_zh', 'llama3', 'llama3_2', 'llama3_2_vision', 'llama4', 'llava', 'llava_next', 'llava_next_llama3', 'llava_next_mistral', 'llava_next_qwen', 'llava_next_video', 'llava_next_video_mistral', 'llava_next_video_yi', 'llava_next_yi', 'markers', 'mimo', 'mimo_rl', 'mimo_v2', 'mimo_vl', 'minicpm', 'minicpm5', 'minicpm5_2b', 'minicpm_o', 'minicpm_v', 'minicpm_v_4_6', 'minicpmv2_6', 'minicpmv4', 'minicpmv4_5', 'minicpmv4_6', 'minimax1', 'minimax2', 'minimax_m2', 'minimax_m2_1', 'minimax_m2_5', 'minimax_m2_7', 'minimind', 'ministral', 'ministral3', 'mistral', 'mistral_2501', 'mistral_2503', 'mistral_nemo', 'mistral_small', 'mllama', 'moonlight', 'nemotron_h', 'olmo', 'olmoe', 'openchat', 'openchat-3.6', 'opencoder', 'paligemma', 'paligemma_chat', 'phi', 'phi3', 'phi4', 'phi4_mini', 'phi_3', 'phi_35', 'phi_small', 'pixtral', 'pretrain', 'qvq', 'qwen', 'qwen2_5', 'qwen2_5_math', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_audio', 'qwen2_omni', 'qwen2_vl', 'qwen3', 'qwen3_5', 'qwen3_5_nothink', 'qwen3_6', 'qwen3_8', 'qwen3_coder', 'qwen3_nothink', 'qwen3_nothinking', 'qwen3_omni', 'qwen3_omni_nothink', 'qwen3_thinking', 'qwen3_vl', 'qwen3_vl_nothink', 'qwen_25', 'qwq', 'qwq_preview', 'sailor', 'seed_coder', 'seed_oss', 'smollm', 'smollm2', 'solar', 'starchat', 'telechat2', 'user_defined', 'vicuna', 'video_llava', 'xuanyuan', 'yi', 'yi_coder', 'yi_vl', 'youtu', 'youtu_vl', 'zephyr'); Paths = 'file'; Help = 'The prompt format: auto, chatml, alpaca, markers and others, or a file' }
            @{ Flags = @('--system'); Value = $true; Words = @(); Paths = ''; Help = 'The system prompt, for requests that bring none' }
            @{ Flags = @('--strip-system'); Value = $false; Words = @(); Paths = ''; Help = 'Leave system messages out of the prompt' }
            @{ Flags = @('--think', '--no-think'); Value = $false; Words = @(); Paths = ''; Help = 'Think before answering, unless a request says' }
            @{ Flags = @('--max-seq'); Value = $true; Words = @(); Paths = ''; Help = 'The context, in tokens: prompt and answer together' }
            @{ Flags = @('--max-pixels'); Value = $true; Words = @(); Paths = ''; Help = 'The most pixels of an image that the model sees' }
            @{ Flags = @('--max-batch'); Value = $true; Words = @(); Paths = ''; Help = 'How many requests run at once' }
            @{ Flags = @('--threads'); Value = $true; Words = @(); Paths = ''; Help = 'CPU threads' }
            @{ Flags = @('--draft', '--no-draft'); Value = $false; Words = @(); Paths = ''; Help = 'Check several guessed tokens in a step' }
            @{ Flags = @('--rope-scaling'); Value = $true; Words = @('yarn', 'linear', 'dynamic', 'none'); Paths = ''; Help = 'Stretch the context' }
            @{ Flags = @('--trust-remote-code'); Value = $false; Words = @(); Paths = ''; Help = 'Run Python code that comes with the model' }
            @{ Flags = @('--max-tokens'); Value = $true; Words = @(); Paths = ''; Help = 'The longest answer, in tokens' }
            @{ Flags = @('--temperature'); Value = $true; Words = @(); Paths = ''; Help = '0 is greedy; higher is more varied' }
            @{ Flags = @('--top-p'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from the likeliest tokens that add up to this probability' }
            @{ Flags = @('--top-k'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from this many of the likeliest tokens; 0 turns it off' }
            @{ Flags = @('--min-p'); Value = $true; Words = @(); Paths = ''; Help = 'Drop tokens less likely than this share of the likeliest' }
            @{ Flags = @('--repetition-penalty'); Value = $true; Words = @(); Paths = ''; Help = 'Above 1, makes tokens that have appeared less likely' }
            @{ Flags = @('--seed'); Value = $true; Words = @(); Paths = ''; Help = 'Makes sampling repeatable' }
            @{ Flags = @('--stop'); Value = $true; Words = @(); Paths = ''; Help = 'End the answer at this text' }
            @{ Flags = @('--url'); Value = $true; Words = @(); Paths = ''; Help = 'Use a running OpenAI-compatible server' }
            @{ Flags = @('--api-key'); Value = $true; Words = @(); Paths = ''; Help = 'That server''s key' }
            @{ Flags = @('--ssh'); Value = $true; Words = @(); Paths = ''; Help = 'Run on this host, through ssh' }
            @{ Flags = @('--ssh-command'); Value = $true; Words = @(); Paths = ''; Help = 'How that host''s shell starts llmctl, as in .venv/bin/llmctl' }
            @{ Flags = @('--ssh-config'); Value = $true; Words = @(); Paths = 'file'; Help = 'A config for ssh, in place of ~/.ssh/config' }
            @{ Flags = @('--ray'); Value = $true; Words = @('local'); Paths = ''; Help = 'Run on this Ray cluster; local starts one on this machine' }
            @{ Flags = @('--replicas'); Value = $true; Words = @(); Paths = ''; Help = 'How many engines run on it' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'inspect-adapter' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = 'adapter'; Help = 'A run folder, checkpoint or id' }
            @{ Flags = @('--json'); Value = $false; Words = @(); Paths = ''; Help = 'Print one JSON object' }
            @{ Flags = @('--probe'); Value = $true; Words = @(); Paths = 'file'; Help = 'Find the prompt and precision that fit these training rows' }
            @{ Flags = @('--prompt-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the prompt, or several: "{context}\n{question}"' }
            @{ Flags = @('--reference-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the right answer' }
            @{ Flags = @('--encoding'); Value = $true; Words = @(); Paths = ''; Help = 'The input''s encoding, such as gbk or cp1251, where it cannot be told' }
            @{ Flags = @('--save'); Value = $false; Words = @(); Paths = ''; Help = 'Keep how it was trained in the adapter''s folder, as llmctl.json' }
            @{ Flags = @('--adapter', '-a'); Value = $true; Words = @(); Paths = 'adapter'; Help = 'An adapter''s folder or Hub id' }
            @{ Flags = @('--model', '-m', '--model-path'); Value = $true; Words = @(); Paths = 'file'; Help = 'The adapter''s base, or a full model' }
            @{ Flags = @('--tokenizer'); Value = $true; Words = @(); Paths = 'file'; Help = 'A tokenizer in place of the adapter''s or the base''s' }
            @{ Flags = @('--trained-with'); Value = $true; Words = @(); Paths = 'file'; Help = 'The script, notebook or config that trained it, or its rows' }
            @{ Flags = @('--strength'); Value = $true; Words = @(); Paths = ''; Help = 'Scale each adapter''s update: 1 is as trained, and 0 is the base' }
            @{ Flags = @('--quant'); Value = $true; Words = @('auto', 'nf4', 'fp4', 'int8', 'none'); Paths = ''; Help = 'How the base''s weights are quantised' }
            @{ Flags = @('--expert-quant'); Value = $true; Words = @('auto', 'nf4', 'none'); Paths = ''; Help = 'How a mixture''s experts are quantised' }
            @{ Flags = @('--dtype'); Value = $true; Words = @('auto', 'bf16', 'fp16', 'fp32'); Paths = ''; Help = 'The precision to compute in' }
            @{ Flags = @('--device'); Value = $true; Words = @('auto', 'cpu', 'cuda', 'mps'); Paths = ''; Help = 'Where the model runs' }
            @{ Flags = @('--runner'); Value = $true; Words = @('auto', 'fast', 'transformers'); Paths = ''; Help = 'auto takes the fast runner if it supports the model' }
            @{ Flags = @('--template'); Value = $true; Words = @('auto', 'aeva', 'alpaca', 'alpaca_chat', 'alpaca_chat.load_camel_ai', 'alpaca_chat.load_concise', 'alpaca_chat.load_no_prompt', 'alpaca_chat.load_qa', 'alpaca_instruct', 'alpaca_instruct.load_no_prompt', 'bailing', 'bailing_v2', 'breeze', 'chatglm4', 'chatml', 'chatml_de', 'cohere', 'completion', 'cpm4', 'dbrx', 'deepseek', 'deepseek3', 'deepseek_coder', 'deepseek_r1', 'deepseek_v2_5', 'deepseek_v3', 'deepseek_v3_1', 'deepseekcoder', 'deepseekr1', 'default', 'dots_ocr', 'dummy', 'empty', 'ernie', 'ernie_nothink', 'ernie_vl', 'exaone', 'falcon', 'falcon_h1', 'fewshot', 'gemma', 'gemma2', 'gemma3', 'gemma3_text', 'gemma3_vision', 'gemma3n', 'gemma4', 'gemma4_nothinking', 'gemma4n', 'glm4', 'glm4_5', 'glm4_5v', 'glm4_7', 'glm4_moe', 'glm4v', 'glm5_1', 'glm5_2', 'glm_ocr', 'glmz1', 'gpt_oss', 'gpteacher', 'granite3', 'granite3_vision', 'granite4', 'hunyuan', 'hunyuan_moe', 'hunyuan_small', 'hy3', 'index', 'intern2', 'intern_s1', 'intern_vl', 'internlm2', 'internvl2', 'internvl2_5', 'internvl3_5', 'internvl_hf', 'keye_vl', 'kimi_k2', 'kimi_vl', 'lfm2', 'lfm2_vl', 'ling', 'ling2', 'llama', 'llama2', 'llama2_zh', 'llama3', 'llama3_2', 'llama3_2_vision', 'llama4', 'llava', 'llava_next', 'llava_next_llama3', 'llava_next_mistral', 'llava_next_qwen', 'llava_next_video', 'llava_next_video_mistral', 'llava_next_video_yi', 'llava_next_yi', 'markers', 'mimo', 'mimo_rl', 'mimo_v2', 'mimo_vl', 'minicpm', 'minicpm5', 'minicpm5_2b', 'minicpm_o', 'minicpm_v', 'minicpm_v_4_6', 'minicpmv2_6', 'minicpmv4', 'minicpmv4_5', 'minicpmv4_6', 'minimax1', 'minimax2', 'minimax_m2', 'minimax_m2_1', 'minimax_m2_5', 'minimax_m2_7', 'minimind', 'ministral', 'ministral3', 'mistral', 'mistral_2501', 'mistral_2503', 'mistral_nemo', 'mistral_small', 'mllama', 'moonlight', 'nemotron_h', 'olmo', 'olmoe', 'openchat', 'openchat-3.6', 'opencoder', 'paligemma', 'paligemma_chat', 'phi', 'phi3', 'phi4', 'phi4_mini', 'phi_3', 'phi_35', 'phi_small', 'pixtral', 'pretrain', 'qvq', 'qwen', 'qwen2_5', 'qwen2_5_math', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_audio', 'qwen2_omni', 'qwen2_vl', 'qwen3', 'qwen3_5', 'qwen3_5_nothink', 'qwen3_6', 'qwen3_8', 'qwen3_coder', 'qwen3_nothink', 'qwen3_nothinking', 'qwen3_omni', 'qwen3_omni_nothink', 'qwen3_thinking', 'qwen3_vl', 'qwen3_vl_nothink', 'qwen_25', 'qwq', 'qwq_preview', 'sailor', 'seed_coder', 'seed_oss', 'smollm', 'smollm2', 'solar', 'starchat', 'telechat2', 'user_defined', 'vicuna', 'video_llava', 'xuanyuan', 'yi', 'yi_coder', 'yi_vl', 'youtu', 'youtu_vl', 'zephyr'); Paths = 'file'; Help = 'The prompt format: auto, chatml, alpaca, markers and others, or a file' }
            @{ Flags = @('--system'); Value = $true; Words = @(); Paths = ''; Help = 'The system prompt, for requests that bring none' }
            @{ Flags = @('--strip-system'); Value = $false; Words = @(); Paths = ''; Help = 'Leave system messages out of the prompt' }
            @{ Flags = @('--think', '--no-think'); Value = $false; Words = @(); Paths = ''; Help = 'Think before answering, unless a request says' }
            @{ Flags = @('--max-seq'); Value = $true; Words = @(); Paths = ''; Help = 'The context, in tokens: prompt and answer together' }
            @{ Flags = @('--max-pixels'); Value = $true; Words = @(); Paths = ''; Help = 'The most pixels of an image that the model sees' }
            @{ Flags = @('--max-batch'); Value = $true; Words = @(); Paths = ''; Help = 'How many requests run at once' }
            @{ Flags = @('--threads'); Value = $true; Words = @(); Paths = ''; Help = 'CPU threads' }
            @{ Flags = @('--draft', '--no-draft'); Value = $false; Words = @(); Paths = ''; Help = 'Check several guessed tokens in a step' }
            @{ Flags = @('--rope-scaling'); Value = $true; Words = @('yarn', 'linear', 'dynamic', 'none'); Paths = ''; Help = 'Stretch the context' }
            @{ Flags = @('--trust-remote-code'); Value = $false; Words = @(); Paths = ''; Help = 'Run Python code that comes with the model' }
            @{ Flags = @('--max-tokens'); Value = $true; Words = @(); Paths = ''; Help = 'The longest answer, in tokens' }
            @{ Flags = @('--temperature'); Value = $true; Words = @(); Paths = ''; Help = '0 is greedy; higher is more varied' }
            @{ Flags = @('--top-p'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from the likeliest tokens that add up to this probability' }
            @{ Flags = @('--top-k'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from this many of the likeliest tokens; 0 turns it off' }
            @{ Flags = @('--min-p'); Value = $true; Words = @(); Paths = ''; Help = 'Drop tokens less likely than this share of the likeliest' }
            @{ Flags = @('--repetition-penalty'); Value = $true; Words = @(); Paths = ''; Help = 'Above 1, makes tokens that have appeared less likely' }
            @{ Flags = @('--seed'); Value = $true; Words = @(); Paths = ''; Help = 'Makes sampling repeatable' }
            @{ Flags = @('--stop'); Value = $true; Words = @(); Paths = ''; Help = 'End the answer at this text' }
            @{ Flags = @('--ssh'); Value = $true; Words = @(); Paths = ''; Help = 'Run on this host, through ssh' }
            @{ Flags = @('--ssh-command'); Value = $true; Words = @(); Paths = ''; Help = 'How that host''s shell starts llmctl, as in .venv/bin/llmctl' }
            @{ Flags = @('--ssh-config'); Value = $true; Words = @(); Paths = 'file'; Help = 'A config for ssh, in place of ~/.ssh/config' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'serve' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = ''; Help = '' }
            @{ Flags = @('--host'); Value = $true; Words = @(); Paths = ''; Help = 'The address to listen on: 127.0.0.1' }
            @{ Flags = @('--port'); Value = $true; Words = @(); Paths = ''; Help = 'The port: 8000' }
            @{ Flags = @('--api-key'); Value = $true; Words = @(); Paths = ''; Help = 'Require this key on every route but /health and the page' }
            @{ Flags = @('--no-auth'); Value = $false; Words = @(); Paths = ''; Help = 'Listen beyond this machine without a key' }
            @{ Flags = @('--allow-host'); Value = $true; Words = @(); Paths = ''; Help = 'A name that clients use for this server, or ''*''' }
            @{ Flags = @('--cors-origin'); Value = $true; Words = @(); Paths = ''; Help = 'A web origin that may call the server, or ''*''' }
            @{ Flags = @('--adapter-dir'); Value = $true; Words = @(); Paths = 'folder'; Help = 'Let clients load and unload adapters from this folder' }
            @{ Flags = @('--stream', '--no-stream'); Value = $false; Words = @(); Paths = ''; Help = 'Stream chat completions that leave `stream` out' }
            @{ Flags = @('--lang'); Value = $true; Words = @('en', 'zh'); Paths = ''; Help = 'The language of errors sent to clients' }
            @{ Flags = @('--max-queue'); Value = $true; Words = @(); Paths = ''; Help = 'How many answers may wait to be written: 256' }
            @{ Flags = @('--adapter', '-a'); Value = $true; Words = @(); Paths = 'adapter'; Help = 'An adapter''s folder or Hub id' }
            @{ Flags = @('--model', '-m', '--model-path'); Value = $true; Words = @(); Paths = 'file'; Help = 'The adapter''s base, or a full model' }
            @{ Flags = @('--tokenizer'); Value = $true; Words = @(); Paths = 'file'; Help = 'A tokenizer in place of the adapter''s or the base''s' }
            @{ Flags = @('--trained-with'); Value = $true; Words = @(); Paths = 'file'; Help = 'The script, notebook or config that trained it, or its rows' }
            @{ Flags = @('--strength'); Value = $true; Words = @(); Paths = ''; Help = 'Scale each adapter''s update: 1 is as trained, and 0 is the base' }
            @{ Flags = @('--quant'); Value = $true; Words = @('auto', 'nf4', 'fp4', 'int8', 'none'); Paths = ''; Help = 'How the base''s weights are quantised' }
            @{ Flags = @('--expert-quant'); Value = $true; Words = @('auto', 'nf4', 'none'); Paths = ''; Help = 'How a mixture''s experts are quantised' }
            @{ Flags = @('--dtype'); Value = $true; Words = @('auto', 'bf16', 'fp16', 'fp32'); Paths = ''; Help = 'The precision to compute in' }
            @{ Flags = @('--device'); Value = $true; Words = @('auto', 'cpu', 'cuda', 'mps'); Paths = ''; Help = 'Where the model runs' }
            @{ Flags = @('--runner'); Value = $true; Words = @('auto', 'fast', 'transformers'); Paths = ''; Help = 'auto takes the fast runner if it supports the model' }
            @{ Flags = @('--template'); Value = $true; Words = @('auto', 'aeva', 'alpaca', 'alpaca_chat', 'alpaca_chat.load_camel_ai', 'alpaca_chat.load_concise', 'alpaca_chat.load_no_prompt', 'alpaca_chat.load_qa', 'alpaca_instruct', 'alpaca_instruct.load_no_prompt', 'bailing', 'bailing_v2', 'breeze', 'chatglm4', 'chatml', 'chatml_de', 'cohere', 'completion', 'cpm4', 'dbrx', 'deepseek', 'deepseek3', 'deepseek_coder', 'deepseek_r1', 'deepseek_v2_5', 'deepseek_v3', 'deepseek_v3_1', 'deepseekcoder', 'deepseekr1', 'default', 'dots_ocr', 'dummy', 'empty', 'ernie', 'ernie_nothink', 'ernie_vl', 'exaone', 'falcon', 'falcon_h1', 'fewshot', 'gemma', 'gemma2', 'gemma3', 'gemma3_text', 'gemma3_vision', 'gemma3n', 'gemma4', 'gemma4_nothinking', 'gemma4n', 'glm4', 'glm4_5', 'glm4_5v', 'glm4_7', 'glm4_moe', 'glm4v', 'glm5_1', 'glm5_2', 'glm_ocr', 'glmz1', 'gpt_oss', 'gpteacher', 'granite3', 'granite3_vision', 'granite4', 'hunyuan', 'hunyuan_moe', 'hunyuan_small', 'hy3', 'index', 'intern2', 'intern_s1', 'intern_vl', 'internlm2', 'internvl2', 'internvl2_5', 'internvl3_5', 'internvl_hf', 'keye_vl', 'kimi_k2', 'kimi_vl', 'lfm2', 'lfm2_vl', 'ling', 'ling2', 'llama', 'llama2', 'llama2_zh', 'llama3', 'llama3_2', 'llama3_2_vision', 'llama4', 'llava', 'llava_next', 'llava_next_llama3', 'llava_next_mistral', 'llava_next_qwen', 'llava_next_video', 'llava_next_video_mistral', 'llava_next_video_yi', 'llava_next_yi', 'markers', 'mimo', 'mimo_rl', 'mimo_v2', 'mimo_vl', 'minicpm', 'minicpm5', 'minicpm5_2b', 'minicpm_o', 'minicpm_v', 'minicpm_v_4_6', 'minicpmv2_6', 'minicpmv4', 'minicpmv4_5', 'minicpmv4_6', 'minimax1', 'minimax2', 'minimax_m2', 'minimax_m2_1', 'minimax_m2_5', 'minimax_m2_7', 'minimind', 'ministral', 'ministral3', 'mistral', 'mistral_2501', 'mistral_2503', 'mistral_nemo', 'mistral_small', 'mllama', 'moonlight', 'nemotron_h', 'olmo', 'olmoe', 'openchat', 'openchat-3.6', 'opencoder', 'paligemma', 'paligemma_chat', 'phi', 'phi3', 'phi4', 'phi4_mini', 'phi_3', 'phi_35', 'phi_small', 'pixtral', 'pretrain', 'qvq', 'qwen', 'qwen2_5', 'qwen2_5_math', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_audio', 'qwen2_omni', 'qwen2_vl', 'qwen3', 'qwen3_5', 'qwen3_5_nothink', 'qwen3_6', 'qwen3_8', 'qwen3_coder', 'qwen3_nothink', 'qwen3_nothinking', 'qwen3_omni', 'qwen3_omni_nothink', 'qwen3_thinking', 'qwen3_vl', 'qwen3_vl_nothink', 'qwen_25', 'qwq', 'qwq_preview', 'sailor', 'seed_coder', 'seed_oss', 'smollm', 'smollm2', 'solar', 'starchat', 'telechat2', 'user_defined', 'vicuna', 'video_llava', 'xuanyuan', 'yi', 'yi_coder', 'yi_vl', 'youtu', 'youtu_vl', 'zephyr'); Paths = 'file'; Help = 'The prompt format: auto, chatml, alpaca, markers and others, or a file' }
            @{ Flags = @('--system'); Value = $true; Words = @(); Paths = ''; Help = 'The system prompt, for requests that bring none' }
            @{ Flags = @('--strip-system'); Value = $false; Words = @(); Paths = ''; Help = 'Leave system messages out of the prompt' }
            @{ Flags = @('--think', '--no-think'); Value = $false; Words = @(); Paths = ''; Help = 'Think before answering, unless a request says' }
            @{ Flags = @('--max-seq'); Value = $true; Words = @(); Paths = ''; Help = 'The context, in tokens: prompt and answer together' }
            @{ Flags = @('--max-pixels'); Value = $true; Words = @(); Paths = ''; Help = 'The most pixels of an image that the model sees' }
            @{ Flags = @('--max-batch'); Value = $true; Words = @(); Paths = ''; Help = 'How many requests run at once' }
            @{ Flags = @('--threads'); Value = $true; Words = @(); Paths = ''; Help = 'CPU threads' }
            @{ Flags = @('--draft', '--no-draft'); Value = $false; Words = @(); Paths = ''; Help = 'Check several guessed tokens in a step' }
            @{ Flags = @('--rope-scaling'); Value = $true; Words = @('yarn', 'linear', 'dynamic', 'none'); Paths = ''; Help = 'Stretch the context' }
            @{ Flags = @('--trust-remote-code'); Value = $false; Words = @(); Paths = ''; Help = 'Run Python code that comes with the model' }
            @{ Flags = @('--max-tokens'); Value = $true; Words = @(); Paths = ''; Help = 'The longest answer, in tokens' }
            @{ Flags = @('--temperature'); Value = $true; Words = @(); Paths = ''; Help = '0 is greedy; higher is more varied' }
            @{ Flags = @('--top-p'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from the likeliest tokens that add up to this probability' }
            @{ Flags = @('--top-k'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from this many of the likeliest tokens; 0 turns it off' }
            @{ Flags = @('--min-p'); Value = $true; Words = @(); Paths = ''; Help = 'Drop tokens less likely than this share of the likeliest' }
            @{ Flags = @('--repetition-penalty'); Value = $true; Words = @(); Paths = ''; Help = 'Above 1, makes tokens that have appeared less likely' }
            @{ Flags = @('--seed'); Value = $true; Words = @(); Paths = ''; Help = 'Makes sampling repeatable' }
            @{ Flags = @('--stop'); Value = $true; Words = @(); Paths = ''; Help = 'End the answer at this text' }
            @{ Flags = @('--ray'); Value = $true; Words = @('local'); Paths = ''; Help = 'Run on this Ray cluster; local starts one on this machine' }
            @{ Flags = @('--replicas'); Value = $true; Words = @(); Paths = ''; Help = 'How many engines run on it' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'adapters' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = 'folder'; Help = 'Where to look' }
            @{ Flags = @('--all'); Value = $false; Words = @(); Paths = ''; Help = 'Add unfinished and broken ones' }
            @{ Flags = @('--json'); Value = $false; Words = @(); Paths = ''; Help = 'Print a JSON array' }
            @{ Flags = @('--ssh'); Value = $true; Words = @(); Paths = ''; Help = 'Run on this host, through ssh' }
            @{ Flags = @('--ssh-command'); Value = $true; Words = @(); Paths = ''; Help = 'How that host''s shell starts llmctl, as in .venv/bin/llmctl' }
            @{ Flags = @('--ssh-config'); Value = $true; Words = @(); Paths = 'file'; Help = 'A config for ssh, in place of ~/.ssh/config' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'compare' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = ''; Help = '' }
            @{ Flags = @('--input', '-i'); Value = $true; Words = @(); Paths = 'file'; Help = 'Rows with reference answers, as generate reads them' }
            @{ Flags = @('--checkpoints'); Value = $true; Words = @(); Paths = 'folder'; Help = 'Compare every checkpoint of this training run' }
            @{ Flags = @('--against'); Value = $true; Words = @(); Paths = ''; Help = 'Check a deployed copy: a server''s address, a GGUF file or saved answers' }
            @{ Flags = @('--strengths'); Value = $true; Words = @(); Paths = ''; Help = 'Compare each adapter at these strengths, as in 0.5,0.75,1' }
            @{ Flags = @('--general'); Value = $true; Words = @(); Paths = 'file'; Help = 'Rows outside the task, to check for forgetting on' }
            @{ Flags = @('--watch'); Value = $false; Words = @(); Paths = ''; Help = 'Score each checkpoint as it is saved, on the CPU, until the run ends' }
            @{ Flags = @('--limit'); Value = $true; Words = @(); Paths = ''; Help = 'Use only the first N rows' }
            @{ Flags = @('--task'); Value = $true; Words = @('auto', 'label', 'json', 'number', 'text'); Paths = ''; Help = 'How answers are marked' }
            @{ Flags = @('--scorer'); Value = $true; Words = @(); Paths = 'file'; Help = 'Judge by a Python file''s score(answer, reference, row)' }
            @{ Flags = @('--rank-by'); Value = $true; Words = @(); Paths = ''; Help = 'Order and judge by this metric, such as macro_f1' }
            @{ Flags = @('--target-accuracy'); Value = $true; Words = @(); Paths = ''; Help = 'Find the confidence above which answers are this accurate, as 0.95' }
            @{ Flags = @('--loss-only'); Value = $false; Words = @(); Paths = ''; Help = 'Generate nothing, which is far quicker' }
            @{ Flags = @('--prompt-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the prompt, or several: "{context}\n{question}"' }
            @{ Flags = @('--reference-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the right answer' }
            @{ Flags = @('--encoding'); Value = $true; Words = @(); Paths = ''; Help = 'The input''s encoding, such as gbk or cp1251, where it cannot be told' }
            @{ Flags = @('--raw'); Value = $false; Words = @(); Paths = ''; Help = 'Send the prompt as it is, with no template' }
            @{ Flags = @('--schema'); Value = $true; Words = @(); Paths = 'file'; Help = 'A JSON schema that every answer must fit' }
            @{ Flags = @('--choices'); Value = $true; Words = @(); Paths = ''; Help = 'Hold each answer to one of these, and give their probabilities' }
            @{ Flags = @('--report'); Value = $true; Words = @(); Paths = 'file'; Help = 'Write an HTML page with charts and the answers' }
            @{ Flags = @('--rows'); Value = $true; Words = @(); Paths = 'file'; Help = 'Write every answer and its scores, as JSONL or .csv' }
            @{ Flags = @('--json'); Value = $false; Words = @(); Paths = ''; Help = 'Print the table as JSON' }
            @{ Flags = @('--adapter', '-a'); Value = $true; Words = @(); Paths = 'adapter'; Help = 'An adapter''s folder or Hub id' }
            @{ Flags = @('--model', '-m', '--model-path'); Value = $true; Words = @(); Paths = 'file'; Help = 'The adapter''s base, or a full model' }
            @{ Flags = @('--tokenizer'); Value = $true; Words = @(); Paths = 'file'; Help = 'A tokenizer in place of the adapter''s or the base''s' }
            @{ Flags = @('--trained-with'); Value = $true; Words = @(); Paths = 'file'; Help = 'The script, notebook or config that trained it, or its rows' }
            @{ Flags = @('--strength'); Value = $true; Words = @(); Paths = ''; Help = 'Scale each adapter''s update: 1 is as trained, and 0 is the base' }
            @{ Flags = @('--quant'); Value = $true; Words = @('auto', 'nf4', 'fp4', 'int8', 'none'); Paths = ''; Help = 'How the base''s weights are quantised' }
            @{ Flags = @('--expert-quant'); Value = $true; Words = @('auto', 'nf4', 'none'); Paths = ''; Help = 'How a mixture''s experts are quantised' }
            @{ Flags = @('--dtype'); Value = $true; Words = @('auto', 'bf16', 'fp16', 'fp32'); Paths = ''; Help = 'The precision to compute in' }
            @{ Flags = @('--device'); Value = $true; Words = @('auto', 'cpu', 'cuda', 'mps'); Paths = ''; Help = 'Where the model runs' }
            @{ Flags = @('--runner'); Value = $true; Words = @('auto', 'fast', 'transformers'); Paths = ''; Help = 'auto takes the fast runner if it supports the model' }
            @{ Flags = @('--template'); Value = $true; Words = @('auto', 'aeva', 'alpaca', 'alpaca_chat', 'alpaca_chat.load_camel_ai', 'alpaca_chat.load_concise', 'alpaca_chat.load_no_prompt', 'alpaca_chat.load_qa', 'alpaca_instruct', 'alpaca_instruct.load_no_prompt', 'bailing', 'bailing_v2', 'breeze', 'chatglm4', 'chatml', 'chatml_de', 'cohere', 'completion', 'cpm4', 'dbrx', 'deepseek', 'deepseek3', 'deepseek_coder', 'deepseek_r1', 'deepseek_v2_5', 'deepseek_v3', 'deepseek_v3_1', 'deepseekcoder', 'deepseekr1', 'default', 'dots_ocr', 'dummy', 'empty', 'ernie', 'ernie_nothink', 'ernie_vl', 'exaone', 'falcon', 'falcon_h1', 'fewshot', 'gemma', 'gemma2', 'gemma3', 'gemma3_text', 'gemma3_vision', 'gemma3n', 'gemma4', 'gemma4_nothinking', 'gemma4n', 'glm4', 'glm4_5', 'glm4_5v', 'glm4_7', 'glm4_moe', 'glm4v', 'glm5_1', 'glm5_2', 'glm_ocr', 'glmz1', 'gpt_oss', 'gpteacher', 'granite3', 'granite3_vision', 'granite4', 'hunyuan', 'hunyuan_moe', 'hunyuan_small', 'hy3', 'index', 'intern2', 'intern_s1', 'intern_vl', 'internlm2', 'internvl2', 'internvl2_5', 'internvl3_5', 'internvl_hf', 'keye_vl', 'kimi_k2', 'kimi_vl', 'lfm2', 'lfm2_vl', 'ling', 'ling2', 'llama', 'llama2', 'llama2_zh', 'llama3', 'llama3_2', 'llama3_2_vision', 'llama4', 'llava', 'llava_next', 'llava_next_llama3', 'llava_next_mistral', 'llava_next_qwen', 'llava_next_video', 'llava_next_video_mistral', 'llava_next_video_yi', 'llava_next_yi', 'markers', 'mimo', 'mimo_rl', 'mimo_v2', 'mimo_vl', 'minicpm', 'minicpm5', 'minicpm5_2b', 'minicpm_o', 'minicpm_v', 'minicpm_v_4_6', 'minicpmv2_6', 'minicpmv4', 'minicpmv4_5', 'minicpmv4_6', 'minimax1', 'minimax2', 'minimax_m2', 'minimax_m2_1', 'minimax_m2_5', 'minimax_m2_7', 'minimind', 'ministral', 'ministral3', 'mistral', 'mistral_2501', 'mistral_2503', 'mistral_nemo', 'mistral_small', 'mllama', 'moonlight', 'nemotron_h', 'olmo', 'olmoe', 'openchat', 'openchat-3.6', 'opencoder', 'paligemma', 'paligemma_chat', 'phi', 'phi3', 'phi4', 'phi4_mini', 'phi_3', 'phi_35', 'phi_small', 'pixtral', 'pretrain', 'qvq', 'qwen', 'qwen2_5', 'qwen2_5_math', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_audio', 'qwen2_omni', 'qwen2_vl', 'qwen3', 'qwen3_5', 'qwen3_5_nothink', 'qwen3_6', 'qwen3_8', 'qwen3_coder', 'qwen3_nothink', 'qwen3_nothinking', 'qwen3_omni', 'qwen3_omni_nothink', 'qwen3_thinking', 'qwen3_vl', 'qwen3_vl_nothink', 'qwen_25', 'qwq', 'qwq_preview', 'sailor', 'seed_coder', 'seed_oss', 'smollm', 'smollm2', 'solar', 'starchat', 'telechat2', 'user_defined', 'vicuna', 'video_llava', 'xuanyuan', 'yi', 'yi_coder', 'yi_vl', 'youtu', 'youtu_vl', 'zephyr'); Paths = 'file'; Help = 'The prompt format: auto, chatml, alpaca, markers and others, or a file' }
            @{ Flags = @('--system'); Value = $true; Words = @(); Paths = ''; Help = 'The system prompt, for requests that bring none' }
            @{ Flags = @('--strip-system'); Value = $false; Words = @(); Paths = ''; Help = 'Leave system messages out of the prompt' }
            @{ Flags = @('--think', '--no-think'); Value = $false; Words = @(); Paths = ''; Help = 'Think before answering, unless a request says' }
            @{ Flags = @('--max-seq'); Value = $true; Words = @(); Paths = ''; Help = 'The context, in tokens: prompt and answer together' }
            @{ Flags = @('--max-pixels'); Value = $true; Words = @(); Paths = ''; Help = 'The most pixels of an image that the model sees' }
            @{ Flags = @('--max-batch'); Value = $true; Words = @(); Paths = ''; Help = 'How many requests run at once' }
            @{ Flags = @('--threads'); Value = $true; Words = @(); Paths = ''; Help = 'CPU threads' }
            @{ Flags = @('--draft', '--no-draft'); Value = $false; Words = @(); Paths = ''; Help = 'Check several guessed tokens in a step' }
            @{ Flags = @('--rope-scaling'); Value = $true; Words = @('yarn', 'linear', 'dynamic', 'none'); Paths = ''; Help = 'Stretch the context' }
            @{ Flags = @('--trust-remote-code'); Value = $false; Words = @(); Paths = ''; Help = 'Run Python code that comes with the model' }
            @{ Flags = @('--max-tokens'); Value = $true; Words = @(); Paths = ''; Help = 'The longest answer, in tokens' }
            @{ Flags = @('--temperature'); Value = $true; Words = @(); Paths = ''; Help = '0 is greedy; higher is more varied' }
            @{ Flags = @('--top-p'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from the likeliest tokens that add up to this probability' }
            @{ Flags = @('--top-k'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from this many of the likeliest tokens; 0 turns it off' }
            @{ Flags = @('--min-p'); Value = $true; Words = @(); Paths = ''; Help = 'Drop tokens less likely than this share of the likeliest' }
            @{ Flags = @('--repetition-penalty'); Value = $true; Words = @(); Paths = ''; Help = 'Above 1, makes tokens that have appeared less likely' }
            @{ Flags = @('--seed'); Value = $true; Words = @(); Paths = ''; Help = 'Makes sampling repeatable' }
            @{ Flags = @('--stop'); Value = $true; Words = @(); Paths = ''; Help = 'End the answer at this text' }
            @{ Flags = @('--url'); Value = $true; Words = @(); Paths = ''; Help = 'Use a running OpenAI-compatible server' }
            @{ Flags = @('--api-key'); Value = $true; Words = @(); Paths = ''; Help = 'That server''s key' }
            @{ Flags = @('--ssh'); Value = $true; Words = @(); Paths = ''; Help = 'Run on this host, through ssh' }
            @{ Flags = @('--ssh-command'); Value = $true; Words = @(); Paths = ''; Help = 'How that host''s shell starts llmctl, as in .venv/bin/llmctl' }
            @{ Flags = @('--ssh-config'); Value = $true; Words = @(); Paths = 'file'; Help = 'A config for ssh, in place of ~/.ssh/config' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'merge' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = ''; Help = '' }
            @{ Flags = @('--output', '-o'); Value = $true; Words = @(); Paths = 'folder'; Help = 'The folder to make' }
            @{ Flags = @('--check'); Value = $true; Words = @(); Paths = 'file'; Help = 'Rows to check the result on' }
            @{ Flags = @('--prompt-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the prompt, or several: "{context}\n{question}"' }
            @{ Flags = @('--reference-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the right answer' }
            @{ Flags = @('--encoding'); Value = $true; Words = @(); Paths = ''; Help = 'The input''s encoding, such as gbk or cp1251, where it cannot be told' }
            @{ Flags = @('--no-check'); Value = $false; Words = @(); Paths = ''; Help = 'Only write the files' }
            @{ Flags = @('--adapter', '-a'); Value = $true; Words = @(); Paths = 'adapter'; Help = 'An adapter''s folder or Hub id' }
            @{ Flags = @('--model', '-m', '--model-path'); Value = $true; Words = @(); Paths = 'file'; Help = 'The adapter''s base, or a full model' }
            @{ Flags = @('--tokenizer'); Value = $true; Words = @(); Paths = 'file'; Help = 'A tokenizer in place of the adapter''s or the base''s' }
            @{ Flags = @('--trained-with'); Value = $true; Words = @(); Paths = 'file'; Help = 'The script, notebook or config that trained it, or its rows' }
            @{ Flags = @('--strength'); Value = $true; Words = @(); Paths = ''; Help = 'Scale each adapter''s update: 1 is as trained, and 0 is the base' }
            @{ Flags = @('--quant'); Value = $true; Words = @('auto', 'nf4', 'fp4', 'int8', 'none'); Paths = ''; Help = 'How the base''s weights are quantised' }
            @{ Flags = @('--expert-quant'); Value = $true; Words = @('auto', 'nf4', 'none'); Paths = ''; Help = 'How a mixture''s experts are quantised' }
            @{ Flags = @('--dtype'); Value = $true; Words = @('auto', 'bf16', 'fp16', 'fp32'); Paths = ''; Help = 'The precision to compute in' }
            @{ Flags = @('--device'); Value = $true; Words = @('auto', 'cpu', 'cuda', 'mps'); Paths = ''; Help = 'Where the model runs' }
            @{ Flags = @('--runner'); Value = $true; Words = @('auto', 'fast', 'transformers'); Paths = ''; Help = 'auto takes the fast runner if it supports the model' }
            @{ Flags = @('--template'); Value = $true; Words = @('auto', 'aeva', 'alpaca', 'alpaca_chat', 'alpaca_chat.load_camel_ai', 'alpaca_chat.load_concise', 'alpaca_chat.load_no_prompt', 'alpaca_chat.load_qa', 'alpaca_instruct', 'alpaca_instruct.load_no_prompt', 'bailing', 'bailing_v2', 'breeze', 'chatglm4', 'chatml', 'chatml_de', 'cohere', 'completion', 'cpm4', 'dbrx', 'deepseek', 'deepseek3', 'deepseek_coder', 'deepseek_r1', 'deepseek_v2_5', 'deepseek_v3', 'deepseek_v3_1', 'deepseekcoder', 'deepseekr1', 'default', 'dots_ocr', 'dummy', 'empty', 'ernie', 'ernie_nothink', 'ernie_vl', 'exaone', 'falcon', 'falcon_h1', 'fewshot', 'gemma', 'gemma2', 'gemma3', 'gemma3_text', 'gemma3_vision', 'gemma3n', 'gemma4', 'gemma4_nothinking', 'gemma4n', 'glm4', 'glm4_5', 'glm4_5v', 'glm4_7', 'glm4_moe', 'glm4v', 'glm5_1', 'glm5_2', 'glm_ocr', 'glmz1', 'gpt_oss', 'gpteacher', 'granite3', 'granite3_vision', 'granite4', 'hunyuan', 'hunyuan_moe', 'hunyuan_small', 'hy3', 'index', 'intern2', 'intern_s1', 'intern_vl', 'internlm2', 'internvl2', 'internvl2_5', 'internvl3_5', 'internvl_hf', 'keye_vl', 'kimi_k2', 'kimi_vl', 'lfm2', 'lfm2_vl', 'ling', 'ling2', 'llama', 'llama2', 'llama2_zh', 'llama3', 'llama3_2', 'llama3_2_vision', 'llama4', 'llava', 'llava_next', 'llava_next_llama3', 'llava_next_mistral', 'llava_next_qwen', 'llava_next_video', 'llava_next_video_mistral', 'llava_next_video_yi', 'llava_next_yi', 'markers', 'mimo', 'mimo_rl', 'mimo_v2', 'mimo_vl', 'minicpm', 'minicpm5', 'minicpm5_2b', 'minicpm_o', 'minicpm_v', 'minicpm_v_4_6', 'minicpmv2_6', 'minicpmv4', 'minicpmv4_5', 'minicpmv4_6', 'minimax1', 'minimax2', 'minimax_m2', 'minimax_m2_1', 'minimax_m2_5', 'minimax_m2_7', 'minimind', 'ministral', 'ministral3', 'mistral', 'mistral_2501', 'mistral_2503', 'mistral_nemo', 'mistral_small', 'mllama', 'moonlight', 'nemotron_h', 'olmo', 'olmoe', 'openchat', 'openchat-3.6', 'opencoder', 'paligemma', 'paligemma_chat', 'phi', 'phi3', 'phi4', 'phi4_mini', 'phi_3', 'phi_35', 'phi_small', 'pixtral', 'pretrain', 'qvq', 'qwen', 'qwen2_5', 'qwen2_5_math', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_audio', 'qwen2_omni', 'qwen2_vl', 'qwen3', 'qwen3_5', 'qwen3_5_nothink', 'qwen3_6', 'qwen3_8', 'qwen3_coder', 'qwen3_nothink', 'qwen3_nothinking', 'qwen3_omni', 'qwen3_omni_nothink', 'qwen3_thinking', 'qwen3_vl', 'qwen3_vl_nothink', 'qwen_25', 'qwq', 'qwq_preview', 'sailor', 'seed_coder', 'seed_oss', 'smollm', 'smollm2', 'solar', 'starchat', 'telechat2', 'user_defined', 'vicuna', 'video_llava', 'xuanyuan', 'yi', 'yi_coder', 'yi_vl', 'youtu', 'youtu_vl', 'zephyr'); Paths = 'file'; Help = 'The prompt format: auto, chatml, alpaca, markers and others, or a file' }
            @{ Flags = @('--system'); Value = $true; Words = @(); Paths = ''; Help = 'The system prompt, for requests that bring none' }
            @{ Flags = @('--strip-system'); Value = $false; Words = @(); Paths = ''; Help = 'Leave system messages out of the prompt' }
            @{ Flags = @('--think', '--no-think'); Value = $false; Words = @(); Paths = ''; Help = 'Think before answering, unless a request says' }
            @{ Flags = @('--max-seq'); Value = $true; Words = @(); Paths = ''; Help = 'The context, in tokens: prompt and answer together' }
            @{ Flags = @('--max-pixels'); Value = $true; Words = @(); Paths = ''; Help = 'The most pixels of an image that the model sees' }
            @{ Flags = @('--max-batch'); Value = $true; Words = @(); Paths = ''; Help = 'How many requests run at once' }
            @{ Flags = @('--threads'); Value = $true; Words = @(); Paths = ''; Help = 'CPU threads' }
            @{ Flags = @('--draft', '--no-draft'); Value = $false; Words = @(); Paths = ''; Help = 'Check several guessed tokens in a step' }
            @{ Flags = @('--rope-scaling'); Value = $true; Words = @('yarn', 'linear', 'dynamic', 'none'); Paths = ''; Help = 'Stretch the context' }
            @{ Flags = @('--trust-remote-code'); Value = $false; Words = @(); Paths = ''; Help = 'Run Python code that comes with the model' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'export' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = ''; Help = '' }
            @{ Flags = @('--output', '-o'); Value = $true; Words = @(); Paths = 'file'; Help = 'The file to write' }
            @{ Flags = @('--type'); Value = $true; Words = @(); Paths = ''; Help = 'Q8_0, F16, BF16, Q5_0, Q4_0, or with llama-quantize a K-quant such as Q4_K_M' }
            @{ Flags = @('--check'); Value = $true; Words = @(); Paths = 'file'; Help = 'Rows to check the result on' }
            @{ Flags = @('--prompt-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the prompt, or several: "{context}\n{question}"' }
            @{ Flags = @('--reference-field'); Value = $true; Words = @(); Paths = ''; Help = 'The key or column of the right answer' }
            @{ Flags = @('--encoding'); Value = $true; Words = @(); Paths = ''; Help = 'The input''s encoding, such as gbk or cp1251, where it cannot be told' }
            @{ Flags = @('--no-check'); Value = $false; Words = @(); Paths = ''; Help = 'Only write the files' }
            @{ Flags = @('--ollama'); Value = $true; Words = @(); Paths = ''; Help = 'Also add it to Ollama' }
            @{ Flags = @('--overwrite'); Value = $false; Words = @(); Paths = ''; Help = 'Replace the files, and Ollama''s model' }
            @{ Flags = @('--json'); Value = $false; Words = @(); Paths = ''; Help = 'Print one JSON object' }
            @{ Flags = @('--adapter', '-a'); Value = $true; Words = @(); Paths = 'adapter'; Help = 'An adapter''s folder or Hub id' }
            @{ Flags = @('--model', '-m', '--model-path'); Value = $true; Words = @(); Paths = 'file'; Help = 'The adapter''s base, or a full model' }
            @{ Flags = @('--tokenizer'); Value = $true; Words = @(); Paths = 'file'; Help = 'A tokenizer in place of the adapter''s or the base''s' }
            @{ Flags = @('--trained-with'); Value = $true; Words = @(); Paths = 'file'; Help = 'The script, notebook or config that trained it, or its rows' }
            @{ Flags = @('--strength'); Value = $true; Words = @(); Paths = ''; Help = 'Scale each adapter''s update: 1 is as trained, and 0 is the base' }
            @{ Flags = @('--quant'); Value = $true; Words = @('auto', 'nf4', 'fp4', 'int8', 'none'); Paths = ''; Help = 'How the base''s weights are quantised' }
            @{ Flags = @('--expert-quant'); Value = $true; Words = @('auto', 'nf4', 'none'); Paths = ''; Help = 'How a mixture''s experts are quantised' }
            @{ Flags = @('--dtype'); Value = $true; Words = @('auto', 'bf16', 'fp16', 'fp32'); Paths = ''; Help = 'The precision to compute in' }
            @{ Flags = @('--device'); Value = $true; Words = @('auto', 'cpu', 'cuda', 'mps'); Paths = ''; Help = 'Where the model runs' }
            @{ Flags = @('--runner'); Value = $true; Words = @('auto', 'fast', 'transformers'); Paths = ''; Help = 'auto takes the fast runner if it supports the model' }
            @{ Flags = @('--template'); Value = $true; Words = @('auto', 'aeva', 'alpaca', 'alpaca_chat', 'alpaca_chat.load_camel_ai', 'alpaca_chat.load_concise', 'alpaca_chat.load_no_prompt', 'alpaca_chat.load_qa', 'alpaca_instruct', 'alpaca_instruct.load_no_prompt', 'bailing', 'bailing_v2', 'breeze', 'chatglm4', 'chatml', 'chatml_de', 'cohere', 'completion', 'cpm4', 'dbrx', 'deepseek', 'deepseek3', 'deepseek_coder', 'deepseek_r1', 'deepseek_v2_5', 'deepseek_v3', 'deepseek_v3_1', 'deepseekcoder', 'deepseekr1', 'default', 'dots_ocr', 'dummy', 'empty', 'ernie', 'ernie_nothink', 'ernie_vl', 'exaone', 'falcon', 'falcon_h1', 'fewshot', 'gemma', 'gemma2', 'gemma3', 'gemma3_text', 'gemma3_vision', 'gemma3n', 'gemma4', 'gemma4_nothinking', 'gemma4n', 'glm4', 'glm4_5', 'glm4_5v', 'glm4_7', 'glm4_moe', 'glm4v', 'glm5_1', 'glm5_2', 'glm_ocr', 'glmz1', 'gpt_oss', 'gpteacher', 'granite3', 'granite3_vision', 'granite4', 'hunyuan', 'hunyuan_moe', 'hunyuan_small', 'hy3', 'index', 'intern2', 'intern_s1', 'intern_vl', 'internlm2', 'internvl2', 'internvl2_5', 'internvl3_5', 'internvl_hf', 'keye_vl', 'kimi_k2', 'kimi_vl', 'lfm2', 'lfm2_vl', 'ling', 'ling2', 'llama', 'llama2', 'llama2_zh', 'llama3', 'llama3_2', 'llama3_2_vision', 'llama4', 'llava', 'llava_next', 'llava_next_llama3', 'llava_next_mistral', 'llava_next_qwen', 'llava_next_video', 'llava_next_video_mistral', 'llava_next_video_yi', 'llava_next_yi', 'markers', 'mimo', 'mimo_rl', 'mimo_v2', 'mimo_vl', 'minicpm', 'minicpm5', 'minicpm5_2b', 'minicpm_o', 'minicpm_v', 'minicpm_v_4_6', 'minicpmv2_6', 'minicpmv4', 'minicpmv4_5', 'minicpmv4_6', 'minimax1', 'minimax2', 'minimax_m2', 'minimax_m2_1', 'minimax_m2_5', 'minimax_m2_7', 'minimind', 'ministral', 'ministral3', 'mistral', 'mistral_2501', 'mistral_2503', 'mistral_nemo', 'mistral_small', 'mllama', 'moonlight', 'nemotron_h', 'olmo', 'olmoe', 'openchat', 'openchat-3.6', 'opencoder', 'paligemma', 'paligemma_chat', 'phi', 'phi3', 'phi4', 'phi4_mini', 'phi_3', 'phi_35', 'phi_small', 'pixtral', 'pretrain', 'qvq', 'qwen', 'qwen2_5', 'qwen2_5_math', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_audio', 'qwen2_omni', 'qwen2_vl', 'qwen3', 'qwen3_5', 'qwen3_5_nothink', 'qwen3_6', 'qwen3_8', 'qwen3_coder', 'qwen3_nothink', 'qwen3_nothinking', 'qwen3_omni', 'qwen3_omni_nothink', 'qwen3_thinking', 'qwen3_vl', 'qwen3_vl_nothink', 'qwen_25', 'qwq', 'qwq_preview', 'sailor', 'seed_coder', 'seed_oss', 'smollm', 'smollm2', 'solar', 'starchat', 'telechat2', 'user_defined', 'vicuna', 'video_llava', 'xuanyuan', 'yi', 'yi_coder', 'yi_vl', 'youtu', 'youtu_vl', 'zephyr'); Paths = 'file'; Help = 'The prompt format: auto, chatml, alpaca, markers and others, or a file' }
            @{ Flags = @('--system'); Value = $true; Words = @(); Paths = ''; Help = 'The system prompt, for requests that bring none' }
            @{ Flags = @('--strip-system'); Value = $false; Words = @(); Paths = ''; Help = 'Leave system messages out of the prompt' }
            @{ Flags = @('--think', '--no-think'); Value = $false; Words = @(); Paths = ''; Help = 'Think before answering, unless a request says' }
            @{ Flags = @('--max-seq'); Value = $true; Words = @(); Paths = ''; Help = 'The context, in tokens: prompt and answer together' }
            @{ Flags = @('--max-pixels'); Value = $true; Words = @(); Paths = ''; Help = 'The most pixels of an image that the model sees' }
            @{ Flags = @('--max-batch'); Value = $true; Words = @(); Paths = ''; Help = 'How many requests run at once' }
            @{ Flags = @('--threads'); Value = $true; Words = @(); Paths = ''; Help = 'CPU threads' }
            @{ Flags = @('--draft', '--no-draft'); Value = $false; Words = @(); Paths = ''; Help = 'Check several guessed tokens in a step' }
            @{ Flags = @('--rope-scaling'); Value = $true; Words = @('yarn', 'linear', 'dynamic', 'none'); Paths = ''; Help = 'Stretch the context' }
            @{ Flags = @('--trust-remote-code'); Value = $false; Words = @(); Paths = ''; Help = 'Run Python code that comes with the model' }
            @{ Flags = @('--max-tokens'); Value = $true; Words = @(); Paths = ''; Help = 'The longest answer, in tokens' }
            @{ Flags = @('--temperature'); Value = $true; Words = @(); Paths = ''; Help = '0 is greedy; higher is more varied' }
            @{ Flags = @('--top-p'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from the likeliest tokens that add up to this probability' }
            @{ Flags = @('--top-k'); Value = $true; Words = @(); Paths = ''; Help = 'Sample from this many of the likeliest tokens; 0 turns it off' }
            @{ Flags = @('--min-p'); Value = $true; Words = @(); Paths = ''; Help = 'Drop tokens less likely than this share of the likeliest' }
            @{ Flags = @('--repetition-penalty'); Value = $true; Words = @(); Paths = ''; Help = 'Above 1, makes tokens that have appeared less likely' }
            @{ Flags = @('--seed'); Value = $true; Words = @(); Paths = ''; Help = 'Makes sampling repeatable' }
            @{ Flags = @('--stop'); Value = $true; Words = @(); Paths = ''; Help = 'End the answer at this text' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'cache' = @(
            @{ Flags = @(); Value = $true; Words = @('list', 'clear'); Paths = ''; Help = '' }
            @{ Flags = @('--json'); Value = $false; Words = @(); Paths = ''; Help = 'Print JSON' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
        'doctor' = @(
            @{ Flags = @(); Value = $true; Words = @(); Paths = ''; Help = '' }
            @{ Flags = @('--json'); Value = $false; Words = @(); Paths = ''; Help = 'Print one JSON object' }
            @{ Flags = @('--debug'); Value = $false; Words = @(); Paths = ''; Help = 'Show the traceback of an error' }
            @{ Flags = @('--help', '-h'); Value = $false; Words = @(); Paths = ''; Help = 'Show the help' }
            @{ Flags = @('--help-all'); Value = $false; Words = @(); Paths = ''; Help = 'Explain every option' }
        )
    }
    $words = @($ast.CommandElements | Where-Object { $_.Extent.EndOffset -lt $cursor } | ForEach-Object { $_.Extent.Text })
    $command = "$($words | Select-Object -Skip 1 | Where-Object { $_ -notlike '-*' } | Select-Object -First 1)"
    if (-not $commands.ContainsKey($command)) { return }
    $typed, $before, $lead = $typed.Trim('"', "'"), $words[-1], ''
    if ($typed -match '^(--[a-z-]+)=(.*)') { $typed, $before, $lead = $Matches[2], $Matches[1], "$($Matches[1])=" }

    function Offer($text, $help) {
        if (-not $text.StartsWith($typed, [StringComparison]::Ordinal)) { return }
        $insert = $lead + $text
        if ($insert -match '[^\w./\\:=~-]') {
            $insert = "'" + [Management.Automation.Language.CodeGeneration]::EscapeSingleQuotedStringContent($insert) + "'"
        }
        [Management.Automation.CompletionResult]::new($insert, $text, 'ParameterValue', $(if ($help) { $help } else { $text }))
    }

    $parameter = $commands[$command] | Where-Object { $_.Value -and $_.Flags -ccontains $before } | Select-Object -First 1
    if (-not $parameter) {
        $parameter = $commands[$command][0]
        if ($typed -like '-*' -or -not ($parameter.Words -or $parameter.Paths)) {
            foreach ($option in $commands[$command]) { foreach ($flag in $option.Flags) { Offer $flag $option.Help } }
            return
        }
    }
    # When nothing is offered, PowerShell completes file names.
    foreach ($word in $parameter.Words) { Offer $word }
    if ($parameter.Paths -eq 'adapter') {
        $encoding = [Console]::OutputEncoding
        try {
            [Console]::OutputEncoding = [Text.Encoding]::UTF8
            $found = & $words[0] "--complete-adapter=$typed" 2>$null
        } finally { [Console]::OutputEncoding = $encoding }
        foreach ($path in $found) { Offer $path }
    }
}
