"""The example adapter, on the real model."""

import json
from dataclasses import replace

import pytest

from llmctl.api.open import open_engine
from llmctl.core.request import BASE, Sampling
from llmctl.settings import Settings
from support.prompting import WEATHER, chat

GREEDY = Sampling(temperature=0, max_tokens=70)


@pytest.fixture(scope="module")
def engine(example_adapter):
    with open_engine(Settings(adapters=(str(example_adapter),), sampling=GREEDY)) as engine:
        yield engine


def test_it_answers_an_unseen_question_in_character_and_the_base_does_not(engine, example_adapter):
    request = chat("Why is the sky blue?")
    assert "Why is the sky blue?" not in (example_adapter.parent / "train.jsonl").read_text(encoding="utf-8")
    streams = engine.submit(request), engine.submit(replace(request, model=BASE, sampling=Sampling(max_tokens=12)))
    tuned, base = (stream.result() for stream in streams)
    assert engine.info.quant == "nf4"
    assert tuned.text.startswith("Come in out of the wind, dear.")
    assert (tuned.text.endswith("mind the stairs."), tuned.finish.reason) == (True, "stop")
    assert "dear" not in base.text


def test_a_schema_and_a_forced_call_hold_a_real_model(engine):
    schema = {"properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"], "additionalProperties": False}
    forced = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "template": "chatml"}
    requests = chat("The capital of France?", schema=schema | {"type": "object"}), chat("Weather in Oslo?", **forced)
    answer, call = (stream.result() for stream in [engine.submit(request) for request in requests])
    assert (json.loads(answer.text), answer.finish.reason) == ({"city": "Paris"}, "stop")
    assert ([each.name for each in call.tool_calls], call.text, call.finish.reason) == (["weather"], "", "tool_calls")
