"""The fast CPU runner against transformers + peft, and against itself in other batches."""

import json
import subprocess
import sys

import numpy as np
import pytest

from llmctl.api.open import open_engine
from llmctl.core.precision import Precision
from llmctl.core.request import Request, Sampling
from llmctl.planning.planner import make_plan
from llmctl.runners.fast.support import why_not
from llmctl.settings import Settings
from support.fast import logprobs, mean_kl
from support.folders import plan_for
from support.tiny import SHAPE, make_adapter, make_base, reference_logprobs, reference_model

IDS = np.random.default_rng(0).integers(3, 259, 150).tolist()


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **more}}


ARCHITECTURES = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "odd sizes": ("llama", {"hidden_size": 24, "intermediate_size": 50, "num_key_value_heads": 1}),
    "linear rope": ("llama", rope("linear")),
    "llama3 rope": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "yarn": ("qwen2", rope("yarn", original_max_position_embeddings=128)),
    "mistral, sliding": ("mistral", {"sliding_window": 70, "head_dim": 24}),
    "qwen2": ("qwen2", {}),
    "qwen2, one layer sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_matches_transformers(tmp_path, name):
    kind, config = ARCHITECTURES[name]
    base = make_base(tmp_path / "base", kind, **config)
    adapter = make_adapter(tmp_path / "lora", base)
    wanted = reference_logprobs(reference_model(base, adapter), IDS)
    assert np.abs(logprobs(IDS, 37, adapters=(str(adapter),), quant="none", dtype="fp32") - wanted).max() < 2e-4


@pytest.mark.parametrize("quant", ["nf4", "fp4"])
@pytest.mark.parametrize("kind", [{}, {"use_dora": True}, {"lora_bias": True}], ids=["lora", "dora", "bias"])
def test_runs_on_the_quantised_base_and_not_on_the_original(tmp_path, quant, kind):
    base = make_base(tmp_path / "base", attention_bias=True, mlp_bias=True)
    adapter = make_adapter(tmp_path / "lora", base, **kind)
    ours = logprobs(IDS, adapters=(str(adapter),), quant=quant)
    near, far = (mean_kl(reference_logprobs(reference_model(base, adapter, q), IDS), ours) for q in (quant, "none"))
    assert near < 0.001 and far > 10 * near


def test_blocks_that_span_rows_keep_their_codes(tmp_path):
    base = make_base(tmp_path, hidden_size=24, intermediate_size=50)
    wanted = reference_logprobs(reference_model(base, quant="nf4"), IDS)
    assert np.abs(logprobs(IDS, model=str(base), quant="nf4", dtype="fp32") - wanted).max() < 1e-3


def test_a_base_saved_in_four_bits_with_skipped_modules(tmp_path, tiny_base):
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    skipped = ["lm_head", "model.layers.0.mlp", "model.layers.1.self_attn.k_proj"]
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped
    )
    model = AutoModelForCausalLM.from_pretrained(tiny_base, quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_base).save_pretrained(tmp_path)
    reference, plain = reference_model(tiny_base, quant="nf4"), reference_model(tiny_base).state_dict()
    reference.load_state_dict({k: v for k, v in plain.items() if k.startswith(tuple(skipped))}, strict=False)
    assert mean_kl(reference_logprobs(reference, IDS), logprobs(IDS, model=str(tmp_path), dtype="fp32")) < 3e-4


@pytest.mark.parametrize(("quant", "most"), [("nf4", 0.01), ("none", 0.002), ("int8", 0.02)])
def test_fidelity_on_a_real_model(smol, example_adapter, quant, most):
    from transformers import AutoTokenizer

    rows = (example_adapter.parent / "validation.jsonl").read_text(encoding="utf-8").splitlines()
    messages = [message for row in rows[:4] for message in json.loads(row)["messages"]]
    messages.append({"role": "user", "content": "请解释一下 def add(a, b): return a + b 是做什么的。"})
    ids = AutoTokenizer.from_pretrained(smol).apply_chat_template(messages)["input_ids"]
    for adapter in (example_adapter, None)[: 1 + (quant == "nf4")]:
        wanted = reference_logprobs(reference_model(smol, adapter, "nf4" if quant == "nf4" else "none"), ids)
        kl = mean_kl(wanted, logprobs(ids, model=str(smol), adapters=(str(adapter),) if adapter else (), quant=quant))
        print(f"{quant}, {'with' if adapter else 'no'} adapter, {len(ids)} tokens: mean KL {kl:.2g}")
        assert kl <= most


@pytest.mark.parametrize("quant", ["nf4", "none"])
def test_an_answer_is_the_same_alone_in_a_batch_and_from_the_prefix_cache(tmp_path, tiny_base, tiny_adapter, quant):
    dora = make_adapter(tmp_path / "dora", tiny_base, seed=5, r=20, use_dora=True)
    head = make_adapter(
        tmp_path / "head", tiny_base, target_modules=["v_proj", "embed_tokens"], modules_to_save=["lm_head"]
    )
    requests = [
        Request(
            prompt=[*IDS[: 20 + 13 * n], n + 3],
            model=["lora", "dora", "head", "base"][n % 4],
            sampling=Sampling(
                temperature=n % 3 * 0.6, top_p=0.9, top_k=n % 2 * 30, seed=n, max_tokens=12 + n, ignore_eos=True
            ),
            logprobs=2,
        )
        for n in range(10)
    ]

    def engine(threads):
        adapters = tuple(map(str, (tiny_adapter, dora, head)))
        return open_engine(Settings(adapters=adapters, quant=quant, runner="fast", threads=threads))

    alone = []
    for request in requests:
        with engine(1) as fresh:
            alone.append(fresh.submit(request).result().scores)
    with engine(3) as shared:
        batched = [stream.result() for stream in [shared.submit(request) for request in requests]]
        again = [shared.submit(request).result() for request in requests]
    assert [answer.scores for answer in batched] == alone == [answer.scores for answer in again]
    assert all(answer.finish.usage.cached_tokens == answer.finish.usage.prompt_tokens - 1 for answer in again)


def test_a_warm_start_imports_no_model_library(tiny_adapter):
    program = (
        "import sys; from llmctl.cli.main import run;"
        f"code = run(['generate', '-a', {str(tiny_adapter)!r}, '--quant', 'nf4', '--max-tokens', '2', 'hi']);"
        "print(code, sorted({'torch', 'transformers', 'peft', 'bitsandbytes'} & set(sys.modules)), file=sys.stderr)"
    )
    with open_engine(Settings(adapters=(str(tiny_adapter),), quant="nf4")):
        pass
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.endswith("0 []\n")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "olmo2"}, "olmo2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"num_attention_heads": None}, "odd field"),
    ],
)
def test_says_why_it_cannot_run_a_config(change, named):
    config = SHAPE | {"model_type": "llama"}
    assert why_not(config, [], Precision(), "cpu") is None
    assert named in why_not(config | change, [], Precision(), "cpu")


def test_an_adapter_with_a_tensor_that_it_cannot_place_goes_to_transformers(tmp_path, tiny_base):
    adapter = make_adapter(tmp_path, tiny_base, modules_to_save=["norm"])
    plan = make_plan(Settings(adapters=(str(adapter),)))
    assert plan.runner == "transformers" and "norm" in plan.reasons["runner"]


def test_kernels_that_were_compiled_for_other_code_are_not_run(tiny_adapter, monkeypatch):
    assert plan_for(tiny_adapter, device="cpu").runner == "fast"
    monkeypatch.setattr("llmctl.runners.fast.support.KERNELS_VERSION", "newer")
    assert plan_for(tiny_adapter, device="cpu").runner == "transformers"
