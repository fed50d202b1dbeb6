"""The commands as Python functions: their keywords, their results, and how those are shown."""

import inspect
import json
from html.parser import HTMLParser

import pandas as pd
import pytest

import llmctl
from llmctl import LlmctlError
from llmctl.cli.main import load_command
from support.cli import invoke

FUNCTIONS = {"compare": "compare", "inspect-adapter": "inspect_adapter", "export": "export_gguf"}
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"
ROWS = [{"question": f"Is {number} even?", "answer": ("yes", "no")[number % 2]} for number in range(4)]


def assert_shown_as_text(result, text):
    """Asserts that the result has a table, and shows `text` without any of it being obeyed."""
    tags = set()
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(result._repr_html_())
    assert "table" in tags and tags <= {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    visible = text.replace("\x1b", "␛")
    assert visible in "".join(texts) and visible in repr(result) and "\x1b" not in repr(result)


@pytest.mark.parametrize("command", FUNCTIONS)
def test_every_flag_is_a_keyword(command):
    """A flag that the signature does not list must get as far as the check of its value."""
    function = getattr(llmctl, FUNCTIONS[command])
    declared = inspect.signature(function).parameters
    required = {name: "unused" for name in ("input", "output") if name in declared}
    flags = [
        next((flag for flag in each.opts if flag.startswith("--")), each.name) for each in load_command(command).params
    ]
    keywords = {flag.removeprefix("--").replace("-", "_") for flag in flags} - {"json", "debug", "help"}
    assert {"quant", "max_tokens", "encoding"} <= keywords
    for keyword in keywords - set(declared):
        with pytest.raises(LlmctlError) as caught:
            function(**required, **{keyword: object()})
        assert caught.value.code == "invalid_value" and caught.value.message.startswith(keyword)
    with pytest.raises(LlmctlError) as caught:
        function(**required, no_such_flag=1)
    assert caught.value.code == "unknown_option"


@pytest.mark.parametrize(
    "wrong",
    [
        {"limit": 0},
        {"task": "labels"},
        {"watch": "no"},
        {"report": 3},
        {"input": 3},
        {"checkpoints": 3},
        {"target_accuracy": "95%"},
    ],
)
def test_a_wrong_value_for_compare_is_named(wrong, tiny_adapter):
    with pytest.raises(LlmctlError) as caught:
        llmctl.compare(tiny_adapter, **{"input": ROWS} | wrong)
    assert (caught.value.code, caught.value.values) == ("invalid_value", list(wrong))


def test_compare_gives_the_commands_figures_from_a_path_a_list_and_a_data_frame(tiny_adapter, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS), encoding="utf-8")
    printed = json.loads(invoke("compare", "-a", tiny_adapter, "-i", path, "--max-tokens", 3, "--json").stdout)
    for rows in (path, ROWS, pd.DataFrame(ROWS)):
        result = llmctl.compare(tiny_adapter, input=rows, max_tokens=3, report=tmp_path / "report.html").to_json()
        assert result["verdict"] == printed["verdict"]
        assert [each["loss"] for each in result["models"]] == pytest.approx(
            [each["loss"] for each in printed["models"]]
        )


def test_a_comparison_shows_saved_answers_as_text(tiny_adapter, tmp_path):
    saved = tmp_path / "saved.jsonl"
    lines = [json.dumps({"question": row["question"], "prediction": HOSTILE}) + "\n" for row in ROWS]
    saved.write_text("".join(lines), encoding="utf-8")
    result = llmctl.compare(tiny_adapter, input=ROWS, against=saved, max_tokens=3, target_accuracy=0.9)
    assert_shown_as_text(result, HOSTILE)


def test_an_inspection_is_the_commands_and_shows_text_as_text(tiny_adapter):
    result = llmctl.inspect_adapter(tiny_adapter, system=HOSTILE)
    printed = json.loads(invoke("inspect-adapter", tiny_adapter, "--system", HOSTILE, "--json").stdout)
    assert all(result.to_json()[key] == printed[key] for key in ("setup", "sample_prompt", "sampling", "problems"))
    assert_shown_as_text(result, HOSTILE)


def test_a_probe_takes_a_data_frame_and_shows_its_trials(tiny_adapter):
    result = llmctl.inspect_adapter(tiny_adapter, probe=pd.DataFrame(ROWS), template="chatml", quant="none")
    assert f"{result.probe.losses.advised.loss:.4f}" in repr(result)


@pytest.mark.parametrize("keywords", [{"check": ROWS, "no_check": True}, {"prompt_field": "question"}])
def test_an_export_refuses_rows_or_fields_that_it_would_not_use(tiny_adapter, tmp_path, keywords):
    with pytest.raises(llmctl.LlmctlError) as caught:
        llmctl.export_gguf(tiny_adapter, output=tmp_path / "mine.gguf", **keywords)
    assert caught.value.code == "conflicting_options"


@pytest.mark.slow
def test_an_export_shows_what_it_wrote(example_adapter, tmp_path):
    output = tmp_path / "mine.gguf"
    result = llmctl.export_gguf(example_adapter, output=output, system=HOSTILE[:28], no_check=True)
    assert output.read_bytes().startswith(b"GGUF") and result.to_json()["bytes"] == output.stat().st_size
    assert_shown_as_text(result, HOSTILE[:28])


def test_the_encoding_reaches_saved_answers_unless_they_are_utf8(tiny_adapter, tmp_path):
    rows = [{"question": "Почему?", "answer": "Да"}]
    files = [tmp_path / f"{encoding}.csv" for encoding in ("koi8-r", "utf-8", "utf-8-sig")]
    for file in files:
        file.write_text("question,prediction\nПочему?,Да\n", encoding=file.stem)
    result = llmctl.compare(tiny_adapter, input=rows, against=files, encoding="koi8-r", max_tokens=1)
    [case] = result.comparison.cases
    assert [case.answers[file.name].text for file in files] == ["Да"] * 3
