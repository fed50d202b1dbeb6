"""What a step asks of the card: its launches, its waits, and the memory that it reads."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llmctl.core import limits
from llmctl.core.request import Sampling
from llmctl.models.blocks import DeltaNet
from llmctl.runners.base import Draw, Work
from llmctl.settings import Settings
from support.families import make_family
from support.gpu import open_runner, together
from support.hf import assert_close, distributions, greedy, logprobs, random_ids, scoring
from support.launches import Launches
from support.tiny import make_adapter, make_base, reference_logprobs, reference_model

LONG = random_ids(700)
ROOMY = {"context": 1024, "settings": Settings(max_batch=8)}


@pytest.fixture(scope="module", params=[0, 40, 600], ids=lambda window: f"window {window}")
def long_base(request, tmp_path_factory):
    sliding = {"use_sliding_window": True, "sliding_window": request.param, "max_window_layers": 1}
    folder = tmp_path_factory.mktemp("long") / "base"
    return make_base(folder, "qwen2", max_position_embeddings=1024, **sliding if request.param else {})


def test_long_sequences_alone_and_together_among_others_slots(long_base, device):
    runner, model = open_runner(long_base, device=device, **ROOMY), reference_model(long_base)
    ids = {0: LONG, 1: LONG[:300] + random_ids(400, 1), 2: random_ids(30, 2)}
    held, expected = {0: 680, 1: 690, 2: 10}, {seq: reference_logprobs(model, own) for seq, own in ids.items()}
    runner.step([Work(0, LONG[:400]), Work(2, ids[2][:10])])
    runner.fork(0, 1, 300)
    runner.step([Work(1, ids[1][300:690])])
    runner.step([Work(0, LONG[400:680])])
    for batch in ([0], [0], [0], [1], [0, 1, 2], [1, 0], [1, 0], [0], [1], [1]):
        works = [scoring(runner, seq, ids[seq][held[seq] :][:1]) for seq in batch]
        for seq, outcome in zip(batch, runner.step(works), strict=True):
            assert_close(distributions(outcome)[0], expected[seq][held[seq]])
            held[seq] += 1


@pytest.mark.parametrize("part", [0, 1], ids=["keys", "values"])
def test_a_nan_beside_a_sequence_that_is_read_in_place_stays_with_its_owner(long_base, device, part):
    runner = open_runner(long_base, device=device, **ROOMY)
    expected = reference_logprobs(reference_model(long_base), LONG)
    runner.step([Work(0, LONG[:400])])
    runner.step([Work(0, LONG[400:690])])
    runner.step([greedy(0, LONG[690:691])])
    runner.step([Work(1, LONG[:5])])
    with torch.inference_mode():
        runner.model.cache.layers[0][part, [0, *runner.model.cache.extend(1, 0).tolist()]] = torch.nan
    for at in (691, 692):
        assert_close(distributions(runner.step([scoring(runner, 0, LONG[at : at + 1])])[0])[0], expected[at])
    assert runner.step([greedy(1, [5])])[0].error


def test_a_lone_long_answer_copies_none_of_its_cache_and_splits_its_keys(tmp_path):
    base = make_base(tmp_path / "base", max_position_embeddings=1024, num_attention_heads=2, num_key_value_heads=2)
    runner = open_runner(base, graphs=False, **ROOMY)
    runner.step([Work(0, LONG[:400])])
    runner.step([Work(0, LONG[400:])])
    runner.step([greedy(0, [5])])
    with Launches() as seen:
        runner.step([greedy(0, [5])])
    assert max(size for _, size in seen.calls) < runner.model.cache.layers[0][0, :700].numel() / 4
    assert "bmm" in dict(seen.calls) and not any("attention" in name for name, _ in seen.calls)


def test_a_step_waits_once_whatever_is_in_it(tiny_base, tiny_adapter, device):
    def step(first):
        settings = [{"temperature": 0}, {"temperature": 1, "top_p": 0.2, "top_k": 50, "logit_bias": {4: 1}}]
        settings += [{"temperature": 0.5, "repetition_penalty": 1.2, "presence_penalty": 1}]
        draws = [Draw(Sampling(**how), np.random.default_rng(0), [3, 4], 1, np.ones(99, bool)) for how in settings]
        works = [Work(n, [5], "lora" if n else None, draw, top=n or None) for n, draw in enumerate(draws)]
        return runner.step([*works, scoring(runner, first, LONG[:100]), greedy(first + 1, LONG[:9], "lora")])

    runner = open_runner(tiny_base, tiny_adapter, device=device)
    step(10)
    with Launches() as seen:
        outcomes = step(20)
    assert seen.waits == 1 and not any(outcome.error or outcome.out_of_memory for outcome in outcomes)


def test_adapters_share_graphs_and_a_step_reads_only_those_that_answer(tiny_base, tmp_path, device):
    folders = [make_adapter(tmp_path / str(n), tiny_base, seed=n, use_dora=n == 5) for n in range(6)]
    runner, ids = open_runner(tiny_base, *folders, device=device), LONG[:6]
    expected = [reference_logprobs(reference_model(tiny_base, folder), ids) for folder in folders]
    for pair in ((0, 0), (3, 3), (4, 1), (2, 0), (1, 1), (3, 2), (5, 0), (5, 5), (4, 4)):
        for n, actual in zip(pair, together(runner, [(str(n), ids) for n in pair]), strict=True):
            assert_close(actual, expected[n])
        choice, _ = runner.model.adapters.stacks.choose([str(n) for n in pair])
        assert len(choice.loras["model.layers.0.mlp.down"].down) == 8 * len(set(pair))
    assert len(runner.model.graphs) == 4  # One adapter or two, with a DoRA or without.


def test_scales_stay_doubly_quantised_wherever_that_costs_no_launch_of_weight(tiny_base, device, monkeypatch):
    def nested(runner):
        matrices = runner.model.weights.matrices
        names = ("self_attn.q_k_v", "mlp.gate_up", "mlp.down")
        return [[part.state.nested for part in matrices[f"model.layers.0.{name}"].parts] for name in names]

    fused = open_runner(tiny_base, device=device, quant="nf4")
    monkeypatch.setattr(limits, "GPU_UNFUSED_WEIGHTS", 64 * 128)
    apart = open_runner(tiny_base, device=device, quant="nf4")
    assert (nested(fused), nested(apart)) == ([[False], [False], [True]], [[False], [True, True], [True]])
    assert_close(logprobs(apart, LONG[:20]), logprobs(fused, LONG[:20]))


def test_launches_and_waits_for_a_token(tmp_path, monkeypatch):
    """Qwen2.5-3B's 36 layers in NF4 with a LoRA, made narrow: a width changes no count. -rP shows the figures."""
    base = make_base(tmp_path / "base", "qwen2", num_hidden_layers=36, max_position_embeddings=4096)
    adapter = make_adapter(tmp_path / "lora", base, r=16)
    monkeypatch.setattr(limits, "GPU_UNFUSED_WEIGHTS", 64 * 128)
    runner = open_runner(base, adapter, graphs=False, context=4096, quant="nf4", dtype="bf16")
    decode, held, counts = runner.model._decode, [], {}

    def in_graph(*inputs):
        before = len(seen.calls)
        hidden = decode(*inputs)
        held.append(len(seen.calls) - before)
        return hidden

    runner.model._decode = in_graph
    for rows, length in ((1, 64), (1, 4000), (16, 64)):
        for seq in range(rows):
            runner.model.cache.extend(seq, length)
        draw = Draw(Sampling(temperature=0.7, top_p=0.9), np.random.default_rng(0), (), 0)
        for _ in range(2):
            with Launches() as seen:
                runner.step([Work(seq, [5], "lora", draw) for seq in range(rows)])
        counts[rows, length] = held[-1], len(seen.calls) - held[-1], seen.waits
        for seq in range(rows):
            runner.free(seq)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    loaded = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, dtype=torch.bfloat16, device_map="cpu")
    plain, totals = PeftModel.from_pretrained(loaded, adapter).eval(), []
    for tokens in (2, 2, 3):
        with torch.inference_mode(), Launches() as seen:
            plain.generate(
                input_ids=torch.tensor([LONG[:8]]),
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                do_sample=True,
                top_p=0.9,
            )
        totals.append(np.array([len(seen.calls), seen.waits]))
    print("By requests and context (in the graph, outside it, waits):", counts, "Plain:", totals[2] - totals[1])
    assert all(inside < 36 * 34 and outside < 50 and waits == 1 for inside, outside, waits in counts.values())
    assert counts[16, 64][1] == counts[1, 64][1]


class StateTraffic(TorchDispatchMode):
    """Counts the numbers that operations read and write in tensors that are laid out as recurrent states."""

    def __init__(self, block):
        super().__init__()
        self._head_shapes = {(block.key_size, block.value_size), (block.value_size, block.key_size)}
        self.numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            inputs = {name: value for name, value in (kwargs or {}).items() if name != "out"}
            tensors = [leaf for leaf in tree_leaves((args, inputs, result)) if torch.is_tensor(leaf)]
            self.numbers += sum(tensor.numel() for tensor in tensors if tensor.shape[-2:] in self._head_shapes)
        return result


@pytest.mark.parametrize("rows", [1, 4])
def test_a_token_passes_over_each_recurrent_state_three_times(tmp_path, rows):
    """A pass is one read or one write, so a copy is two. No other tensor has this model's odd sizes."""
    base = make_family(tmp_path, "qwen3.5", linear_key_head_dim=22, linear_value_head_dim=14)
    runner = open_runner(base, graphs=False)
    blocks = runner.model.weights.architecture.find(DeltaNet)
    runner.step([Work(seq, LONG[:5]) for seq in range(rows)])
    runner.step([greedy(seq, [5]) for seq in range(rows)])  # The states move into the batch's slots, once.
    with StateTraffic(blocks[0]) as traffic:
        runner.step([greedy(seq, [6]) for seq in reversed(range(rows))])
    state_numbers = sum(block.value_heads * block.key_size * block.value_size for block in blocks)
    assert traffic.numbers == 3 * rows * state_numbers


def test_a_long_answer_of_a_recurrent_model_does_not_drift(family, device):
    """A decode step divides its state by the key's entries, which must lose no precision from token to token."""
    base = family("qwen3.5")[0]
    ids = random_ids(200)
    (actual,) = together(open_runner(base, device=device), [(None, ids)])
    assert_close(actual, reference_logprobs(reference_model(base), ids))
