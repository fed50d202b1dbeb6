import pytest
import torch

from support.hf import assert_close, greedy, logprobs, open_runner, random_ids
from support.tiny import make_base, reference_logprobs, reference_model

WINDOW = {"sliding_window": 6, "head_dim": 16}
MAMBA = {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4}
# name: (config, whether sequences share a forward pass)
MODELS = {
    "llama": ({}, True),
    "qwen2": ({}, True),
    "gpt2": ({}, True),
    "mistral": (WINDOW, True),
    "gemma2": (WINDOW | {"attn_logit_softcapping": 1.0}, True),
    "gemma3_text": (WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, True),
    "mixtral": ({"num_local_experts": 4}, True),
    "gpt_oss": (WINDOW | {"num_local_experts": 4}, True),
    "bloom": ({}, False),
    "doge": ({}, False),
    "mamba": ({}, False),
    "mamba2": (MAMBA, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),
}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    config, batched = MODELS[request.param]
    base = make_base(tmp_path_factory.mktemp(request.param), request.param, **config)
    return open_runner(base), reference_model(base), batched


def test_a_batch_of_ragged_sequences_matches_generate(pair):
    runner, reference, _ = pair
    prompts = [random_ids(length, seed=length) for length in (1, 9, 23, 125)]
    answers = [[] for _ in prompts]
    pending = [list(prompt) for prompt in prompts]
    while works := [greedy(seq, tokens[:40]) for seq, tokens in enumerate(pending) if len(answers[seq]) < 8]:
        for work, outcome in zip(works, runner.step(works), strict=True):
            del pending[work.seq][:40]
            if not pending[work.seq]:
                answers[work.seq].append(outcome.token)
                pending[work.seq].append(outcome.token)
    for seq, prompt in enumerate(prompts):
        runner.free(seq)
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=None)
        assert answers[seq] == expected[0, len(prompt) :].tolist()


def test_chunked_scores_match_one_plain_pass(pair):
    runner, reference, _ = pair
    ids = random_ids(30)
    assert_close(logprobs(runner, ids), reference_logprobs(reference, ids))


def test_sequences_share_one_pass_and_the_head_sees_only_their_last_tokens(pair):
    runner, _, batched = pair
    seen = []

    def record(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == runner.vocab_size(None):
            seen.append(output.shape[-2])

    with torch.nn.modules.module.register_module_forward_hook(record):
        runner.step([greedy(seq, random_ids(5 + seq)) for seq in range(3)])
    for seq in range(3):
        runner.free(seq)
    assert seen == ([3] if batched else [1, 1, 1])


def test_a_fork_and_its_source_go_their_own_ways(pair):
    runner, reference, _ = pair
    ids = random_ids(20)
    runner.step([greedy(0, ids)])
    assert runner.reusable(0, 20) == 20
    kept = runner.reusable(0, 11)
    assert kept == (0 if reference.config.model_type in ("mamba", "mamba2", "lfm2") else 11)
    runner.fork(0, 1, 20)
    runner.fork(0, 2, kept)
    runner.truncate(0, kept)
    tails = {0: [7, 8], 1: [9], 2: [10]}
    outcomes = runner.step([greedy(seq, tail) for seq, tail in tails.items()])
    for (seq, tail), outcome in zip(tails.items(), outcomes, strict=True):
        runner.free(seq)
        expected = reference_logprobs(reference, ids[: 20 if seq == 1 else kept] + tail)[-1]
        assert outcome.token == expected.argmax()
        assert_close(outcome.score.logprob, expected.max())
