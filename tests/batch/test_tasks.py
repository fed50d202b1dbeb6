"""Each task's figures, held to scikit-learn and SciPy where they have them."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from llmctl.data.answer_kinds import guess_kind
from llmctl.data.conversations import Answer
from llmctl.data.final_answers import final_answer
from llmctl.evaluate.noise import Average
from llmctl.evaluate.tasks import make_task
from llmctl.evaluate.tasks.labels import NO_LABEL

LABELS = ["billing", "bug", "other", "退款"]


def marked(name, references, answers, **options):
    references, answers = ([x if isinstance(x, Answer) else Answer(x) for x in side] for side in (references, answers))
    task = make_task(name, references, **options)
    marks = list(map(task.mark, references, answers))
    return marks, task.summarise(marks)


def noisy(chance, truth, skill):
    return [label if chance.random() < skill else chance.choice([*LABELS, "I think so"]) for label in truth]


@pytest.mark.parametrize("seed", range(20))
def test_labels_agree_with_scikit_learn(seed):
    chance = random.Random(seed)
    truth = chance.choices(LABELS, [8, 3, 1, 0.3], k=chance.randint(1, 60))
    given = noisy(chance, truth, 0.5)
    marks, summary = marked("label", truth, given, choices=LABELS)
    labels = sorted({*truth, *given} & {*LABELS})
    options = {"labels": labels, "zero_division": 0}
    assert Average.unweighted([mark.scores["accuracy"] for mark in marks]).mean == metrics.accuracy_score(truth, given)
    assert summary.averages["macro_f1"].mean == pytest.approx(
        metrics.f1_score(truth, given, average="macro", **options)
    )
    expected = zip(*metrics.precision_recall_fscore_support(truth, given, **options), strict=True)
    assert [[*own.values()] for own in summary.details["per_label"].values()] == [pytest.approx(x) for x in expected]
    matrix = metrics.confusion_matrix(truth, given, labels=[*labels, "I think so"])[:-1].tolist()
    counts = summary.details["confusion"]
    assert [[counts.get(a, {}).get(b, 0) for b in [*labels, NO_LABEL]] for a in labels] == matrix
    assert sum(mark.scores["invalid_label"] for mark in marks) == given.count("I think so")


def test_a_label_may_differ_in_case_quotes_and_a_full_stop_and_in_nothing_else():
    answers = [" Billing.", '"billing"', "ｂｉｌｌｉｎｇ。", "billing or bug", "bill", ""]
    marks, _ = marked("label", ["<think>\n</think>billing"] * 6, answers)
    assert [mark.scores["accuracy"] for mark in marks] == [1, 1, 1, 0, 0, 0]


def test_macro_f1_tells_equal_models_apart_one_time_in_twenty_and_unequal_ones_mostly():
    def differ(chance, other_skill):
        truth = chance.choices(LABELS, [5, 3, 2, 2], k=120)
        a, b = (marked("label", truth, noisy(chance, truth, x))[1].averages["macro_f1"] for x in (0.6, other_skill))
        return not a.within_noise(b)

    chance = random.Random(0)
    assert 0.02 < sum(differ(chance, 0.6) for _ in range(400)) / 400 < 0.09
    assert sum(differ(chance, 0.9) for _ in range(50)) > 45


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 50))
def test_right_or_wrong_answers_get_mcnemars_exact_test(wins, losses, ties):
    ours, theirs = (
        Average.unweighted([1] * wins + [0] * losses + [1] * ties),
        Average.unweighted([0] * wins + [1] * (losses + ties)),
    )
    assert ours.within_noise(theirs) == (not wins + losses or binomtest(wins, wins + losses).pvalue >= 0.05)


ORDER = '{"who":{"name":"李雷","age":30},"tags":["a","b"],"items":[{"n":1},{"n":2}],"paid":true,"note":null}'


@pytest.mark.parametrize(
    ("change", "valid", "wrong"),
    [
        (lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).replace("30", "30.0"), 1, []),
        (lambda text: text.replace("true", "1").replace("30", '"30"'), 1, ["who.age", "paid"]),
        (lambda text: text.replace(',"note":null', "").replace('"a","b"', '"b","a"'), 1, ["note"]),
        (lambda text: text.replace(',{"n":2}', ""), 1, ["items[].n"]),
        (lambda text: f"```json\n{text}\n```", 0, None),
        (lambda text: text.replace("30", "NaN"), 0, None),
        (lambda text: "[" * 5000, 0, None),
    ],
)
def test_json_is_compared_once_parsed_and_field_by_field(change, valid, wrong):
    (mark,), summary = marked("json", [ORDER], [change(ORDER)])
    shares = summary.details["per_field"]
    assert list(shares) == ["who.name", "who.age", "tags", "items[].n", "paid", "note"]
    assert [name for name, share in shares.items() if share < 1] == (list(shares) if wrong is None else wrong)
    assert (mark.scores["json_valid"], mark.scores["json_match"]) == (valid, wrong == [])
    assert summary.averages["field_accuracy"].mean == pytest.approx(0 if wrong is None else 1 - len(wrong) / 8)


def test_an_extra_field_spoils_the_match_and_a_fence_passes_where_the_reference_has_one():
    marks, _ = marked("json", ['{"a":1}', '```json\n{"a":1}\n```'], ['{"a":1,"b":2}', '```\n{"a": 1}```'])
    assert [[*mark.scores.values()] for mark in marks] == [[1, 0, 0.5], [1, 1, 1]]


def entities(*names):
    return {"found": [{"name": name, "kind": "place"} for name in names]}


@pytest.mark.parametrize(
    ("reference", "answer", "is_match", "fields"),
    [
        (entities("Bo", "Ur", "Oz"), entities("Ur", "Oz"), False, 4 / 6),
        (entities("Bo", "Ur", "Oz"), entities("Oz", "Bo", "Ur"), True, 1),
        (entities("Bo", "Ur"), entities("Xi", "Bo", "Ur"), False, 4 / 6),
        (entities("Bo", "Ur"), entities("Ur", "Xi"), False, 3 / 4),
        (entities("Bo"), entities("Bo", "Bo", "Bo"), False, 2 / 6),
        (entities(), entities("Bo", "Ur"), False, 0),
        ({"a": [], "b": 1}, {"a": ["x", "y", "z"], "b": 1}, False, 1 / 4),
        ({"tags": ["a", "b", "c"]}, {"tags": ["b", "c"]}, False, 2 / 3),
        ({"tags": ["a"]}, {"tags": ["a"], "more": ["x", "y"]}, False, 1 / 3),
        ({"box": [1, 2, 3, 4]}, {"box": [2, 1, 4, 3]}, False, 1),
        ([["Bo", "in", "Ur"], ["Oz", "by", "Xi"]], [["Oz", "by", "Yo"]], False, 2 / 6),
        ([{"n": 1, "x": ["a", "b"]}, {"n": 2, "x": ["c"]}], [{"n": 2, "x": []}, {"n": 1, "x": ["b"]}], False, 3 / 5),
    ],
)
def test_lists_are_matched_by_content_and_what_is_made_up_counts(reference, answer, is_match, fields):
    (mark,), summary = marked("json", [json.dumps(reference)], [json.dumps(answer)])
    assert mark.scores["json_match"] == is_match
    assert mark.scores["field_accuracy"] == summary.averages["field_accuracy"].mean == pytest.approx(fields)


@pytest.mark.parametrize("seed", range(10))
def test_the_order_of_an_answers_objects_changes_no_mark(seed):
    chance = random.Random(seed)
    wanted, given = ([{key: chance.randrange(3) for key in "abc"} for _ in range(size)] for size in (5, 7))
    answers = [json.dumps(chance.sample(given, len(given))) for _ in range(8)]
    marks, _ = marked("json", [json.dumps(wanted)] * 8, answers)
    assert all(mark == marks[0] for mark in marks)


def test_tool_calls_go_by_name_and_arguments_in_any_order():
    rain, time = {"name": "rain", "arguments": {"city": "北京", "days": 2}}, {"name": "time", "arguments": {}}
    references = [Answer(None, (rain, time)), Answer(None, (rain,)), Answer(json.dumps([rain])), Answer(None, (time,))]
    answers = [Answer("", (time, rain)), Answer("", (rain | {"arguments": {"city": "上海", "days": 2}},))]
    answers += [Answer("", (rain,)), "No."]
    marks, summary = marked("json", [*references, "Hi", "Hi"], [*answers, "Hello", Answer("", (time,))])
    assert [mark.scores["json_match"] for mark in marks] == [1, 0, 1, 0, 1, 0]
    assert summary.details["per_field"] == {"name": 0.8, "arguments.city": 2 / 3, "arguments.days": 1, "arguments": 0.5}


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=8,
)


@given(json_values, json_values)
def test_any_json_equals_itself_and_a_match_has_every_field_right(first, second):
    same, other = marked("json", [json.dumps(first)] * 2, [json.dumps(first, indent=1), json.dumps(second)])[0]
    assert set(same.scores.values()) == {1} and other.scores["field_accuracy"] >= other.scores["json_match"]
    assert list(other.fields) == list(same.fields) and all(other.fields.values())


@pytest.mark.parametrize(
    ("reference", "answer", "is_right"),
    [
        ("6*3=18\n#### 1,800", "So she makes $1800.00.", True),
        ("#### 18", "#### 1. Add\nIt is 9, then 18", True),
        ("#### 18", "#### 18 eggs\nNext: 4", True),
        ("#### 18", "18, or rather 19", False),
        ("#### -3", "5-3", False),
        ("#### -3", "答案是−３。", True),
        (r"So \boxed{\dfrac{1}{2}}.", r"\boxed{7} no, \boxed{0.5} of 3", True),
        (r"\boxed{10{,}000}", r"\boxed{x = \$10,\!000 \text{ dollars}}", True),
        (r"\boxed{\sqrt{2} + 1}", r"\boxed{\sqrt{2}+1}", True),
        (r"\boxed{\sqrt{2}}", "2", False),
        ("#### 18", "#### 18\n\nTom has 3 cats and 4 dogs. How many pets?\n#### 7", True),
        ("#### 7", "#### 18\n\nTom has 3 cats and 4 dogs. How many pets?\n#### 7", False),
        ("#### 18", "So \\boxed{18}. What is 3 + 4? \\boxed{7}", True),
        ("#### 18", "#### 18\nAnd 3 + 4 is \\boxed{7", True),
        ("#### 18", "#### 18\n#### 2. Check it\n9 + 9", True),
        ("#### 18", "The answer is 18 eggs.\nTom has 3 cats. The answer is 3.", True),
        ("#### 18", "She has 18.\n\nQuestion: What is 3 + 4?\n#### 7", True),
        ("18", "答案是18。\n小明有3个苹果", True),
        ("18", "一共18个\n问题：小明有3个苹果", True),
        ("18", "The answer is 4.5 * 4 = 18", True),
        ("18", "Problem: add 9 and 9.\nIt is 18.", True),
        ("So \\boxed{9}.\nThen \\boxed{18}.", "First \\boxed{3}.\nThen \\boxed{18}.", True),
        ("42", "No idea.", False),
        ("1/0", "1/0", True),
    ],
)
def test_the_final_number(reference, answer, is_right):
    assert marked("number", [reference], [answer])[0][0].scores == {"number_match": is_right}


@given(
    st.lists(st.sampled_from([*"019,.-/e{} #\n５x", "####", "answer is ", "Q:", r"\boxed{", r"\frac", "9" * 5000])).map(
        "".join
    )
)
def test_any_text_has_its_own_final_number_or_none(text):
    expected = {} if final_answer(text.strip()) is None else {"number_match": True}
    assert marked("number", [text], [text.strip()])[0][0].scores == expected


@pytest.mark.parametrize(
    ("references", "task"),
    [
        (LABELS * 2, "label"),
        (["0", "1", "1", "0"], "label"),
        (["120", "7", "120", "7"], "number"),
        (["3", "5", "8"], "number"),
        (["Add.\n#### 4"] * 4, "number"),
        (['{"a":1}'] * 9 + ["{broken"], "json"),
        (["Paris", "Rome", "Oslo"], "text"),
        (["#### 1. Steps\nMix it well, and then bake it."] * 3, "text"),
    ],
)
def test_the_task_is_told_from_the_references(references, task):
    assert guess_kind([*map(Answer, references)])[0] == task
