"""MiniMind's native checkpoints, against the outputs of MiniMind's own class."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from llmctl.adapters.listing import list_adapters
from llmctl.core.request import Request, Sampling
from support.folders import codes, only_error, open_exact, plan_for, write_json

CASES = [f"{version}_{kind}" for version in ("v3", "v2") for kind in ("dense", "dense_lora", "dense_yarn", "moe")]


@pytest.fixture
def golden(corpus):
    return corpus / "minimind"


@pytest.mark.parametrize("name", CASES)
def test_golden_cases(golden, name):
    expected = json.loads((golden / "expected.json").read_bytes())
    case = expected["cases"][name]
    adapters = [golden / case["lora"]] if case["lora"] else []
    with open_exact(
        *adapters, model=golden / case["checkpoint"], rope_scaling="yarn" if case["yarn"] else None
    ) as engine:
        sampling = Sampling(temperature=0, max_tokens=12)
        request = Request(messages=expected["messages"], sampling=sampling, logprobs=5)
        assert engine.render(request).ids == case["input_ids"]
        tokens = engine.submit(request).result().scores
    assert [token.id for token in tokens] == case["greedy_ids"]
    assert [token.id for token in tokens[0].top] == case["top5_ids"]
    np.testing.assert_allclose([t.logprob for t in tokens[0].top], case["top5_logprobs"], atol=expected["logprob_atol"])


@pytest.fixture
def project(golden):
    """Version 2's own layout: out/, out/lora/ and model/."""
    for folder, files in {"out": "full_sft_64.pth", "out/lora": "lora_*", "model": "tokenizer*"}.items():
        Path(folder).mkdir()
        for file in (golden / "v2").glob(files):
            shutil.copyfile(file, Path(folder, file.name))
    return Path("out/full_sft_64.pth").absolute()


def test_a_lora_finds_its_base_and_the_tokenizer_in_the_model_folder(project):
    plan = plan_for("out/lora/lora_identity_64.pth")
    assert not plan.problems and plan.base.checkpoint == project and "guess" in plan.reasons["base"]
    assert plan.models["lora_identity_64"].prompt.tokenizer == Path("model").absolute()


def test_the_tokenizer_is_needed_and_must_be_of_the_same_version(project, golden):
    shutil.rmtree("model")
    assert only_error(plan_for(model=project)).code == "no_tokenizer"
    assert not plan_for(model=project, tokenizer=str(golden / "v2")).problems
    assert codes(plan_for(model=project, tokenizer=str(golden / "v3")), "warning") == ["tokenizer_mismatch"]
    shutil.copytree(golden / "v3", "model")
    assert only_error(plan_for(model=project)).code == "tokenizer_mismatch"


def test_a_config_beside_the_file_overrides_only_what_the_tensors_cannot_show(project):
    write_json(project.parent / "config.json", {"num_attention_heads": 4, "rope_theta": 1e4, "hidden_size": 512})
    config = plan_for(model=project).base.config
    assert [config[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim")] == [4, 1, 16]
    assert (config["hidden_size"], config["rope_parameters"]["rope_theta"]) == (64, 1e4)
    write_json(project.parent / "config.json", {"num_attention_heads": 2})
    assert only_error(plan_for(model=project)).code == "bad_config"


def test_files_under_checkpoints(project):
    base, lora = (torch.load(file, weights_only=True) for file in (project, "out/lora/lora_identity_64.pth"))
    both = Path("out/lora_identity_64_resume.pth")
    torch.save({"model": {f"module.{k}": v for k, v in (base | lora).items()}, "optimizer": {}, "epoch": 1}, both)
    assert not plan_for(both, model=both).problems
    assert plan_for(both, model=both).base.config == plan_for(model=project).base.config
    assert only_error(plan_for(model=both)).code == "lora_left_out"
    assert plan_for(both).adapters[0].digest == plan_for("out/lora/lora_identity_64.pth").adapters[0].digest


def test_an_untied_head_and_a_pretrained_stage(project):
    from llmctl.prompts import sample

    state = torch.load(project, weights_only=True)
    torch.save(state | {"lm_head.weight": state["lm_head.weight"] * 2}, "out/pretrain_64.pth")
    plan = plan_for(model="out/pretrain_64.pth")
    assert not plan.base.config["tie_word_embeddings"] and plan_for(model=project).base.config["tie_word_embeddings"]
    assert sample(plan.models["base"].prompt) == "<|im_start|>Hello"


def test_mixed_up_files(project):
    assert only_error(plan_for(project)).code == "full_model"
    assert "Give it as --adapter" in only_error(plan_for(model="out/lora/lora_identity_64.pth")).fix


@pytest.mark.parametrize("key, code", [("tok_embeddings.weight", "minimind_too_old"), ("conv1.weight", "not_a_model")])
def test_other_state_dicts(key, code):
    torch.save({key: torch.zeros(2, 2)}, "model.pth")
    assert only_error(plan_for(model="model.pth")).code == code


def test_a_lora_is_listed_and_is_found_by_its_id_its_folder_or_no_name(project):
    lora = Path("out/lora/lora_identity_64.pth").absolute()
    [row] = list_adapters(Path())
    assert (row["path"], row["method"], row["state"]) == (str(lora), "lora", "finished")
    for plan in plan_for(row["id"]), plan_for("out"), plan_for():
        assert ([adapter.path for adapter in plan.adapters], plan.base.checkpoint) == ([lora], project)
