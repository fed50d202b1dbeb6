"""The local engine over a runner with no model: events, failures, cancellation and adapters that come and go."""

import asyncio
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import EngineGone, GenerationError, RequestError
from llmctl.core.events import Finish, Usage
from llmctl.core.request import BASE, Request, Sampling
from llmctl.engine.base import EngineInfo, ModelInfo
from llmctl.engine.local import LoadedModel, LocalEngine
from llmctl.planning.planner import make_plan
from llmctl.prompts.prompter import Prompter
from llmctl.settings import Settings
from support.ledger import LedgerRunner, alone, next_token
from support.server import PARROT


@pytest.fixture
def runner():
    return LedgerRunner()


@pytest.fixture
def engine(runner, tiny_base):
    spec = make_plan(Settings(model=str(tiny_base))).models[BASE].prompt

    own = ModelInfo(Sampling(max_tokens=10))

    def read_adapter(name, path):
        adapter = Adapter(name=name, path=Path(path), format="peft", config={}, tensors={}, digest=path)
        return LoadedModel(name, adapter, spec, own), []

    info = EngineInfo(default="tiny", base_name="tiny")
    with LocalEngine(runner, info, LoadedModel("tiny", None, spec, own), Prompter, read_adapter) as engine:
        yield engine


@pytest.fixture
def gate(runner):
    """Each step waits for a release; `open()` ends that."""
    gate = threading.Semaphore(0)
    gate.open = lambda: gate.release(10_000)
    runner.before_step = lambda works: gate.acquire(timeout=30)
    return gate


def ask(prompt=(3, 4), model=None, **sampling):
    return Request(prompt=list(prompt), model=model, sampling=Sampling(**sampling), logprobs=0)


def tokens(stream):
    return [score.id for score in stream.result().scores]


def test_usage_and_finish_reasons(engine):
    cut = engine.submit(ask()).result()
    assert (cut.finish.reason, cut.finish.usage) == ("length", Usage(2, 10))
    stop = cut.text[4:6]
    stopped = engine.submit(ask(stop=(stop,))).result()
    assert (stopped.text, stopped.finish.reason, stopped.finish.stop_string) == (cut.text[:4], "stop", stop)
    assert stopped.finish.usage == Usage(2, 6, cached_tokens=1)


def test_max_tokens_is_clamped_and_a_prompt_past_the_context_refused(engine):
    assert engine.submit(ask([5] * 197, max_tokens=10**9)).result().finish.usage.completion_tokens == 3
    with pytest.raises(RequestError) as refusal:
        engine.submit(ask([5] * 200))
    assert (refusal.value.code, list(refusal.value.values)) == ("context_length_exceeded", [200, 200])


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (ask([]), "prompt"),
        (ask([259]), "prompt"),
        (ask(logit_bias={259: 1}), "logit_bias"),
        (ask(model="typo"), "model"),
    ],
)
def test_what_cannot_run_is_refused_before_it_starts(engine, request_, param):
    with pytest.raises(RequestError) as refusal:
        engine.submit(request_)
    assert refusal.value.param == param


@pytest.mark.parametrize("length", [1, 2, 16, 17, 50])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_prompt_is_scored_whole_across_chunks_and_despite_the_cache(engine, length, max_tokens):
    prompt = list(range(3, 3 + length))
    engine.submit(ask(prompt)).result()
    answer = engine.submit(Request(prompt=prompt, score_prompt=True, sampling=Sampling(max_tokens=max_tokens))).result()
    wanted = [None] + [-next_token(None, prompt[:n]) for n in range(1, length)]
    assert [(score.id, score.logprob) for score in answer.prompt_scores] == list(zip(prompt, wanted, strict=True))
    assert answer.finish.usage.completion_tokens == max_tokens


def test_a_cancelled_request_frees_its_slot_within_a_step(engine, runner, gate):
    stream = engine.submit(ask(max_tokens=100))
    gate.release()
    next(iter(stream))
    stream.cancel()
    gate.open()
    assert stream.result().finish.reason == "cancelled"
    assert len(runner.steps) <= 2 and engine.stats().running == 0


def test_a_failed_step_ends_its_own_requests_and_no_others(engine, runner):
    def fail_for_one(works):
        if works[0].adapter == "bad":
            raise RuntimeError("secret at 0x7f00")

    runner.mixes, runner.before_step = False, fail_for_one
    engine.load_adapter("bad", "bad")
    good, bad = engine.submit(ask(model=BASE, max_tokens=50)), engine.submit(ask(model="bad"))
    with pytest.raises(GenerationError) as failure:
        bad.result()
    assert "secret" not in str(failure.value)
    assert tokens(good) == alone(None, [3, 4], 50)


def test_a_failure_in_one_request_leaves_its_batch_alone(engine, gate, monkeypatch):
    good, bad = engine.submit(ask()), engine.submit(ask([5]))
    put = bad.put
    monkeypatch.setattr(bad, "put", lambda *items: put(*items) if isinstance(items[-1], Exception) else 1 / 0)
    gate.open()
    with pytest.raises(GenerationError):
        bad.result()
    assert tokens(good) == alone(None, [3, 4], 10)


def test_running_requests_finish_on_the_adapter_that_they_started_with(engine, runner):
    engine.load_adapter("mine", "old")
    runner.before_step = lambda works: threading.Event().wait(0.002)
    early = engine.submit(ask(model="mine", max_tokens=100))
    engine.load_adapter("mine", "new")
    late = engine.submit(ask(model="mine", max_tokens=100))
    engine.unload_adapter("mine")
    assert (tokens(early), tokens(late)) == (alone("old", [3, 4], 100), alone("new", [3, 4], 100))
    engine.submit(ask()).result()
    assert not runner.adapters and engine.info.default == "tiny"


def test_two_names_for_one_adapter_share_it(engine, runner):
    engine.load_adapter("one", "same"), engine.load_adapter("two", "same"), engine.unload_adapter("one")
    assert tokens(engine.submit(ask(model="two"))) == alone("same", [3, 4], 10)


def test_closing_ends_what_runs_and_refuses_more(engine, runner):
    runner.before_step = lambda works: threading.Event().wait(0.05)
    stream = engine.submit(ask(max_tokens=190))
    engine.close()
    for use in (stream.result, lambda: engine.submit(ask())):
        with pytest.raises(EngineGone):
            use()


def test_a_stream_reads_the_same_from_a_coroutine(engine):
    async def read():
        return [event async for event in engine.submit(ask())]

    *events, finish = asyncio.run(read())
    assert isinstance(finish, Finish) and events == list(engine.submit(ask()))[:-1]


class Panic(BaseException):
    """As pyo3 raises for a panic in Rust."""


@pytest.mark.parametrize("method", ["step", "group", "add_adapter"])
def test_the_engine_survives_a_panic(engine, runner, monkeypatch, method):
    def panic(*args):
        raise Panic("index out of bounds")

    with monkeypatch.context() as patch:
        patch.setattr(runner, method, panic)
        with pytest.raises(RuntimeError if method == "add_adapter" else GenerationError):
            engine.load_adapter("late", "late")
            engine.submit(ask()).result()
    assert engine.submit(ask()).result().finish.reason == "length"


def test_only_the_engines_thread_calls_the_runner(engine, runner, monkeypatch):
    callers = set()
    for name in ("vocab_size", "virtual_tokens", "add_adapter", "step"):
        spy = mock.Mock(wraps=getattr(runner, name))
        spy.side_effect = lambda *args: callers.add(threading.current_thread().name) or mock.DEFAULT
        monkeypatch.setattr(runner, name, spy)
    engine.load_adapter("late", "late")
    engine.submit(ask(logit_bias={5: 1})).result()
    engine.detokenize([5])
    assert callers == {"llmctl-engine"}


def test_many_samples_of_one_prompt_render_it_once(engine):
    prompts = [[3, 4]] * 64 + [[5, 6]]
    with mock.patch.object(Prompter, "render", autospec=True, side_effect=Prompter.render) as render:
        streams = engine.submit_all([ask(prompt, max_tokens=1 + n % 3) for n, prompt in enumerate(prompts)])
    assert render.call_count == 2
    answers = [[score.id for score in stream.result().scores] for stream in streams]
    assert answers == [alone(None, prompt, 1 + n % 3) for n, prompt in enumerate(prompts)]


def test_requests_submitted_together_are_refused_together(engine, runner):
    with pytest.raises(RequestError) as refusal:
        engine.submit_all([ask(), ask([3] * 999)])
    assert refusal.value.code == "context_length_exceeded"
    engine.submit(ask([7], max_tokens=1)).result()
    assert [list(work.tokens) for step in runner.steps for work in step] == [[7]]


@pytest.mark.parametrize("debug", [[], ["--debug"]])
def test_a_fault_in_the_engine_prints_its_traceback_only_with_debug(tiny_base, debug):
    command = [*PARROT, "generate", "-m", tiny_base, "[[!]]", *debug]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (done.returncode, "failed inside the engine" in done.stderr) == (1, True)
    assert ("Traceback" in done.stderr, "0xdeadbeef" in done.stderr) == (bool(debug), bool(debug))
