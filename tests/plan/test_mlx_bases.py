"""Bases that MLX quantised: the codes against MLX's own values, and whole models against transformers + peft."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llmctl.bases import mlx
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Setup
from llmctl.files.tensors import open_tensors
from support.cli import invoke
from support.families import make_family
from support.fast import logprobs
from support.folders import plan_for, write_json
from support.tiny import make_adapter, make_base, make_tokenizer, reference_logprobs, reference_model

# For each number of bits, what mlx.core.quantize gave a random matrix, and as `values` what mlx.core.dequantize did.
RECORDED = Path(__file__).with_name("mlx_codes.safetensors")
IDS = np.random.default_rng(0).integers(3, 259, 40).tolist()
EXPERTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def test_codes_stand_for_the_values_that_mlx_gives_them():
    by_module = {str(bits): {"bits": bits, "group_size": 32} for bits in (2, 3, 5, 6, 8)}
    tensors = mlx.stock_weights(open_tensors(RECORDED), {"bits": 4, "group_size": 64} | by_module)
    for bits in (2, 3, 4, 5, 6, 8):
        wanted = tensors[f"{bits}.values"].read()
        np.testing.assert_allclose(tensors[f"{bits}.weight"].read(), wanted, atol=1e-6)
        np.testing.assert_allclose(tensors[f"{bits}.weight"].read_rows(1, 2), wanted[1:2], atol=1e-6)


def test_codes_that_the_config_misdescribes_are_refused():
    with pytest.raises(LlmctlError) as raised:
        mlx.stock_weights(open_tensors(RECORDED), {"bits": 4, "group_size": 64})
    assert raised.value.code == "bad_config"


def quantise(base, folder, bits):
    """Saves a base in `folder` as mlx-lm lays it out, and leaves in `base` the values that the codes stand for."""
    rounded, stored = load_file(base / "model.safetensors"), {}
    for key, weight in rounded.items():
        if weight.ndim != 2:
            stored[key] = weight.swapaxes(1, 2).copy() if weight.ndim == 3 else weight
            continue
        groups = weight.reshape(len(weight), -1, 64)
        biases, scales = groups.min(-1), np.ptp(groups, axis=-1) / (2**bits - 1)
        codes = np.rint((groups - biases[..., None]) / scales[..., None])
        rounded[key] = (codes * scales[..., None] + biases[..., None]).reshape(weight.shape)
        shifted = codes.astype(np.uint32).reshape(len(weight), -1, 32 // bits) << np.arange(0, 32, bits, np.uint32)
        parts = {"weight": shifted.sum(-1, np.uint32), "scales": scales, "biases": biases}
        stored |= {key.replace("weight", part): values for part, values in parts.items()}
    for key in [key for key in stored if ".experts.0." in key]:
        block, _, rest = key.partition(".experts.0.")
        stack = np.stack([stored.pop(f"{block}.experts.{expert}.{rest}") for expert in range(6)])
        stored[f"{block}.switch_mlp.{EXPERTS[rest[:2]]}{rest[2:]}"] = stack
    save_file(rounded, base / "model.safetensors", {"format": "pt"})
    make_tokenizer().save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "mlx"})
    settings = {key: {"group_size": 64, "bits": bits} for key in ("quantization", "quantization_config")}
    write_json(folder / "config.json", json.loads((base / "config.json").read_bytes()) | settings)
    return folder


@pytest.mark.parametrize(("name", "bits"), [("lfm2", 4), ("mixtral moe", 8)])
def test_an_adapter_runs_on_the_weights_that_the_base_holds(tmp_path, name, bits):
    base = make_family(tmp_path / "base", name)
    stored = quantise(base, tmp_path / "mlx", bits)
    adapter = make_adapter(tmp_path / "qlora", base, target_modules=["q_proj"])  # Its name alone would suggest NF4.
    ours = logprobs(IDS, model=str(stored), adapters=(str(adapter),), dtype="fp32")
    assert np.abs(ours - reference_logprobs(reference_model(base, adapter), IDS)).max() < 3e-4
    setup = plan_for(adapter, model=stored).setup
    assert setup.mlx_bits == bits and "precision" not in setup.guesses and Setup.from_json(setup.to_json()).mlx_bits
    assert plan_for(adapter, model=stored, quant="nf4").precision.quant == "nf4"


def test_a_multimodal_base_runs_as_its_language_model_with_mlx_lms_shift_of_the_norms_undone(tmp_path):
    base = make_family(tmp_path / "base", "qwen3.5")
    stored = quantise(base, tmp_path / "mlx", 4)
    tensors = {"vision_tower.blocks.0.norm1.weight": np.ones(4, np.float32)}
    for key, values in load_file(stored / "model.safetensors").items():
        is_shifted = key.endswith("norm.weight") and "linear_attn" not in key
        name = "language_model." + key.replace("model.language_model.", "model.")
        tensors[name] = values + 1 if is_shifted else values
    save_file(tensors, stored / "model.safetensors")
    text = json.loads((base / "config.json").read_bytes())
    outer = {"model_type": "qwen3_5", "vision_config": {"depth": 1}, "quantization": {"group_size": 64, "bits": 4}}
    write_json(stored / "config.json", outer | {"text_config": text})
    wanted = reference_logprobs(reference_model(base), IDS)
    assert np.abs(logprobs(IDS, model=str(stored), dtype="fp32") - wanted).max() < 3e-4
    assert not plan_for(model=stored).base.has_tower


def test_merge_writes_a_plain_model_of_those_weights(tmp_path):
    base = make_base(tmp_path / "base")
    stored = quantise(base, tmp_path / "mlx", 4)
    adapter = make_adapter(tmp_path / "lora", base)
    done = invoke("merge", "-a", adapter, "-m", stored, "-o", tmp_path / "merged", "--no-check")
    assert done.returncode == 0, done.stderr
    ours = reference_logprobs(reference_model(tmp_path / "merged"), IDS)
    assert np.abs(ours - reference_logprobs(reference_model(base, adapter), IDS)).max() < 3e-4
