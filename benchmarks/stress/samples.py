"""Good inputs that use as much of each format as they can, for the fuzzer to spoil."""

from support.vision import data_url, picture

HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "b": {"dtype": "BF16", "shape": [2], "data_offsets": [24, 28]},
    "c": {"dtype": "U8", "shape": [0, 1], "data_offsets": [28, 28]},
}

_FOUR_BIT = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
CARD = "---\nbase_model: a/b\n---\nSee axolotl config\n```yaml\n{}```\n"
ADAPTER_FILES = {
    "adapter_config.json": {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": 16,
        "lora_alpha": 32,
        "bias": "none",
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        "base_model_name_or_path": "a/b",
        "revision": "main",
        "auto_mapping": {"base_model_class": "X"},
        "rank_pattern": {"q_proj": 16},
        "alpha_pattern": {"v_proj": 8},
        "layers_to_transform": [0, 1],
        "layers_pattern": "layers",
        "use_rslora": False,
        "use_dora": False,
        "init_lora_weights": True,
        **dict.fromkeys(("modules_to_save", "exclude_modules", "target_parameters", "trainable_token_indices")),
        **dict.fromkeys(("layer_replication", "alora_invocation_tokens", "lora_bias", "fan_in_fan_out")),
    },
    "config.json": {"quantization_config": {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head"], **_FOUR_BIT}},
    "args.json": {
        "swift_version": "3",
        "model": "a/b",
        "template": "qwen",
        "system": "Be brief.",
        "response_prefix": "So",
        "quant_bits": 4,
        "quant_method": "bnb",
        "model_revision": "main",
        "new_special_tokens": [],
        "max_pixels": 900,
        "model_kwargs": {"image_max_token_num": 9},
        "rope_scaling": "yarn",
        "max_model_len": 64,
        "dataset": ["rows.jsonl#5"],
        "columns": {"q": "query"},
        **_FOUR_BIT,
    },
    "trainer_state.json": {
        "global_step": 5,
        "max_steps": 9,
        "epoch": 0.5,
        "best_model_checkpoint": "out/checkpoint-5",
        "log_history": [{"loss": 1.5}],
    },
    "training_args.yaml": {
        "model_name_or_path": "a/b",
        "template": "qwen",
        "quantization_bit": 4,
        "default_system": "Hi",
        "image_max_pixels": "30*30",
        "image_do_pan_and_scan": True,
        "rope_scaling": "yarn",
        "cutoff_len": 64,
        "dataset": "rows",
        "adapter_name_or_path": "earlier",
        "tool_format": "qwen",
    },
    "llmctl.json": {
        "version": 1,
        "weights": {"file": "gone", "end_sha256": "0"},
        "facts": {
            name: {"value": value, "status": "given", "source": "a.yaml"}
            for name, value in {
                "trainer": "ms-swift",
                "precision": {"quant": "nf4", "double_quant": True, "skip_modules": ["lm_head"]},
                "template": {
                    "template": "qwen",
                    "template_args": {"a": 1},
                    "stop_tokens": ["x"],
                    "tool_format": "hermes",
                },
                "system": "Hi",
                "rope": {"parameters": {"rope_type": "yarn", "factor": 2}, "length": 64},
                "rows": [{"name": "a", "path": "a.jsonl", "columns": {"query": "q"}, "tags": {}}],
                "resize": {"max_pixels": 900, "size": [8, 8], "filter": "bilinear", "qwen_bounds": {"max_pixels": 900}},
            }.items()
        },
    },
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor", "size": {"longest_edge": 64}},
    "torchtune_config.yaml": {
        "model": {"_component_": "qlora_x"},
        "checkpointer": {"checkpoint_dir": "b"},
        "dataset": [{"_component_": "alpaca", "new_system_prompt": "Hi"}],
    },
    "README.md": {
        "base_model": "a/b",
        "adapter": "qlora",
        "bnb_config_kwargs": _FOUR_BIT,
        "image_size": [8, 8],
        "image_resize_algorithm": "bicubic",
        "eot_tokens": ["<|im_end|>"],
        "datasets": [{"type": "chat_template", "chat_template": "jinja", "chat_template_jinja": "{{ messages }}"}],
    },
}

TOML = {
    "adapter": ["a=x"],
    "quant": "nf4",
    "device": "cpu",
    "max-seq": 64,
    "temperature": 0.2,
    "stop": ["x"],
    "logit-bias": {"5": 1},
    "serve": {"port": 1, "lang": "zh", "cors-origin": ["*"]},
    "models": {"one": {"model": "a/b", "seed": 1}},
}
TUNE = {
    "MOTHER_MODEL_PATH": "~/a",
    "CODER_MODEL_PATH": "$HOME/b",
    "DEFAULT_ACTIVE_MODEL": "coder",
    "QUANT": "int4",
    "BNB_LOAD_IN_4BIT": "true",
    "TORCH_DTYPE": "float16",
    "MAX_SEQ": 64,
    "MAX_BATCH": 2,
    "INFER_PORT": 1,
}

SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}, "required": ["a"]}
_CALL = '{"name": "f", "arguments": {"a": [1, "x"]}}'
ANSWERS = [
    f"<think>Hm</think>So <tool_call>\n{_CALL}\n</tool_call>",
    "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    '[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a": 1}',
    f"```json\n[{_CALL}]\n```",
    f"<|python_tag|>{_CALL}; {_CALL}",
    "[f(a=-1, b={'x': (1, 2.5)}), f()]",
    '<|tool_call>call:f{a:<|"|>x<|"|>,b:[1,{c:null}]}<tool_call|>',
    "<tool_call>f<arg_key>a</arg_key><arg_value>[1]</arg_value></tool_call>",
    '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}',
]

_FUNCTION = {"name": "f", "description": "Does.", "parameters": SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SAMPLING = {"model": "lora0", "temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stream": True}
_TEXT = [{"type": "text", "text": "Hi"}]
_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": _TEXT},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Hm",
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
BODIES = {
    "/v1/chat/completions": {
        **_SAMPLING,
        "messages": _MESSAGES,
        "tools": _TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "logit_bias": {"5": 1},
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "/v1/completions": {
        **_SAMPLING,
        "prompt": ["Hi", [5, 6]],
        "echo": True,
        "logprobs": 1,
        "stop": ["x"],
        "max_tokens": 1,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.5,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "/v1/responses": {
        **_SAMPLING,
        "instructions": "Be brief.",
        "tools": [{"type": "function", **_FUNCTION}],
        "tool_choice": "auto",
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
    },
    "/v1/messages": {
        **_SAMPLING,
        "system": _TEXT,
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled"},
        "stop_sequences": ["x"],
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": _TEXT}]},
        ],
    },
    "/tokenize": {"messages": _MESSAGES, "tools": _TOOLS, "return_prompt": True, "reference": "So"},
    "/old_fingerprints": {"model": "base"},
    "/score": {"messages": _MESSAGES, "tools": _TOOLS, "reference": "So", "reference_calls": [{"name": "f"}]},
    "/markdown": {"text": "# T\n\n|a|b|\n|-|-:|\n|*1*|[2](x)|\n\n1. ![a](b)\n\n```py\nx\n```"},
}
_ASK = {"role": "user", "content": "Hi"}
_IMAGE = data_url(picture(size=(8, 8)))
_IMAGE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": _IMAGE.partition(",")[2]},
}
# Bodies that cannot be joined with those above, with their routes.
OTHER_BODIES = {
    "choices": ("/v1/chat/completions", {"messages": [_ASK], "guided_choice": ["a", "b"], "n": 2}),
    "regex": ("/v1/chat/completions", {"messages": [_ASK], "structured_outputs": {"regex": "a+"}, "max_tokens": 2}),
    "prefix": (
        "/v1/chat/completions",
        {
            "messages": [_ASK, {"role": "assistant", "content": "So", "reasoning_content": "Hm", "prefix": True}],
            "prediction": {"type": "content", "content": _TEXT},
        },
    ),
    "namespaces": (
        "/v1/responses",
        {
            "input": [_ASK, {"type": "custom_tool_call", "call_id": "1", "name": "c", "input": "x"}],
            "tools": [
                {"type": "namespace", "name": "n", "description": "N", "tools": [{"type": "function", **_FUNCTION}]},
                {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
            ],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
            "include": ["message.output_text.logprobs"],
        },
    ),
    "chat image": (
        "/v1/chat/completions",
        {"messages": [_ASK | {"content": [{"type": "image_url", "image_url": {"url": _IMAGE, "detail": "low"}}]}]},
    ),
    "responses image": (
        "/v1/responses",
        {"input": [_ASK | {"content": [{"type": "input_image", "image_url": _IMAGE}]}]},
    ),
    "messages image": (
        "/v1/messages",
        {
            "messages": [
                _ASK | {"content": [_IMAGE_BLOCK, {"type": "document", "source": {"type": "text", "data": "A"}}]}
            ]
        },
    ),
}

ROWS = [
    {"messages": [*_MESSAGES, {"role": "assistant", "content": "So"}], "tools": _TOOLS, "max_tokens": 1},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": _CALL}], "tools": "[]"},
    {"instruction": "Do", "input": "this", "output": "So", "system": "Be brief.", "history": [["Hi", "Yes"]]},
    {"chosen": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A"}], "rejected": []},
    {"question_id": 1, "turns": ["Hi", "More"], "reference": ["So"], "adapter": "base", "stop": ["x"]},
    {"query": "<image>What?", "images": [{"bytes": _IMAGE, "path": "a.png"}], "response": "So"},
    {
        "messages": [_ASK | {"content": [{"type": "image"}, {"type": "image", "image": _IMAGE}, *_TEXT]}],
        "image": "a.png",
    },
]
OPENAI_BATCH = [
    {"custom_id": path, "method": "POST", "url": path, "body": BODIES[path] | {"stream": False}}
    for path in ("/v1/chat/completions", "/v1/completions")
]
TABLE = 'A title\n\nid,Prompt,max_tokens,history,answer\n1,"Two\nlines",5,"[[""a"", ""b""]]",好\n2,Hi,,,\n'

_WRITER = """
import argparse, os
from dataclasses import dataclass
from pathlib import Path
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

@dataclass
class Options:
    base: str = os.environ.get("BASE", "a/b")
    length: int = 512

def render(row, system="Be brief."):
    turns = [{"role": "system", "content": system}, {"role": "user", "content": f"{row['q']}: {row['input']}"}]
    if row["input"]:
        turns.append({"role": "assistant", "content": row["a"]})
        return {"text": tokenizer.apply_chat_template(turns, tokenize=False)}
    return {"text": "Q: {}\\nA: %s".format(row["q"]) % row["a"].strip() + tokenizer.eos_token}

parser = argparse.ArgumentParser()
parser.add_argument("--data", default=str(Path(__file__).parent / "rows.jsonl"))
options = Options(length=1024)
tokenizer = AutoTokenizer.from_pretrained(options.base)
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head"])
model = AutoModelForCausalLM.from_pretrained(options.base, quantization_config=four_bits, rope_scaling={"factor": 2.0})
parts = load_dataset("json", data_files={"train": parser.parse_args().data})["train"].train_test_split(0.1, seed=1)
rows = parts.map(render, remove_columns=["q"])
config = SFTConfig(output_dir="out/run", max_length=options.length, per_device_eval_batch_size=2, packing=False)
lora = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"])
SFTTrainer(model, config, train_dataset=rows["train"], eval_dataset=rows["test"], peft_config=lora).train()
"""
_CLASSIFIER = """
import pandas as pd
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

table = pd.read_csv("rows.csv").dropna()
names = sorted(table.topic.unique())
numbers = {"bug": 0, "other": 1}
table["label"] = table["topic"].map(numbers)
tokenizer = AutoTokenizer.from_pretrained("a/b", truncation_side="left")
encode = lambda batch: tokenizer(batch["title"], batch["body"], truncation=True, max_length=64)
rows = Dataset.from_pandas(table).map(encode, batched=True)
options = {"num_labels": 2, "label2id": numbers, "problem_type": "single_label_classification"}
model = get_peft_model(AutoModelForSequenceClassification.from_pretrained("a/b", **options), LoraConfig(r=16))
Trainer(model, TrainingArguments("out/run"), train_dataset=rows).train()
"""
SCRIPTS = {"writer": _WRITER, "classifier": _CLASSIFIER}
