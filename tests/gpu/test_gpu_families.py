"""Each dense family on the torch operations, against transformers + peft. Steps of one token go through a graph."""

import random

import pytest

from llmctl.runners.base import Work
from llmctl.settings import Settings
from support.families import ON_CARDS
from support.gpu import mean_kl, open_runner, together
from support.hf import assert_close, distributions, logprobs, random_ids, scoring
from support.tiny import reference_logprobs, reference_model

IDS = random_ids(150)  # Past every window, and two chunks of Gated DeltaNet.


@pytest.mark.parametrize("name", ON_CARDS)
def test_alone_and_beside_the_base(family, device, name):
    base, adapter = family(name)
    runner = open_runner(base, adapter, device=device)
    models = {"lora": reference_model(base, adapter), None: reference_model(base)}
    assert_close(logprobs(runner, IDS, "lora", (131, 1, 5, 1, 1)), reference_logprobs(models["lora"], IDS))
    sequences = [("lora", IDS[:33]), (None, IDS[40:71]), ("lora", IDS[80:112])]
    for (key, ids), actual in zip(sequences, together(runner, sequences, prompt=30), strict=True):
        assert_close(actual, reference_logprobs(models[key], ids))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4 small", "lfm2"])
def test_nf4_in_bf16(family, device, name):
    base, adapter = family(name)
    runner = open_runner(base, adapter, device=device, quant="nf4", dtype="bf16")
    wanted = reference_logprobs(reference_model(base, adapter, "nf4"), IDS[:40])
    assert mean_kl(wanted, logprobs(runner, IDS[:40], "lora", (37, 1, 1))) < 0.01


def test_layers_that_share_keys_run_only_the_tokens_that_need_logits(family, device):
    base = family("gemma4 small")[0]
    runner, wanted = open_runner(base, device=device), reference_logprobs(reference_model(base), IDS)
    runner.step([Work(0, IDS[:50])])
    last_two = scoring(runner, 0, IDS[50:90])
    last_two.targets, last_two.first_scored = last_two.targets[:2], 38
    _, some, every = runner.step([Work(1, IDS[:9]), last_two, scoring(runner, 2, IDS[:30])])
    assert_close(distributions(some), wanted[88:90])
    assert_close(distributions(every), wanted[:30])


def test_longropes_two_sets_of_angles_in_one_step(family, device):
    base, long = family("phi3")[0], IDS + IDS[:20]
    runner, model = open_runner(base, device=device), reference_model(base)
    works = [scoring(runner, 0, long), scoring(runner, 1, IDS)]
    works[0].is_long = True
    for work, outcome in zip(works, runner.step(works), strict=True):
        assert_close(distributions(outcome), reference_logprobs(model, work.tokens))


def test_any_mix_of_chunks_snapshots_and_forks_of_a_recurrent_model(family, device):
    base = family("qwen3.5")[0]
    runner, model = open_runner(base, device=device, settings=Settings(max_batch=3)), reference_model(base)
    choose, held, went_back = random.Random(0), {0: [], 1: [], 2: []}, 0
    for _ in range(15):
        works = []
        for seq in choose.sample(list(held), choose.randint(1, 3)):
            works.append(work := scoring(runner, seq, choose.choices(range(3, 259), k=choose.choice([1, 1, 6]))))
            work.snapshots = (len(held[seq]), len(held[seq]) + choose.randint(1, len(work.tokens)))
            held[seq] = held[seq] + work.tokens
        for work, outcome in zip(works, runner.step(works), strict=True):
            assert_close(distributions(outcome), reference_logprobs(model, held[work.seq])[-len(work.tokens) :])
        seq, kept = choose.choice(list(held)), choose.choice(work.snapshots)
        if kept:
            assert runner.reusable(work.seq, kept) == kept
            went_back += kept < len(held[work.seq])
            runner.truncate(seq, kept) if seq == work.seq else runner.fork(work.seq, seq, kept)
            held[seq] = held[work.seq][:kept]
    assert went_back > 3
