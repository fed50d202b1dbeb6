"""The torch operations against transformers + peft. Every one-token step here goes through a graph."""

import bitsandbytes.functional as bnb
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llmctl.runners.base import Work
from llmctl.runners.fast.gpu.model import NARROWEST
from llmctl.settings import Settings
from llmctl.system import hardware
from support import kinds
from support.gpu import mean_kl, open_runner, together
from support.hf import assert_close, distributions, logprobs, random_ids, scoring
from support.tiny import make_adapter, make_base, reference_logprobs, reference_model

IDS = random_ids(24)
CHUNKS = (7, 1, 5, 1, 1, 1)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 100.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
ARCHITECTURES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    "llama without GQA": ("llama", {"num_key_value_heads": 4}),
    "mistral with a window": ("mistral", {"sliding_window": 6, "num_key_value_heads": 1}),
    "qwen2 with one windowed layer": ("qwen2", SLIDING | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
LORAS = {name: kinds.KINDS[name] for name in ("lora", "rslora", "patterns", "dora", "embedding", "head", "lora_bias")}
LORAS |= {
    "tables": lambda: kinds.KINDS["lora"](modules_to_save=["lm_head", "embed_tokens"]),
    "dora_head": lambda: kinds.KINDS["dora"](target_modules=["lm_head", "k_proj"]),
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """A base with biases, and its adapters of every kind with their references, by name."""
    folder = tmp_path_factory.mktemp("zoo")
    base = make_base(folder / "base", "qwen2")
    references = {None: reference_model(base)}
    for seed, (name, config) in enumerate(LORAS.items()):
        references[name] = reference_model(base, make_adapter(folder / name, base, config(), seed=seed))
    references["resized"] = kinds.resized_reference(base, kinds.make_resized(folder / "resized", base, 300), 300)
    return base, [folder / name for name in references if name], references


def on_codes(base, adapter, device, quant, double_quant=True):
    """The reference on the codes that this device's kernels give, which may break a tie otherwise than the CPU's."""
    model = reference_model(base, adapter)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and "lora_" not in name and "lm_head" not in name:
            packed = bnb.quantize_4bit(
                module.weight.data.to(device), quant_type=quant, compress_statistics=double_quant
            )
            module.weight.data = bnb.dequantize_4bit(*packed).reshape(module.weight.shape).cpu()
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(tmp_path, device, name):
    kind, config = ARCHITECTURES[name]
    base = make_base(tmp_path / "base", kind, **config)
    adapter = make_adapter(tmp_path / "lora", base)
    runner, model = open_runner(base, adapter, device=device), reference_model(base, adapter)
    assert_close(logprobs(runner, IDS, "lora", CHUNKS), reference_logprobs(model, IDS))
    sequences = [("lora", random_ids(length, length)) for length in (2, 12, 9)]
    for (_, ids), actual in zip(sequences, together(runner, sequences), strict=True):
        assert_close(actual, reference_logprobs(model, ids))


def test_every_kind_of_lora_alone_and_all_in_one_step(zoo, device):
    base, adapters, references = zoo
    runner = open_runner(base, *adapters, device=device)
    for name, model in references.items():
        assert_close(logprobs(runner, IDS[:12], name, (6, 1, 1)), reference_logprobs(model, IDS[:12]))
    # They end one by one, so the batch passes through every size, and each graph sees its rows change adapter.
    sequences = [(name, random_ids(4 + n, n, runner.vocab_size(name))) for n, name in enumerate(references)]
    for (name, ids), actual in zip(sequences, together(runner, sequences), strict=True):
        assert_close(actual, reference_logprobs(references[name], ids))


@pytest.mark.parametrize(("quant", "double_quant"), [("nf4", True), ("nf4", False), ("fp4", True)])
def test_four_bits_are_bitsandbytes_own_codes(zoo, device, quant, double_quant):
    base, dora = zoo[0], zoo[0].parent / "dora"
    runner = open_runner(base, dora, device=device, quant=quant, double_quant=double_quant)
    expected = reference_logprobs(on_codes(base, dora, device, quant, double_quant), IDS)
    assert_close(logprobs(runner, IDS, "dora", CHUNKS), expected)
    assert {part.values.dtype for part in runner.model.weights.matrices["model.layers.0.mlp.gate_up"].parts} == {
        torch.uint8
    }


def test_widths_that_blocks_do_not_divide(tmp_path, device):
    base = make_base(tmp_path / "base", hidden_size=72, intermediate_size=102)
    runner = open_runner(base, device=device, quant="nf4")
    assert_close(logprobs(runner, IDS), reference_logprobs(on_codes(base, None, device, "nf4"), IDS))


def test_skipped_modules_stay_floats_beside_fused_ones(tiny_base, device):
    model, plain = on_codes(tiny_base, None, device, "nf4"), reference_model(tiny_base)
    for layer, original in zip(model.model.layers, plain.model.layers, strict=True):
        layer.self_attn.k_proj = original.self_attn.k_proj
    runner = open_runner(tiny_base, device=device, quant="nf4", skip_modules=("k_proj", "lm_head"))
    assert_close(logprobs(runner, IDS), reference_logprobs(model, IDS))


def test_a_base_saved_in_four_bits(tiny_base, tmp_path, device):
    stored = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(tiny_base, quantization_config=stored, device_map="cpu")
    model.save_pretrained(tmp_path)
    runner = open_runner(tmp_path, device=device, quant="nf4", prequantised=True)
    assert_close(logprobs(runner, IDS), reference_logprobs(reference_model(tiny_base, quant="nf4"), IDS))


@pytest.mark.parametrize("quant", ["nf4", "none"])
@pytest.mark.parametrize(("dtype", "most"), [("bf16", 2e-3), ("fp16", 1e-4)])
def test_sixteen_bits(zoo, device, quant, dtype, most):
    if device != "cpu" and dtype == "bf16" and not hardware.gpus()[0].has_bf16:
        pytest.skip("this card has no bf16")
    base, adapters = zoo[0], [zoo[0].parent / name for name in ("lora", "dora")]
    runner = open_runner(base, *adapters, device=device, quant=quant, dtype=dtype)
    results = together(runner, [(folder.name, IDS[:10]) for folder in adapters], prompt=6)
    for folder, actual in zip(adapters, results, strict=True):
        model = on_codes(base, folder, device, quant) if quant == "nf4" else zoo[2][folder.name]
        assert mean_kl(reference_logprobs(model, IDS[:10]), actual) < most


@pytest.mark.parametrize(("pass_cost", "batches"), [(10_000, [[0, 1, 9]]), (0, [[0, 1], [9]])])
def test_a_sequence_outgrows_its_table_beside_short_ones(tiny_base, device, pass_cost, batches):
    runner, model = (
        open_runner(tiny_base, device=device, context=300, settings=Settings(max_batch=3)),
        reference_model(tiny_base),
    )
    assert runner.capacity < 4 * 512  # So the keys are gathered in turns.
    runner.model._pass_cost = pass_cost
    long = random_ids(NARROWEST + 3)
    expected = reference_logprobs(model, long)
    runner.step([Work(9, long[: NARROWEST - 2])])
    for step, position in enumerate(range(NARROWEST - 2, len(long))):
        works = [scoring(runner, seq, IDS[seq + step : seq + step + 1]) for seq in (0, 1)]
        *short, last = runner.step([*works, scoring(runner, 9, long[position : position + 1])])
        assert_close(distributions(last), expected[position : position + 1])
        assert_close(distributions(short[1]), reference_logprobs(model, IDS[1 : 2 + step])[-1:])
    assert [
        [work.seq for work in batch] for batch in runner.model.batches([Work(n, [3]) for n in (9, 0, 1)])
    ] == batches
