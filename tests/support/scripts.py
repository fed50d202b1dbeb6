"""Training scripts for tests, and the runs that they would have left."""

import json
import os
import textwrap
from pathlib import Path

from llmctl.adapters import scripts

BASE = "Qwen/Qwen2.5-0.5B-Instruct"
IMPORTS = """
import argparse, json, os, sys
from dataclasses import dataclass, field
from pathlib import Path
import pandas as pd
import torch
from datasets import Dataset, DatasetDict, concatenate_datasets, load_dataset, load_from_disk
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import *
from trl import DPOTrainer, GRPOTrainer, SFTConfig, SFTTrainer
"""
NF4 = "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant=True)"


def script(
    before="",
    *,
    base=f"{BASE!r}",
    load="",
    rows="load_dataset('json', data_files='train.jsonl', split='train')",
    output="'out/run'",
    config="",
    trainer="",
    lora="r=16, lora_alpha=32, target_modules=['q_proj', 'v_proj']",
    after="",
):
    """Returns a script on TRL. Each argument is a piece of its code."""
    lines = [
        IMPORTS,
        f"tokenizer = AutoTokenizer.from_pretrained({BASE!r})",
        textwrap.dedent(before),
        f"model = AutoModelForCausalLM.from_pretrained({base}, {load})",
        f"trainer = SFTTrainer(model=model, processing_class=tokenizer, train_dataset={rows},",
        f"    args=SFTConfig(output_dir={output}, {config}), peft_config=LoraConfig({lora}), {trainer})",
        "trainer.train()",
        textwrap.dedent(after),
    ]
    return "\n".join(lines)


def unsloth_script(before="", *, base="'unsloth/Qwen3-4B'", load="", rows="rows", config="", trainer="", after=""):
    """Returns a script on Unsloth. `after` comes between making the trainer and starting it."""
    lines = [
        "from unsloth import FastLanguageModel",
        IMPORTS,
        f"model, tokenizer = FastLanguageModel.from_pretrained({base}, {load})",
        "model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32)",
        "rows = load_dataset('json', data_files='train.jsonl', split='train')",
        textwrap.dedent(before),
        f"trainer = SFTTrainer(model=model, tokenizer=tokenizer, train_dataset={rows},",
        f"    args=SFTConfig(output_dir='outputs', {config}), {trainer})",
        textwrap.dedent(after),
        "trainer.train()",
        "model.save_pretrained('lora_model')",
    ]
    return "\n".join(lines)


def notebook(*cells, counts=None, output=""):
    """Returns a notebook with these code cells. `counts` are their execution counts."""
    outputs = [{"output_type": "stream", "name": "stdout", "text": [output]}] if output else []
    code = [
        {
            "cell_type": "code",
            "execution_count": count,
            "outputs": outputs,
            "source": textwrap.dedent(cell).splitlines(keepends=True),
        }
        for cell, count in zip(cells, counts or [None] * len(cells), strict=True)
    ]
    title = {"cell_type": "markdown", "source": ["# Fine-tuning\n", "load_in_4bit = False"]}
    return json.dumps({"nbformat": 4, "cells": [title, *code]}, indent=1)


def write(name, text, *, age=3600):
    """Writes a file in the working folder, as it was `age` seconds ago."""
    file = Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    changed = file.stat().st_mtime - age
    os.utime(file, (changed, changed))
    return file


def write_run(folder="out/run", **changes):
    config = {"peft_type": "LORA", "base_model_name_or_path": BASE, "r": 16, "lora_alpha": 32}
    config["target_modules"] = ["v_proj", "q_proj"]
    write(f"{folder}/adapter_config.json", json.dumps(config | changes))
    write(f"{folder}/adapter_model.safetensors", "weights", age=60)
    return Path(folder).absolute()


def read(text, name="train.py", adapter=None):
    return scripts.read_given(write(name, text), adapter)


def said(fact):
    """Returns a fact's value and status, or "unknown"."""
    return (fact.value, fact.status) if fact else "unknown"
