"""A head that a real trainer made gives, in llmctl, the validation loss that the trainer logged.

That holds only if llmctl writes the same text, reads the same token, and applies the same weights.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

import llmctl
from support.heads import chat, write_rows

CITIES = {"France": "Paris", "Peru": "Lima", "the Republic of Kenya": "Nairobi", "Japan": "It is Tokyo."}
ASKED = [(f"What is the capital of {country}?", city) for country, city in CITIES.items()]
CHAT_PAIRS = [{"chosen": chat(question, city), "rejected": chat(question, "No idea")} for question, city in ASKED]
TEXT_PAIRS = [{"prompt": question, "chosen": f" {city}", "rejected": " No idea"} for question, city in ASKED]
LABELLED = [{"text": question, "label": number % 3} for number, (question, _) in enumerate(ASKED)]

STEPS = {"max_steps": 2, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 0.001}
STEPS |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 1}
STEPS |= {"output_dir": "run", "save_only_model": True, "use_cpu": True, "bf16": False, "report_to": "none"}

REWARD_SCRIPT = """
from datasets import load_dataset
from peft import LoraConfig
from trl import RewardConfig, RewardTrainer

rows = load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="cache")
config = RewardConfig(model_init_kwargs=dict(dtype="float32"), **{steps!r})
lora = LoraConfig(r=2, task_type="SEQ_CLS")
RewardTrainer({base!r}, args=config, train_dataset=rows, eval_dataset=rows, peft_config=lora).train()
"""
CLASSIFIER_SCRIPT = """
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained({base!r})
labels = dict(enumerate(["europe", "america", "africa"]))
model = AutoModelForSequenceClassification.from_pretrained({base!r}, id2label=labels, dtype="float32")
model.config.pad_token_id = tokenizer.pad_token_id
model = get_peft_model(model, LoraConfig(r=2, task_type="SEQ_CLS"))
rows = load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="cache")
rows = rows.map(lambda row: tokenizer("Question: " + row["text"] + tokenizer.eos_token))
arguments = TrainingArguments(**{steps!r})
Trainer(model, args=arguments, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer).train()
"""


def train_and_compare(folder, trainer, command, rows):
    """Trains on the rows, and holds llmctl's loss on them to the logged one. Returns the model's figures."""
    write_rows(folder / "rows.jsonl", rows)
    programs = Path(os.environ["TRAINERS_FOLDER"], "envs", trainer, "bin")
    variables = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    checkpoint = next((folder / "run").rglob("checkpoint-2"))
    log = json.loads((checkpoint / "trainer_state.json").read_bytes())["log_history"]
    [figures] = llmctl.compare(checkpoint, input=folder / "rows.jsonl", dtype="fp32").to_json()["models"]
    assert figures["loss"] == pytest.approx([entry["eval_loss"] for entry in log if "eval_loss" in entry][-1], abs=1e-3)
    return figures


@pytest.mark.parametrize("rows", [CHAT_PAIRS, TEXT_PAIRS], ids=["chats", "texts"])
def test_trl_reward(smol, tmp_path, rows):
    (tmp_path / "train.py").write_text(REWARD_SCRIPT.format(base=str(smol), steps=STEPS))
    assert train_and_compare(tmp_path, "trl", ["python", "train.py"], rows)["pair_accuracy"] is not None


def test_trl_environments_classifier(smol, tmp_path):
    (tmp_path / "train.py").write_text(CLASSIFIER_SCRIPT.format(base=str(smol), steps=STEPS))
    figures = train_and_compare(tmp_path, "trl", ["python", "train.py"], LABELLED)
    assert figures["per_label"].keys() == {"europe", "america", "africa"}


def test_swift_classifier(smol, tmp_path):
    config = STEPS | {"model": str(smol), "model_type": "llama", "template": "chatml", "torch_dtype": "float32"}
    config |= {"task_type": "seq_cls", "num_labels": 3, "problem_type": "single_label_classification"}
    config |= {"tuner_type": "lora", "dataset": "rows.jsonl", "val_dataset": "rows.jsonl", "use_chat_template": True}
    (tmp_path / "train.yaml").write_text(json.dumps(config))
    rows = [{"messages": chat(row["text"]), "label": row["label"]} for row in LABELLED]
    train_and_compare(tmp_path, "swift", ["swift", "sft", "train.yaml"], rows)


def in_fp32(base, folder):
    """Returns a copy of a base whose config names fp32. LLaMA-Factory goes by that, and bf16 moves a score by 0.3."""
    folder.mkdir()
    for file in Path(base).iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    (folder / "config.json").write_bytes(Path(base, "config.json").read_bytes().replace(b"bfloat16", b"float32"))
    return folder


def test_llamafactory_reward(smol, tmp_path):
    columns = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}
    info = {"pairs": {"file_name": "rows.jsonl", "ranking": True, "columns": columns | {"query": None}}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    base = in_fp32(smol, tmp_path / "base")
    config = STEPS | {"model_name_or_path": str(base), "stage": "rm", "do_train": True, "finetuning_type": "lora"}
    config |= {"template": "chatml", "dataset_dir": ".", "dataset": "pairs", "eval_dataset": "pairs"}
    (tmp_path / "train.yaml").write_text(json.dumps(config))
    rows = [{"prompt": question, "chosen": city, "rejected": "No idea"} for question, city in ASKED]
    train_and_compare(tmp_path, "llamafactory", ["llamafactory-cli", "train", "train.yaml"], rows)
