"""What training is known to have had, and a load lacks, stops it. So does data that would pass for a setting."""

import json
import os
import time
from pathlib import Path

import pytest

from llmctl.data.layouts import example_of
from support.cli import invoke
from support.folders import WEIGHTS, codes, copy_adapter, plan_for, write_json
from support.logged_run import write_rows

SCRIPT = """
import sys
from datasets import load_dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

def build(row):
    question = {{"role": "user", "content": "Classify: " + row["text"]}}
    return {{"messages": [question, {{"role": "assistant", "content": row["label"]}}]}}

model = AutoModelForCausalLM.from_pretrained(sys.argv[2])
{merging}
rows = load_dataset("json", data_files="train.jsonl", split="train").map(build)
SFTTrainer(model, args=SFTConfig("run"), train_dataset=rows, peft_config=make_lora()).train()
"""


@pytest.fixture
def run(tiny_adapter):
    folder = copy_adapter(tiny_adapter, Path("run"))
    os.utime(folder / WEIGHTS, (time.time() + 60,) * 2)  # Later than the script, as after training.
    return folder


def test_added_tokens_need_their_tokenizer(run, tiny_base):
    write_json(run / "args.json", {"template": "qwen", "swift_version": "4.0", "new_special_tokens": ["<a>"]})
    assert codes(plan_for(run), "error") == ["tokens_not_saved"]
    assert "tokens_not_saved" not in codes(plan_for(run, tokenizer=str(tiny_base)))


def test_an_earlier_adapter_that_the_script_does_not_name_needs_a_model(run, tiny_base):
    merging = "model = PeftModel.from_pretrained(model, sys.argv[1]).merge_and_unload()"
    Path("train.py").write_text(SCRIPT.format(merging=merging), encoding="utf-8")
    assert codes(plan_for(run), "error") == ["earlier_unnamed"]
    assert codes(plan_for(run, model=tiny_base), "error") == []


def test_compare_needs_questions_worded_as_the_script_did(run):
    Path("train.py").write_text(SCRIPT.format(merging=""), encoding="utf-8")
    write_rows(Path("test.jsonl"), [{"text": "Hi", "label": "a"}])
    command = ("compare", "-a", run, "-i", "test.jsonl", "--loss-only")
    refused = invoke(*command)
    assert refused.returncode == 1 and "Classify: {text}" in refused.stderr
    assert invoke(*command, "--prompt-field", "Classify: {text}").returncode == 0


def prompts_of_batch(run, row, *flags):
    """Returns the prompts that a batch of one row is answered with. There are none if it is refused."""
    result = invoke("generate", "-a", run, "-i", "-", "--max-tokens", 1, *flags, input=json.dumps(row))
    return [json.loads(line)["generation"]["prompt"] for line in result.stdout.splitlines()]


def test_a_batch_needs_questions_worded_as_the_script_did(run):
    Path("train.py").write_text(SCRIPT.format(merging=""), encoding="utf-8")
    assert prompts_of_batch(run, {"text": "Hi"}) == prompts_of_batch(run, {"question": "Hi"}) == []
    [worded] = prompts_of_batch(run, {"prompt": "Classify: Hi"})
    assert prompts_of_batch(run, {"text": "Hi"}, "--prompt-field", "Classify: {text}") == [worded]


def test_a_bare_text_is_a_question_only_for_a_model_that_was_trained_with_a_template(run):
    assert prompts_of_batch(run, {"text": "Hi"}) == []
    assert prompts_of_batch(run, {"text": "Hi"}, "--template", "completion") == ["Hi"]
    Path("train.py").write_text(SCRIPT.format(merging="").replace('"Classify: " + ', ""), encoding="utf-8")
    [asked] = prompts_of_batch(run, {"prompt": "Hi"})
    assert asked != "Hi" and prompts_of_batch(run, {"text": "Hi"}) == [asked]


def test_a_tables_model_and_label_are_data():
    example = example_of({"question": "Price?", "answer": "9", "model": "base", "label": "false"}, is_table=True)
    assert (example.model_hint, example.reference) == (None, "9")


def test_a_script_that_was_edited_after_training_is_a_guess(run):
    Path("train.py").write_text(SCRIPT.format(merging=""), encoding="utf-8")
    assert plan_for(run).setup.precision.status == "recorded"
    os.utime("train.py", (time.time() + 600,) * 2)
    assert plan_for(run).setup.precision.status == "guessed"


def test_messages_that_are_each_json_text_are_read():
    messages = [{"role": "user", "content": "7"}, {"role": "assistant", "content": "odd"}]
    assert example_of({"messages": [json.dumps(message) for message in messages]}) == example_of({"messages": messages})


def test_a_saved_guess_goes_with_a_checkpoint_and_stays_a_guess(tiny_adapter):
    checkpoint = copy_adapter(tiny_adapter, Path("my-qlora/checkpoint-1"))
    assert invoke("inspect-adapter", "my-qlora", "--save").returncode == 0
    precision = plan_for(copy_adapter(checkpoint, Path("elsewhere/best"))).setup.precision
    assert (precision.value, precision.status) == ("nf4", "guessed")
