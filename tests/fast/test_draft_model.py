"""A 4-bit copy guesses for unquantised weights. It changes the time that an answer takes, and nothing else."""

import random
import threading
from dataclasses import replace

import numpy as np
import pytest

from llmctl.core import limits
from llmctl.core.request import Request, Sampling
from llmctl.engine.drafts import costs, guesser, model_guesser
from llmctl.engine.drafts.model_guesser import ModelGuesser
from llmctl.runners.fast.cpu import draft_model
from llmctl.runners.fast.cpu.runner import CpuRunner
from support.drafts import any_request, engine, numbers
from support.families import FAMILIES
from support.seeing import ONE, ask
from support.tiny import make_adapter

LONG = Request(prompt="Once", sampling=Sampling(temperature=0.8, seed=3, max_tokens=80, ignore_eos=True), logprobs=0)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Costs stay at their priors, whatever this machine's timing."""
    monkeypatch.setattr(costs.StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr(ModelGuesser, "record_plain_step", lambda *_: None)


@pytest.fixture
def only_the_model(monkeypatch):
    monkeypatch.setattr(guesser.Guesser, "guess", lambda *_: [])


@pytest.fixture
def eager(monkeypatch):
    """As on a machine where guesses cost next to nothing, in a batch of any size."""
    monkeypatch.setattr(costs, "_PRIOR_TOKEN_COST", 0.001)
    monkeypatch.setattr(model_guesser, "_prior_cost", lambda requests: 0.1)
    monkeypatch.setattr(model_guesser, "_STEPS_BEFORE_BUILDING", 0)


@pytest.fixture
def steps(monkeypatch):
    """Gives the number of requests in each round of the draft model's guesses."""
    sizes = []
    guess = ModelGuesser.guess
    monkeypatch.setattr(ModelGuesser, "guess", lambda *given: sizes.append(len(given[1])) or guess(*given))
    return sizes


def unquantised(adapter, **settings):
    return engine(adapter, quant="none", **settings)


def accepted(answers):
    return sum(answer.finish.timing.accepted_tokens for answer in answers)


@pytest.mark.parametrize("name", ["llama", *FAMILIES])
def test_every_answer_is_the_same_bit_for_bit(family, tiny_adapter, name, eager, steps, monkeypatch):
    adapter = tiny_adapter if name == "llama" else family(name)[1]
    choose = random.Random(name)
    requests = [LONG, *(any_request(choose) for _ in range(7))]
    with unquantised(adapter, draft=False) as plain:
        wanted = [numbers(plain.submit(request).result()) for request in requests]
    monkeypatch.setattr(limits, "CPU_KV_BYTES", 1)  # Room for one context, so that answers are preempted.
    with unquantised(adapter, max_seq=256) as drafting:
        alone = [drafting.submit(request).result() for request in requests]
        crowd = [stream.result() for stream in [drafting.submit(request) for request in requests]]
    assert [*map(numbers, alone)] == wanted
    assert [*map(numbers, crowd)] == wanted
    assert steps and accepted(alone) > 20


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    "lora", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "embed_tokens"]}], ids=["lora", "dora", "head"]
)
def test_it_guesses_for_each_kind_of_adapter(tiny_base, tmp_path, only_the_model, eager, lora, temperature):
    adapter = make_adapter(tmp_path / "lora", tiny_base, **lora)
    request = replace(LONG, sampling=replace(LONG.sampling, temperature=temperature))
    with unquantised(adapter, draft=False) as plain, unquantised(adapter) as drafting:
        wanted = plain.submit(request).result()
        answer = drafting.submit(request).result()
    assert numbers(answer) == numbers(wanted)
    assert accepted([answer]) > 25  # Of 80. A random model has many near ties.


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_an_answer_about_an_image_is_the_same(seeing, only_the_model, eager, steps, name):
    _, adapter = seeing(name)
    with unquantised(adapter, draft=False) as plain, unquantised(adapter) as drafting:
        drafting.submit(LONG).result()
        steps.clear()
        assert ask(drafting, ONE).result().scores == ask(plain, ONE).result().scores
    assert steps


def test_it_is_built_after_a_short_first_answer_and_not_during_it(tiny_adapter, only_the_model, steps, monkeypatch):
    short = replace(LONG, sampling=replace(LONG.sampling, max_tokens=30))
    build = CpuRunner.build_draft_model
    is_whole = threading.Event()
    running = []

    def watched(runner):
        running.append(len(model._stepper._requests))
        if build(runner):
            is_whole.set()
        return is_whole.is_set()

    monkeypatch.setattr(CpuRunner, "build_draft_model", watched)
    with unquantised(tiny_adapter) as model:
        model.submit(short).result()
        assert is_whole.wait(60) and not any(running) and not steps
        assert accepted([model.submit(short).result()]) > 8


def test_it_fades_as_the_batch_fills(tiny_adapter, only_the_model, steps):
    with unquantised(tiny_adapter) as model:
        model.submit(LONG).result()
        assert set(steps) == {1}
        for stream in model.submit_all([LONG] * 16):
            stream.result()
    assert max(steps) < 8


def test_sure_n_grams_go_first(tiny_adapter, steps):
    with unquantised(tiny_adapter) as model:
        first = model.submit(LONG).result()
        rounds = len(steps)
        again = model.submit(LONG).result()
    assert accepted([again]) > 65 > accepted([first])
    assert len(steps) - rounds < rounds / 4


def test_it_is_tried_only_now_and_then_once_it_measures_as_a_loss(tiny_adapter, only_the_model, steps, monkeypatch):
    monkeypatch.setattr(ModelGuesser, "_step_cost", lambda *_: 1.0)
    with unquantised(tiny_adapter) as model:
        model.submit(replace(LONG, sampling=replace(LONG.sampling, max_tokens=200))).result()
    assert 1 <= len(steps) <= 3


@pytest.mark.parametrize("why", ["quantised", "little memory", "no memory after all"])
def test_without_it_answers_are_as_ever(tiny_adapter, only_the_model, eager, steps, monkeypatch, why):
    def out_of_memory(*_):
        raise MemoryError

    if why == "little memory":
        monkeypatch.setattr("llmctl.system.hardware.available_memory", lambda: limits.DRAFT_MODEL_SPARE_BYTES)
    if why == "no memory after all":
        monkeypatch.setattr(draft_model, "coarsen", out_of_memory)
    with engine(tiny_adapter, quant="nf4" if why == "quantised" else "none") as model:
        assert len(model.submit(LONG).result().scores) == 80
    assert not steps


def test_guesses_that_are_not_finite_leave_no_trace(tiny_adapter, only_the_model, eager, steps, monkeypatch):
    coarsen = draft_model.coarsen

    def spoilt(*given):
        copy = coarsen(*given)
        return replace(copy, row_scales=copy.row_scales * np.nan)

    monkeypatch.setattr(draft_model, "coarsen", spoilt)
    with unquantised(tiny_adapter, draft=False) as plain, unquantised(tiny_adapter) as drafting:
        assert numbers(drafting.submit(LONG).result()) == numbers(plain.submit(LONG).result())
    assert steps
