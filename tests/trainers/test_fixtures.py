"""Small copies of what the real trainers wrote. keep_fixtures.py renews them."""

import json
import shutil
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from llmctl.core.request import Request
from llmctl.prompts import jinja
from support.prompting import make_prompter, write_byte_level
from support.trainers import CHATS, RUNS, check_prompts, plan_run

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def project(smol, tmp_path_factory):
    """With the weights and vocabularies that the copies lack."""
    folder = shutil.copytree(HERE / "project", tmp_path_factory.mktemp("trainers") / "project")
    shutil.copytree(HERE / "fixtures", folder, dirs_exist_ok=True)
    shapes = {
        "q_proj.lora_A": (2, 576),
        "q_proj.lora_B": (576, 2),
        "v_proj.lora_A": (2, 576),
        "v_proj.lora_B": (192, 2),
    }
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.weight": np.full(shape, 0.01, np.float32)
        for layer in range(30)
        for name, shape in shapes.items()
    }
    for config in sorted(folder.rglob("adapter_config.json"), key=lambda file: file.parent.name == "ref"):
        save_file(weights, config.with_name("adapter_model.safetensors"))  # TRL writes ref/ last.
    for config in folder.rglob("tokenizer_config.json"):
        shutil.copy(smol / "tokenizer.json", config.parent)
    return folder


@pytest.mark.parametrize("at_checkpoint", [False, True], ids=["run", "checkpoint"])
@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_the_prompt_is_the_trainers_encoded_row(project, run, at_checkpoint, monkeypatch):
    monkeypatch.chdir(project)
    check_prompts(run, plan_run(run, at_checkpoint))


@pytest.mark.parametrize("trainer", ["llamafactory", "swift"])
def test_tools_and_thoughts_are_written_as_the_trainer_writes_them(trainer, tmp_path, monkeypatch):
    kept = json.loads((HERE / "fixtures" / f"{trainer}.json").read_bytes())
    monkeypatch.setattr(jinja, "datetime", SimpleNamespace(now=lambda: datetime.fromisoformat(kept["day"])))
    prompter = make_prompter(write_byte_level(tmp_path))
    for name, thinking, title, expected in kept["prompts"]:
        chat = CHATS[title] | {"messages": CHATS[title]["messages"][:-1]}
        assert prompter.render(Request(**chat, thinking=thinking, template=f"{trainer}:{name}")).text == expected, name
