"""Runs that a script or a bare command trained give their trainer's answers, with no flags."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from llmctl.core.request import Request
from llmctl.prompts.prompter import Prompter
from support.cli import invoke
from support.folders import open_exact, plan_for, scores
from support.logged_run import write_rows
from support.tiny import reference_model
from support.trainers import SMOL

SYSTEM = "Sort the ticket."
AS_TEXT = {"tokenize": False, "add_generation_prompt": True}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
NEAR_TIE = 0.2  # In nats: about twice what the fast runner's rounding moves a logit by.
MLX_SCORES = """
import json, sys
import mlx.core as mx
from mlx_lm import load
model, _ = load(sys.argv[1], adapter_path=sys.argv[2])
model.set_dtype(mx.float32)
ids = json.loads(sys.argv[3])
logits = model(mx.array([ids]))[0]
logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
print(json.dumps([logprobs[place, token].item() for place, token in enumerate(ids[1:])]))
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Works in a copy of the scripts, their data and their runs, with nothing remembered."""
    source = Path(os.environ["TRAINERS_FOLDER"], "runs")
    for name in ("data", "outputs/trl-tickets", "outputs/trl-plain", "outputs/mlx-tickets"):
        shutil.copytree(source / name, tmp_path / name)
    for name in ("qlora.py", "lora.py"):
        shutil.copy2(source / name, tmp_path)  # A script that is newer than its run is only a guess.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLMCTL_CACHE", str(tmp_path / ".cache"))


def rows_of(name):
    return [json.loads(line) for line in Path("data", name).read_bytes().splitlines()]


def our_answers(run, questions):
    file = write_rows(Path("asked", "questions.jsonl"), [{"question": question} for question in questions])
    done = invoke("generate", "-a", run, "-i", file, "-o", "-", "--max-tokens", 8)
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["generation"]["text"].strip() for line in done.stdout.splitlines()]


def assert_as_peft(ours, run, quant, prompts):
    """An answer must be peft's, unless peft itself had two tokens nearly tied. Nearly all must be clear."""
    model, tokenizer = reference_model(SMOL, run, quant), AutoTokenizer.from_pretrained(SMOL)
    clear = {}
    for index, prompt in enumerate(prompts):
        text = prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, **AS_TEXT)
        ids = torch.tensor([tokenizer.encode(text)])
        written = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False, **WITH_LOGITS)
        best_two = torch.cat(written.logits).topk(2).values
        if (best_two[:, 0] - best_two[:, 1]).min() > NEAR_TIE:
            clear[index] = tokenizer.decode(written.sequences[0, ids.shape[1] :], skip_special_tokens=True).strip()
    assert len(clear) >= len(prompts) - 2
    assert {index: ours[index] for index in clear} == clear


def test_a_qlora_in_a_folder_with_a_neutral_name_gives_pefts_answers():
    plan = plan_for("outputs/trl-tickets")
    assert (plan.runner, plan.precision.quant, plan.setup.system.value) == ("fast", "nf4", SYSTEM)
    assert plan.setup.is_as_trained
    prompts = [row["messages"][:2] for row in rows_of("tickets-held-out.jsonl")]
    ours = our_answers("outputs/trl-tickets", [prompt[1]["content"] for prompt in prompts])
    assert_as_peft(ours, "outputs/trl-tickets", "nf4", prompts)


def test_plain_rows_get_no_chat_template():
    plan = plan_for("outputs/trl-plain")
    assert (plan.precision.quant, plan.setup.template.value, plan.setup.is_as_trained) == ("none", "completion", True)
    prompts = [row["prompt"] for row in rows_of("queues-held-out.jsonl")]
    assert_as_peft(our_answers("outputs/trl-plain", prompts), "outputs/trl-plain", "none", prompts)


@pytest.mark.parametrize(
    ("run", "precision", "template"), [("trl-tickets", "nf4", "adapter"), ("trl-plain", "none", "completion")]
)
def test_with_no_script_export_proves_the_setup_by_the_log(run, precision, template):
    for script in Path().glob("*.py"):
        script.unlink()
    assert plan_for(f"outputs/{run}").setup.guesses == ["precision"]
    done = invoke("export", "-a", f"outputs/{run}", "-o", "model.gguf", "--no-check", "--json")
    setup = json.loads(done.stdout)["setup"]
    assert (setup["precision"]["value"], setup["precision"]["status"]) == (precision, "verified")
    assert (setup["template"]["value"], setup["as_trained"]) == (template, True)
    assert "PARAMETER temperature 0" in Path("model.Modelfile").read_text(encoding="utf-8")


def test_an_mlx_run_has_its_rows_system_prompt_and_its_scores():
    plan = plan_for("outputs/mlx-tickets")
    assert (plan.setup.system.value, plan.setup.is_as_trained) == (SYSTEM, True)
    messages = rows_of("mlx/train.jsonl")[0]["messages"]
    ids = Prompter(plan.models["mlx-tickets"].prompt).render(Request(messages=messages[1:2])).ids
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    assert ids == tokenizer.apply_chat_template(messages[:2], add_generation_prompt=True, return_dict=False)
    python = Path(os.environ["TRAINERS_FOLDER"], "envs", "mlx", "bin", "python")
    command = [python, "-c", MLX_SCORES, SMOL, "outputs/mlx-tickets", json.dumps(ids)]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    with open_exact("outputs/mlx-tickets") as engine:
        np.testing.assert_allclose(scores(engine, ids), theirs, atol=0.01)
