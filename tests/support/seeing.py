"""Engines on tiny vision models, chats with images, and a check of the answers against transformers + peft."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest

from llmctl import Request, Sampling, Settings, loader, open_engine
from llmctl.runners.fast.gpu.runner import GpuRunner
from llmctl.runners.tower.tower import Tower
from support.folders import plan_for
from support.gpu import NoWarnings, TapeRecorder
from support.tiny import reference_model
from support.vision import AUTO, as_openai, picture, processor_of, reference_scores, turn

RUNNERS = ("fast", "gpu", "transformers")  # "gpu" is the fast runner's path for a card, on the CPU, with graphs.
ONE = [turn(picture(1), "What is this?")]
OTHER = [turn(picture(2), "What is this?")]
LATER = [*ONE, turn("A cat.", role="assistant"), turn("And ", picture(3, (24, 56)), picture(4, (64, 16)), "these?")]
SAMPLING = Sampling(max_tokens=6, temperature=0, logit_bias=dict.fromkeys([2, *range(259, 267)], -100))


@contextmanager
def opened(base, *adapters, runner="fast", **settings):
    settings = {"model": str(base), "dtype": "fp32", "device": "cpu", "quant": "none"} | settings
    if runner != "gpu":
        with open_engine(Settings(adapters=tuple(map(str, adapters)), runner=runner, **settings)) as engine:
            yield engine
        return
    plan = loader.prepare(plan_for(*adapters, runner="fast", **settings))
    with (
        mock.patch("llmctl.runners.tower.tower.Tower", partial(Tower, in_torch=True)),
        loader.start(plan, GpuRunner(plan.runner_config(), NoWarnings(), TapeRecorder)) as engine,
    ):
        yield engine


def request(messages, **fields):
    return Request(messages=as_openai(messages), logprobs=0, **{"sampling": SAMPLING} | fields)


def ask(engine, messages, **fields):
    return engine.submit(request(messages, **fields))


def check(stream, messages, base, adapter=None, model=None):
    """Asserts that a stream has the reference's prompt and scores, and returns its result."""
    result = stream.result()
    model = model or reference_model(base, adapter, auto=AUTO)
    scores = result.scores or result.prompt_scores
    ids, expected = reference_scores(model, processor_of(base), messages, [score.id for score in scores])
    assert stream.prompt.ids == ids
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=5e-4)
    return result
