import weakref

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from llmctl.core.errors import LlmctlError
from support.errors import raises_code
from support.hf import assert_close, distributions, logprobs, open_runner, plain_adapter, random_ids, scoring
from support.kinds import KINDS, make_resized, resized_reference
from support.tiny import make_adapter, make_base, make_tokenizer, reference_logprobs, reference_model

IDS = random_ids(20)
PREFIX = "base_model.model."


@pytest.fixture(scope="module", params=["untied", "tied"])
def zoo(request, tmp_path_factory):
    """One runner that holds an adapter of every kind."""
    folder = tmp_path_factory.mktemp(request.param)
    base = make_base(folder / "base", "qwen2", tie_word_embeddings=request.param == "tied")
    adapters = {name: make_adapter(folder / name, base, kind(), seed=n) for n, (name, kind) in enumerate(KINDS.items())}
    return open_runner(base, *adapters.values()), base, adapters


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_matches_peft_beside_all_the_others(zoo, kind):
    runner, base, adapters = zoo
    actual = logprobs(runner, IDS, kind)
    assert_close(actual, reference_logprobs(reference_model(base, adapters[kind]), IDS))
    assert np.abs(actual - logprobs(runner, IDS)).max() > 0.02


def test_the_base_stays_the_base(zoo):
    runner, base, _ = zoo
    assert_close(logprobs(runner, IDS), reference_logprobs(reference_model(base), IDS))


@pytest.mark.parametrize("names", [["lora", None, "rslora", "lora", "patterns"], ["prompt"] * 3, ["prefix"] * 3])
def test_adapters_of_one_group_share_steps(zoo, names):
    runner = zoo[0]
    assert len({runner.group(name) for name in names}) == 1
    prompts = [random_ids(6 + 3 * seq, seed=seq) for seq in range(len(names))]
    for part in (slice(None, -1), slice(-1, None)):
        outcomes = runner.step([scoring(runner, n, prompts[n][part], name) for n, name in enumerate(names)])
        for name, prompt, outcome in zip(names, prompts, outcomes, strict=True):
            assert_close(distributions(outcome), logprobs(runner, prompt, name)[part])
    for seq in range(len(names)):
        runner.free(seq)


def test_virtual_tokens_are_counted(zoo):
    assert [zoo[0].virtual_tokens(name) for name in ("prompt", "prefix", "lora", None)] == [5, 5, 0, 0]


def test_adapters_come_and_go_while_a_sequence_runs(zoo):
    runner, _, adapters = zoo
    expected = logprobs(runner, IDS, "ia3")
    runner.step([scoring(runner, 0, IDS[:8], "ia3")])
    runner.add_adapter("late", plain_adapter(adapters["dora"]))
    assert_close(logprobs(runner, IDS, "late"), logprobs(runner, IDS, "dora"))
    held = weakref.ref(runner._models["late"])
    runner.remove_adapter("late")
    assert_close(distributions(runner.step([scoring(runner, 0, IDS[8:], "ia3")])[0]), expected[8:])
    runner.free(0)
    assert held() is None


def without(part):
    return lambda tensors: {key: value for key, value in tensors.items() if part not in key}


def replacing(key, *shape):
    return lambda tensors: tensors | {PREFIX + key: np.ones(shape, np.float32)}


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("lora", without("layers.1.mlp.up_proj.lora_B"), "lacks model.layers.1.mlp.up_proj.lora_B.weight"),
        ("dora", without("layers.0.mlp.up_proj.lora_mag"), "lacks model.layers.0.mlp.up_proj.lora_magnitude_vector"),
        ("ia3", without("layers.1.self_attn.v_proj"), "lacks model.layers.1.self_attn.v_proj.ia3_l"),
        ("saved", without("lm_head"), "lacks lm_head.weight"),
        ("prompt", without("prompt"), "lacks prompt_embeddings"),
        ("prompt", replacing("model.stray.weight", 4), "No place for model.stray.weight"),
        ("lora", replacing("model.layers.2.mlp.up_proj.lora_A.weight", 4, 64), "No place for model.layers.2.mlp"),
        ("lora", replacing("model.layers.0.mlp.up_proj.lora_A.weight", 4, 32), "is [4, 32] where the base needs"),
    ],
)
def test_a_tensor_out_of_place_fails_the_load_by_name(zoo, kind, change, named):
    runner, _, adapters = zoo
    before = logprobs(runner, IDS)
    with pytest.raises(LlmctlError) as caught:
        runner.add_adapter("broken", plain_adapter(adapters[kind], change))
    assert named in str(caught.value)
    assert_close(logprobs(runner, IDS), before, 0)


def test_an_adapter_that_waits_for_invocation_tokens_is_refused(tiny_base, tmp_path):
    with raises_code("unsupported_method", "invocation tokens"):
        open_runner(tiny_base, make_adapter(tmp_path / "alora", tiny_base, alora_invocation_tokens=[5, 6]))


@pytest.mark.parametrize("rows", [262, 255])
def test_a_resized_vocabulary_is_the_adapters_alone(zoo, tmp_path, rows):
    runner, base, _ = zoo
    folder = make_resized(tmp_path / "resized", base, rows)
    runner.add_adapter("resized", plain_adapter(folder))
    ids = [*random_ids(15, below=250), rows - 1]
    assert (runner.vocab_size("resized"), runner.vocab_size(None)) == (rows, 259)
    assert_close(logprobs(runner, ids, "resized"), reference_logprobs(resized_reference(base, folder, rows), ids))
    assert_close(logprobs(runner, IDS), reference_logprobs(reference_model(base), IDS))


def test_a_head_saved_apart_from_a_tied_embedding_keeps_both(zoo):
    runner, base, adapters = zoo
    head, table = np.random.default_rng(0).normal(0, 0.1, (2, 259, 64)).astype(np.float32)
    saved = {PREFIX + "lm_head.weight": head, PREFIX + "model.embed_tokens.weight": table}
    runner.add_adapter("apart", plain_adapter(adapters["lora"], lambda tensors: tensors | saved))
    expected = reference_model(base, adapters["lora"])
    expected.get_output_embeddings().weight = torch.nn.Parameter(torch.tensor(head))
    expected.get_input_embeddings().weight = torch.nn.Parameter(torch.tensor(table))
    assert_close(logprobs(runner, IDS, "apart"), reference_logprobs(expected, IDS))


def test_added_tokens_with_no_saved_table_grow_it(tiny_base, tmp_path):
    folder, tokenizer = make_adapter(tmp_path / "lora", tiny_base), make_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained(folder)
    runner = open_runner(tiny_base, folder)
    assert runner.vocab_size("lora") == 261
    assert np.isfinite(logprobs(runner, [5, 260], "lora")).all()
    old_tokens = torch.tensor(logprobs(runner, IDS, "lora")[:, :259]).log_softmax(-1)
    assert_close(old_tokens, reference_logprobs(reference_model(tiny_base, folder), IDS))


@pytest.mark.parametrize(
    ("model_type", "config", "lora"),
    [
        ("gpt2", {}, {}),
        ("mamba", {}, {"target_modules": ["in_proj", "x_proj"]}),
        ("bloom", {}, {}),
        ("mixtral", {"num_local_experts": 2}, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]}),
        ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}, {}),
        ("llama", {}, {"layer_replication": [(0, 2), (1, 2)]}),
    ],
)
def test_lora_on_other_architectures(tmp_path, model_type, config, lora):
    base = make_base(tmp_path / "base", model_type, **config)
    folder = make_adapter(tmp_path / "lora", base, **lora)
    actual = logprobs(open_runner(base, folder), IDS, "lora")
    assert_close(actual, reference_logprobs(reference_model(base, folder), IDS))


def test_per_expert_keys_of_transformers_4_equal_their_sum_with_the_weights(tmp_path):
    base = make_base(tmp_path / "base", "mixtral", num_local_experts=2)
    folder = make_adapter(tmp_path / "lora", base, target_modules=["q_proj"])
    expected, random, tensors = reference_model(base), np.random.default_rng(0), {}
    for layer, expert in np.ndindex(2, 2):
        experts = expected.model.layers[layer].mlp.experts
        gate, up = experts.gate_up_proj.data[expert].chunk(2)
        for name, weight in {"w1": gate, "w3": up, "w2": experts.down_proj.data[expert]}.items():
            a, b = (random.normal(0, 0.1, s).astype(np.float32) for s in ((4, weight.shape[1]), (len(weight), 4)))
            module = f"{PREFIX}model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += 2 * torch.tensor(b @ a)
    adapter = plain_adapter(folder, lambda _: tensors)
    adapter.config["target_modules"] = ["w1", "w2", "w3"]
    runner = open_runner(base)
    runner.add_adapter("old", adapter)
    assert_close(logprobs(runner, IDS, "old"), reference_logprobs(expected, IDS))


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    from transformers import Gemma3Config

    from support.tiny import SHAPE

    folder = tmp_path_factory.mktemp("gemma3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SHAPE | {"head_dim": 16, "sliding_window": 6, "initializer_range": 0.1}
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14})
    config.mm_tokens_per_image = 4
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    return folder / "base", make_adapter(folder / "lora", folder / "base", target_modules=["q_proj", "v_proj"])


@pytest.mark.parametrize("layout", ["model.language_model.", "language_model.model.", "model."])
def test_a_multimodal_base_takes_adapters_from_any_of_its_classes(multimodal, layout):
    base, folder = multimodal

    def rename(tensors):
        kept = without("vision")(tensors) if layout == "model." else tensors
        return {key.replace("model.language_model.", layout): value for key, value in kept.items()}

    runner = open_runner(base)
    runner.add_adapter("lora", plain_adapter(folder, rename))
    expected = reference_model(base, folder)
    assert_close(logprobs(runner, IDS, "lora"), reference_logprobs(expected, IDS))
