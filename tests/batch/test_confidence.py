"""Each answer's confidence, held to transformers + peft, and what generate does with it."""

import csv
import json
import math
import random

import numpy as np
import pytest

from llmctl.core.events import TokenScore
from llmctl.core.request import Request, Sampling
from llmctl.engine.confidence import confidence_of
from llmctl.remote import codec
from support.cli import invoke
from support.folders import open_exact
from support.tiny import make_tokenizer, reference_logprobs, reference_model

ASK = [{"role": "user", "content": "Which of them is it, would you say?"}]
SHORT = Sampling(max_tokens=6, temperature=0)


@pytest.fixture(scope="module")
def engine(tiny_adapter):
    with open_exact(tiny_adapter) as engine:
        yield engine


@pytest.fixture(scope="module")
def logprobs_of(tiny_base, tiny_adapter):
    """Gives the log-probability of each token of an answer to ASK, from transformers + peft."""
    tokenizer, model = make_tokenizer(), reference_model(tiny_base, tiny_adapter)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(ASK, add_generation_prompt=True, tokenize=False))

    def logprobs_of(answer):
        ids = tokenizer.encode(answer) if isinstance(answer, str) else answer
        return reference_logprobs(model, prompt + ids)[np.arange(len(ids)) + len(prompt) - 1, ids]

    return logprobs_of


def ask(engine, **fields):
    return engine.submit(Request(messages=ASK, confidence=True, **fields)).result()


@pytest.mark.parametrize(
    "sampling",
    [SHORT, Sampling(max_tokens=6, temperature=1.7, top_k=20, repetition_penalty=1.5, logit_bias={70: 3}, seed=3)],
)
def test_it_is_the_models_own_probability_and_changes_no_token(engine, logprobs_of, sampling):
    plain = engine.submit(Request(messages=ASK, sampling=sampling, logprobs=0)).result()
    answer = ask(engine, sampling=sampling)
    assert (answer.text, answer.scores, plain.confidence) == (plain.text, [], None)
    expected = logprobs_of([score.id for score in plain.scores]).sum()
    assert math.log(answer.confidence) == pytest.approx(expected, abs=1e-3)


def test_a_grammar_does_not_raise_it_and_the_end_of_turn_counts(engine, logprobs_of):
    answer = ask(engine, regex="abcabc", sampling=Sampling(temperature=0))
    assert math.log(answer.confidence) == pytest.approx(logprobs_of("abcabc<|im_end|>").sum(), abs=1e-3)


def test_drafts_stay_on_and_leave_it_the_same(engine):
    sampling = Sampling(max_tokens=40, temperature=0, logit_bias={70: 100})
    drafted = ask(engine, sampling=sampling)
    scored = engine.submit(Request(messages=ASK, sampling=sampling, score_prompt=True, logprobs=0)).result()
    assert drafted.finish.timing.accepted_tokens > 0
    assert math.log(drafted.confidence) == pytest.approx(sum(score.logprob for score in scored.scores), abs=1e-3)


def test_probability_outside_the_choices_lowers_it(engine, logprobs_of):
    answer = ask(engine, choices=["ab", "猫"])
    assert math.log(answer.confidence) == pytest.approx(logprobs_of(f"{answer.text}<|im_end|>").sum(), abs=1e-3)
    assert answer.confidence < 0.01 and answer.finish.probabilities[answer.text] >= 0.5


def test_each_field_has_the_probability_of_its_value(engine, logprobs_of):
    schema = {"const": {"n": 12, "pet": "猫"}}
    answer = ask(engine, schema=schema, sampling=Sampling(temperature=0))
    written = answer.text.encode()  # The tokenizer has a token for each byte.
    logprobs = logprobs_of(f"{answer.text}<|im_end|>")
    expected = {
        "n": logprobs[written.index(b":") + 1 : written.index(b"12") + 3].sum(),
        "pet": logprobs[written.rindex(b":") + 1 : written.rindex(b'"') + 1].sum(),
    }
    fields = answer.to_json()["field_confidence"]
    assert {path: math.log(value) for path, value in fields.items()} == pytest.approx(expected, abs=1e-3)
    assert codec.decode(codec.encode(answer.finish)) == answer.finish


def test_reasoning_is_left_out(engine, logprobs_of, monkeypatch):
    thought, whole = "<think>hm</think>", "<think>hm</think>ab<|im_end|>"
    script = make_tokenizer().encode(whole)

    def scripted(logits, draw):
        logits[script[min(len(draw.history) - draw.prompt_length, len(script) - 1)]] += 1000
        return False

    monkeypatch.setattr("llmctl.runners.sampler.adjust", scripted)
    answer = ask(engine, sampling=Sampling(max_tokens=50))
    assert (answer.reasoning, answer.text) == ("hm", "ab")
    assert math.log(answer.confidence) == pytest.approx(logprobs_of(whole)[-3:].sum(), abs=1e-3)
    cut_off = ask(engine, sampling=Sampling(max_tokens=len(make_tokenizer().encode(thought)) - 1))
    assert (cut_off.text, cut_off.confidence) == ("", 0)


def halves(*pieces):
    return [TokenScore(0, piece.encode(), math.log(0.5)) for piece in pieces]


def test_a_field_counts_the_tokens_that_touch_its_value():
    pieces = ["```json\n", '{"', "a", '":', ' "', "x", '",', ' "b":', " [", "1", "2", ",", " null", "]}", "\n```"]
    confidence = confidence_of("".join(pieces), halves(*pieces, "<end>"))
    assert confidence.answer == pytest.approx(0.5**16)
    assert confidence.fields == pytest.approx({"a": 0.5**3, "b": 0.5**6, "b[0]": 0.5**3, "b[1]": 0.5})


@pytest.mark.parametrize("text", ["plain", '{"a": 1', "12", "{}", "[]", '{"a": NaN}', "[" * 5000 + "]" * 5000])
def test_only_json_with_fields_has_field_confidences(text):
    assert confidence_of(text, halves(text)).fields is None


def test_every_value_of_any_json_gets_a_confidence():
    rng = random.Random(0)

    def value(depth):
        kind = rng.randrange(3 if depth else 1)
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if kind == 2:
            return {key: value(depth - 1) for key in rng.sample(["a", "名", 'q"', "}", "\\"], rng.randrange(3))}
        return rng.choice([1, -2.5e-9, None, True, "", 'a "b" \\', "猫]", "{:,"])

    def paths(item, path):
        yield path
        if isinstance(item, dict):
            for key, member in item.items():
                yield from paths(member, f"{path}.{key}")
        elif isinstance(item, list):
            for index, member in enumerate(item):
                yield from paths(member, f"{path}[{index}]")

    for _ in range(300):
        inner = value(3)
        text = json.dumps({"top": inner}, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        confidence = confidence_of(text, halves(*text))
        assert list(confidence.fields) == list(paths(inner, "top"))
        assert all(confidence.answer < field <= 0.5 for field in confidence.fields.values())


def generations(path):
    return [json.loads(line).get("generation") for line in path.read_bytes().splitlines()]


def test_min_confidence_marks_a_finished_batch_again_and_its_table(tiny_adapter, tmp_path):
    rows = [{"prompt": "Why?"}, {"prompt": "How so?"}, {"prompt": "And then what?"}, {"prompt": 5, "messages": 1}]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = tmp_path / "q.out.jsonl"

    def generate(*flags):
        command = ("generate", "-a", tiny_adapter, "--dtype", "fp32", "--max-tokens", 3, "-i", "q.jsonl")
        invoke(*command, *flags, cwd=tmp_path)
        return generations(output)[:3]

    first = generate("--temperature", 0)
    assert not any("needs_review" in answer for answer in first)
    lowest, middle, _ = sorted(answer["confidence"] for answer in first)
    marked = generate("--temperature", 0, "--min-confidence", middle, "--table", "t.csv")
    assert marked == [answer | {"needs_review": answer["confidence"] == lowest} for answer in first]
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [json.loads(row["needs_review"]) for row in table] == [*(a["needs_review"] for a in marked), True]
    assert [float(row["confidence"]) for row in table[:3]] == pytest.approx(
        [a["confidence"] for a in first], rel=1e-6, abs=0
    )
    assert generate("--min-confidence", middle, "--overwrite") == marked  # It is greedy, as compare is.

    lines = [json.loads(line) for line in output.read_bytes().splitlines()]
    for line in lines[:3]:  # As an earlier release wrote them.
        del line["generation"]["confidence"], line["generation"]["needs_review"]
    output.write_text("".join(json.dumps(line) + "\n" for line in lines[:2]))
    assert [answer["needs_review"] for answer in generate("--min-confidence", 0)] == [True, True, False]


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
def test_openai_batch_rows_are_marked_too(tiny_adapter, tmp_path, route):
    body = {"input": "Hi"} if route == "responses" else {"messages": ASK}
    (tmp_path / "q.jsonl").write_text(json.dumps({"custom_id": "a", "url": f"/v1/{route}", "body": body}))
    flags = ("--max-tokens", 2, "--min-confidence", 0.9, "--table", "t.csv")
    assert invoke("generate", "-a", tiny_adapter, "-i", "q.jsonl", *flags, cwd=tmp_path).returncode == 0
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert 0 < float(row["confidence"]) < 0.9 and row["needs_review"] == "true"


@pytest.mark.parametrize("flags", [(90, "-i", "q.jsonl"), ("nan", "-i", "q.jsonl"), (0.9, "One prompt")])
def test_a_threshold_that_cannot_apply_is_refused(flags, tmp_path):
    (tmp_path / "q.jsonl").write_text('{"prompt": "Hi"}')
    done = invoke("generate", "--min-confidence", *flags, cwd=tmp_path)
    assert done.returncode == 2 and "--min-confidence" in done.stderr
