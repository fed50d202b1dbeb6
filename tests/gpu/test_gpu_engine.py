"""The GPU runner under the real engine, whose thread is not the one that loaded it; and how it is chosen."""

import gc
import weakref
from dataclasses import replace

import pytest

from llmctl import loader
from llmctl.core import limits
from llmctl.core.events import TokenScore
from llmctl.core.request import Request, Sampling
from llmctl.runners import memory
from llmctl.runners.base import Work
from llmctl.runners.fast.gpu import runner as gpu
from llmctl.system import hardware
from llmctl.system.hardware import Gpu
from support.errors import raises_code
from support.folders import codes, copy_base, only_error, plan_for
from support.gpu import NoWarnings, TapeRecorder, open_runner, together
from support.heads import Reference, make_head
from support.hf import assert_close, distributions, plain_adapter, random_ids, scoring
from support.tiny import make_adapter, reference_logprobs, reference_model

IDS = random_ids(20)


def start(device, *adapters, **options):
    """Planned for transformers, since the fast runner's plan for a CPU needs the C kernels."""
    plan = loader.prepare(plan_for(*adapters, device=device, runner="transformers", dtype="fp32", **options))
    runner = gpu.GpuRunner(plan.runner_config(), NoWarnings(), TapeRecorder if device == "cpu" else None)
    return loader.start(plan, runner), runner


def ask(engine, ids, model=None, tokens=8, **sampling):
    sampling = Sampling(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | sampling)
    return engine.submit(Request(prompt=ids, model=model, sampling=sampling, logprobs=0))


def written(stream):
    return [event.id for event in stream if isinstance(event, TokenScore)]


def assert_greedy(stream, model, ids, tokens=8):
    answer = written(stream)
    assert len(answer) == tokens
    assert answer == reference_logprobs(model, ids + answer)[len(ids) - 1 : -1].argmax(-1).tolist()


def test_a_head_scores_as_in_peft_while_another_adapter_writes(tiny_base, tiny_adapter, tmp_path, device):
    classifier = make_head(tmp_path / "classifier", tiny_base)
    reference = Reference(tiny_base, classifier)
    texts = ["My card was charged twice.", "x", "My card was charged twice.!"]  # The last two have one token to run.
    engine, _ = start(device, tiny_adapter, classifier)
    with engine:
        writing = ask(engine, IDS, tokens=20)
        for text in texts:
            answer = engine.submit(Request(prompt=text, model="classifier")).result()
            assert list(answer.probabilities.values()) == pytest.approx(reference.probabilities(text), abs=2e-4)
        assert_greedy(writing, reference_model(tiny_base, tiny_adapter), IDS, tokens=20)


def test_adapters_come_and_go_while_others_answer(tiny_base, tiny_adapter, tmp_path, device):
    dora = make_adapter(tmp_path / "dora", tiny_base, use_dora=True, r=3, target_modules=["v_proj", "down_proj"])
    models = {"lora": tiny_adapter, "dora": dora, "base": None}
    models = {name: reference_model(tiny_base, folder) for name, folder in models.items()}
    engine, runner = start(device, tiny_adapter)
    with engine:
        running = ask(engine, IDS, tokens=60)
        engine.load_adapter("dora", str(dora))
        streams = {name: ask(engine, IDS[:9], name) for name in models}
        for name, stream in streams.items():
            assert_greedy(stream, models[name], IDS[:9])
        engine.unload_adapter("lora")
        assert_greedy(running, models["lora"], IDS, 60)
        for name, stream in [(name, ask(engine, IDS[3:], name)) for name in ("dora", "base")]:
            assert_greedy(stream, models[name], IDS[3:])
        assert len(runner.model.adapters.embeddings) == 2


def test_more_requests_than_the_cache_holds(tiny_base, tiny_adapter, device):
    """Prefixes are shared, answers are preempted and computed again, and the pool is filled to its last slot."""
    model, prompts = reference_model(tiny_base, tiny_adapter), [IDS[:17] + random_ids(3, n) for n in range(6)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmctl.core.limits.GPU_SLOT_TOKENS", 10)
        engine, runner = start(device, tiny_adapter, max_seq=64, max_batch=4)
    with engine:
        assert runner.capacity == 64
        for ids, stream in [(ids, ask(engine, ids, tokens=20)) for ids in prompts]:
            assert_greedy(stream, model, ids, 20)
        assert_greedy(ask(engine, IDS, tokens=44), model, IDS, 44)
        assert ask(engine, IDS).result().finish.usage.cached_tokens == len(IDS) - 1


def test_settings_that_leave_one_token_draw_what_the_hosts_sampler_draws(tiny_adapter, device):
    settings = [
        {"temperature": 0.9, "top_p": 1e-6},
        {"temperature": 1.2, "top_k": 20, "min_p": 1},
        {"temperature": 0.7, "top_k": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {9: 3}},
        {"temperature": 0, "presence_penalty": 1},
    ]
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, 22]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    constrained = Request(prompt=IDS, schema=schema, sampling=Sampling(temperature=0, max_tokens=12))
    answers, on_host = [], loader.load(plan_for(tiny_adapter, device="cpu", runner="transformers", dtype="fp32"))
    for engine in (start(device, tiny_adapter)[0], on_host):
        with engine:
            streams = [ask(engine, IDS, **sampling) for sampling in settings]
            answers.append([*map(written, streams), engine.submit(constrained).result().text])
    assert answers[0] == answers[1]


def test_a_seed_draws_the_same_again_and_in_a_crowd(tiny_adapter, device):
    with start(device, tiny_adapter)[0] as engine:
        alone = [written(ask(engine, IDS, temperature=1, top_p=0.9, seed=seed)) for seed in range(3)]
        crowd = [ask(engine, IDS, temperature=1, top_p=0.9, seed=seed) for seed in range(3)]
        assert list(map(written, crowd)) == alone and alone[0] != alone[1]


def test_drafts_are_off_unless_asked_for(tiny_adapter, device):
    for draft in (None, True):
        with start(device, tiny_adapter, draft=draft)[0] as engine:
            answer = written(ask(engine, IDS, tokens=20))
            again = ask(engine, IDS, tokens=20).result()
            assert [score.id for score in again.scores] == answer
            assert bool(again.finish.timing.accepted_tokens) == bool(draft)


def test_forks_share_slots_and_give_them_all_back(tiny_base, device):
    runner, model = open_runner(tiny_base, device=device), reference_model(tiny_base)
    cache, other = runner.model.cache, IDS[:10] + random_ids(4, 1)
    runner.step([Work(0, IDS)])
    runner.fork(0, 1, 10)
    assert len(cache.free_slots) == runner.capacity - len(IDS)
    runner.truncate(0, 5)
    runner.step([Work(0, random_ids(30, 2))])  # It must not overwrite what the fork still reads.
    runner.free(0)
    assert_close(distributions(runner.step([scoring(runner, 1, other[10:])])[0]), reference_logprobs(model, other)[10:])
    runner.free(1)
    assert len(cache.free_slots) == runner.capacity


def test_an_adapter_that_overflows_is_refused_and_spoils_no_other(tiny_base, tiny_adapter, device):
    runner = open_runner(tiny_base, tiny_adapter, device=device, dtype="fp16")
    before = together(runner, [("lora", IDS[:5]), (None, IDS[:5])])
    huge = plain_adapter(tiny_adapter, lambda arrays: {key: array * 1e7 for key, array in arrays.items()})
    with raises_code("unsupported", "lora", "float16"):
        runner.add_adapter("huge", huge)
    assert_close(together(runner, [("lora", IDS[:5]), (None, IDS[:5])]), before)


def test_unloading_lets_go_of_every_tensor(tiny_base, tiny_adapter, device, monkeypatch):
    runner = open_runner(tiny_base, tiny_adapter, device=device)
    together(runner, [("lora", IDS[:5]), (None, IDS[:5])])
    lora = weakref.ref(runner.model.adapters.stacks._stacks["model.layers.0.mlp.down"].up)
    base = [weakref.ref(tensor) for tensor in (runner.model.weights.embedding, *runner.model.cache.layers.values())]
    alive = []  # When the allocator is asked to hand memory back.
    monkeypatch.setattr(
        memory, "give_back", lambda: (gc.collect(), alive.append(sum(r() is not None for r in (lora, *base))))
    )
    runner.remove_adapter("lora")
    runner.close()
    assert alive == [len(base), 0]


@pytest.mark.parametrize(
    ("cards", "options", "expected"),
    [
        ([24], {"device": "cuda"}, "cuda:0 fast"),
        ([24], {"quant": "int8"}, "cuda:0 transformers"),
        ([24], {"device": "cuda", "runner": "fast"}, "cuda:0 fast"),
        ([24], {"runner": "fast", "quant": "nf4"}, "cuda:0 fast"),
        ([8, 24], {"device": "cuda", "runner": "fast"}, "cuda:1 fast"),
        ([12, 12], {"device": "cuda"}, "cuda transformers"),
        ([12, 12], {"device": "cuda", "runner": "fast"}, "does not spread a model over several"),
        ([24], {"device": "cuda", "runner": "fast", "quant": "int8"}, "not int8"),
    ],
)
def test_which_runner_a_card_gets(tiny_base, tmp_path, monkeypatch, cards, options, expected):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128}
    gpus = [Gpu(n, "RTX", size << 30, size << 30, (8, 6)) for n, size in enumerate(cards)]
    monkeypatch.setattr(hardware, "gpus", lambda: gpus)
    monkeypatch.setattr(hardware, "torch_build", lambda: "cuda")
    plan = plan_for(model=copy_base(tiny_base, tmp_path / "7b", **shape, num_attention_heads=32), **options)
    if expected.startswith("cuda"):
        assert f"{plan.device} {plan.runner}" == expected and not codes(plan, "error")
    else:
        assert expected in only_error(plan).message and only_error(plan).fix == "Use --runner transformers."


def test_a_card_that_torch_cannot_reach(tiny_base, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    plan = replace(plan_for(model=tiny_base, device="cpu"), runner="fast", device="cuda:0")
    with raises_code("no_cuda", "llmctl doctor"):
        loader.load(plan)


def test_a_recurrent_model_reuses_its_prefixes_and_outgrows_its_states(family, device, monkeypatch):
    base, adapter = family("qwen3.5")
    monkeypatch.setattr(limits, "GPU_BATCH", 2)
    engine, runner = start(device, adapter)
    runner.max_batch, model, system = 8, reference_model(base, adapter), random_ids(40)
    assert runner.model.states.count < 2 * 8
    with engine:
        prompts = [[*system, *random_ids(30, n)] for n in range(8)]
        for prompt in prompts[:2]:  # The second shows where they part.
            assert_greedy(ask(engine, prompt), model, prompt)
        assert ask(engine, [*system, 7, 8]).result().finish.usage.cached_tokens == len(system)
        for prompt, stream in [(prompt, ask(engine, prompt)) for prompt in prompts]:
            assert_greedy(stream, model, prompt)
