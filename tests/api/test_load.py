"""llmctl.load, on a tiny real model, against the command that it mirrors."""

import gc
import json
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import llmctl
from llmctl import LlmctlError, Reporter, Request, Settings, open_engine
from support.cli import invoke

QUESTIONS = ["Why?", "你好", "A longer question, which is read later"]
SHORT = {"temperature": 0, "max_tokens": 5}


@pytest.fixture(scope="module")
def model(tiny_adapter):
    with llmctl.load(tiny_adapter, max_seq=200) as model:
        yield model


def refusal(call, *args, **keywords):
    with pytest.raises(LlmctlError) as caught:
        call(*args, **keywords)
    return caught.value


def test_a_list_gets_the_answers_and_confidences_of_the_command(model, tiny_adapter):
    rows = "".join(json.dumps({"prompt": question}) + "\n" for question in QUESTIONS)
    done = invoke("generate", "-a", tiny_adapter, "--temperature", 0, "--max-tokens", 5, "-i", "-", input=rows)
    expected = [json.loads(line)["generation"] for line in done.stdout.splitlines()]
    answers = model.generate(QUESTIONS, **SHORT)
    assert [(each.prompt, each.text) for each in answers] == [(each["prompt"], each["text"]) for each in expected]
    assert [each.confidence for each in answers] == pytest.approx([each["confidence"] for each in expected], rel=1e-3)
    assert [each.text for each in model.generate(QUESTIONS[0], **SHORT)] == [answers[0].text]
    assert model.chat([{"role": "user", "content": QUESTIONS[1]}], **SHORT).text == answers[1].text
    assert model.generate(QUESTIONS, model="base", **SHORT)[0].model != answers[0].model
    assert model.generate([]) == []


def test_a_data_frame_keeps_its_index_and_is_read_as_rows(model, capsys):
    columns = {"Question": ["Why?", pd.NA, "x " * 500, "Why?"], "system": [np.nan, None, None, "Be brief."]}
    frame = pd.DataFrame(columns, index=[7, 7, "b", 0])
    result = model.generate(frame, min_confidence=0, **SHORT)
    with_system = model.chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}], **SHORT)
    assert list(result.index) == [7, 7, "b", 0] and list(frame.columns) == ["Question", "system"]
    assert result["answer"].iloc[0] == model.chat("Why?", **SHORT).text
    assert result["confidence"].iloc[3] == pytest.approx(with_system.confidence, rel=1e-3, abs=0)
    assert list(result["error"].notna()) == list(result["needs_review"]) == [False, True, True, False]
    printed = capsys.readouterr()
    assert "warning: 2 of 4" in printed.err and not printed.out


def test_a_column_of_a_dataset_is_read_as_a_list(model):
    class Column(list):
        """Like a column of `datasets`, which has one type as its `features`, and not a type for each column."""

        features = SimpleNamespace(dtype="string")

    answers = model.generate(Column(QUESTIONS[:2]), **SHORT)
    assert [each.prompt for each in answers] == [each.prompt for each in model.generate(QUESTIONS[:2], **SHORT)]


def test_a_column_of_references_is_kept_and_an_array_gives_choices(model):
    frame = pd.DataFrame({"question": ["a", "b"], "answer": ["yes", "no"]})
    result = model.generate(frame, choices=frame["answer"].unique())
    assert list(result["answer"]) == ["yes", "no"] and set(result["model_answer"]) <= {"yes", "no"}


def test_a_column_named_text_is_not_continued_unasked(model, tiny_adapter):
    frame = pd.DataFrame({"text": ["Why?"]})
    assert refusal(model.generate, frame).code == "incomplete_prompts"
    assert model.generate(frame, prompt_field="text", **SHORT)["answer"][0] == model.chat("Why?", **SHORT).text
    assert model.generate([{"text": "Why?"}], raw=True, **SHORT)[0].prompt == "Why?"
    command = ["generate", "-a", tiny_adapter, "-i", "-", "--max-tokens", 1]
    assert invoke(*command, input='{"text": "Why?"}').returncode == 1
    assert invoke(*command, "--raw", input='{"text": "Why?"}').returncode == 0


def test_an_empty_data_frame_gets_the_columns_of_a_full_one(model):
    frame = pd.DataFrame({"question": ["Why?"], "answer": ["So."]})
    full, empty = (model.generate(rows, min_confidence=0.5, **SHORT) for rows in (frame, frame[:0]))
    assert list(empty.columns) == list(full.columns) and list(empty[empty["needs_review"]].columns) == list(full)


def test_a_files_name_and_a_missing_value_are_not_taken_for_prompts(model, tmp_path):
    file = tmp_path / "rows.txt"
    file.write_text("Why?\nHow?\n", encoding="utf-8")
    assert refusal(model.generate, str(file)).values == ["prompts"]
    assert len(model.generate(file, **SHORT)) == 2
    assert "nan" in refusal(model.generate, pd.Series(["Why?", np.nan]), **SHORT).message


def test_a_notebook_shows_the_callers_line_and_the_keyword_in_place_of_a_traceback(model):
    with pytest.raises(LlmctlError) as caught:
        model.generate([{"ticket": "Why?"}])
    line, error, hint = caught.value._render_traceback_()
    assert 'model.generate([{"ticket": "Why?"}])' in line and caught.value.message in error and "prompt_field" in hint


def test_a_notebook_shows_an_answer_without_its_prompt(model):
    answer = model.chat("Why?", **SHORT)
    shown = []
    answer._repr_pretty_(SimpleNamespace(text=shown.append), False)
    assert repr(answer.text) in shown[0] and "Why?" not in shown[0]


def test_a_failed_row_of_a_list_raises(model):
    assert refusal(model.generate, ["Hi", "x " * 500], **SHORT).code == "context_length_exceeded"


def test_an_interrupt_cancels_the_rest_and_leaves_the_model_usable(tiny_adapter, monkeypatch):
    class Interrupting(Reporter):
        @contextmanager
        def task(self, label, total=None, unit=""):
            def advance(amount):
                if total == 8:
                    raise KeyboardInterrupt

            yield advance

    with llmctl.load(tiny_adapter, reporter=Interrupting(), max_seq=4000) as model:
        before = model.chat("Hi", **SHORT).text
        streams = []
        submit = model._engine.submit
        monkeypatch.setattr(model._engine, "submit", lambda request: streams.append(submit(request)) or streams[-1])
        endless = {"prompt": "Hi", "max_tokens": 3000, "ignore_eos": True}
        with pytest.raises(KeyboardInterrupt):
            model.generate([endless, {"prompt": "Hi", "max_tokens": 1}, *[endless] * 6])
        assert streams[0].result().finish.reason == "cancelled"
        assert model.generate(["Hi"], **SHORT)[0].text == before
    assert refusal(model.chat, "Hi").code == "closed"


def test_files_and_variables_apply_and_a_dropped_model_is_closed(tiny_adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llmctl.toml").write_text(f"adapter = 'mine={tiny_adapter}'\nmax_tokens = 9", encoding="utf-8")
    monkeypatch.setenv("LLMCTL_MAX_TOKENS", "2")
    model = llmctl.load()
    answer = model.chat("Hi", ignore_eos=True)
    assert (answer.model, answer.finish.usage.completion_tokens) == ("mine", 2)
    engine = model._engine
    del model
    gc.collect()
    refusal(lambda: engine.submit(Request(prompt="Hi")).result())


def test_one_string_or_path_serves_for_a_list_and_open_engine_prints_nothing(tiny_adapter, capsys):
    as_released = Settings(adapters=(str(tiny_adapter),))
    assert Settings(adapters=tiny_adapter) == Settings(adapters=str(tiny_adapter)) == as_released
    with open_engine(Settings(adapters=[tiny_adapter], max_batch=np.int64(2))) as engine:
        assert refusal(engine.submit, "text").param == "request"
        request = Request(messages=[{"role": "user", "content": "Hi"}], choices=np.array(["a", "b"]))
        assert engine.submit(request).result().text in ("a", "b")
    assert tuple(capsys.readouterr()) == ("", "")
    assert refusal(open_engine, "out/run").values == ["settings"]
    assert refusal(Request, prompt="Hi", sampling={"seed": 1}).param == "sampling"


@pytest.mark.parametrize("call", [Settings, llmctl.load])
@pytest.mark.parametrize(
    ("name", "value"), [("quant", "4bit"), ("max_seq", "512"), ("adapters", 3), ("trust_remote_code", "false")]
)
def test_a_wrong_option_is_named(call, name, value):
    error = refusal(call, **{name: value})
    assert (error.code, error.values) == ("invalid_value", [name]) and repr(value) in error.message


def test_wrong_arguments_of_generate_are_named(model):
    assert refusal(model.generate, ["Hi"], max_new_tokens=3).values == ["max_new_tokens"]
    assert refusal(model.generate, ["Hi"], temperature="0").param == "temperature"
    assert refusal(model.generate, ["Hi"], choices=[0, 1]).values == ["choices"]
    assert refusal(model.generate, {"question": ["Hi"]}).values == ["prompts"]
    assert refusal(model.generate, ["Hi"], model="nobody").code == "model_not_found"


def test_importing_needs_neither_pandas_nor_torch():
    code = """
import sys, llmctl
assert [name for name in sys.modules if name.startswith("llmctl.")] == []
llmctl.load, llmctl.compare, llmctl.export_gguf, llmctl.inspect_adapter
assert not {"pandas", "torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
