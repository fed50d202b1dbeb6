"""What compare concludes and writes, from models whose answers and losses are given."""

import csv
import json
from functools import partial

import pytest

from support.given import TRUTH, compare_given, right_in


@pytest.fixture
def compare(tmp_path):
    return partial(compare_given, tmp_path)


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


def test_rank_by_and_task_overrule(compare):
    report = json.loads(compare(RUN, "--json", "--rank-by", "macro_f1").stdout)
    assert report["models"][0]["model"] == "late" and report["ranked_by"] == report["verdict"]["by"] == "macro_f1"
    verdict = json.loads(compare(RUN, "--json", "--task", "text").stdout)["verdict"]
    assert (verdict["keep"], verdict["by"]) == ("early", "loss")
    done = compare(RUN, "--rank-by", "json_match")
    assert done.returncode == 2 and "accuracy, macro_f1" in done.stderr


def test_the_terminal_shows_the_confusions(compare):
    done = compare(RUN)
    assert "Task: label, since the references are 3 short texts" in done.stderr
    assert "bug 10 100% 90% billing (1)" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("models", "said"),
    [
        (
            {"a": right_in(0, 1), "b": right_in(0, 2)},
            "None is ready to ship: even the best, a, gets nothing right in 30 rows.",
        ),
        ({"a": (lambda row: TRUTH[row] if row < 9 else "It is…", 1)}, "even the best, a, is cut off in most"),
        ({"base": right_in(30, 1), "a": right_in(9, 0.5)}, "Keep no adapter: the base gets 30 of 30 right"),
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
    assert "gets 20 of 30 wholly right" in done.stdout and "ok 67% 0%" in " ".join(done.stdout.split())
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.index("<h1>Keep a") < page.index("<h2>All right") < page.index("Accuracy by field")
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


def verdict_of(done):
    return json.loads(done.stdout)["verdict"]


@pytest.mark.parametrize(
    ("models", "keep", "tied_with", "said"),
    [
        ({"base": right_in(9, 5), "a": right_in(9, 1)}, "a", ["base"], "broken by loss: 1.100, against 5.500"),
        ({"base": right_in(9, 1), "a": right_in(9, 5)}, "base", ["a"], "the base ties with a, as each gets 9 of 30"),
        (
            {"a": right_in(20, 1.0001), "b": right_in(20, 1)},
            "b",
            ["a"],
            "A tie with a is broken by loss: 1.1000, against 1.1001.",
        ),
        ({"a": right_in(20, 1), "b": right_in(20, 1)}, "a", ["b"], "broken by nothing"),
    ],
)
def test_a_tie_is_named_with_what_broke_it(compare, models, keep, tied_with, said):
    verdict = verdict_of(compare(models, "--json"))
    assert (verdict["keep"], verdict["tied_with"]) == (keep, tied_with)
    assert said in verdict["text"] and "within noise" not in verdict["text"]


def test_free_text_is_recommended_in_counts_too(compare):
    exact = verdict_of(compare({"a": right_in(30, 0.002)}, "--task", "text", "--json"))
    assert exact["by"] == "loss" and "30 of 30 exactly right, against 0 of 30" in exact["text"]
    loose = verdict_of(compare({"a": right_in(3, 1)}, "--task", "text", "--json"))
    assert "better than the base in 30 of 30 rows" in loose["text"]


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


def test_right_fields_can_show_that_training_helped_where_whole_answers_are_too_few(compare):
    truth = [json.dumps({"a": n, "b": 1, "c": 2}) for n in range(6)]
    text = verdict_of(compare({"a": (lambda row: truth[max(row, 2)], 1)}, "--json", truth=truth))["text"]
    assert "4 of 6" in text and "by fields" in text and "do not show" not in text
