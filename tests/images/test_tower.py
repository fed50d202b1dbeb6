"""The vision tower's features, against transformers + peft in fp32."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import IA3Config, PeftModel
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from llmctl.adapters.read import read_adapter
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.runners.tower import support
from llmctl.runners.tower.cpu import CpuTowerOperations
from llmctl.runners.tower.gpu import GpuTowerOperations
from llmctl.runners.tower.tower import Tower
from support.hf import plain_adapter, plain_config
from support.tiny import make_adapter, reference_model
from support.towers import TOWERS, error, finish, inputs_for, make_tower_base, open_tower, placed, reference_features
from support.vision import AUTO, with_seeing_adapters

EXACT = 2e-5
both_devices = pytest.mark.parametrize("in_torch", [False, True], ids=["kernels", "torch"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives a base, and a LoRA on all of its linear layers, whose key in a tower is "lora"."""
    return with_seeing_adapters(make_tower_base, tmp_path_factory)


@pytest.fixture
def thin_slices(monkeypatch):
    """Cuts even a tiny tower's work into many slices."""
    monkeypatch.setattr(CpuTowerOperations, "slice_work", 10**6)
    monkeypatch.setattr(GpuTowerOperations, "slice_work", 10**6)


def encode(tower, inputs, adapter=None):
    return finish(tower.encode(placed(inputs), adapter))


@both_devices
@pytest.mark.parametrize("name", TOWERS)
def test_features_are_those_of_transformers_with_and_without_a_lora(tiny, thin_slices, name, in_torch):
    base, lora = tiny(name)
    inputs = inputs_for(name)
    tower = open_tower(base, lora, in_torch=in_torch)
    adapted = reference_features(reference_model(base, lora, auto=AUTO), inputs)
    bare = reference_features(reference_model(base, auto=AUTO), inputs)
    assert error(adapted, bare) > 0.01
    assert error(encode(tower, inputs, "lora"), adapted) < EXACT
    assert error(encode(tower, inputs), bare) < EXACT


@pytest.mark.parametrize(("in_torch", "dtype"), [(False, "auto"), (True, "bf16"), (True, "fp16")])
@pytest.mark.parametrize("name", TOWERS)
def test_the_usual_arithmetic_is_no_coarser_than_training_in_bf16(tiny, name, in_torch, dtype):
    base, lora = tiny(name)
    inputs = inputs_for(name)
    model = reference_model(base, lora, auto=AUTO)
    expected = reference_features(model, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        in_training = reference_features(model.bfloat16(), inputs)
    features = encode(open_tower(base, lora, in_torch=in_torch, dtype=dtype), inputs, "lora")
    assert error(features, expected) < 1.2 * error(in_training, expected)


@both_devices
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("qwen3-vl", {"target_modules": ["proj", "qkv", "pos_embed"]}),  # The patches' convolution is a "proj" too.
        ("qwen3-vl", {"target_modules": ["proj", "linear_fc1"], "use_dora": True}),
        (
            "qwen3-vl",
            {"target_modules": ["qkv"], "lora_bias": True, "use_rslora": True, "rank_pattern": {"1.attn.qkv": 7}},
        ),
        ("qwen3-vl", {"target_modules": ["qkv"], "bias": "all"}),
        ("qwen3-vl", {"target_modules": ["q_proj"], "modules_to_save": ["merger", "pos_embed", "patch_embed"]}),
        ("gemma3", {"target_modules": ["patch_embedding", "fc1"], "modules_to_save": ["multi_modal_projector"]}),
    ],
    ids=["convolution and table", "dora", "scales and bias", "biases", "saved modules", "saved projector"],
)
def test_each_kind_of_tensor_applies_and_leaves_the_base_alone(tiny, tmp_path, name, lora, in_torch):
    base, _ = tiny(name)
    folder = make_adapter(tmp_path / "lora", base, auto=AUTO, **lora)
    inputs = inputs_for(name)
    tower = open_tower(base, folder, in_torch=in_torch)
    assert (
        error(encode(tower, inputs, "lora"), reference_features(reference_model(base, folder, auto=AUTO), inputs))
        < EXACT
    )
    assert error(encode(tower, inputs), reference_features(reference_model(base, auto=AUTO), inputs)) < EXACT


def test_a_tower_in_a_second_file_replaces_the_bases_even_if_that_is_quantised(tiny, tmp_path):
    base, _ = tiny("qwen3.5")
    folder = make_adapter(tmp_path / "lora", base, auto=AUTO, target_modules=["q_proj"])
    model = reference_model(base, auto=AUTO)
    trained = {key: value for key, value in model.state_dict().items() if "visual" in key}
    for value in trained.values():
        value.add_(0.05 * torch.randn_like(value))
    save_file(trained, folder / "vit.safetensors")
    inputs = inputs_for("qwen3.5")
    assert (
        error(encode(open_tower(base, folder, quant="nf4"), inputs, "lora"), reference_features(model, inputs)) < EXACT
    )


@both_devices
@pytest.mark.parametrize(
    ("precision", "is_plain", "unquantised"),
    [
        ({"quant": "nf4"}, False, ()),
        ({"quant": "fp4", "double_quant": False}, False, ()),
        ({"quant": "nf4", "skip_modules": ("merger", "model.visual.blocks.1.mlp")}, False, ("merger", "blocks.1.mlp")),
        ({"quant": "nf4"}, True, ("visual",)),
    ],
    ids=["nf4", "fp4", "skipped modules", "plain tower"],
)
def test_the_tower_is_quantised_as_it_was_in_training(tiny, precision, is_plain, unquantised, in_torch):
    base, lora = tiny("qwen3.5")
    model = reference_model(base, auto=AUTO)
    options = {"quant_type": precision["quant"], "compress_statistics": precision.get("double_quant", True)}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not any(part in name for part in unquantised):
            module.weight.data = dequantize_4bit(*quantize_4bit(module.weight.data, **options)).view_as(module.weight)
    tower = Tower(replace(plain_config(base, **precision), plain_towers=is_plain), in_torch=in_torch)
    tower.add_adapter("lora", plain_adapter(lora))
    inputs = inputs_for("qwen3.5")
    assert (
        error(encode(tower, inputs, "lora"), reference_features(PeftModel.from_pretrained(model, lora), inputs)) < EXACT
    )


@both_devices
def test_a_tower_that_is_stored_in_4_bits_runs_on_its_codes(tiny, tmp_path, in_torch):
    base, _ = tiny("qwen3.5")
    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AUTO.from_pretrained(base, quantization_config=quantisation).save_pretrained(tmp_path)
    tower = open_tower(tmp_path, in_torch=in_torch, quant="nf4", prequantised=True)
    inputs = inputs_for("qwen3.5")
    assert (
        error(encode(tower, inputs), reference_features(reference_model(base, quant="nf4", auto=AUTO), inputs)) < EXACT
    )


def test_an_adapter_with_the_names_of_an_older_transformers_applies(tiny):
    base, lora = tiny("gemma3")

    def with_old_names(arrays):
        return {key.replace(".model.vision_tower.", ".vision_tower.vision_model."): x for key, x in arrays.items()}

    tower = open_tower(base, lora)
    old = plain_adapter(lora, with_old_names)
    tower.add_adapter("old", old)
    assert any("vision_tower.vision_model.encoder" in key for key in old.tensors)
    inputs = inputs_for("gemma3")
    assert np.array_equal(encode(tower, inputs, "old"), encode(tower, inputs, "lora"))


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("blocks.9.attn.qkv.lora_A.weight", (4, 64)),
        ("blocks.0.attn.qkv.lora_A.weight", (4, 65)),
        ("merger.norm.weight", (3,)),
        ("merger.surprise", (64,)),
    ],
)
def test_a_tensor_with_no_place_is_refused_by_name(tiny, key, shape):
    base, lora = tiny("qwen3.5")
    stray = {f"base_model.model.model.visual.{key}": np.ones(shape, np.float32)}
    adapter = plain_adapter(lora, lambda arrays: arrays | stray)
    with pytest.raises(LlmctlError) as refusal:
        open_tower(base).add_adapter("lora", adapter)
    module = key.partition(".lora_")[0]
    assert refusal.value.code == "unsupported" and module in refusal.value.message
    assert module in support.why_not(plain_config(base).base.config, [adapter])


def test_support_is_known_from_the_config_alone(tiny, tmp_path):
    base, lora = tiny("qwen3.5")
    config = plain_config(base).base.config
    other_method = make_adapter(tmp_path, base, IA3Config(target_modules=["qkv"], feedforward_modules=[]), auto=AUTO)
    assert support.why_not(config, [plain_adapter(lora)]) is None
    assert "IA3" in support.why_not(config, [read_adapter("ia3", other_method).adapter])
    assert "llava" in support.why_not(config | {"model_type": "llava"}, [])


def test_a_base_without_its_towers_weights_is_named_as_incomplete(tiny, tmp_path):
    base = shutil.copytree(tiny("qwen3.5")[0], tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file({key: value for key, value in tensors.items() if "merger" not in key}, base / "cut.safetensors")
    del tensors
    (base / "cut.safetensors").replace(base / "model.safetensors")
    with pytest.raises(LlmctlError) as refusal:
        open_tower(base)
    assert refusal.value.code == "base_weights_missing"


def test_encodings_that_take_turns_give_the_bits_that_each_gives_alone(tiny, thin_slices):
    base, lora = tiny("qwen2.5-vl")
    images = [placed(inputs_for("qwen2.5-vl", seed), key=str(seed)) for seed in range(3)]
    alone = finish(open_tower(base, lora, dtype="auto").encode(images[0], "lora"))
    tower = Tower(replace(plain_config(base, dtype="auto"), threads=3))
    tower.add_adapter("lora", plain_adapter(lora))
    encodings = [tower.encode(image, adapter) for image, adapter in zip(images, ["lora", None, "lora"], strict=True)]
    for _ in range(10):
        for encoding in encodings:
            next(encoding)
    encodings[2].close()
    assert np.array_equal(finish(encodings[0]), alone)
    assert list(tower.encode(images[2], "lora")), "Half an encoding was cached."


def test_the_cache_serves_the_same_tower_and_keeps_to_its_limit(tiny, tmp_path, monkeypatch):
    base, lora = tiny("qwen3.5")
    text_only = make_adapter(tmp_path / "text", base, auto=AUTO, target_modules=["q_proj"])
    tower = open_tower(base, lora, text_only)
    first, second, third = (placed(inputs_for("qwen3.5", seed), key=str(seed)) for seed in range(3))

    def is_cached(image, adapter=None):
        return not list(tower.encode(image, adapter))

    monkeypatch.setattr(limits, "IMAGE_CACHE_BYTES", 2 * finish(tower.encode(first, None)).nbytes)
    assert [is_cached(first), is_cached(first, "text"), is_cached(first, "lora")] == [True, True, False]
    tower.remove_adapter("lora")
    tower.add_adapter("lora", plain_adapter(lora))
    assert not is_cached(first, "lora")
    assert [is_cached(image) for image in (second, third, second, first, second)] == [False, False, True, False, True]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for CUDA's device guard is for Linux's torch")
def test_every_tower_runs_on_a_fake_card_in_both_16_bit_types(tiny):
    """Fake tensors show mixed devices, wrong shapes and types, and reads of values."""
    folders = {name: [str(folder) for folder in tiny(name)] for name in TOWERS}
    command = [sys.executable, "-m", "support.fake_tower", json.dumps(folders)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    for name in TOWERS:
        shape = list(encode(open_tower(tiny(name)[0]), inputs_for(name)).shape[1:])
        assert results[name] == [["cuda:0", "torch.bfloat16", shape], ["cuda:0", "torch.float16", shape]]


def test_a_tower_on_the_cpu_loads_without_torch(tiny):
    base, _ = tiny("qwen3.5")
    program = f"""
import json, pathlib, sys
from llmctl.bases.base import Base
from llmctl.runners.config import RunnerConfig
from llmctl.runners.tower.tower import Tower
folder = pathlib.Path({str(base)!r})
Tower(RunnerConfig(base=Base(folder=folder, config=json.loads((folder / "config.json").read_bytes()))))
print(json.dumps(sorted(sys.modules.keys() & {{"torch", "transformers"}})))
"""
    assert json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) == []
