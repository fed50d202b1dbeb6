"""Adapters as Unsloth saves them, held to the weights that its own arithmetic gives the base."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from llmctl.adapters.listing import list_adapters
from llmctl.adapters.read import read_adapter
from support.cli import invoke
from support.families import STACKS, auto_class, make_family
from support.folders import (
    WEIGHTS,
    codes,
    copy_adapter,
    only_error,
    open_exact,
    plan_for,
    reference_scores,
    scores,
    write_json,
)
from support.tiny import make_adapter, reference_model

RUNNERS = ["fast", "transformers"]
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
GROUPED = "grouped_by_expert"


def mark(family):
    return {
        "auto_mapping": {"parent_library": f"transformers.models.{family}.modeling_{family}", "unsloth_fixed": True}
    }


def by_weight(**layouts):
    parameters = {name: {"lora_B_layout": layout, "num_experts": 6} for name, layout in layouts.items()}
    return {"unsloth_fused_expert_lora": {"parameters": parameters}}


def assert_runs_as(model, adapter, runner):
    with open_exact(adapter, runner=runner, quant="none") as engine:
        assert scores(engine) == pytest.approx(reference_scores(model), abs=3e-4)


def train_experts(base, marks, grouped=("gate_up_proj", "down_proj"), *, transposed=False, in_3d=False, auto=None):
    """Returns a folder with a LoRA on the experts and on every linear layer, and the model that it stands for."""
    model = reference_model(base, auto=auto or auto_class(False))
    random, tensors = np.random.default_rng(0), {}

    def draw(*shape):
        return 0.1 * random.standard_normal(shape, "f4")

    for name, parameter in model.named_parameters():
        module, _, weight = name.rpartition(".")
        if module.endswith("experts"):
            count, rows, columns = parameter.shape
            rows, columns = (columns, rows) if transposed else (rows, columns)
            a, b = draw(count, 4, columns), draw(count, rows, 4)
            update = (b @ a).transpose(0, 2, 1) if transposed else b @ a
            a = a.reshape(-1, columns)
            b = b.transpose(1, 0, 2) if weight in grouped else b.transpose(1, 2, 0)
            b = b if in_3d else b.reshape(rows, -1)
            module += ".base_layer" if weight == "gate_up_proj" else ""
        elif module.endswith(tuple(LINEARS)) and weight == "weight":
            a, b = draw(4, parameter.shape[1]), draw(len(parameter), 4)
            update = b @ a
        else:
            continue
        parameter.data += 2 * torch.from_numpy(update)
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.ascontiguousarray(b)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(base)}
    config |= {"target_modules": LINEARS, "target_parameters": STACKS}
    write_json(Path("lora/adapter_config.json"), config | marks)
    save_file(tensors, Path("lora", WEIGHTS))
    return Path("lora"), model


@pytest.mark.parametrize(
    ("marks", "saved"),
    [
        (mark("qwen3_moe"), {}),
        (mark("qwen3_moe"), {"transposed": True}),
        (mark("qwen3_moe") | {"lora_B_layout": GROUPED}, {"in_3d": True}),
        (mark("qwen3_moe") | {"lora_B_layout": "rank_major"}, {"grouped": ()}),
        (by_weight(gate_up_proj="rank_major", down_proj=GROUPED), {"grouped": ["down_proj"]}),
        ({"auto_mapping": {"unsloth_fixed": True, "lora_B_layout": "rank_major"}}, {"grouped": ()}),
        ({}, {"grouped": ()}),
    ],
)
def test_experts_in_each_layout(family, marks, saved):
    adapter, model = train_experts(family("qwen3 moe")[0], marks, **saved)
    for runner in RUNNERS if marks == mark("qwen3_moe") else ["auto"]:
        assert_runs_as(model, adapter, runner)
    said = codes(plan_for(adapter))
    assert "unknown_settings" not in said
    assert ("experts_regrouped" in said) == (marks == mark("qwen3_moe"))


def test_a_family_that_unsloth_left_to_peft_keeps_its_layout(family):
    adapter, model = train_experts(family("qwen2 moe")[0], mark("qwen2_moe"), grouped=())
    assert_runs_as(model, adapter, "transformers")


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_experts_of_a_multimodal_model_with_a_square_weight(runner):
    base = make_family(Path("base").absolute(), "qwen3.5 moe", multimodal=True, moe_intermediate_size=32)
    adapter, model = train_experts(base, mark("qwen3_5_moe"), transposed=True, auto=auto_class(True))
    assert_runs_as(model, adapter, runner)


def test_a_layout_that_differs_by_layer_is_refused(family):
    adapter, _ = train_experts(family("qwen3 moe")[0], by_weight(gate_up_proj="mixed", down_proj=GROUPED))
    assert only_error(plan_for(adapter)).code == "bad_config"


def test_older_experts_are_merged_as_trained(family):
    adapter, model = train_experts(family("qwen3 moe")[0], mark("qwen3_moe"))
    done = invoke("merge", "-a", adapter.absolute(), "-o", Path("merged").absolute())
    assert done.returncode == 0, done.stderr
    assert reference_scores(reference_model("merged")) == pytest.approx(reference_scores(model), abs=3e-4)


@pytest.mark.parametrize(("runner", "targets"), [("fast", LINEARS), ("transformers", rf".*\.({'|'.join(LINEARS)})")])
def test_targets_that_name_gemma_4s_wrappers(seeing, runner, targets):
    base, auto, names = seeing("gemma4 small")[0], auto_class(True), "|".join(LINEARS)
    inner = rf".*language_model.*\.({names})|.*vision_tower.*\.({names})\.linear"
    trained = make_adapter(
        Path("trained"), base, auto=auto, target_modules=inner, rank_pattern={r"q_proj(.linear)?": 2}
    )
    adapter = copy_adapter(trained, Path("lora"), target_modules=targets, rank_pattern={"q_proj": 2}, **mark("gemma4"))
    assert_runs_as(reference_model(base, trained, auto=auto), adapter, runner)


def test_targets_of_another_save_are_still_refused(seeing):
    adapter = copy_adapter(seeing("gemma4 small")[1], Path("lora"), target_modules=["q_proj"], **mark("gemma4"))
    assert "untargeted_tensor" in [problem.code for problem in read_adapter("lora", adapter).problems]


def train_on_a_mac(base, ranks=(4, 4), scales=(2.0, 2.0), whole=None):
    """Returns a folder as Unsloth's MLX trainer saves one, and the model that it stands for."""
    model, random, tensors = reference_model(base), np.random.default_rng(0), {}
    modules = ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"]
    for module, rank, scale in zip(modules, ranks, scales, strict=True):
        weight = model.get_submodule(module).weight.data
        a, b = (0.1 * random.standard_normal(shape, "f4") for shape in ((weight.shape[1], rank), (rank, len(weight))))
        weight += scale * torch.from_numpy(a @ b).T
        tensors |= {f"{module}.lora_a": a, f"{module}.lora_b": b}
    if whole:
        weight = model.get_parameter(whole).data
        tensors[whole] = weight.add_(0.1 * torch.randn_like(weight)).numpy()
    config = {"peft_type": "LORA", "fine_tune_type": "lora", "base_model_name_or_path": str(base)}
    config |= {"lora_parameters": {"rank": ranks[0], "scale": scales[0]}, "unsloth_mlx_lora_module_paths": modules}
    if len(set(zip(ranks, scales, strict=True))) > 1:
        config["unsloth_mlx_lora_module_scales"] = dict(zip(modules, scales, strict=True))
    write_json(Path("lora/adapter_config.json"), config)
    save_file(tensors, "lora/adapters.safetensors")
    return Path("lora"), model


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("options", [{}, {"ranks": (4, 2), "scales": (2.0, 5.0)}])
def test_an_adapter_from_a_mac(tiny_base, runner, options):
    adapter, model = train_on_a_mac(tiny_base, **options)
    assert_runs_as(model, adapter, runner)
    (row,) = list_adapters(Path())
    assert (row["state"], row["base"]) == ("finished", str(tiny_base))


@pytest.mark.parametrize("whole", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_table_that_a_mac_trained_whole(tiny_base, whole):
    adapter, model = train_on_a_mac(tiny_base, whole=whole)
    assert_runs_as(model, adapter, "auto")


def test_a_norm_from_a_mac_is_refused_by_name(tiny_base):
    """MLX stores some families' norms shifted by one."""
    adapter, _ = train_on_a_mac(tiny_base, whole="model.norm.weight")
    assert "model.norm.weight" in only_error(plan_for(adapter)).message
