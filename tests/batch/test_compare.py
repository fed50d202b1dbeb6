"""`compare` and `--probe`, on adapters that are really trained here."""

import json
from html.parser import HTMLParser

import pytest

from support.cli import invoke
from support.echo import EchoEngine
from support.tiny import make_tokenizer, reference_model
from support.training import encode, loss_of, train

PAIRS = {"cat": "猫 mao", "dog": "gou quan", "sky": "tian kong", "sea": "da hai", "tea": "lu cha", "rice": "mi fan"}
ROWS = [{"instruction": word, "output": answer} for word, answer in PAIRS.items()]


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_base):
    runs = {}

    def trained(template="chatml", quant="none"):
        if (template, quant) not in runs:
            folder = tmp_path_factory.mktemp("run")
            runs[template, quant] = train(folder, tiny_base, ROWS, template, quant, steps=60, save_at=(2, 10))
        return runs[template, quant]

    return trained


def test_checkpoints_are_ranked_by_the_loss_that_a_trainer_reports(trained, tiny_base, rows_file):
    run = trained()
    exact = ("--runner", "transformers", "--dtype", "fp32")
    done = invoke("compare", "-i", rows_file, "--checkpoints", run, "--json", "--max-tokens", 12, *exact)
    models = {entry["model"]: entry for entry in json.loads(done.stdout)["models"]}
    folders = {"final": run, "checkpoint-10": run / "checkpoint-10", "checkpoint-2": run / "checkpoint-2", "base": None}
    assert done.returncode == 0 and list(models) == list(folders)
    examples = [encode(make_tokenizer(), "chatml", row) for row in ROWS]
    for name, folder in folders.items():
        expected = loss_of(reference_model(tiny_base, folder), examples).item()
        assert models[name]["loss"] == pytest.approx(expected, abs=1e-3)
    shares = ("exact_match", "rouge_l", "chrf", "cut_off", "same_as_base")
    assert [models["final"][name] for name in shares] == [1, 1, 1, 0, 0]
    assert [models["base"][name] for name in ("exact_match", "cut_off", "same_as_base")] == [0, 1, 1]
    assert "loss" not in models["base"]["within_noise_of_best"]


def test_a_tie_is_called_noise_and_a_failed_row_is_left_out_for_all(trained, tmp_path):
    rows = saved(tmp_path / "rows.jsonl", [*ROWS, {"prompt": "x" * 600, "answer": "y"}, {"title": "z"}])
    done = invoke("compare", "-i", rows, "-a", f"one={trained()}", "-a", f"two={trained()}", "--max-tokens", 12)
    assert "within noise on these rows. It does beat base." in done.stdout and "Rows: 6." in done.stdout
    assert done.returncode == 1 and "Line 7 is left out" in done.stderr and "line 8" in done.stderr


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *(name for name, _ in attrs)}

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_shows_the_worst_first_and_text_as_text(trained, tmp_path):
    markup = '</div><script>alert(1)</script><img src=x onerror="a()">{{ 1 }}'
    rows, report = saved(tmp_path / "rows.jsonl", [*ROWS, {"prompt": markup, "answer": markup}]), tmp_path / "r.html"
    for _ in range(2):  # A report may replace a report.
        assert invoke("compare", "-i", rows, "-a", trained(), "--max-tokens", 12, "--report", report).returncode == 0
    page = Page(report)
    assert "polyline" in page.tags and not page.tags & {"script", "img", "src", "onerror"}
    assert page.texts.count(markup) == 2 and page.texts.index(markup) < page.texts.index("猫 mao")


def test_the_report_replaces_nothing_else(rows_file, tmp_path):
    (tmp_path / "index.html").write_text("mine", encoding="utf-8")
    done = invoke("compare", "-i", rows_file, "--report", tmp_path / "index.html")
    assert done.returncode == 1 and (tmp_path / "index.html").read_text(encoding="utf-8") == "mine"


def test_an_engine_that_cannot_score(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.open.open_engine", lambda *_: EchoEngine())
    rows = saved(tmp_path / "rows.jsonl", [{"prompt": "a<b>", "answer": "A<B>"}, {"prompt": "1", "answer": "1"}])
    done = invoke("compare", "-i", rows, "--json", "--report", tmp_path / "r.html")
    assert [
        (m["model"], m["loss"], m["exact_match"], m["same_as_base"]) for m in json.loads(done.stdout)["models"]
    ] == [
        ("lora", None, 1, 0.5),
        ("base", None, 0.5, 1),
    ]
    assert "cannot score" in done.stderr and Page(tmp_path / "r.html").texts.count("A<B>") == 2


def test_rows_without_references_are_not_ranked(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.open.open_engine", lambda *_: EchoEngine())
    done = invoke("compare", "-i", "-", "--report", tmp_path / "r.html", input="Hi\n")
    assert done.returncode == 0 and "not ranked" in done.stdout and "HI" in Page(tmp_path / "r.html").texts


@pytest.mark.parametrize("quant", ["none", "nf4"])
@pytest.mark.parametrize("template", ["chatml", "alpaca"])
def test_the_probe_finds_how_an_adapter_was_trained(trained, rows_file, template, quant):
    trials = json.loads(invoke("inspect-adapter", trained(template, quant), "--probe", rows_file, "--json").stdout)[
        "probe"
    ]
    assert (trials[0]["template"], trials[0]["quant"]) == (template, quant)
    assert [trial["loss"] for trial in trials] == sorted(trial["loss"] for trial in trials)
    assert {("chatml", "none"), ("alpaca", "fp4")} <= {(trial["template"], trial["quant"]) for trial in trials}
    assert {trial["template"] for trial in trials if trial["too_close"]} <= {template}


def test_the_probe_prints_flags(trained, rows_file):
    done = invoke("inspect-adapter", trained("alpaca"), "--probe", rows_file, "--quant", "none")
    assert "Use: --template alpaca --quant none" in done.stdout and "Too close to call" not in done.stdout


def test_in_doubt_the_probe_keeps_the_plan(trained, tmp_path):
    """One row can tell nothing apart, though the right pair has the lowest loss on it."""
    done = invoke("inspect-adapter", trained("alpaca", "nf4"), "--probe", saved(tmp_path / "one.jsonl", ROWS[:1]))
    assert done.stdout.split("─\n")[1].split()[:2] == ["alpaca", "nf4"]
    assert "Use: --quant none\n" in done.stdout and "--template chatml is within noise of alpaca" in done.stdout


def test_the_probe_needs_answers(trained):
    done = invoke("inspect-adapter", trained(), "--probe", "-", "--json", input="Hi\n")
    assert done.returncode == 1 and json.loads(done.stdout)["probe"] is None and "separate answer" in done.stderr
