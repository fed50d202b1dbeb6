"""Drafts change the time that an answer takes, and nothing else."""

import json
import random
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from llmctl.core import limits
from llmctl.core.events import TokenScore
from llmctl.core.request import Request, Sampling
from llmctl.engine.drafts import costs, drafter
from support.drafts import CHAT, any_request, engine, numbers
from support.families import FAMILIES
from support.folders import Listener, copy_adapter, write_yaml


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    """As on a machine where a longer step costs next to nothing, whatever this one's timing."""
    monkeypatch.setattr(costs, "_PRIOR_TOKEN_COST", 0.001)
    monkeypatch.setattr(costs.StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr(drafter, "_RETRIES_PER_STEP", 100)


@pytest.mark.parametrize("name", ["llama", *FAMILIES])
def test_every_answer_is_the_same_bit_for_bit(family, tiny_adapter, name, monkeypatch):
    adapter, choose = tiny_adapter if name == "llama" else family(name)[1], random.Random(name)
    requests = [any_request(choose) for _ in range(14)]
    with engine(adapter, draft=False) as plain:
        wanted = [plain.submit(request).result() for request in requests]
    assert not any(answer.finish.timing.drafted_tokens for answer in wanted)

    with engine(adapter) as drafting:
        alone = [drafting.submit(request).result() for request in requests]
        with drafting.submit(replace(requests[0], sampling=Sampling(ignore_eos=True))) as cancelled:
            next(event for event in cancelled if isinstance(event, TokenScore))
            streams = [drafting.submit(request) for request in requests]
        crowd = [stream.result() for stream in streams]
    monkeypatch.setattr(limits, "CPU_KV_BYTES", 1)  # Room for one context, so that answers are preempted.
    with engine(adapter, max_seq=256) as cramped:
        squeezed = [stream.result() for stream in [cramped.submit(request) for request in requests]]
    for answers in (alone, crowd, squeezed):
        assert [*map(numbers, answers)] == [*map(numbers, wanted)]
        timings = [answer.finish.timing for answer in answers]
        assert 10 < sum(t.accepted_tokens for t in timings) < sum(t.drafted_tokens for t in timings)


def ask(model, **fields):
    """An answer in letters, with no run of them twice."""
    sampling = Sampling(temperature=5, seed=1, max_tokens=40, logit_bias=dict.fromkeys(range(67, 93), 100))
    return model.submit(Request(messages=CHAT, sampling=sampling, **fields)).result()


def accepted(answer):
    return answer.finish.timing.accepted_tokens


@pytest.fixture(scope="module")
def text(tiny_adapter):
    with engine(tiny_adapter, draft=False) as plain:
        return ask(plain).text


def test_a_prediction_and_earlier_answers_are_sources_until_the_adapter_goes(tiny_adapter, text):
    with engine(tiny_adapter) as model:
        assert accepted(ask(model, prediction=text)) > 30 and accepted(ask(model)) > 30
        model.unload_adapter("lora")
        ask(model)  # By the end of this, the engine's thread has let it go.
        model.load_adapter("lora", str(tiny_adapter))
        assert accepted(ask(model)) < 8


def test_tokens_that_a_grammar_forces_need_no_source(tiny_adapter):
    with engine(tiny_adapter) as model:
        answer = model.submit(Request(messages=CHAT, schema={"const": "abcdefghijklmnopqrstuvwxyz"})).result()
    assert accepted(answer) > 22


@pytest.mark.parametrize(
    ("serving", "is_named", "is_used"), [(False, False, True), (True, False, False), (True, True, True)]
)
def test_a_server_drafts_from_training_rows_only_if_they_are_named(
    tiny_adapter, text, tmp_path, monkeypatch, serving, is_named, is_used
):
    monkeypatch.chdir(tmp_path)
    run = copy_adapter(tiny_adapter, Path("run"))
    Path("rows.jsonl").write_text(json.dumps({"messages": [*CHAT, {"role": "assistant", "content": text}]}), "utf-8")
    config = {"base_model": str(tiny_adapter.parent / "base"), "adapter": "lora", "output_dir": "run"}
    write_yaml(Path("train.yaml"), config | {"datasets": [{"path": "rows.jsonl", "type": "chat_template"}]})
    with engine(run, serving=serving, trained_with=("rows.jsonl",) * is_named) as model:
        for thread in [thread for thread in threading.enumerate() if thread.name == "llmctl-drafts"]:
            thread.join()
        answer = ask(model)
    assert answer.text == text and (accepted(answer) > 30 if is_used else accepted(answer) < 8)


def test_a_runner_that_cannot_undo_says_so(tiny_adapter):
    with engine(tiny_adapter, listener := Listener(), runner="transformers", quant="none", draft=True) as model:
        assert ask(model).finish.timing.drafted_tokens == 0
    assert "--draft is left off" in listener.said[-1]


def test_the_flag_is_no_part_of_what_a_batch_resumes_by(tiny_adapter):
    with engine(tiny_adapter, draft=False) as off, engine(tiny_adapter, draft=True) as on:
        assert off.info == on.info


@pytest.mark.parametrize("apart", [{"shares_drafts": False}, {"cache_salt": "mine"}])
def test_a_request_that_is_kept_apart_neither_teaches_nor_learns(tiny_adapter, text, apart):
    with engine(tiny_adapter) as model:
        assert ask(model, **apart).text == text
        assert accepted(ask(model)) < 8
        assert accepted(ask(model, **apart)) < 8
        assert accepted(ask(model, prediction=text, **apart)) > 30
