"""What compare concludes and writes, from models whose answers and losses are given."""

import csv
import json

import pytest

from llmctl.engine.base import AdapterInfo, Engine, EngineInfo
from llmctl.engine.stream import Stream
from llmctl.events import Finish, Prompt, PromptScores, Text, TokenScore, Usage
from support.cli import invoke

TRUTH = ["billing", "bug", "other"] * 10


class Given(Engine):
    """Each model is (its answer to row n, its loss). An answer that ends in … was cut off."""

    def __init__(self, models):
        adapters = tuple(AdapterInfo(name, name) for name in models if name != "base")
        self._info, self._models = EngineInfo(default=adapters[0].name, base_name="tiny", adapters=adapters), models

    def submit(self, request):
        (answer, loss), row = self._models[request.model], int(request.messages[-1]["content"])
        stream = Stream(request.model, Prompt("", []))
        if request.reference is None:
            stream.put(Text(answer(row)), Finish("length" if answer(row).endswith("…") else "stop", Usage()))
        else:
            stream.put(PromptScores((TokenScore(0, b"", -loss * (1 + row % 3 / 10)),)), Finish("length", Usage()))
        return stream

    def close(self):
        pass


def right_in(count, loss):
    return lambda row: TRUTH[row] if row < count else "=bug?" if row % 2 else TRUTH[row - 1], loss


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def compare(models, *flags, truth=TRUTH, **options):
        rows = "".join(json.dumps({"text": str(n), "label": label}) + "\n" for n, label in enumerate(truth))
        (tmp_path / "v.jsonl").write_text(rows, encoding="utf-8")
        monkeypatch.setattr("llmctl.open.open_engine", lambda *_: Given({"base": right_in(0, 5)} | models))
        return invoke("compare", "-i", "v.jsonl", "--url", "http://127.0.0.1:1", *flags, cwd=tmp_path, **options)

    return compare


RUN = {"early": right_in(15, 0.4), "middle": right_in(26, 0.5), "late": right_in(27, 0.9)}


def test_the_tasks_metric_picks_and_the_loss_still_orders(compare):
    report = json.loads(compare(RUN, "--json").stdout)
    assert [model["model"] for model in report["models"]] == ["early", "middle", "late", "base"]
    assert (report["task"], report["ranked_by"], report["verdict"]["keep"]) == ("label", "loss", "late")
    assert report["verdict"]["text"] == (
        "Keep late: it gets 90% of the labels right, against 0% for the base. Its lead over middle is within noise on "
        "these rows. It does beat base. The loss disagrees: it is lowest for early."
    )
    late = report["models"][2]
    assert (late["accuracy"], late["invalid_label"], late["invalid_answers"]) == (0.9, 2 / 30, {"=bug?": 2})
    assert late["confusion"]["bug"] == {"billing": 1, "bug": 9} and late["json_match"] is None
    assert {"accuracy", "macro_f1"} <= set(report["models"][1]["within_noise_of_best"])


def test_rank_by_and_task_overrule(compare):
    report = json.loads(compare(RUN, "--json", "--rank-by", "macro_f1").stdout)
    assert report["models"][0]["model"] == "late" and report["ranked_by"] == report["verdict"]["by"] == "macro_f1"
    assert "Keep early: it has the lowest loss" in compare(RUN, "--task", "text").stdout
    done = compare(RUN, "--rank-by", "json_match")
    assert done.returncode == 2 and "accuracy, macro_f1" in done.stderr


def test_the_terminal_shows_the_confusions(compare):
    done = compare(RUN)
    assert "Task: label, since the references are 3 short texts" in done.stderr
    assert "bug 10 100% 90% billing (1)" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("models", "said"),
    [
        ({"a": right_in(0, 1), "b": right_in(0, 2)}, "None is ready to ship: even the best, a, gets nothing right."),
        ({"a": (lambda row: TRUTH[row] if row < 9 else "It is…", 1)}, "even the best, a, is cut off in most"),
        ({"base": right_in(30, 1), "a": right_in(9, 0.5)}, "Keep no adapter: the base gets 100% of the labels right"),
        ({"a": right_in(2, 1)}, "within noise on these rows. So these rows do not show that training helped."),
    ],
)
def test_a_run_that_is_no_good_is_not_called_a_winner(compare, models, said):
    verdict = json.loads(compare(models, "--json").stdout)["verdict"]
    assert said in verdict["text"] and not (verdict["keep"] is None and "beyond noise" in verdict["text"])
    assert (verdict["keep"] is None) == ("even the best" in said) == bool(verdict["warnings"])


def test_compact_json_references(compare, tmp_path):
    models = {"a": (lambda row: json.dumps({"<b>": {"n": row}, "ok": row < 20}, indent=1), 1)}
    done = compare(models, "--report", "r.html", truth=[f'{{"<b>":{{"n":{n}}},"ok":true}}' for n in range(30)])
    assert "gets 66.7% of the answers wholly right" in done.stdout and "ok 67% 0%" in " ".join(done.stdout.split())
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.index("<h1>Keep a") < page.index("All right by checkpoint") < page.index("Accuracy by field")
    assert "&lt;b&gt;.n" in page and "<b>" not in page


def test_a_scorer_judges_and_one_that_raises_names_its_row(compare, tmp_path):
    source = "def score(answer, reference, row):\n    print('甲')\n"
    source += "    return 0 / (int(row['text']) - 4) + (answer == '=bug?')"
    (tmp_path / "s.py").write_text(source, encoding="utf-16")
    done = compare(RUN, "--json", "--scorer", "s.py")
    report = json.loads(done.stdout)
    assert (
        done.returncode == 1
        and "line 5 has no score" in done.stderr
        and "ZeroDivisionError at its line 3" in done.stderr
    )
    assert report["verdict"]["keep"] == "base" and report["models"][-1]["score"] == 15 / 29
    assert json.loads(compare(RUN, "--json", env={"LLMCTL_SCORER": "s.py"}).stdout)["models"][0]["score"] is None


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def score(:", "SyntaxError"),
        ("x = 1", "no function named score"),
        ("score = lambda *_: None", "no finite number"),
    ],
)
def test_a_bad_scorer(compare, tmp_path, source, said):
    (tmp_path / "s.py").write_text(source, encoding="utf-8")
    done = compare(RUN, "--scorer", "s.py")
    assert done.returncode and said in done.stderr and "Unexpected" not in done.stderr


def test_rows_holds_every_answer_and_replaces_only_its_own(compare, tmp_path):
    for name in ("rows.jsonl", "rows.csv") * 2:
        assert compare(RUN, "--rows", name).returncode == 0
    lines = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_bytes().splitlines()]
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert len(lines) == len(cells) == 4 * 30 and sum(line["accuracy"] for line in lines) == 15 + 26 + 27
    assert [lines[4][key] for key in ("line", "model", "reference", "answer", "loss")] == [
        2,
        "base",
        "bug",
        "=bug?",
        5.5,
    ]
    assert cells[4]["answer"] == "'=bug?"
    (tmp_path / "mine.jsonl").write_bytes(b'{"prompt": "Hi"}')
    assert "not one that --rows wrote" in compare(RUN, "--rows", "mine.jsonl").stderr


def test_loss_only_generates_nothing(compare, tmp_path):
    models = {name: (None, loss) for name, loss in (("base", 5), ("a", 2), ("b", 1))}
    report = json.loads(compare(models, "--loss-only", "--json", "--report", "r.html", "--rows", "r.csv").stdout)
    assert (
        report["verdict"]["keep"] == "b" and report["models"][0]["accuracy"] is report["models"][0]["cut_off"] is None
    )
