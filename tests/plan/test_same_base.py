"""An adapter runs only on the base that it was trained on, however that base is named or stored."""

import shutil
from pathlib import Path

import pytest
import torch

from llmctl.bases.names import same_model
from llmctl.core.training import TrainingRecord
from llmctl.planning.adapter_files import AdapterFiles
from llmctl.planning.base_selection import check_same_base
from support.folders import codes, copy_adapter, copy_base, only_error, plan_for, write_yaml
from support.tiny import make_base, reference_model


@pytest.fixture
def trained_on(tiny_adapter):
    return lambda base: copy_adapter(tiny_adapter, Path("second"), base_model_name_or_path=str(base))


def late_problems(plan, adapter, given):
    source = AdapterFiles.read("late", adapter, TrainingRecord())
    return [(problem.severity, problem.code) for problem in check_same_base(source, plan.base, is_base_given=given)]


@pytest.mark.parametrize("name", ["base-instruct", "elsewhere/base"])
def test_another_base_is_refused_whatever_its_name_unless_model_is_given(tiny_base, tiny_adapter, trained_on, name):
    other = trained_on(make_base(Path(name), seed=1).absolute())
    assert only_error(plan_for(tiny_adapter, other)).code == "other_base"
    assert codes(plan_for(tiny_adapter, other, model=tiny_base), "error") == []
    assert late_problems(plan_for(tiny_adapter), other, given=False) == [("error", "other_base")]
    assert late_problems(plan_for(tiny_adapter), other, given=True) == [("warning", "other_base")]


def test_a_base_with_a_lora_merged_in_is_another_base(tiny_base, tiny_adapter, trained_on):
    merged = copy_base(tiny_base, Path("stage-one/base")).absolute()
    reference_model(tiny_base, tiny_adapter).merge_and_unload().save_pretrained(merged)
    assert only_error(plan_for(tiny_adapter, trained_on(merged))).code == "other_base"


def test_a_base_that_is_not_here_is_told_by_its_name(tiny_adapter, trained_on):
    assert only_error(plan_for(tiny_adapter, trained_on("someone/base-instruct"))).code == "other_base"
    for same in ("D:\\models\\base", "/root/autodl-tmp/base", "unsloth/base-unsloth-bnb-4bit"):
        assert "other_base" not in codes(plan_for(tiny_adapter, trained_on(same)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_same_weights_under_another_name_dtype_and_sharding(tiny_base, tiny_adapter, trained_on, dtype):
    copy = Path("my-download").absolute()
    shutil.copytree(tiny_base, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    reference_model(tiny_base).to(dtype).save_pretrained(copy, max_shard_size="50KB")
    assert "other_base" not in codes(plan_for(tiny_adapter, trained_on(copy)))


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("Qwen/Qwen2.5-3B-Instruct", "unsloth/qwen2.5-3b-instruct-unsloth-bnb-4bit", True),
        ("Qwen/Qwen2.5-3B-Instruct", "/root/.cache/modelscope/hub/models/Qwen/Qwen2___5-3B-Instruct", True),
        ("Qwen/Qwen2.5-3B-Instruct", "/c/hub/models--Qwen--Qwen2.5-3B-Instruct/snapshots/aa8e725", True),
        ("Qwen/Qwen2.5-3B-Instruct", "models/Qwen_Qwen2.5-3B-Instruct", True),
        ("Qwen/Qwen2.5-3B-Instruct", "D:\\llm\\qwen2_5-3b-instruct", True),
        ("Qwen/Qwen2.5-3B-Instruct", "mlx-community/Qwen2.5-3B-Instruct-bf16", True),
        ("meta-llama/Llama-2-7b-hf", "unsloth/llama-2-7b-bnb-4bit", True),
        ("meta-llama/Llama-3.1-8B", "NousResearch/Meta-Llama-3.1-8B", True),
        ("Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-3B", False),
        ("Qwen/Qwen2.5-3B", "unsloth/Qwen2.5-Coder-3B-bnb-4bit", False),
        ("models/qwen_7b", "models/internlm_7b", False),
    ],
)
def test_names(one, other, is_same):
    assert same_model(one, other) == is_same


def test_an_adapter_with_no_record_of_rope_scaling_does_not_get_its_neighbours(tiny_adapter):
    stretched = copy_adapter(tiny_adapter, Path("long"))
    write_yaml(stretched / "training_args.yaml", {"stage": "sft", "rope_scaling": "yarn"})
    assert only_error(plan_for(stretched, tiny_adapter)).code == "rope_conflict"
    assert codes(plan_for(stretched, tiny_adapter, rope_scaling="yarn:4"), "error") == []
