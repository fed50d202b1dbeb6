"""Mixtures of experts, in each way that bases and adapters are saved. test_families.py has their arithmetic."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from llmctl.core.precision import Precision
from llmctl.models.shape import shape_of
from llmctl.planning.planner import make_plan
from llmctl.runners.fast.support import why_not
from llmctl.settings import Settings
from support.families import MIXTURES, STACKS, auto_class, make_family
from support.fast import logprobs
from support.folders import write_json
from support.tiny import make_adapter, make_tokenizer, reference_logprobs, reference_model

IDS = np.random.default_rng(0).integers(3, 259, 70).tolist()
WEIGHTS = "adapter_model.safetensors"


def assert_matches(base, adapter, model):
    ours = logprobs(IDS, 37, model=str(base), adapters=(str(adapter),), quant="none", dtype="fp32")
    assert np.abs(ours - reference_logprobs(model, IDS)).max() < 3e-4


@pytest.mark.parametrize(
    "lora",
    [
        {"target_parameters": STACKS[:1]},
        {"target_parameters": STACKS[1:], "use_rslora": True},
        {"target_parameters": ["layers.0.mlp.experts.down_proj", "layers.2.mlp.experts.gate_up_proj"]},
        {
            "target_parameters": [*STACKS, "mlp.gate.weight"],
            "rank_pattern": {"gate_up_proj": 3, "gate.weight": 2},
            "alpha_pattern": {"experts.down_proj": 5},
        },
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
    ],
    ids=["gate and up", "down", "by layer", "patterns and the router", "named as modules"],
)
def test_a_lora_on_any_of_the_stacked_weights(tmp_path, family, lora):
    base = family("qwen3 moe")[0]
    adapter = make_adapter(tmp_path, base, **{"target_modules": ["q_proj"]} | lora)
    assert any("experts" in key for key in load_file(adapter / WEIGHTS))
    assert_matches(base, adapter, reference_model(base, adapter))


@pytest.mark.parametrize("modules", [["gate_proj", "up_proj", "down_proj"], ["up_proj"]])
def test_a_lora_saved_one_expert_at_a_time(tmp_path, family, modules):
    """The reference adds each B @ A to its part of the stacked weights."""
    base, random, tensors = family("qwen3.5 moe")[0], np.random.default_rng(0), {}
    model = reference_model(base)
    for n, layer in enumerate(model.model.layers):
        stacks = (*layer.mlp.experts.gate_up_proj.data.chunk(2, 1), layer.mlp.experts.down_proj.data)
        stacks = dict(zip(["gate_proj", "up_proj", "down_proj"], stacks, strict=True))
        for module, (expert, weight) in ((m, pair) for m in modules for pair in enumerate(stacks[m])):
            a, b = (0.1 * random.standard_normal(shape, "f4") for shape in ((4, weight.shape[1]), (len(weight), 4)))
            weight += torch.from_numpy(2 * b @ a)
            name = f"base_model.model.model.layers.{n}.mlp.experts.{expert}.{module}"
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": rf".*experts\.\d+\.({'|'.join(modules)})"}
    write_json(tmp_path / "adapter_config.json", config)
    save_file(tensors, tmp_path / WEIGHTS)
    assert_matches(base, tmp_path, model)


def test_the_transposed_factors_of_peft_0_18(tmp_path, family):
    """It added einsum("ore,eri->eio", B, A) to the weights, where later versions add "eoi"."""
    base = family("qwen3 moe")[0]
    adapter = make_adapter(tmp_path, base, target_modules=[], target_parameters=STACKS)
    model, tensors, random = reference_model(base), load_file(adapter / WEIGHTS), np.random.default_rng(0)
    for key in [key for key in tensors if "lora_A" in key]:
        experts = model.model.layers[int(key.split(".")[4])].mlp.experts
        weight = (experts.gate_up_proj if "base_layer" in key else experts.down_proj).data
        count, rows, columns = weight.shape
        a, b = (0.1 * random.standard_normal(shape, "f4") for shape in ((count, 4, rows), (columns, 4, count)))
        weight += torch.from_numpy(2 * np.einsum("ore,eri->eio", b, a))
        tensors |= {key: a.reshape(-1, rows), key.replace("lora_A", "lora_B"): b.reshape(columns, -1)}
    save_file(tensors, adapter / WEIGHTS)
    assert_matches(base, adapter, model)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_base_with_its_experts_saved_either_way(tmp_path, family, is_stacked):
    base, adapter = family("qwen3 moe")
    reference_model(base).save_pretrained(tmp_path, save_original_format=not is_stacked)
    make_tokenizer().save_pretrained(tmp_path)
    assert ("model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "model.safetensors")) == is_stacked
    assert_matches(tmp_path, adapter, reference_model(base, adapter))


def test_the_text_half_of_a_multimodal_mixture(tmp_path):
    base, auto = make_family(tmp_path / "base", "qwen3.5 moe", multimodal=True), auto_class(True)
    adapter = make_adapter(tmp_path / "lora", base, auto=auto, target_modules=["q_proj"], target_parameters=STACKS)
    assert_matches(base, adapter, reference_model(base, adapter, auto=auto))


@pytest.mark.parametrize("name", MIXTURES)
def test_bitsandbytes_leaves_routers_and_experts_alone_and_so_does_the_estimate(family, name):
    from bitsandbytes.nn import Params4bit
    from transformers import BitsAndBytesConfig

    base, adapter = family(name)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = auto_class(False).from_pretrained(base, quantization_config=four_bits, device_map="cpu")
    quantised = sum(p.quant_state.shape.numel() for p in model.parameters() if isinstance(p, Params4bit))
    config = json.loads((base / "config.json").read_bytes())
    assert shape_of(config).linear_parameters - shape_of(config).bare_parameters == quantised
    assert make_plan(Settings(adapters=(str(adapter),))).runner == "fast"
    assert "experts" in why_not(config, [], Precision(), "cuda:0")
