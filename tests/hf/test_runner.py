import gc
import shutil
import weakref
from contextlib import contextmanager

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llmctl.core.reporter import Reporter
from llmctl.runners.hf.runner import TransformersRunner
from llmctl.settings import Settings
from llmctl.system import hardware
from support.errors import raises_code
from support.hf import assert_close, distributions, greedy, logprobs, open_runner, plain_config, random_ids, scoring
from support.tiny import make_adapter, make_base, reference_logprobs, reference_model

IDS = random_ids(20)


class Log(Reporter):
    def __init__(self):
        self.warnings, self.tasks = [], {}

    def warn(self, text):
        self.warnings.append(text)

    @contextmanager
    def task(self, label, total=None, unit=""):
        steps = []
        yield steps.append
        self.tasks[label] = (sum(steps), total)


@pytest.fixture(scope="module")
def runner(tiny_base):
    return open_runner(tiny_base)


@pytest.fixture
def copied(tiny_base, tmp_path):
    return shutil.copytree(tiny_base, tmp_path / "模型 copy")


@pytest.mark.parametrize(("quant", "double"), [("nf4", True), ("nf4", False), ("fp4", True)])
@pytest.mark.parametrize("free", [1 << 34, 1000])
def test_four_bit_weights_are_bitsandbytes_own_expanded_or_not(
    tiny_base, tiny_adapter, monkeypatch, quant, double, free
):
    monkeypatch.setattr(hardware, "available_memory", lambda: free)
    runner = open_runner(tiny_base, tiny_adapter, quant=quant, double_quant=double)
    expected = reference_logprobs(reference_model(tiny_base, tiny_adapter, quant, double), IDS)
    assert_close(logprobs(runner, IDS, "lora"), expected)
    assert runner.group("lora") == runner.group(None)
    assert runner.parameters == reference_model(tiny_base).num_parameters()
    layers = {type(module).__name__ for module in runner._models[None].model.modules()}
    assert ("Linear4bit" in layers) == (free == 1000)


@pytest.mark.parametrize("free", [1 << 34, 1000])
def test_four_bit_rows_that_end_inside_a_block_are_expanded_rightly(tmp_path, monkeypatch, free):
    """bitsandbytes' own kernel for AVX-512 gets these wrong. SigLIP's MLP has such rows."""
    monkeypatch.setattr(hardware, "available_memory", lambda: free)
    base = make_base(tmp_path / "base", intermediate_size=80)
    folder = make_adapter(tmp_path / "lora", base)
    actual = logprobs(open_runner(base, folder, quant="nf4"), IDS, "lora")
    assert_close(actual, reference_logprobs(reference_model(base, folder, "nf4"), IDS))


def test_dora_runs_on_packed_weights_and_a_lack_of_memory_is_reported(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 1000)
    folder = make_adapter(tmp_path / "dora", tiny_base, use_dora=True)
    actual = logprobs(open_runner(tiny_base, folder, quant="nf4"), IDS, "dora")
    assert_close(actual, reference_logprobs(reference_model(tiny_base, folder, "nf4"), IDS))
    TransformersRunner(plain_config(tiny_base, quant="nf4"), log := Log())
    assert "slow" in log.warnings[0]


def test_skipped_modules_and_prequantised_bases(tiny_base, tmp_path):
    skipped = ("lm_head", "q_proj")
    expected, plain = reference_model(tiny_base, quant="nf4"), reference_model(tiny_base)
    for ours, theirs in zip(expected.model.layers, plain.model.layers, strict=True):
        ours.self_attn.q_proj = theirs.self_attn.q_proj
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": list(skipped)}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    AutoModelForCausalLM.from_pretrained(tiny_base, quantization_config=config).save_pretrained(tmp_path)
    for runner in (
        open_runner(tiny_base, quant="nf4", skip_modules=skipped),
        open_runner(tmp_path, quant="nf4", prequantised=True),
    ):
        assert_close(logprobs(runner, IDS), reference_logprobs(expected, IDS))


def test_int8_is_llm_int8(tiny_base, tiny_adapter):
    model = AutoModelForCausalLM.from_pretrained(tiny_base, quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    expected = reference_logprobs(peft.PeftModel.from_pretrained(model, tiny_adapter), IDS)
    actual = logprobs(open_runner(tiny_base, tiny_adapter, quant="int8"), IDS, "lora", chunks=(20,))
    unquantised = reference_logprobs(reference_model(tiny_base, tiny_adapter), IDS)
    assert np.abs(actual - expected).mean() < 0.1 * np.abs(actual - unquantised).mean()


def test_quantised_gpt2_keeps_its_transposed_layers(tmp_path, monkeypatch):
    base = make_base(tmp_path / "base", "gpt2")
    folder = make_adapter(tmp_path / "lora", base)
    expanded = logprobs(open_runner(base, folder, quant="nf4"), IDS, "lora")
    monkeypatch.setattr(hardware, "available_memory", lambda: 1000)
    assert_close(expanded, logprobs(open_runner(base, folder, quant="nf4"), IDS, "lora"))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.3), ("fp16", 0.03)])
def test_half_precision(tiny_base, tiny_adapter, dtype, tolerance):
    actual = logprobs(open_runner(tiny_base, tiny_adapter, dtype=dtype), IDS, "lora")
    error = np.abs(actual - reference_logprobs(reference_model(tiny_base, tiny_adapter), IDS)).max()
    assert 1e-3 < error < tolerance


def test_overflow_names_the_dtype_and_spares_other_sequences(tiny_base, tmp_path):
    model = reference_model(tiny_base)
    model.get_input_embeddings().weight.data[2] = 70000
    model.save_pretrained(tmp_path)
    runner = open_runner(tmp_path, dtype="fp16")
    first = runner.step([greedy(0, IDS)])[0]
    assert "--dtype" in runner.step([greedy(1, [2] * 60)])[0].error
    runner.free(1)
    runner.step([greedy(2, IDS[:5])])  # In the row that held NaN, beside a longer sequence.
    outcomes = runner.step([greedy(0, [first.token]), greedy(2, [7])])
    assert [outcome.error for outcome in outcomes] == [None, None]


def test_sequences_that_start_fork_shrink_and_leave_at_random(runner, tiny_base):
    random, reference, held = np.random.default_rng(0), reference_model(tiny_base), {}
    for turn in range(40):
        seq, source = (int(n) for n in random.integers(8, size=2))
        if source in held and turn % 3 == 0:
            length = int(random.integers(1, len(held[source]) + 1))
            if seq != source:
                runner.free(seq)
            runner.fork(source, seq, length)
            held[seq] = held[source][:length]
        elif turn % 5 == 0:
            runner.free(seq)
            held.pop(seq, None)
        chosen = [int(n) for n in random.permutation(8)[:5] if len(held.get(n, ())) < 400]
        works = [greedy(n, random_ids(random.choice([1, 1, 1, 1, 60]), turn + n)) for n in chosen]
        for work, outcome in zip(works, runner.step(works), strict=True):
            held[work.seq] = held.get(work.seq, []) + work.tokens
            assert_close(outcome.score.logprob, reference_logprobs(reference, held[work.seq])[-1].max())
    for seq in held:
        runner.free(seq)
    assert not runner._packed._caches._caches


def test_decoding_attends_once_a_layer_and_copies_no_cache(runner, monkeypatch):
    runner.step([greedy(seq, random_ids(5 + 9 * seq)) for seq in range(4)])
    keys, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, *args, **kwargs):
        keys.append((len(key), key.data_ptr()))
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    for _ in range(3):
        runner.step([greedy(seq, [9]) for seq in (0, 1, 3)])
    for seq in range(4):
        runner.free(seq)
    assert keys == keys[:2] * 3 and keys[0][0] == 3


def test_rope_scaling_comes_from_the_plan(tiny_base):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}
    expected = reference_logprobs(AutoModelForCausalLM.from_pretrained(tiny_base, **rope), IDS)
    assert_close(logprobs(TransformersRunner(plain_config(tiny_base, config=rope)), IDS), expected)


def test_a_long_sequence_switches_longrope_for_itself_alone(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 10000.0}
    base = make_base(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=12)
    runner, reference = open_runner(base), reference_model(base)
    runner.step([greedy(0, IDS[:10]), greedy(1, IDS[:4])])
    long, short = runner.step([scoring(runner, 0, IDS[10:]), scoring(runner, 1, IDS[4:8])])
    assert_close(distributions(long), reference_logprobs(reference, IDS)[10:])
    assert_close(distributions(short), reference_logprobs(reference, IDS[:8])[4:])


def test_running_out_of_memory_fails_the_step_and_not_the_runner(runner):
    before = logprobs(runner, IDS)
    runner.step([greedy(1, IDS[:10])])
    greed = runner._models[None].model.model.layers[1].register_forward_hook(lambda *_: torch.empty(1 << 58))
    with greed:
        assert runner.step([greedy(0, IDS)])[0].out_of_memory
    assert runner.reusable(0, 20) == 0
    assert_close(distributions(runner.step([scoring(runner, 1, IDS[10:])])[0]), before[10:])
    runner.free(1)


def test_a_fork_with_no_memory_is_made_up_for_later(runner, monkeypatch):
    before = logprobs(runner, IDS)
    runner.step([greedy(0, IDS[:12])])
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_zeros", lambda *_: torch.empty(1 << 58))
        runner.fork(0, 1, 10)
    outcomes = runner.step([scoring(runner, 0, IDS[12:]), scoring(runner, 1, IDS[10:])])
    runner.free(0)
    runner.free(1)
    assert_close(distributions(outcomes[0]), before[12:])
    assert_close(distributions(outcomes[1]), before[10:])


def test_capacity_follows_free_memory_and_settings_are_honoured(tiny_base, monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(hardware, "available_memory", lambda: 1000 * 512 * 5)  # A token's cache is 512 bytes.
    runner = TransformersRunner(plain_config(tiny_base, Settings(max_batch=3, threads=threads + 1)))
    used = torch.get_num_threads()
    torch.set_num_threads(threads)
    assert (runner.capacity, runner.context, runner.max_batch, used) == (1000, 512, 3, threads + 1)


def test_close_frees_the_weights(tiny_base, tmp_path):
    runner = open_runner(tiny_base, make_adapter(tmp_path / "dora", tiny_base, use_dora=True), quant="nf4")
    runner.step([greedy(0, IDS, "dora")])
    weights = [weakref.ref(weight) for adapted in runner._models.values() for weight in adapted.model.parameters()]
    gc.disable()
    runner.close()
    gc.enable()
    assert weights and not any(weight() is not None for weight in weights)


def test_progress_goes_to_the_reporter_and_nothing_to_the_terminal(tiny_base, capfd):
    TransformersRunner(plain_config(tiny_base, quant="nf4"), log := Log())
    assert log.tasks == {"Loading weights": (21, 21), "Expanding quantised weights": (14, 14)}
    assert tuple(capfd.readouterr()) == ("", "")


def test_an_adapter_beside_the_weights_is_not_attached(copied, tiny_adapter, runner):
    shutil.copytree(tiny_adapter, copied, dirs_exist_ok=True)
    assert_close(logprobs(open_runner(copied), IDS), logprobs(runner, IDS), 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_side_files_in_any_encoding(tiny_base, tmp_path, runner, encoding):
    reference_model(tiny_base).save_pretrained(tmp_path, max_shard_size="100KB")
    plan = plain_config(tmp_path)
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert_close(logprobs(TransformersRunner(plan), IDS), logprobs(runner, IDS), 0)


@pytest.mark.parametrize(
    ("config", "code", "named"),
    [
        ({"num_hidden_layers": 3}, "base_incomplete", "model.layers.2"),
        ({"intermediate_size": 96}, "base_incomplete", "model.layers.0.mlp"),
        ({"model_type": "unheard_of"}, "unknown_architecture", "unheard_of"),
        ({"model_type": "t5"}, "not_causal", "t5"),
    ],
)
def test_a_base_that_cannot_be_right_is_refused(tiny_base, config, code, named):
    with raises_code(code, named):
        TransformersRunner(plain_config(tiny_base, config=config))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, cache=None, attention_mask=None, use_cache=None, return_dict=None):
        output = super().forward(input_ids, attention_mask=attention_mask, cache=cache, use_cache=use_cache)
        output.logits = -output.logits
        return output
"""


def test_a_models_own_code_runs_only_when_trusted(copied, runner, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (copied / "own.py").write_text(OWN_CODE, encoding="utf-8")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    with raises_code("remote_code", "--trust-remote-code"):
        TransformersRunner(plain_config(copied, config=config))
    own = TransformersRunner(plain_config(copied, Settings(trust_remote_code=True), config))
    assert_close(logprobs(own, IDS), torch.tensor(-logprobs(runner, IDS)).log_softmax(-1))


@pytest.mark.parametrize("lacks_flash", [False, True])
def test_gqa_is_left_to_sdpa_only_where_it_has_a_flash_kernel(runner, monkeypatch, lacks_flash):
    expected, asked, attend = logprobs(runner, IDS), [], torch.nn.functional.scaled_dot_product_attention

    def noting(*tensors, **options):
        asked.append(options.get("enable_gqa"))
        return attend(*tensors, **options)

    monkeypatch.setattr("llmctl.runners.hf.attention.lacks_flash", lambda key: lacks_flash)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    assert_close(logprobs(runner, IDS), expected)
    assert any(asked) != lacks_flash


def test_the_budget_is_what_fits_and_not_the_whole_context(tiny_base, monkeypatch):
    """Or the prefix cache would keep a quarter of memory that is not there."""
    monkeypatch.setattr("llmctl.runners.memory.free_bytes", lambda devices: 100_000)
    small = open_runner(tiny_base)
    assert 0 < small.capacity < 100 < small.context
