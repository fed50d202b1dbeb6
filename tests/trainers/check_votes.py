"""TRL's DPO trainer takes the preference file that the page downloads."""

import json
import math
import os
import subprocess
from pathlib import Path

import pytest

from support.actor import running_actor
from support.browser import Visitor, chromium

TRAIN = """
import json, sys
from datasets import load_dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

model, file = sys.argv[1:]
config = DPOConfig("out", max_steps=1, per_device_train_batch_size=3, use_cpu=True, bf16=False, report_to=[])
rows = load_dataset("json", data_files=file, split="train", cache_dir="cache")
trainer = DPOTrainer(model, args=config, train_dataset=rows, peft_config=LoraConfig(task_type="CAUSAL_LM"))
batch = trainer.data_collator(list(trainer.train_dataset))
decode = trainer.processing_class.decode
texts = [decode(ids[mask.bool()]) for ids, mask in zip(batch["input_ids"], batch["completion_mask"])]
loss = trainer.train().training_loss
moved = any(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
print(json.dumps({"completions": texts, "loss": loss, "moved": moved}))
"""


def test_a_step_of_dpo_trains_on_the_downloaded_votes(smol, tmp_path):
    with running_actor(tmp_path) as stage, chromium() as browser:
        user = Visitor(browser, stage.url).ready()
        user.set(System_prompt="Be brief.")
        user.switch("Blind")
        for message in ["Which ocean is the largest? fail:other", "And the smallest?", "你好 same:mine,other"]:
            user.send(message)
            user.button("This is best", user.turns.last).first.click()
        user.button("Votes").click()
        with user.page.expect_download() as started:
            user.button("Download preference rows (3)").click()
        file = tmp_path / started.value.suggested_filename
        started.value.save_as(file)
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    assert "other_pairs" not in rows[0] and "other_pairs" in rows[1]

    python = Path(os.environ["TRAINERS_FOLDER"], "envs", "trl", "bin", "python")
    done = subprocess.run([python, "-c", TRAIN, smol, file], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    answers = [row[side][0]["content"] for side in ("chosen", "rejected") for row in rows]
    assert result["completions"] == [f"{answer}<|im_end|>\n" for answer in answers]
    assert result["loss"] == pytest.approx(math.log(2), abs=0.01)  # A new LoRA is its own reference.
    assert result["moved"]
