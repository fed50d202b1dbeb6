"""`compare` and `--probe`, on adapters that are really trained here."""

import json
import shutil
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pytest

from llmctl import loader
from llmctl.core.events import TokenScore
from llmctl.core.reporter import SILENT
from llmctl.evaluate import drift
from support.cli import invoke
from support.echo import EchoEngine
from support.folders import open_exact
from support.tiny import make_adapter, make_tokenizer, reference_logprobs, reference_model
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


def test_a_tie_is_named_and_a_failed_row_is_left_out_for_all(trained, tmp_path):
    rows = saved(tmp_path / "rows.jsonl", [*ROWS, {"prompt": "x" * 600, "answer": "y"}, {"title": "z"}])
    done = invoke("compare", "-i", rows, "-a", f"one={trained()}", "-a", f"two={trained()}", "--max-tokens", 12)
    assert "A tie with two" in done.stdout and "6 rows; 2 more" in done.stdout
    assert done.returncode == 1 and "Line 7" in done.stderr and "line 8" in done.stderr


EXACT = ("--dtype", "fp32", "--max-tokens", 6, "--json")


def models_of(done):
    assert done.returncode == 0, done.stderr
    return {entry["model"]: entry for entry in json.loads(done.stdout)["models"]}


@pytest.fixture
def loads(monkeypatch):
    """The adapters of each load."""
    names, load = [], loader.load
    monkeypatch.setattr(
        loader, "load", lambda plan, *rest: names.append([x.name for x in plan.adapters]) or load(plan, *rest)
    )
    return names


def test_many_checkpoints_are_loaded_a_few_at_a_time_and_final_is_no_rival_of_its_duplicate(
    tiny_base, tmp_path, rows_file, loads
):
    run = tmp_path / "output" / "v1-20260102-030405"
    for step in range(1, 7):
        make_adapter(run / f"checkpoint-{step}", tiny_base, seed=step)
    make_adapter(run.with_name("v0-20260101-030405") / "checkpoint-9", tiny_base)
    shutil.copytree(run / "checkpoint-6", run, dirs_exist_ok=True)
    done = invoke("compare", "-i", rows_file, "--checkpoints", run.parent, *EXACT)
    models = models_of(done)
    assert [len(names) for names in loads] == [4, 2] and len(models) == 8 and "v1-2026" in done.stderr
    assert models["final"] == models["checkpoint-6"] | {"model": "final", "same_as": "checkpoint-6"}
    alone = models_of(invoke("compare", "-i", rows_file, "-a", run / "checkpoint-5", *EXACT))
    for key in ("loss", "drift", "chrf", "same_as_base"):
        assert [models[name][key] for name in alone] == [alone[name][key] for name in alone]
    assert "final" not in json.loads(done.stdout)["verdict"]["text"].replace("= final", "")


def test_adapters_that_rewrite_their_base_are_compared_with_it(tiny_base, tmp_path, rows_file, loads):
    folders = {
        f"p{n}": make_adapter(tmp_path / f"p{n}", tiny_base, seed=n, init_lora_weights="pissa") for n in range(2)
    }
    flags = [word for folder in folders.values() for word in ("-a", folder)]
    models = models_of(invoke("compare", "-i", rows_file, *flags, *EXACT))
    examples = [encode(make_tokenizer(), "chatml", row) for row in ROWS]
    for name, folder in (folders | {"base": None}).items():
        assert models[name]["loss"] == pytest.approx(
            loss_of(reference_model(tiny_base, folder), examples).item(), abs=1e-3
        )
    assert loads == [[], ["p0"], ["p1"]] and models["p0"]["drift"] > 0


def test_the_base_gets_the_adapters_system_prompt_and_training_rows_are_found(trained, tiny_base, tmp_path):
    known = saved(tmp_path / "train.jsonl", [row | {"system": "Translate."} for row in ROWS[:4]])
    rows = saved(
        tmp_path / "valid.jsonl", [{"question": f" {word}", "answer": PAIRS[word]} for word in ("tea", "dog", "sea")]
    )
    done = invoke("compare", "-i", rows, "-a", trained(), "--trained-with", known, *EXACT)
    told = models_of(invoke("compare", "-i", rows, "-m", tiny_base, "--system", "Translate.", *EXACT))
    bare = models_of(invoke("compare", "-i", rows, "-m", tiny_base, *EXACT))
    assert models_of(done)["base"]["loss"] == told["base"]["loss"] != bare["base"]["loss"]
    assert json.loads(done.stdout)["rows_in_training"] == 2 and "(lines 2, 3)" in done.stderr


def test_text_alone_and_tool_calls_get_the_loss_that_transformers_gives(tiny_base, tiny_adapter, tmp_path):
    tokenizer, model = make_tokenizer(), reference_model(tiny_base, tiny_adapter)
    ids = tokenizer.encode("Cats purr.")
    models = models_of(
        invoke("compare", "-i", "-", "-a", tiny_adapter, "--loss-only", *EXACT, input='{"text": "Cats purr."}')
    )
    assert models["lora"]["loss"] == pytest.approx(
        -reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]].mean(), abs=1e-3
    )
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'}
    row = json.dumps({"conversations": [{"from": "human", "value": "Go"}, call]})
    models = models_of(invoke("compare", "-i", "-", "-a", tiny_adapter, "--template", "chatml", *EXACT, input=row))
    prompt = tokenizer.encode("<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n")
    answer = tokenizer.encode(f"<tool_call>\n{call['value']}\n</tool_call><|im_end|>")
    expected = reference_logprobs(model, prompt + answer)[np.arange(len(answer)) + len(prompt) - 1, answer]
    assert models["lora"]["loss"] == pytest.approx(-expected.mean(), abs=1e-3) and models["lora"]["json_match"] == 0


def test_a_schema_holds_the_compared_answers(tiny_adapter, tmp_path):
    (tmp_path / "s.json").write_text('{"const": {"a": 1}}', encoding="utf-8")
    flags = ("-a", tiny_adapter, "--schema", tmp_path / "s.json", "--json", "--max-tokens", 99)
    models = models_of(invoke("compare", "-i", "-", *flags, input='{"prompt": "Go", "output": {"a": 1}}'))
    assert [model["json_match"] for model in models.values()] == [1, 1]


@pytest.mark.parametrize("spread", [0.1, 1, 6])
def test_the_estimate_of_kl_is_unbiased_whatever_the_lists_share(spread):
    chance = np.random.default_rng(0)
    base = 2 * chance.standard_normal(300)
    ours, theirs = (x - np.log(np.exp(x).sum()) for x in (base, base + spread * chance.standard_normal(300)))

    def scored(logprobs, token, top=True):
        likeliest = tuple(scored(logprobs, n, False) for n in np.argsort(-logprobs)[:20]) if top else ()
        return TokenScore(token, b"%d" % token, logprobs[token], likeliest)

    mean = sum(np.exp(ours[n]) * drift.kl_at(scored(ours, n), scored(theirs, n)) for n in range(300))
    assert mean == pytest.approx((np.exp(ours) * (ours - theirs)).sum())


def test_drift_is_near_the_kl_of_transformers_and_peft(smol, example_adapter):
    with open_exact(example_adapter, quant="none") as engine:
        meter = drift.DriftMeter(True, SILENT)
        with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
            measured = meter.measure(engine, ["adapter", "base"])
        requests = [call.args[0] for call in submit.call_args_list]
        prompts = [engine.render(request) for request in requests if request.model == "adapter" and request.reference]
    assert len(prompts) == len(drift.PROMPTS)
    models, kls = (reference_model(smol), reference_model(smol, example_adapter)), []
    for prompt in prompts:
        base, tuned = (
            reference_logprobs(x, prompt.ids + prompt.reference_ids)[len(prompt.ids) - 1 : -2] for x in models
        )
        kls += list((np.exp(base) * (base - tuned)).sum(-1))
    print("Estimated:", measured["adapter"].kl.mean, "Exact:", np.mean(kls))
    assert measured["adapter"].kl.mean == pytest.approx(np.mean(kls), rel=0.15) and measured["base"].kl.mean == 0
    assert [example.kl for example in measured["adapter"].worst] == sorted(measured["adapter"].kl.values)[:-4:-1]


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
    assert not page.tags & {"script", "img", "src", "onerror"}
    assert page.texts.count(markup) == 2 and page.texts.index(markup) < page.texts.index("猫 mao")


def test_the_report_replaces_nothing_else(rows_file, tmp_path):
    (tmp_path / "index.html").write_text("mine", encoding="utf-8")
    done = invoke("compare", "-i", rows_file, "--report", tmp_path / "index.html")
    assert done.returncode == 1 and (tmp_path / "index.html").read_text(encoding="utf-8") == "mine"


SERVER = ("--url", "http://127.0.0.1:1")  # Never reached: the tests put an engine in its place.


def test_with_no_loss_labels_are_ranked_by_a_metric_that_the_table_has(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    rows = saved(tmp_path / "rows.jsonl", [{"prompt": "yes", "answer": "yes"}] * 4)
    done = invoke("compare", "-i", rows, *SERVER, "--json")
    assert json.loads(done.stdout)["ranked_by"] == "accuracy" and "chrF" not in done.stderr


def test_an_engine_that_cannot_score(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    rows = saved(tmp_path / "rows.jsonl", [{"prompt": "a<b>", "answer": "A<B>"}, {"prompt": "1", "answer": "1"}])
    done = invoke("compare", "-i", rows, *SERVER, "--json", "--report", tmp_path / "r.html")
    assert [
        (m["model"], m["loss"], m["exact_match"], m["same_as_base"]) for m in json.loads(done.stdout)["models"]
    ] == [
        ("lora", None, 1, 0.5),
        ("base", None, 0.5, 1),
    ]
    assert "cannot score" in done.stderr and Page(tmp_path / "r.html").texts.count("A<B>") == 2


def test_the_encoding_of_the_rows_can_be_named(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    (tmp_path / "rows.csv").write_bytes("question,answer\nЯ,да\n".encode("koi8-r"))
    done = invoke("compare", "-i", "rows.csv", *SERVER, "--encoding", "koi8-r", "--rows", "out.jsonl", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0])["prompt"] == "Я"


def test_rows_without_references_are_not_ranked(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    done = invoke("compare", "-i", "-", *SERVER, "--report", tmp_path / "r.html", input="Hi\n")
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
    assert "Use: --template alpaca --quant none" in done.stdout and "undecided" not in done.stdout


def test_in_doubt_the_probe_advises_nothing(trained, tmp_path):
    """One row can tell nothing apart, though the right pair has the lowest loss on it."""
    done = invoke("inspect-adapter", trained("alpaca", "nf4"), "--probe", saved(tmp_path / "one.jsonl", ROWS[:1]))
    assert done.stdout.split("─\n")[1].split()[:2] == ["alpaca", "nf4"]
    assert (
        "Use:" not in done.stdout and "--template is undecided" in done.stdout and "--quant is undecided" in done.stdout
    )


def test_the_probe_needs_answers(trained):
    done = invoke("inspect-adapter", trained(), "--probe", "-", "--json", input="Hi\n")
    assert done.returncode == 1 and json.loads(done.stdout)["probe"] is None and "separate answer" in done.stderr
