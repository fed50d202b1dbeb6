"""What the engine gives up when memory runs out, on a runner that has less than its budget says."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl import loader
from llmctl.core.errors import GenerationError
from llmctl.core.request import Request, Sampling
from llmctl.runners.base import Outcome
from support.folders import plan_for
from support.ledger import LedgerRunner, alone


class Cramped(LedgerRunner):
    """A step needs room for all that is held, and for each of its own tokens twice."""

    def __init__(self, room, raises=False):
        super().__init__(context=500, capacity=10_000, max_batch=8, step_tokens=128)
        self.room, self.raises, self.refused = room, raises, 0

    def step(self, works):
        if sum(len(tokens) for _, tokens in self.held.values()) + 2 * sum(len(w.tokens) for w in works) <= self.room:
            return super().step(works)
        self.refused += 1
        if self.raises:
            raise MemoryError
        for work in works:
            self.free(work.seq)
        return [Outcome(out_of_memory=True) for _ in works]


@pytest.fixture(scope="module")
def start(tiny_base):
    plan = loader.prepare(plan_for(model=tiny_base))
    return lambda runner: loader.start(plan, runner)


def request(prompt, tokens):
    return Request(prompt=prompt, sampling=Sampling(max_tokens=tokens, ignore_eos=True), logprobs=0)


def answer(stream):
    return [score.id for score in stream.result().scores]


def test_the_idle_cache_goes_first(start):
    with start(runner := Cramped(400)) as engine:
        for n in range(40):
            assert answer(engine.submit(request([3 + n] * 25, 5))) == alone(None, [3 + n] * 25, 5)
    assert 0 < runner.refused < 5 and all(len(step[0].tokens) in (1, 25) for step in runner.steps)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 40)), min_size=1, max_size=14), st.booleans())
def test_a_request_fails_only_if_it_cannot_fit_alone(start, sizes, raises):
    with start(runner := Cramped(250, raises)) as engine:
        prompts = [[3 + n] * length for n, (length, _) in enumerate(sizes)]
        streams = engine.submit_all([request(prompt, size[1]) for prompt, size in zip(prompts, sizes, strict=True)])
        for stream, prompt, (length, tokens) in zip(streams, prompts, sizes, strict=True):
            try:
                assert answer(stream) == alone(None, prompt, tokens)
            except GenerationError as error:
                assert error.code == "out_of_memory" and max(length + 32, length + tokens + 32) > runner.room


def test_the_whole_batch_comes_back(start):
    with start(runner := Cramped(100)) as engine:
        for runner.room in (100, 10_000):
            runner.steps.clear()
            list(map(answer, engine.submit_all([request([3 + n] * 10, 30) for n in range(8)])))
            assert (len(runner.steps[-3]) == 8) == (runner.room > 100)
