"""Models that forget their past, in recurrent layers or windows: every way to a token gives it the same bits."""

import json
import random

import numpy as np
import pytest

from llmctl.api.open import open_engine
from llmctl.core import limits
from llmctl.core.request import Request, Sampling
from llmctl.engine.prefix_cache import TURN_END
from llmctl.runners.base import Work
from llmctl.runners.fast.cpu.runner import CpuRunner
from llmctl.settings import Settings
from support.fast import open_runner, scored, step_logits
from support.tiny import make_adapter

FORGETFUL = ["qwen3.5", "gemma3", "gemma4 small", "lfm2"]
IDS = np.random.default_rng(0).integers(3, 259, 500).tolist()
TURN = 2  # The tiny tokenizer's <|im_end|>.


def engine(*adapters, **settings):
    return open_engine(Settings(adapters=tuple(map(str, adapters)), runner="fast", quant="nf4", **settings))


def ask(prompt, tokens=8, model=None, seed=0):
    sampling = Sampling(temperature=0.8, seed=seed, max_tokens=tokens, logit_bias={0: -100, TURN: -100})
    return Request(prompt=prompt, model=model, sampling=sampling, logprobs=2)


@pytest.mark.parametrize("name", FORGETFUL)
def test_any_mix_of_chunks_snapshots_forks_and_undoing_gives_the_same_logits(family, name):
    runner, key = open_runner(adapters=(str(family(name)[1]),), quant="nf4", threads=3)
    choose, held, went_back = random.Random(0), {0: [], 1: [], 2: []}, 0
    snapshots = {seq: [] for seq in held}

    def alone(tokens):
        logits = step_logits(runner, scored(9, tokens, key))
        runner.free(9)
        return logits

    for _ in range(40):
        works = []
        for seq in choose.sample(list(held), choose.randint(1, 3)):
            tokens = choose.choices(range(3, 259), k=choose.choice([1, 2, 5, 40]))
            snapshots[seq] = [*snapshots[seq][-2:], len(held[seq]) + choose.randint(1, len(tokens))]
            del snapshots[seq][len(snapshots[seq]) - choose.randint(0, 1) :]
            works.append(scored(seq, tokens, key, snapshots=tuple(snapshots[seq]), undoable=choose.random() < 0.5))
            held[seq] = held[seq] + tokens
        wanted = np.concatenate([alone(held[work.seq])[-len(work.tokens) :] for work in works])
        assert np.array_equal(step_logits(runner, *works), wanted)

        work, seq = choose.choice(works), choose.choice(list(held))
        length = len(held[work.seq])
        promised = [length, *work.snapshots, *(range(length - len(work.tokens), length) if work.undoable else ())]
        assert all(runner.reusable(work.seq, n) == n for n in promised)
        if kept := runner.reusable(work.seq, choose.choice([*promised, choose.randint(1, length)])):
            runner.truncate(seq, kept) if seq == work.seq else runner.fork(work.seq, seq, kept)
            held[seq], snapshots[seq] = held[work.seq][:kept], [n for n in work.snapshots if n <= kept]
            went_back += kept < length
    assert went_back > 10


@pytest.mark.parametrize("name", [*FORGETFUL, "phi3", "qwen3.5 moe"])
def test_an_answer_is_the_same_alone_in_a_crowd_and_from_the_prefix_cache(tmp_path, family, name):
    base, lora = family(name)
    targets = ["q_proj", "o_proj", "shared_expert_gate"] if "moe" in name else "all-linear"  # Experts take no DoRA.
    adapters = (lora, make_adapter(tmp_path / "dora", base, seed=5, use_dora=True, target_modules=targets))
    requests = [ask([*IDS[: 50 + 21 * n], n + 3], 9 + n, ["lora", "dora", "base"][n % 3], n) for n in range(8)]
    requests.append(Request(prompt=IDS[:140], score_prompt=True, logprobs=0, sampling=Sampling(max_tokens=0)))

    def numbers(answer):
        return answer.scores, answer.prompt_scores

    alone = []
    for request in requests:
        with engine(*adapters, threads=1) as fresh:
            alone.append(numbers(fresh.submit(request).result()))
    with engine(*adapters, threads=3) as shared:
        crowd = [stream.result() for stream in [shared.submit(request) for request in requests]]
        again = [shared.submit(request).result() for request in requests]
    assert [*map(numbers, crowd)] == alone == [*map(numbers, again)]
    usages = [answer.finish.usage for answer in again[:5]]
    assert all(usage.cached_tokens >= usage.prompt_tokens - 2 * TURN_END for usage in usages)


@pytest.mark.parametrize("name", FORGETFUL)
@pytest.mark.parametrize("rewritten", [0, 4])
def test_a_chats_tenth_turn_computes_only_the_last_exchange(family, name, rewritten):
    """`rewritten` tokens end each prompt and are gone from the history, as an empty thought is."""
    history, ending = [*IDS[:60], TURN], [5] * rewritten
    with engine(family(name)[1]) as chat, engine(family(name)[1]) as fresh:
        for turn in range(10):
            before = len(history)
            history += [*IDS[100 + 20 * turn :][:20], TURN]
            request = ask(history + ending)
            answer = chat.submit(request).result()
            history += [*(score.id for score in answer.scores), TURN]
        assert answer.finish.usage.cached_tokens >= before - (9 + TURN_END if rewritten else 2)
        assert answer.scores == fresh.submit(request).result().scores


@pytest.mark.parametrize("name", FORGETFUL)
def test_a_shared_start_is_computed_once(family, name):
    def cached(answer):
        return answer.result().finish.usage.cached_tokens

    system, instruction = [*IDS[:100], TURN], IDS[100:220]
    with engine(family(name)[1]) as model:
        prompts = [[*system, *[n] * 150] for n in (3, 4)]
        assert [cached(model.submit(ask(prompt))) for prompt in prompts] == [0, 101]
        # No turn ends after an instruction, so its end is learnt from the second prompt that has it.
        prompts = [[*instruction, *[n] * 150] for n in (3, 4, 5)]
        assert [cached(model.submit(ask(prompt))) for prompt in prompts][2] == 120


@pytest.mark.parametrize("name", FORGETFUL)
def test_what_a_sequence_holds_is_within_its_footprint_and_windows_give_theirs_back(family, name):
    runner, _ = open_runner(model=str(family(name)[0]), quant="nf4")
    snapshots = (70, 200)
    for _ in range(64):
        runner.step([Work(0, IDS[:64], snapshots=snapshots, undoable=True)])
    arrays = [page for pages in runner.pages._sequences[0].pages.values() for page in pages.values()]
    if runner.states:
        held = runner.states._sequences[0]
        arrays += [held.state, held.undo.state, *held.snapshots.values()]
    else:
        assert len(runner.pages._sequences[0].pages[24]) == 6  # Two for each snapshot, and two of the last 64.
    size = sum(array.nbytes for array in arrays)
    assert 0.8 < size / (runner.footprint(4096, len(snapshots)) * runner.pages.token_bytes) <= 1


def test_answers_are_the_same_when_states_outgrow_the_budget(family, monkeypatch):
    requests = [ask([n + 3, *IDS[:70]], 30, seed=n) for n in range(6)]

    def answers():
        with engine(family("qwen3.5")[1], max_seq=128) as model:
            return [stream.result().scores for stream in [model.submit(request) for request in requests]]

    roomy, sizes, start = answers(), [], CpuRunner.step
    monkeypatch.setattr(limits, "CPU_KV_BYTES", 1)
    monkeypatch.setattr(CpuRunner, "step", lambda *given: sizes.append(len(given[-1])) or start(*given))
    assert answers() == roomy and max(sizes) == 2


def test_a_grammar_holds_on_a_recurrent_model(family):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    with engine(family("qwen3.5")[1]) as model:
        request = Request(messages=[{"role": "user", "content": "?"}], schema=schema)
        assert json.loads(model.submit(request).result().text) in ({"ok": True}, {"ok": False})
