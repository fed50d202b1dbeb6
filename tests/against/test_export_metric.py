"""`export --check` gives the task's metric before and after, on all the rows."""

import json

import pytest

from llmctl.core import limits
from support.cli import invoke
from support.deployment import QUESTIONS, write_lines
from support.peers import peer


@pytest.fixture
def export(deployment, tmp_path, monkeypatch):
    """Exports with a check on rows of which one has a wrong reference and one has none. Their task is labels."""
    monkeypatch.setattr(limits, "CHECK_ROWS", 2)
    monkeypatch.setenv("PATH", str(tmp_path))
    references = deployment.right | {"refund": deployment.right["a b c"]}
    rows = [{"question": text, "answer": references[text]} for text in QUESTIONS * 3]
    check = write_lines(tmp_path / "check.jsonl", [*rows, {"question": "No reference"}])

    def export(*args, check=check):
        done = invoke("export", *deployment.flags, "--threads", 1, "-o", tmp_path / "m.gguf", "--check", check, *args)
        assert done.returncode == 0, done.stderr
        return done

    return export


def test_with_no_program_there_is_only_the_figure_before(export):
    task = json.loads(export("--type", "F32", "--json").stdout)["task"]
    assert task == {"metric": "accuracy", "rows": 24, "before": 7 / 8, "after": []}


def test_rows_with_no_references_have_no_metric(export, tmp_path):
    check = write_lines(tmp_path / "questions.jsonl", [{"question": "Hi"}])
    assert json.loads(export("--type", "F32", "--json", check=check).stdout)["task"] is None


@pytest.mark.slow
def test_an_exact_file_keeps_the_metric_in_ollama(export, monkeypatch):
    monkeypatch.setenv("PATH", str(peer("ollama") / "bin"))
    assert export("--type", "F32").stdout.count("accuracy 87.5%") == 2


@pytest.mark.slow
def test_a_coarse_type_loses_what_compare_finds_for_the_file(export, deployment, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(peer("llama.cpp") / "bin"))
    task = json.loads(export("--type", "Q4_0", "--json").stdout)["task"]
    (after,) = task["after"]
    _, models = deployment.compare("-i", tmp_path / "check.jsonl", "--against", tmp_path / "m.gguf", "--threads", 1)
    assert after["value"] == models["m.gguf"]["accuracy"] < task["before"]
    assert after["changed_answers"] == len(set(models["m.gguf"]["changed_lines"]) - {25})
