"""What compare concludes and writes, from models whose answers and losses are given."""

import csv
import json
from functools import partial
from types import SimpleNamespace

import pytest

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import SILENT
from llmctl.data.input_file import InputFile
from llmctl.evaluate.scorer import Scorer
from llmctl.evaluate.verdict import judge
from llmctl.evaluate.workflow import CompareOptions, compare_models
from llmctl.settings.intent import LoadSettings
from support.given import TRUTH, Given, compare_given, right_in


@pytest.fixture
def compare(tmp_path):
    return partial(compare_given, tmp_path)


@pytest.fixture
def verdict_on(tmp_path):
    """Returns a function that gives the library's Verdict on some models."""

    def verdict_on(models, truth=TRUTH, **options):
        path = tmp_path / "v.jsonl"
        rows = [{"text": str(number), "label": label} for number, label in enumerate(truth)]
        path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")

        def engines(_):
            yield Given({"base": right_in(0, 5)} | models)

        host = SimpleNamespace(engines=engines, close=lambda: None)
        settings = LoadSettings(url="http://127.0.0.1:1")
        with InputFile.open(path) as source:
            return judge(compare_models(settings, source, CompareOptions(**options), lambda: host, SILENT))

    return verdict_on


def findings(verdict):
    return [(finding.code, *finding.models) for finding in verdict.findings]


RUN = {"early": right_in(15, 0.4), "middle": right_in(26, 0.5), "late": right_in(27, 0.9)}


def test_the_tasks_metric_picks_and_the_loss_still_orders(compare):
    report = json.loads(compare(RUN, "--json").stdout)
    assert [model["model"] for model in report["models"]] == ["early", "middle", "late", "base"]
    assert (report["task"], report["ranked_by"], report["verdict"]["keep"]) == ("label", "loss", "late")
    assert report["verdict"]["text"] == (
        "Keep late: it gets 27 of 30 right, against 0 of 30 for the base. Its lead over middle is within noise on "
        "these rows. Its lead over the base is beyond noise. The loss disagrees: it is lowest for early."
    )
    late = report["models"][2]
    assert (late["accuracy"], late["invalid_label"], late["invalid_answers"]) == (0.9, 2 / 30, {"=bug?": 2})
    assert late["confusion"]["bug"] == {"billing": 1, "bug": 9} and late["json_match"] is None
    assert {"accuracy", "macro_f1"} <= set(report["models"][1]["within_noise_of_best"])


def test_the_findings_say_how_sure_the_verdict_is(verdict_on):
    verdict = verdict_on(RUN)
    assert (verdict.outcome, verdict.best.model, verdict.metric) == ("keep_adapter", "late", "accuracy")
    assert findings(verdict) == [("within_noise", "middle"), ("beats_base",), ("loss_disagrees", "early")]


def test_rank_by_and_task_overrule(compare):
    report = json.loads(compare(RUN, "--json", "--rank-by", "macro_f1").stdout)
    assert report["models"][0]["model"] == "late" and report["ranked_by"] == report["verdict"]["by"] == "macro_f1"
    verdict = json.loads(compare(RUN, "--json", "--task", "text").stdout)["verdict"]
    assert (verdict["keep"], verdict["by"]) == ("early", "loss")
    done = compare(RUN, "--rank-by", "json_match")
    assert done.returncode == 2 and "accuracy, macro_f1" in done.stderr


def test_the_terminal_shows_the_confusions(compare):
    done = compare(RUN)
    assert "Task: label" in done.stderr
    assert "bug 10 100% 90% billing (1)" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("models", "outcome", "keep", "codes", "named"),
    [
        ({"a": right_in(0, 1), "b": right_in(0, 2)}, "unfit", None, [], "nothing right"),
        ({"a": (lambda row: TRUTH[row] if row < 9 else "It is…", 1)}, "unfit", None, [], "cut off"),
        (
            {"base": right_in(30, 1), "a": right_in(9, 0.5)},
            "keep_base",
            "base",
            ["beyond_noise", "loss_disagrees"],
            "30 of 30",
        ),
        ({"a": right_in(2, 1)}, "keep_adapter", "a", ["within_noise", "training_not_shown"], "2 of 30"),
    ],
)
def test_a_run_that_is_no_good_is_not_called_a_winner(verdict_on, models, outcome, keep, codes, named):
    verdict = verdict_on(models)
    assert (verdict.outcome, verdict.to_json()["keep"]) == (outcome, keep)
    assert [finding.code for finding in verdict.findings] == codes
    assert named in verdict.headline
    assert bool(verdict.warnings) == (outcome == "unfit")


def test_compact_json_references(compare, tmp_path):
    models = {"a": (lambda row: json.dumps({"<b>": {"n": row}, "ok": row < 20}, indent=1), 1)}
    done = compare(models, "--report", "r.html", truth=[f'{{"<b>":{{"n":{n}}},"ok":true}}' for n in range(30)])
    assert "20 of 30" in done.stdout and "ok 67% 0%" in " ".join(done.stdout.split())
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.index("<h1>Keep a") < page.index("<h2>All right") < page.index("Accuracy by field")
    assert "&lt;b&gt;.n" in page and "<b>" not in page


def test_a_scorer_judges_and_one_that_raises_names_its_row(compare, tmp_path):
    source = "def score(answer, reference, row):\n    print('甲')\n"
    source += "    return 0 / (int(row['text']) - 4) + (answer == '=bug?')"
    (tmp_path / "s.py").write_text(source, encoding="utf-16")
    done = compare(RUN, "--json", "--scorer", "s.py")
    report = json.loads(done.stdout)
    assert done.returncode == 1 and "line 5" in done.stderr and "ZeroDivisionError at its line 3" in done.stderr
    assert report["verdict"]["keep"] == "base" and report["models"][-1]["score"] == 15 / 29
    assert json.loads(compare(RUN, "--json", env={"LLMCTL_SCORER": "s.py"}).stdout)["models"][0]["score"] is None


@pytest.mark.parametrize(
    ("source", "named"), [("def score(:", "SyntaxError"), ("x = 1", "score"), ("score = lambda *_: None", "None")]
)
def test_a_bad_scorer(compare, tmp_path, source, named):
    (tmp_path / "s.py").write_text(source, encoding="utf-8")
    with pytest.raises(LlmctlError) as caught:
        Scorer(tmp_path / "s.py")("answer", "reference", {})
    assert caught.value.code == "bad_scorer" and named in caught.value.message.partition("s.py")[2]
    done = compare(RUN, "--scorer", "s.py")
    assert done.returncode and "s.py" in done.stderr and "Unexpected" not in done.stderr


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
    done = compare(RUN, "--rows", "mine.jsonl")
    assert done.returncode and "mine.jsonl" in done.stderr
    assert (tmp_path / "mine.jsonl").read_bytes() == b'{"prompt": "Hi"}'


def test_loss_only_generates_nothing(compare, tmp_path):
    models = {name: (None, loss) for name, loss in (("base", 5), ("a", 2), ("b", 1))}
    report = json.loads(compare(models, "--loss-only", "--json", "--report", "r.html", "--rows", "r.csv").stdout)
    assert (
        report["verdict"]["keep"] == "b" and report["models"][0]["accuracy"] is report["models"][0]["cut_off"] is None
    )


@pytest.mark.parametrize(
    ("models", "keep", "tied_with", "figures"),
    [
        ({"base": right_in(9, 5), "a": right_in(9, 1)}, "a", ["base"], "1.100, against 5.500"),
        ({"base": right_in(9, 1), "a": right_in(9, 5)}, "base", ["a"], "1.100, against 5.500"),
        ({"a": right_in(20, 1.0001), "b": right_in(20, 1)}, "b", ["a"], "1.1000, against 1.1001"),
        ({"a": right_in(20, 1), "b": right_in(20, 1)}, "a", ["b"], None),
    ],
)
def test_a_tie_is_named_with_what_broke_it(verdict_on, models, keep, tied_with, figures):
    verdict = verdict_on(models)
    assert (verdict.to_json()["keep"], verdict.to_json()["tied_with"]) == (keep, tied_with)
    tie, *others = verdict.findings
    assert tie.models == tied_with and "within_noise" not in [finding.code for finding in others]
    if figures:
        assert (tie.code, tie.metric) == ("tie_broken", "loss") and figures in tie.text
    else:
        assert tie.code == "tie_unbroken"


def test_free_text_is_recommended_in_counts_too(verdict_on):
    exact = verdict_on({"a": right_in(30, 0.002)}, task="text")
    assert (exact.metric, exact.quoted) == ("loss", "exact_match")
    assert "30 of 30" in exact.headline and " 0 of 30" in exact.headline
    loose = verdict_on({"a": right_in(3, 1)}, task="text")
    assert (loose.metric, loose.quoted) == ("loss", "loss") and "30 of 30 rows" in loose.headline
    assert findings(exact)[0] == findings(loose)[0] == ("deciding_figures", "base")


def test_rows_that_repeat_a_prompt_do_not_make_a_lead_certain(compare):
    def within_noise(rows):
        base = json.loads(compare({"a": right_in(30, 1)}, "--json", rows=rows).stdout)["models"][-1]
        return "accuracy" in base["within_noise_of_best"]

    rows = [{"text": str(n), "label": TRUTH[n]} for n in range(5)]
    assert within_noise(rows * 2)
    assert not within_noise([row | {"system": system} for row in rows for system in "AB"])


def test_only_a_flag_or_its_variable_makes_compare_sample(compare, tmp_path):
    def temperatures(*flags, **options):
        done = compare(RUN, "--json", *flags, **options)
        used = {request.sampling.temperature for request in done.requests if request.reference is None}
        assert used == {json.loads(done.stdout)["sampling"]["temperature"]}
        return used

    (tmp_path / "llmctl.toml").write_text("temperature = 0.9\nmax-tokens = 7\n", encoding="utf-8")
    assert temperatures() == {0}
    assert temperatures("--temperature", 0.5) == {0.5}
    assert temperatures(env={"LLMCTL_TEMPERATURE": 0.5}) == {0}
    assert json.loads(compare(RUN, "--json").stdout)["sampling"] == {"max_tokens": 7, "temperature": 0}


def test_a_model_that_fails_on_most_rows_does_not_cost_the_others_those_rows(compare):
    done = compare(RUN | {"diverged": (lambda row: "bug" if row < 3 else None, 1)}, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["rows"], result["verdict"]["keep"]) == (1, 30, "late")
    assert [(each["model"], each["code"]) for each in result["left_out"]] == [("diverged", "not_finite")]


def test_right_fields_can_show_that_training_helped_where_whole_answers_are_too_few(verdict_on):
    truth = [json.dumps({"a": n, "b": 1, "c": 2}) for n in range(6)]
    verdict = verdict_on({"a": (lambda row: truth[max(row, 2)], 1)}, truth)
    assert "4 of 6" in verdict.headline
    assert findings(verdict) == [("within_noise", "base"), ("beats_base_in_fields",)]
