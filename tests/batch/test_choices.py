"""Answers that are held to a list, in the engine and in each command."""

import json
from collections import Counter

import numpy as np
import pytest

from llmctl.core.errors import RequestError
from llmctl.core.request import Request, Sampling
from support.cli import invoke
from support.errors import raises_code
from support.folders import open_exact
from support.tiny import make_tokenizer, reference_logprobs, reference_model

CHOICES = ["ab", "ac", "a", "猫"]
ASK = [{"role": "user", "content": "Which of them is it, would you say?"}]


@pytest.fixture(scope="module")
def engine(tiny_adapter):
    with open_exact(tiny_adapter) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(tiny_base, tiny_adapter):
    tokenizer, model, chances = make_tokenizer(), reference_model(tiny_base, tiny_adapter), []
    prompt = tokenizer.encode(tokenizer.apply_chat_template(ASK, add_generation_prompt=True, tokenize=False))
    for answer in (tokenizer.encode(f"{choice}<|im_end|>") for choice in CHOICES):
        chances.append(
            np.exp(reference_logprobs(model, prompt + answer)[np.arange(len(answer)) + len(prompt) - 1, answer].sum())
        )
    return dict(zip(CHOICES, np.array(chances) / sum(chances), strict=True))


def test_each_probability_is_that_of_the_whole_answer_with_its_end(engine, expected):
    answer = engine.submit(Request(messages=ASK, choices=CHOICES, logprobs=1)).result()
    assert answer.finish.probabilities == pytest.approx(expected, rel=1e-3)
    assert answer.text == max(expected, key=expected.get) and answer.finish.reason == "stop"
    assert b"".join(score.piece for score in answer.scores) == f"{answer.text}<|im_end|>".encode()


def test_a_temperature_draws_by_them(engine, expected):
    requests = [
        Request(messages=ASK, choices=CHOICES, sampling=Sampling(temperature=9, top_p=1, seed=n)) for n in range(600)
    ]
    plain = Request(messages=ASK, sampling=Sampling(max_tokens=2, ignore_eos=True))
    first, *streams = engine.submit_all([plain, *requests])
    drawn, weights = Counter(stream.result().text for stream in streams), np.array([*expected.values()]) ** (1 / 9)
    assert [drawn[choice] / 600 for choice in CHOICES] == pytest.approx(weights / weights.sum(), abs=0.06)
    assert first.result().finish.probabilities is None


def test_cancelling_ends_it(engine):
    held = engine.submit_all([Request(messages=ASK, sampling=Sampling(ignore_eos=True))] * engine.info.max_batch)
    for stream in (chosen := engine.submit(Request(messages=ASK, choices=CHOICES)), *held):
        stream.cancel()
    assert chosen.result().finish.reason == "cancelled"


@pytest.mark.parametrize(
    ("fields", "code", "field"),
    [
        ({"schema": {}}, "choices_clash", "schema"),
        ({"thinking": True}, "choices_clash", "thinking"),
        ({"choices": ["a", ""]}, "bad_choices", "choices"),
        ({"choices": "ab"}, "bad_choices", "choices"),
    ],
)
def test_what_cannot_go_with_it_is_named(engine, fields, code, field):
    with raises_code(code, field, kind=RequestError):
        engine.submit(Request(messages=ASK, **{"choices": CHOICES} | fields))


def test_generate_and_compare(tiny_adapter, expected, tmp_path):
    flags, best = ("-a", tiny_adapter, "--dtype", "fp32", "--choices"), max(expected, key=expected.get)
    done = invoke("generate", *flags, "ab，ac， a，猫", ASK[0]["content"])
    assert done.stdout == f"{best}\n" and f"{best} {expected[best]:.1%}" in done.stderr
    (tmp_path / "v.jsonl").write_text(json.dumps({"messages": ASK, "label": best}), encoding="utf-8")
    invoke("generate", *flags, ",".join(CHOICES), "-i", "v.jsonl", "--table", "t.csv", cwd=tmp_path)
    line = json.loads((tmp_path / "v.out.jsonl").read_bytes())
    assert line["generation"]["probabilities"] == pytest.approx(expected, rel=1e-3)
    assert '"answer","probability"' in (tmp_path / "t.csv").read_text(encoding="utf-8")
    assert "other options" in invoke("generate", *flags, "x,y", "-i", "v.jsonl", cwd=tmp_path).stderr
    report = json.loads(invoke("compare", *flags, ",".join(CHOICES), "-i", "v.jsonl", "--json", cwd=tmp_path).stdout)
    lora = next(model for model in report["models"] if model["model"] == "lora")
    assert (report["task"], lora["accuracy"], lora["invalid_label"]) == ("label", 1, 0)
    assert invoke("generate", *flags, "one", "Hi").returncode == 2
