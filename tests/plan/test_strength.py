"""--strength, held to transformers + peft with the merged weights moved part of the way from the base's."""

import json
import shutil

import numpy as np
import pytest
import torch

from llmctl.api.open import open_engine
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.request import Request, Sampling
from llmctl.planning.planner import make_plan
from llmctl.settings import Settings
from support.cli import invoke, refusal
from support.hf import random_ids
from support.kinds import KINDS
from support.tiny import make_adapter, make_base, reference_logprobs, reference_model

IDS = random_ids(24)
SCALABLE = ["lora", "rslora", "patterns", "embedding", "head", "adalora", "ia3"]
REFUSED = ["dora", "saved", "saved_head", "saved_tied", "tokens", "pissa", "olora", "prompt", "prefix", "p_tuning"]


def interpolated(base, adapter, strength):
    """Returns the model whose every weight is the base's, plus `strength` times what merging the adapter adds."""
    model = reference_model(base)
    merged = reference_model(base, adapter).merge_and_unload().state_dict()
    model.load_state_dict({key: torch.lerp(value, merged[key], strength) for key, value in model.state_dict().items()})
    return model


def expected_scores(model):
    return reference_logprobs(model, IDS)[np.arange(len(IDS) - 1), IDS[1:]]


def scores(engine, model=None):
    request = Request(prompt=IDS, model=model, score_prompt=True, sampling=Sampling(max_tokens=0))
    return [token.logprob for token in engine.submit(request).result().prompt_scores[1:]]


def settings_of(adapter, strength, **options):
    exact = {"runner": "transformers", "dtype": "fp32", "quant": "none"}
    return Settings(adapters=(str(adapter),), strength=strength, **exact | options)


@pytest.mark.parametrize(("kind", "strength"), [*((kind, 0.4) for kind in SCALABLE), ("lora", 1.5), ("adalora", 0.0)])
def test_each_kind_is_scaled_as_its_merged_weights_would_be(tiny_base, tmp_path, kind, strength):
    adapter = make_adapter(tmp_path / kind, tiny_base, KINDS[kind]())
    with open_engine(settings_of(adapter, strength)) as engine:
        actual = scores(engine)
    np.testing.assert_allclose(actual, expected_scores(interpolated(tiny_base, adapter, strength)), atol=3e-4)
    assert np.abs(actual - expected_scores(reference_model(tiny_base, adapter))).max() > 3e-3


@pytest.mark.parametrize("strength", [0.0, 0.5])
def test_the_fast_runner_scales_a_lora_on_stacked_experts(family, strength):
    base, adapter = family("qwen3 moe")
    with open_engine(settings_of(adapter, strength, runner="fast", dtype="auto")) as engine:
        actual = np.array(scores(engine))
    error = np.median(np.abs(actual - expected_scores(interpolated(base, adapter, strength))))
    assert error < np.median(np.abs(actual - expected_scores(reference_model(base, adapter)))) / 5


def test_pissa_is_scaled_once_its_start_is_known(tiny_base, tmp_path):
    import peft

    adapter = make_adapter(tmp_path / "run", tiny_base, KINDS["pissa"]())
    peft.get_peft_model(reference_model(tiny_base), KINDS["pissa"]()).save_pretrained(adapter / "pissa_init")
    with open_engine(settings_of(adapter, 0.4)) as engine:
        np.testing.assert_allclose(scores(engine), expected_scores(interpolated(tiny_base, adapter, 0.4)), atol=1e-3)


@pytest.mark.parametrize("kind", REFUSED)
def test_an_adapter_that_would_be_scaled_only_in_part_is_refused(tiny_base, tmp_path, kind):
    adapter = make_adapter(tmp_path / kind, tiny_base, KINDS[kind]())
    assert refusal("generate", "-a", adapter, "--strength", 0.5, "hi")[0] == "not_scalable"
    assert "not_scalable" not in [problem.code for problem in make_plan(settings_of(adapter, 1)).problems]


def test_biases_of_the_lora_are_scaled_and_those_of_the_base_are_refused(tmp_path):
    base = make_base(tmp_path / "base", "qwen2")
    adapter = make_adapter(tmp_path / "lora_bias", base, KINDS["lora_bias"]())
    with open_engine(settings_of(adapter, 0.4)) as engine:
        np.testing.assert_allclose(scores(engine), expected_scores(interpolated(base, adapter, 0.4)), atol=3e-4)
    biases = make_adapter(tmp_path / "biases", base, KINDS["biases"]())
    assert refusal("generate", "-a", biases, "--strength", 0.5, "hi")[0] == "not_scalable"


def test_a_server_scales_the_adapters_that_it_loads_later(tiny_base, tiny_adapter, tmp_path):
    settings = Settings(model=str(tiny_base), strength=0.5, runner="transformers", dtype="fp32")
    with open_engine(settings, serving=True) as engine:
        engine.load_adapter("late", str(tiny_adapter))
        expected = expected_scores(interpolated(tiny_base, tiny_adapter, 0.5))
        np.testing.assert_allclose(scores(engine, "late"), expected, atol=3e-4)
        assert engine.info.model("late").setup.strength.value == 0.5
        with pytest.raises(LlmctlError) as refused:
            engine.load_adapter("dora", str(make_adapter(tmp_path / "dora", tiny_base, use_dora=True)))
    assert refused.value.code == "not_scalable"


def test_only_a_strength_other_than_one_changes_the_digest_and_the_fingerprint(tiny_adapter):
    digests = []
    fingerprints = []
    for options in ({}, {"strength": 1}, {"strength": 0.5}, {"strength": 0.6}):
        settings = Settings(adapters=(str(tiny_adapter),), **options)
        digests.append(make_plan(settings).adapters[0].digest)
        with open_engine(settings) as engine:
            fingerprints.append(engine.info.model(None).fingerprint)
    for values in (digests, fingerprints):
        assert values[0] == values[1] and len(set(values)) == 3


def test_a_merged_model_has_the_scaled_weights_and_says_so(tiny_base, tiny_adapter, tmp_path):
    done = invoke("merge", "-a", tiny_adapter, "--strength", 0.5, "--dtype", "fp32", "-o", tmp_path / "merged")
    assert done.returncode == 0, done.stderr
    expected = expected_scores(interpolated(tiny_base, tiny_adapter, 0.5))
    np.testing.assert_allclose(expected_scores(reference_model(tmp_path / "merged")), expected, atol=3e-4)
    setup = make_plan(Settings(model=str(tmp_path / "merged"))).setup
    assert setup.strength.value == 0.5 and "strength" in setup.overruled and not setup.is_as_trained
    assert refusal("generate", "-m", tmp_path / "merged", "--strength", 0.5, "hi")[0] == "strength_unused"


def test_an_export_has_the_scaled_weights(tiny_base, tiny_adapter, tmp_path):
    import gguf

    file = tmp_path / "half.gguf"
    done = invoke("export", "-a", tiny_adapter, "--strength", 0.5, "--type", "f16", "--no-check", "-o", file, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["setup"]["strength"]["value"] == 0.5
    written = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "blk.1.ffn_up.weight")
    expected = interpolated(tiny_base, tiny_adapter, 0.5).model.layers[1].mlp.up_proj.weight.detach()
    np.testing.assert_allclose(written.data, expected.numpy(), atol=1e-3)


def test_inspection_shows_the_strength_and_save_does_not_keep_it(tiny_adapter, tmp_path):
    adapter = shutil.copytree(tiny_adapter, tmp_path / "lora")
    report = json.loads(invoke("inspect-adapter", adapter, "--strength", 0.25, "--save", "--json").stdout)
    assert (report["alpha"], report["scale"], report["setup"]["strength"]["value"]) == (8, 0.5, 0.25)
    saved_when_scaled = (adapter / "llmctl.json").read_bytes()
    (adapter / "llmctl.json").unlink()
    report = json.loads(invoke("inspect-adapter", adapter, "--save", "--json").stdout)
    assert (adapter / "llmctl.json").read_bytes() == saved_when_scaled and "strength" not in report["setup"]


@pytest.mark.parametrize("value", [-0.5, 50, float("nan"), float("inf"), "half"])
def test_an_absurd_strength_is_an_error_from_any_source(tiny_adapter, tmp_path, value):
    assert invoke("generate", "-a", tiny_adapter, "--strength", value, "hi").returncode == 2
    assert invoke("generate", "-a", tiny_adapter, "hi", env={"LLMCTL_STRENGTH": value}).returncode == 2
    (tmp_path / "llmctl.toml").write_text(f"strength = {value!r}\n")
    assert invoke("generate", "-a", tiny_adapter, "hi", cwd=tmp_path).returncode == 2
    with pytest.raises(UsageError):
        open_engine(Settings(adapters=(str(tiny_adapter),), strength=value))
