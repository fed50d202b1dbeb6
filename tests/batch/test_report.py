"""compare's report, as a browser shows it."""

import json

import pytest

from support.browser import chromium
from support.cli import invoke
from support.given import TRUTH, compare_given, right_in
from support.tiny import make_adapter

LONG = "qwen2.5-7b-instruct-customer-support-lora-r64-lr2e-4-epoch3"
CHINESE = "客服工单分类模型第二版学习率调低之后重新训练的结果"
MODELS = {f"{LONG}-A": right_in(27, 0.5), f"{LONG}-B": right_in(15, 0.4), CHINESE: right_in(9, 2)}


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def shown(browser, tmp_path):
    def shown(width=375):
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.goto((tmp_path / "r.html").as_uri())
        return page

    return shown


def boxes(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(each => each.getBoundingClientRect().toJSON())")


@pytest.mark.parametrize("task", ["label", "json", "number", "text"])
def test_on_a_phone_every_answer_and_figure_is_on_the_screen(tmp_path, shown, task):
    truth = TRUTH if task == "label" else [json.dumps({LONG: n, CHINESE: "x"}) for n in range(30)]
    compare_given(tmp_path, MODELS, "--task", task, "--report", "r.html", truth=truth)
    page = shown()
    found = [box for box in boxes(page, ".answer, .figure, .figures td, .matrix td") if box["width"]]
    assert len(found) > 50 and all(box["left"] >= 0 and box["right"] <= 375 for box in found)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert all(name in page.locator(".bars").first.inner_text() for name in MODELS)
    headings = page.locator(".figures thead th").all_text_contents()[1:]
    assert headings and set(headings) <= set(page.locator("#meanings dt").all_text_contents())


@pytest.mark.parametrize("width", [375, 1280])
def test_bars_are_true_to_scale(tmp_path, shown, width):
    result = json.loads(compare_given(tmp_path, MODELS, "--json", "--report", "r.html").stdout)
    models = sorted(result["models"], key=lambda model: -model["accuracy"])
    page = shown(width)
    track = boxes(page, ".bars .track")[0]["width"]
    lengths = [box["width"] / track for box in boxes(page, ".bars:first-child .bar")]
    assert lengths == pytest.approx([0.9, 0.5, 0.3, 0], abs=0.005)
    per_loss = [
        box["width"] / each["loss"] for box, each in zip(boxes(page, ".bars:last-child .bar"), models, strict=True)
    ]
    assert per_loss == pytest.approx([per_loss[0]] * 4, rel=0.01)
    label = page.locator(".parts tbody th").first.inner_text()
    track = boxes(page, ".parts .track")[0]["width"]
    lengths = [box["width"] / track for box in boxes(page, ".parts tbody tr:first-child .bar")]
    assert lengths == pytest.approx([model["per_label"][label]["f1"] for model in models], abs=0.01)


def test_only_the_checkpoints_of_one_run_are_joined_and_each_stands_at_its_step(tmp_path, shown, tiny_base):
    for step in (10, 20, 110):
        make_adapter(tmp_path / "run" / f"checkpoint-{step}", tiny_base, seed=step)
    others = [make_adapter(tmp_path / f"other-{n}" / f"checkpoint-{n}", tiny_base, seed=n) for n in (1, 2, 3)]
    flags = [word for folder in others for word in ("-a", folder)]
    row = '{"question": "Hi", "answer": "Hello"}'
    done = invoke(
        "compare",
        "-i",
        "-",
        "--checkpoints",
        "run",
        *flags,
        "--loss-only",
        "--report",
        "r.html",
        input=row,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    first, second, last = (box["x"] + box["width"] / 2 for box in boxes(shown(), ".trend circle"))
    assert (second - first) / (last - first) == pytest.approx(0.1, abs=0.005)


def test_it_has_the_terminals_warnings_true_counts_and_the_kept_models_confusions(tmp_path, shown):
    rows = [{"text": str(n), "label": TRUTH[n]} for n in range(7)] + [{"question": "7"}, {"title": "No prompt"}]
    done = compare_given(tmp_path, {"base": right_in(4, 1), "a": right_in(4, 2)}, "--report", "r.html", rows=rows)
    page = shown()
    warnings = [line.removeprefix("warning: ") for line in done.stderr.splitlines() if line.startswith("warning: ")]
    assert len(warnings) == 3 and page.locator(".warning").all_text_contents() == warnings
    assert "8 rows, 7 of them scored; 1 more left out" in page.locator("#rows-counted").inner_text()
    assert page.locator(".confusion h2").all_text_contents() == ["What the base confuses", "What a confuses"]
