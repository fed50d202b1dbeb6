"""Each family on the fast CPU runner, against transformers + peft in fp32, on random weights."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import BitsAndBytesConfig

from llmctl import loader
from llmctl.api.open import open_engine
from llmctl.core.precision import Precision
from llmctl.core.request import Request, Sampling
from llmctl.models.families import read_architecture
from llmctl.models.names import text_name
from llmctl.planning.planner import make_plan
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.checkpoint import Checkpoint
from llmctl.runners.fast.support import why_not
from llmctl.settings import Settings
from support.families import FAMILIES, FULL, LINEAR, MIXTURES, SLIDING, STACKS, auto_class, layers, make_family
from support.fast import logprobs, mean_kl
from support.folders import write_json
from support.tiny import make_adapter, make_tokenizer, reference_logprobs, reference_model

IDS = np.random.default_rng(0).integers(3, 259, 150).tolist()  # Past every window, two pages and a step.
EXACT = {"quant": "none", "dtype": "fp32"}
WITH_TOWERS = ["gemma3", "qwen3.5", "gemma4 small", "ministral3"]


def assert_matches(base, adapter, wanted, ids=IDS, **more):
    assert np.abs(logprobs(ids, 37, model=str(base), adapters=(str(adapter),), **EXACT, **more) - wanted).max() < 3e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_with_every_kernel_set(family, name, monkeypatch):
    base, adapter = family(name)
    wanted = reference_logprobs(reference_model(base, adapter), IDS)
    for kernels in _kernels.instruction_sets():
        monkeypatch.setenv("LLMCTL_KERNELS", kernels)
        assert_matches(base, adapter, wanted)


PUBLISHED_HEADS = {
    "gemma3": {"head_dim": 256, "query_pre_attn_scalar": 256, "num_key_value_heads": 1} | layers(SLIDING, FULL),
    "qwen3.5": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128} | layers(LINEAR, FULL),
    "gemma4 small": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8, "num_key_value_heads": 1},
    "ministral3": {"head_dim": 128},
    "gemma2": {"head_dim": 256, "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0},
    "lfm2": {"hidden_size": 128, "num_attention_heads": 2},
    "phi3": {
        "hidden_size": 192,
        "num_attention_heads": 2,
        "sliding_window": 47,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75},
    },
}


@pytest.mark.parametrize("name", PUBLISHED_HEADS)
def test_the_published_head_sizes_in_bf16_files_with_dora(tmp_path, name):
    base = make_family(tmp_path / "base", name, dtype=torch.bfloat16, **PUBLISHED_HEADS[name])
    adapter = make_adapter(tmp_path / "dora", base, use_dora=True)
    wanted = reference_logprobs(reference_model(base, adapter), IDS)
    assert_matches(base, adapter, wanted)
    assert mean_kl(wanted, logprobs(IDS, adapters=(str(adapter),), quant="none")) < 2e-4


def test_delta_net_heads_that_fill_no_tile(tmp_path):
    base = make_family(tmp_path / "base", "qwen3.5", linear_value_head_dim=21, linear_conv_kernel_dim=2)
    adapter = make_adapter(tmp_path / "lora", base)
    assert_matches(base, adapter, reference_logprobs(reference_model(base, adapter), IDS))


def test_lfm2_with_the_first_models_names_in_its_config_and_channels_that_fill_no_tile(tmp_path):
    base = make_family(tmp_path / "base", "lfm2", hidden_size=72, conv_L_cache=4)
    config = json.loads((base / "config.json").read_bytes())
    for name in ("layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters"):
        del config[name]
    write_json(base / "config.json", config | {"full_attn_idxs": [1], "block_ff_dim": 160, "tie_embedding": True})
    adapter = make_adapter(tmp_path / "lora", base)
    assert_matches(base, adapter, reference_logprobs(reference_model(base, adapter), IDS))


def test_smollm3_stretches_only_the_layers_that_have_rope(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
    base = make_family(tmp_path / "base", "smollm3", no_rope_layers=[0, 1], rope_parameters=yarn)
    adapter = make_adapter(tmp_path / "lora", base)
    assert_matches(base, adapter, reference_logprobs(reference_model(base, adapter), IDS))


def test_capped_scores_go_to_transformers_on_a_card(family):
    config = json.loads((family("gemma2")[0] / "config.json").read_bytes())
    assert why_not(config, [], Precision(), "cuda:0")
    assert not why_not(config | {"attn_logit_softcapping": None}, [], Precision(), "cuda:0")


@pytest.mark.parametrize("name", FAMILIES)
def test_quantised_as_in_training(tmp_path, family, name):
    base, adapter = family(name)
    if name in MIXTURES:  # Every expert is chosen: a random router's near ties would tip at any rounding.
        base = make_family(tmp_path / "base", name, num_experts_per_tok=6)
        adapter = make_adapter(tmp_path / "lora", base, target_parameters=STACKS)
    wanted = {q: reference_logprobs(reference_model(base, adapter, q), IDS) for q in ("nf4", "fp4", "none")}
    for quant in ("nf4", "fp4"):
        ours = logprobs(IDS, adapters=(str(adapter),), quant=quant)
        near = mean_kl(wanted[quant], ours)
        assert near < 0.01 and mean_kl(wanted["none"], ours) > 20 * near
    assert 0 < mean_kl(wanted["none"], logprobs(IDS, adapters=(str(adapter),), quant="int8")) < 0.01


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_the_text_half_of_a_multimodal_checkpoint_with_either_class_of_adapter(tmp_path, family, name):
    base, auto = make_family(tmp_path / "base", name, multimodal=True), auto_class(True)
    patterns = {"rank_pattern": {r"language_model.layers.1.mlp.up_proj": 7}, "alpha_pattern": {"down_proj": 3}}
    adapter = make_adapter(tmp_path / "lora", base, auto=auto, **patterns)
    assert_matches(base, adapter, reference_logprobs(reference_model(base, adapter, auto=auto), IDS))
    plan = make_plan(Settings(adapters=(str(adapter),)))
    assert plan.runner == "fast" and not [problem for problem in plan.problems if problem.severity == "error"]
    assert "vision_dropped" in {problem.code for problem in plan.problems}

    text_base, text_adapter = family(name)
    text = reference_model(text_base)
    whole = reference_model(base, auto=auto)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    text.save_pretrained(tmp_path / "text")
    assert_matches(base, text_adapter, reference_logprobs(reference_model(tmp_path / "text", text_adapter), IDS))


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "gemma4 small"])
def test_a_multimodal_base_saved_in_four_bits_and_its_skip_list_on_the_float_one(tmp_path, name):
    from bitsandbytes.nn import Linear4bit

    base, auto = make_family(tmp_path / "base", name, multimodal=True), auto_class(True)
    skipped = ["lm_head", "model.language_model.layers.1.mlp", "in_proj_a", "per_layer_input_gate"]
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped
    )
    stored = auto.from_pretrained(base, quantization_config=config, device_map="cpu")
    stored.save_pretrained(tmp_path / "4bit")
    make_tokenizer().save_pretrained(tmp_path / "4bit")
    quantised = {f"{name}.weight" for name, module in stored.named_modules() if isinstance(module, Linear4bit)}
    reference, plain = reference_model(base, quant="nf4", auto=auto), reference_model(base, auto=auto).state_dict()
    all_quantised = reference_logprobs(reference, IDS)
    reference.load_state_dict({key: value for key, value in plain.items() if key not in quantised}, strict=False)
    ours = logprobs(IDS, model=str(tmp_path / "4bit"))
    assert 3 * mean_kl(reference_logprobs(reference, IDS), ours) < mean_kl(all_quantised, ours)

    plan = loader.prepare(make_plan(Settings(model=str(base), quant="nf4")))
    architecture = read_architecture(plan.base.config)
    checkpoint = Checkpoint(plan.base, architecture, replace(plan.precision, skip_modules=tuple(skipped)))
    wanted = {text_name(key).removesuffix(".weight") for key in quantised if "language_model" in key}
    assert set(filter(checkpoint.is_quantised, architecture.linears)) == wanted


def test_a_lora_on_gemmas_scaled_embedding_and_a_saved_head(tmp_path, family):
    base, _ = family("gemma4 small")
    adapter = make_adapter(tmp_path, base, target_modules=["embed_tokens", "q_proj"], modules_to_save=["lm_head"])
    assert_matches(base, adapter, reference_logprobs(reference_model(base, adapter), IDS))


def test_tensors_for_the_keys_of_layers_that_share_them_are_named_and_left_out(tmp_path, family):
    """Gemma 4's first class in transformers had those modules, and never ran them."""
    base, _ = family("gemma4 small")
    adapter = make_adapter(tmp_path, base, target_modules=["q_proj", "k_proj"])
    wanted = reference_logprobs(reference_model(base, adapter), IDS)
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors |= {key.replace("layers.0", "layers.3"): value for key, value in tensors.items() if "0.self_attn.k" in key}
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert_matches(base, adapter, wanted)
    problems = make_plan(Settings(adapters=(str(adapter),))).problems
    [unused] = [problem for problem in problems if problem.code == "unused_tensor"]
    assert "layers.3.self_attn.k_proj" in unused.message


def test_longrope_takes_the_long_angles_for_all_of_a_sequence_that_passes_the_switch(family):
    base, adapter = family("phi3")
    reference, long = reference_model(base, adapter), IDS + IDS[:20]
    assert_matches(base, adapter, reference_logprobs(reference, long), long, is_long=True)

    with open_engine(Settings(adapters=(str(adapter),), runner="fast", **EXACT)) as engine:
        for prompt in (long[:157], long, long[:150]):  # Across the switch; and no cache serves the other side of it.
            sampling = Sampling(temperature=0, max_tokens=6, ignore_eos=True)
            ids = list(prompt)
            for score in engine.submit(Request(prompt=prompt, sampling=sampling, logprobs=0)).result().scores:
                assert score.logprob == pytest.approx(reference_logprobs(reference, ids)[-1, score.id], abs=3e-4)
                ids.append(score.id)


def test_a_warm_start_imports_no_model_library(family):
    adapters = [str(family(name)[1]) for name in ("qwen3.5", "gemma4 small")]
    for adapter in adapters:
        with open_engine(Settings(adapters=(adapter,), quant="nf4")):
            pass
    program = (
        "import sys; from llmctl.cli.main import run;"
        "codes = [run(['generate', '-a', a, '--quant', 'nf4', '--max-tokens', '2', 'hi']) for a in sys.argv[1:]];"
        "print(codes, sorted({'torch', 'transformers', 'peft', 'bitsandbytes'} & set(sys.modules)), file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", program, *adapters], capture_output=True, text=True)
    assert done.stderr.endswith("[0, 0] []\n")
