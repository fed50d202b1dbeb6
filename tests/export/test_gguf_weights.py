"""What the file holds, against transformers + peft: read back here, and run by the real llama.cpp."""

import json
import random
import shutil
import string

import gguf
import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llmctl import loader
from llmctl.core.errors import LlmctlError
from llmctl.export import exact, merged_weights
from llmctl.export.gguf import file, kinds, programs
from llmctl.export.gguf.layout import lay_out
from llmctl.models.families import FAMILIES as DESCRIBED
from llmctl.models.families import text_half
from llmctl.planning.planner import make_plan
from llmctl.settings import Settings
from support.errors import raises_code
from support.families import FULL, LINEAR, SLIDING, STACKS, auto_class, layers, make_family
from support.kinds import KINDS, MERGEABLE, make_resized, resized_reference
from support.peers import EXACTLY, next_logprobs
from support.tiny import make_adapter, make_base, make_tokenizer, reference_logprobs, reference_model

TEXT = "".join(random.Random(0).choices(string.ascii_letters, k=100))  # Past the windows.
IDS = make_tokenizer().encode(TEXT)
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN = {
    "llama": ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": _YARN | {"attention_factor": 1.0}}),
}
# The usual tiny models have shapes that only llmctl's own runners take.
_QWEN3_5 = layers(LINEAR, FULL, LINEAR, FULL) | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
OTHERS = {
    "gemma3": layers(*[SLIDING] * 5, FULL, SLIDING),
    "qwen3.5": _QWEN3_5,
    "gemma4 small": {},
    "gemma4 large": {},
    "ministral3": {},
    "phi3": {"original_max_position_embeddings": 256},
    "qwen2 moe": {"tie_word_embeddings": True},
    "qwen3 moe": {"mlp_only_layers": []},
    "qwen3.5 moe": _QWEN3_5,
    "mixtral moe": {},
    "smollm3": {"num_hidden_layers": 5, "no_rope_layer_interval": 4},
    "gemma2": {},
    "lfm2": {},
}


def merged(adapter=None, **settings):
    plan = loader.prepare(make_plan(Settings(adapters=(str(adapter),) if adapter else (), **settings)))
    return plan, merged_weights.merge_weights(plan)


def read_back(path, adapter=None, **settings):
    plan, model = merged(adapter, **settings)
    kind = kinds.KINDS[text_half(plan.base.config)[1]["model_type"]]
    return file.read_back(path, lay_out(kind, model.architecture), model)


def logprobs(model, ids=IDS):
    """Beside another text, which must not show."""
    hidden = exact.hidden_states(model, [ids[::-1][:7], ids], np.arange(len(ids)) + 7, lambda _: None).values
    logits, cap = torch.from_numpy(hidden @ model.head.read().T), model.architecture.logit_cap
    return (cap * torch.tanh(logits / cap) if cap else logits).log_softmax(-1).numpy()


def assert_near(ours, wanted, within=3e-4):
    assert np.abs(ours - wanted).max() < within


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    done = {}

    def make(name):
        if name not in done:
            folder = tmp_path_factory.mktemp("family")
            if name in PLAIN:
                base = make_base(folder / "base", PLAIN[name][0], **PLAIN[name][1])
            else:
                base = make_family(folder / "base", name, **OTHERS[name])
            adapter = make_adapter(folder / "lora", base, target_parameters=STACKS if "moe" in name else None)
            done[name] = adapter, reference_logprobs(reference_model(base, adapter), IDS)
        return done[name]

    return make


def test_every_family_has_an_architecture():
    assert kinds.KINDS.keys() == DESCRIBED.keys()


@pytest.mark.parametrize("name", [*PLAIN, *OTHERS])
def test_a_family_reads_back_as_transformers_computes_it(made, write, name):
    adapter, wanted = made(name)
    assert_near(logprobs(read_back(write(adapter), adapter)), wanted)


@pytest.mark.parametrize("name", [*PLAIN, *OTHERS])
def test_llama_cpp_gives_a_familys_logits(made, write, llama_cpp, tmp_path, name):
    adapter, wanted = made(name)
    with programs.llama_server(write(adapter), EXACTLY, tmp_path) as server:
        for length in (1, 30, 100):
            # Its GELU goes through a table of fp16 values.
            within = 0.02 if "gemma" in name else 2e-3
            assert_near(next_logprobs(server, IDS[:length], wanted.shape[1]), wanted[length - 1], within)


@pytest.mark.slow
def test_gemma_2_at_the_depth_for_which_llama_cpp_scales_queries_otherwise(write, llama_cpp, tmp_path):
    base = make_family(tmp_path / "base", "gemma2", num_hidden_layers=46)
    wanted = reference_logprobs(reference_model(base), IDS)[-1]
    with programs.llama_server(write(model=str(base)), EXACTLY, tmp_path) as server:
        assert_near(next_logprobs(server, IDS, len(wanted)), wanted, 0.02)


@pytest.mark.parametrize("mscale_all_dim", [1.0, 0.5])
def test_ministral_3_is_the_same_with_the_key_that_ollama_adds(write, llama_cpp, tmp_path, mscale_all_dim):
    """From 0.30, Ollama runs llama.cpp with the file's `mscale_all_dim` as its `yarn_log_multiplier`."""
    rope = _YARN | {"mscale": 1.0, "mscale_all_dim": mscale_all_dim, "llama_4_scaling_beta": 0.3}
    base = make_family(tmp_path / "base", "ministral3", rope_parameters=rope)
    wanted, path = reference_logprobs(reference_model(base), IDS)[-1], write(model=str(base))
    copied = gguf.GGUFReader(path).fields["mistral3.rope.scaling.mscale_all_dim"].contents()
    for override in ([], ["--override-kv", f"mistral3.rope.scaling.yarn_log_multiplier=float:{copied}"]):
        with programs.llama_server(path, EXACTLY + override, tmp_path) as server:
            assert_near(next_logprobs(server, IDS, len(wanted)), wanted, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PLAIN, *OTHERS])
def test_ollama_gives_a_familys_likeliest_tokens(made, write, ollama, tmp_path, name):
    """It has its own code for the newer families, which reads other keys."""
    adapter, wanted = made(name)
    if "gemma" in name:  # Its window is a token wider than transformers', which is nothing in a window of 512.
        base = AutoModelForCausalLM.from_pretrained(adapter.with_name("base"), sliding_window=24 + 1)
        wanted = reference_logprobs(PeftModel.from_pretrained(base, adapter).eval(), IDS)
    ascii_ids = make_tokenizer().encode(string.ascii_letters + string.digits + string.punctuation)
    ends = [end for end in range(40, 100) if wanted[end].argmax() in ascii_ids]  # It drops half a character's scores.
    options = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": 8}
    options["options"] = {"num_predict": 1, "temperature": 0}
    with programs.ollama(write(adapter, max_seq=256).with_suffix(".Modelfile"), tmp_path) as server:
        for end in (ends[0], ends[-1]):
            (scores,) = server.post("/api/generate", model=server.MODEL, prompt=TEXT[: end + 1], **options)["logprobs"]
            assert_near([each["logprob"] for each in scores["top_logprobs"]], np.sort(wanted[end])[:-9:-1], 0.03)


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "gemma4 small", "ministral3"])
def test_the_text_half_of_a_multimodal_model_is_written(write, tmp_path, name):
    base = make_family(tmp_path / "base", name, multimodal=True, **OTHERS[name])
    adapter = make_adapter(tmp_path / "lora", base, auto=auto_class(True), target_modules=r".*language_model.*_proj")
    wanted = reference_logprobs(reference_model(base, adapter, auto=auto_class(True)), IDS)
    assert_near(logprobs(read_back(write(adapter), adapter)), wanted)


@pytest.fixture(scope="module")
def tied_base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("tied"), "qwen2", tie_word_embeddings=True)


REFUSED = {"pissa": "rewrites", "olora": "rewrites", "adalora": "ADALORA", "ia3": "IA3", "prompt": "PROMPT_TUNING"}


@pytest.mark.parametrize("kind", [kind for kind in MERGEABLE if kind not in REFUSED])
def test_every_kind_of_lora_is_merged_in(tied_base, write, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(merged_weights, "ROWS_AT_ONCE", 50)
    adapter = make_adapter(tmp_path / kind, tied_base, KINDS[kind]())
    path = write(adapter)
    assert_near(logprobs(read_back(path, adapter)), reference_logprobs(reference_model(tied_base, adapter), IDS))
    has_head = any(tensor.name == "output.weight" for tensor in gguf.GGUFReader(path).tensors)
    assert has_head == (kind in ("embedding", "head", "saved", "saved_head"))


@pytest.mark.parametrize("kind", REFUSED)
def test_other_kinds_are_refused_by_name_and_point_at_merge(tied_base, write, tmp_path, kind):
    adapter = make_adapter(tmp_path / "lora", tied_base, KINDS[kind]())
    next_step = "serve" if kind == "prompt" else "merge"  # merge refuses prompt tuning too.
    with raises_code("not_exportable", REFUSED[kind], f"llmctl {next_step}"):
        write(adapter)
    assert list(tmp_path.iterdir()) == [adapter]


def test_a_refusal_advises_no_step_that_would_be_refused_too(write, tmp_path):
    base = make_base(tmp_path / "base", "olmo2")
    with pytest.raises(LlmctlError) as with_adapter:
        write(make_adapter(tmp_path / "lora", base))
    with pytest.raises(LlmctlError) as alone:
        write(model=str(base))
    assert with_adapter.value.code == alone.value.code == "not_exportable"
    assert "llmctl merge" in with_adapter.value.fix and "llmctl export" not in with_adapter.value.fix
    assert "llmctl merge" not in alone.value.fix


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma3", {}, "order"),
        ("smollm3", {}, "order"),
        ("gemma2", {"attn_logit_softcapping": None}, " cap"),
        ("qwen3.5", {}, "sizes"),
        ("qwen3 moe", {}, "dense layers"),
        ("qwen2 moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen2 moe", {"rope_parameters": _LLAMA3}, "llama3 RoPE"),
        ("qwen2 moe", {"rope_parameters": _YARN | {"beta_fast": 4}}, "betas"),
        ("qwen3 moe", {"mlp_only_layers": [], "attention_bias": True}, "biases"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(write, tmp_path, name, changes, named):
    with raises_code("not_exportable", named):
        write(model=str(make_family(tmp_path / "base", name, **changes)))


def test_a_window_that_llama_cpp_lacks_ends_the_context(write, tmp_path):
    path = write(model=str(make_base(tmp_path / "base", "mistral", sliding_window=128)))
    assert gguf.GGUFReader(path).fields["llama.context_length"].contents() == 128
    assert "num_ctx 128\n" in path.with_suffix(".Modelfile").read_text(encoding="utf-8")


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("quant", ["nf4", "fp4"])
def test_it_merges_into_the_weights_that_were_trained_on(tiny_base, tiny_adapter, monkeypatch, quant, has_kernels):
    monkeypatch.setattr(merged_weights, "has_kernels", lambda: has_kernels)
    wanted = reference_logprobs(reference_model(tiny_base, tiny_adapter, quant), IDS)
    assert_near(logprobs(merged(tiny_adapter, quant=quant)[1]), wanted)


def test_int8_weights_are_those_of_bitsandbytes(tiny_base):
    from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

    key = "model.layers.1.mlp.up_proj.weight"
    codes, scales, _ = int8_vectorwise_quant(reference_model(tiny_base).state_dict()[key].half())
    ours = merged(model=str(tiny_base), quant="int8")[1].tensors[key].read()
    assert np.isclose(ours, int8_vectorwise_dequant(codes, scales).numpy(), atol=1e-6).mean() > 0.97


def test_a_base_stored_in_four_bits_needs_no_other(tiny_base, tiny_adapter, write, tmp_path):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(tiny_base, quantization_config=nf4).save_pretrained(tmp_path / "stored")
    make_tokenizer().save_pretrained(tmp_path / "stored")
    model = read_back(write(tiny_adapter, model=str(tmp_path / "stored")), tiny_adapter, model=str(tmp_path / "stored"))
    assert_near(logprobs(model), reference_logprobs(reference_model(tiny_base, tiny_adapter, "nf4"), IDS))


def test_added_tokens_have_their_rows_and_names(tiny_base, write, llama_cpp, tmp_path):
    adapter, tokenizer = make_resized(tmp_path / "lora", tiny_base, 264), make_tokenizer()
    tokenizer.add_tokens(["<SQL>", "工单"])
    tokenizer.save_pretrained(adapter)
    ids = tokenizer.encode("a<SQL>的工单")
    assert {259, 260} < set(ids)
    wanted = reference_logprobs(resized_reference(tiny_base, adapter, 264), ids)[-1]
    with programs.llama_server(write(adapter), EXACTLY, tmp_path) as server:
        assert server.post("/tokenize", content="a<SQL>的工单")["tokens"] == ids
        assert_near(next_logprobs(server, ids, 264), wanted, 2e-3)


def test_a_new_token_with_no_saved_row_gets_the_mean(tiny_adapter, tmp_path):
    adapter, tokenizer = shutil.copytree(tiny_adapter, tmp_path / "lora"), make_tokenizer()
    tokenizer.add_tokens(["<pad>"])
    tokenizer.save_pretrained(adapter)
    head = merged(adapter)[1].head.read()
    assert len(head) == 260
    np.testing.assert_allclose(head[-1], head[:-1].mean(0), atol=1e-6)


def test_an_earlier_adapter_is_merged_in_too(tiny_base, tiny_adapter, tmp_path):
    reference_model(tiny_base, tiny_adapter).merge_and_unload().save_pretrained(tmp_path / "first")
    second = make_adapter(tmp_path / "second", tiny_base, seed=2)
    trained = {"model_name_or_path": str(tiny_base), "adapter_name_or_path": str(tiny_adapter), "stage": "sft"}
    trained |= {"finetuning_type": "lora", "create_new_adapter": True, "output_dir": str(second)}
    (second / "training_args.yaml").write_text(json.dumps(trained), encoding="utf-8")
    assert_near(logprobs(merged(second)[1]), reference_logprobs(reference_model(tmp_path / "first", second), IDS))


@pytest.mark.parametrize("name", ["F16", "BF16", "Q8_0", "Q5_0", "Q4_0"])
def test_the_divergence_of_each_type_is_what_transformers_finds_in_the_file(
    tiny_base, tiny_adapter, write, monkeypatch, name
):
    monkeypatch.setattr(merged_weights, "ROWS_AT_ONCE", 50)
    path, trained = write(tiny_adapter, name), merged(tiny_adapter)[1]
    theirs = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    a, b = (reference_logprobs(model, IDS) for model in (reference_model(tiny_base, tiny_adapter), theirs))
    models = (trained, read_back(path, tiny_adapter))
    first, second = (exact.hidden_states(model, [IDS], np.arange(100), lambda _: None) for model in models)
    found = exact.divergence(first, second, np.array(IDS))
    np.testing.assert_allclose(found.kl, (np.exp(a) * (a - b)).sum(-1), atol=2e-5, rtol=1e-3)
    np.testing.assert_allclose(found.logprobs, a[np.arange(100), IDS], atol=3e-4)
    assert list(found.agrees) == list(a.argmax(-1) == b.argmax(-1))
    simulated = file.as_if_written(trained, lay_out(kinds.KINDS["llama"], trained.architecture), name)
    assert_near(logprobs(simulated), b)
