"""compare --target-accuracy, and its threshold in generate --min-confidence."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from llmctl.core.events import Confidence, Finish
from llmctl.engine.stream import Stream
from support.browser import chromium
from support.cli import invoke
from support.given import Given, compare_given

TRUTH = ["billing", "bug", "other", "spam"] * 25


def right_before(count):
    return lambda row: TRUTH[row] if row < count else TRUTH[row - 1], 1


def compare_confident(folder, models, *flags, truth=TRUTH, **options):
    """Runs compare on models that are less and less confident from one row to the next."""
    submit = Given.submit

    def with_confidence(engine, request):
        given = submit(engine, request)
        confidence = Confidence(0.9995 - int(request.messages[-1]["content"]) / 1000) if request.confidence else None
        stream = Stream(given.model, given.prompt)
        stream.put(*(replace(event, confidence=confidence) if isinstance(event, Finish) else event for event in given))
        return stream

    with mock.patch.object(Given, "submit", with_confidence):
        return compare_given(folder, {"base": right_before(0)} | models, *flags, truth=truth, **options)


def by_model(done):
    return {model["model"]: model for model in json.loads(done.stdout)["models"]}


def test_each_model_gets_a_threshold_or_the_rows_that_would_give_one(tmp_path):
    models = {"good": right_before(80), "fair": right_before(20)}
    found = by_model(compare_confident(tmp_path, models, "--target-accuracy", 0.9, "--json"))
    # By the exact binomial test at 5%, 83 rows may have 3 wrong, and 84 may not have 4.
    assert found["good"]["threshold"] == pytest.approx({"confidence": 0.917, "kept": 0.83, "accuracy": 80 / 83})
    assert found["fair"]["threshold"] is None and 100 < found["fair"]["rows_needed"] < 300
    assert (found["base"]["threshold"], found["base"]["rows_needed"]) == (None, None)
    assert "--min-confidence 0.917" in compare_confident(tmp_path, models, "--target-accuracy", 0.9).stdout
    assert "--min-confidence" not in compare_confident(tmp_path, models).stdout


def test_repeating_a_prompt_proves_nothing(tmp_path):
    rows = [{"text": str(row % 4), "label": label} for row, label in enumerate(TRUTH)]
    done = compare_confident(tmp_path, {"good": right_before(4)}, "--target-accuracy", 0.9, "--json", rows=rows)
    assert (by_model(done)["good"]["threshold"], by_model(done)["good"]["rows_needed"]) == (None, 29)


def test_training_rows_prove_nothing(tmp_path):
    with mock.patch("llmctl.evaluate.workflow._lines_trained_on", return_value=list(range(1, 91))):
        done = compare_confident(tmp_path, {"good": right_before(100)}, "--target-accuracy", 0.9, "--json")
    assert (by_model(done)["good"]["threshold"], by_model(done)["good"]["rows_needed"]) == (None, 29)


def test_a_server_that_gives_no_confidence_gets_no_threshold(tmp_path):
    models = {"base": right_before(0), "good": right_before(100)}
    done = compare_given(tmp_path, models, "--target-accuracy", 0.9, "--json", "--report", "r.html", truth=TRUTH)
    assert done.returncode == 0 and by_model(done)["good"]["threshold"] is None


@pytest.mark.parametrize("flags", [(95,), (1,), (0,), ("nan",), (0.9, "--loss-only")])
def test_a_target_that_cannot_be_met_is_refused(tmp_path, flags):
    done = compare_confident(tmp_path, {"good": right_before(80)}, "--target-accuracy", *flags)
    assert done.returncode == 2 and not done.requests


@pytest.mark.parametrize("width", [375, 1280])
def test_the_report_draws_the_threshold_where_it_is(tmp_path, width):
    compare_confident(tmp_path, {"good": right_before(80)}, "--target-accuracy", 0.9, "--report", "r.html")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.goto((tmp_path / "r.html").as_uri())
        plot, dot = (page.locator(f".coverage {part}").first.bounding_box() for part in ("svg", "circle.kept"))
        assert page.evaluate("document.documentElement.scrollWidth") == width
    assert (dot["x"] + dot["width"] / 2 - plot["x"]) / plot["width"] == pytest.approx(0.83, abs=0.01)
    from_top = (dot["y"] + dot["height"] / 2 - plot["y"]) / plot["height"]
    assert 1 - 0.2 * from_top == pytest.approx(80 / 83, abs=0.003)  # The axis runs from 80% to 100%.


def test_generate_keeps_the_rows_that_compare_counted_from_its_cache_too(tiny_adapter, tmp_path):
    model = ("-a", tiny_adapter, "--dtype", "fp32", "--max-tokens", 3, "--choices", "@labels.txt")
    (tmp_path / "labels.txt").write_text("a\nb\n")
    rows = [{"text": f"Ticket {number * 37}"} for number in range(16)]

    def generate(*flags):
        done = invoke("generate", *model, "-i", "-", *flags, input="\n".join(map(json.dumps, rows)), cwd=tmp_path)
        return [json.loads(line)["generation"] for line in done.stdout.splitlines()]

    answers = generate("--prompt-field", "text")
    least_sure_right = sorted(answer["confidence"] for answer in answers)[8]
    for row, answer in zip(rows, answers, strict=True):
        other = "a" if answer["text"] == "b" else "b"
        row["label"] = answer["text"] if answer["confidence"] >= least_sure_right else other
    (tmp_path / "v.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ("-i", "v.jsonl", "--target-accuracy", 0.5, "--json", "--rows", "rows.jsonl")
    computed, cached = (by_model(invoke("compare", *model, *flags, cwd=tmp_path))["lora"] for _ in range(2))
    assert cached == computed and 0.5 <= computed["threshold"]["kept"] < 1

    marked = generate("--min-confidence", computed["threshold"]["confidence"])
    kept = [
        row["label"] == answer["text"] for row, answer in zip(rows, marked, strict=True) if not answer["needs_review"]
    ]
    assert (len(kept) / 16, sum(kept) / len(kept)) == (computed["threshold"]["kept"], computed["threshold"]["accuracy"])
    compared = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_bytes().splitlines()]
    assert [line["confidence"] for line in compared if line["model"] == "lora"] == [a["confidence"] for a in marked]
