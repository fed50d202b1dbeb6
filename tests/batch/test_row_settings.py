"""A patient's temperature is not the sampler's: which keys of a row are settings, and which are data."""

import json
from dataclasses import replace

import pyarrow as pa
import pytest
from pyarrow import parquet

from llmctl.core.errors import RequestError
from llmctl.core.facts import Fact, Setup
from llmctl.core.reporter import SILENT
from llmctl.core.request import Sampling
from llmctl.data.input_file import InputFile
from llmctl.data.layouts import example_of
from llmctl.engine.base import ModelInfo
from llmctl.evaluate.scoring import read_rows
from support.cli import invoke
from support.echo import EchoEngine

LIKE_SETTINGS = {"temperature": 1.5, "stop": "No", "seed": 7}
ASKED = [{"role": "user", "content": "Fever?"}]


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Runs generate. The result also has the engine's `requests` and `settings`, and stderr on one line as `said`."""

    def generate(*args, engine=None, **options):
        engine = engine or EchoEngine()
        opened = []
        monkeypatch.setattr("llmctl.api.open.open_engine", lambda settings, _: opened.append(settings) or engine)
        done = invoke("generate", *args, cwd=tmp_path, **options)
        done.requests = engine.requests
        done.settings = opened[0] if opened else None
        done.said = " ".join(done.stderr.split())
        return done

    return generate


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Fever?", "answer": "yes"},
        {"question": "Fever?", "answer": ""},
        {"text": "Fever?", "category": "flu"},
        {"messages": [*ASKED, {"role": "assistant", "content": "yes"}]},
        {"messages": [*ASKED, {"role": "assistant", "content": "no"}], "kto_tag": False},
        {"prompt": ASKED, "reward_model": {"ground_truth": "yes"}},
        {"text": "<|im_start|>user\nFever?<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>"},
    ],
)
def test_beside_a_reference_they_are_data(tmp_path, generate, row):
    write_rows(tmp_path / "a.jsonl", row | LIKE_SETTINGS)
    done = generate("-i", "a.jsonl")
    assert [request.sampling for request in done.requests] == [Sampling()]
    assert "not used: temperature, stop, seed" in done.said


def test_columns_of_a_table_are_data(tmp_path, generate):
    (tmp_path / "a.csv").write_text("prompt,Temperature,Stop,Max Tokens\nFever?,38.5,No,warm\n", encoding="utf-8")
    parquet.write_table(pa.Table.from_pylist([{"prompt": "Fever?"} | LIKE_SETTINGS]), tmp_path / "b.parquet")
    for name in ("a.csv", "b.parquet"):
        done = generate("-i", name)
        assert [request.sampling for request in done.requests] == [Sampling()]
        assert "not used: temperature, stop" in done.said and '"sampling"' in done.said


def test_rows_that_are_measured_have_settings_only_in_sampling(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"prompt": "Fever?", "temperature": 38.5, "sampling": {"max_tokens": 3}})
    with InputFile.open(path) as source:
        [row], bad = read_rows(source, SILENT)
    assert (row.examples[0].request.sampling, bad) == (Sampling(max_tokens=3), 0)


def test_other_json_rows_keep_their_settings_and_the_preview_names_them(tmp_path, generate):
    write_rows(tmp_path / "a.jsonl", {"prompt": "Hi"}, {"prompt": "Hi"} | LIKE_SETTINGS)
    done = generate("-i", "a.jsonl")
    assert done.requests[1].sampling == Sampling(temperature=1.5, stop=("No",), seed=7)
    assert "settings: temperature, seed, stop" in done.said


@pytest.mark.parametrize("key", [{"temperature": 38.5}, {"temperature": "36,6"}, {"ignore_eos": "maybe"}])
def test_an_absurd_setting_is_an_error(key):
    with pytest.raises(RequestError) as caught:
        example_of({"prompt": "Fever?"} | key)
    assert (caught.value.code, caught.value.param) == ("invalid_value", *key)


@pytest.mark.parametrize("sampling", [{"temperature": 3, "Max Tokens": 8.0}, '{"temperature": 3, "max_tokens": 8}'])
@pytest.mark.parametrize("is_table", [False, True])
def test_sampling_always_holds_settings(sampling, is_table):
    row = {"question": "Fever?", "answer": "yes", "temperature": 38.5, "sampling": sampling}
    assert example_of(row, is_table=is_table).request.sampling == Sampling(temperature=3, max_tokens=8)


@pytest.mark.parametrize("sampling", [{"temprature": 1}, '{"temperature": ', [1], {"top_p": 7}])
def test_bad_sampling_is_an_error(sampling):
    with pytest.raises(RequestError):
        example_of({"prompt": "Hi", "sampling": sampling})


def test_a_sampling_column_of_plain_text_is_data():
    assert example_of({"prompt": "Hi", "Sampling": "stratified"}, is_table=True).keys.unused == ("sampling",)


@pytest.mark.parametrize("source", [["Hi"], ["-i", "a.jsonl", "-o", "-"]])
def test_only_a_flag_makes_choices_a_draw(tmp_path, generate, monkeypatch, source):
    write_rows(tmp_path / "a.jsonl", {"prompt": "Hi"})
    (tmp_path / "llmctl.toml").write_text("temperature = 0.9\n", encoding="utf-8")

    def temperatures(*flags):
        done = generate(*source, "--choices", "a,b", *flags)
        return done.requests[-1].sampling.temperature, done.settings.sampling.temperature

    assert temperatures() == (None, 0)
    monkeypatch.setenv("LLMCTL_TEMPERATURE", "0.8")
    assert temperatures() == (None, 0)
    assert temperatures("--temperature", 0.5) == (0.5, 0.5)


def test_a_rows_own_temperature_for_choices_comes_before_the_flags(tmp_path, generate):
    write_rows(tmp_path / "a.jsonl", {"prompt": "Hi", "temperature": 1})
    assert generate("-i", "a.jsonl", "--choices", "a,b", "--temperature", 0).requests[-1].sampling.temperature == 1


@pytest.mark.parametrize(
    ("template", "status", "trainer", "is_advised"),
    [
        ("base", "guessed", "TRL", True),
        ("base", "guessed", "mlx-lm", False),
        ("base", "recorded", "TRL", False),
        ("completion", "guessed", "TRL", False),
    ],
)
def test_raw_is_advised_only_where_it_may_be_right(tmp_path, generate, template, status, trainer, is_advised):
    known = Fact("none", "recorded", "a file")
    setup = Setup(precision=known, template=Fact(template, status, "a file"), system=known)
    model = ModelInfo(Sampling(), "one", setup=setup, facts={"trainer": {"value": trainer}})
    engine = EchoEngine()
    engine._info = replace(engine.info, models={"lora": model})
    write_rows(tmp_path / "a.jsonl", {"prompt": "Grass is", "completion": " green."})
    done = generate("-i", "a.jsonl", engine=engine)
    assert (done.returncode, "--raw" in done.said) == (0, is_advised)
