"""compare names what each model ran with, and gives no verdict on prompts that it knows to be incomplete."""

import json
from dataclasses import replace
from functools import partial

import pytest

from llmctl.core.facts import Fact, Setup
from support.given import TRUTH, compare_given, right_in

KNOWN = Setup(
    precision=Fact("nf4", "recorded", "args.json"),
    template=Fact("chatml", "recorded", "args.json"),
    system=Fact("Sort tickets.", "recorded", "args.json"),
)
GUESSED = replace(KNOWN, precision=Fact("nf4", "guessed", "the folder's name"))
PAIRS = [{"prompt": str(n), "completion": label} for n, label in enumerate(TRUTH)]


@pytest.fixture
def compare(tmp_path):
    return partial(compare_given, tmp_path, {"a": right_in(30, 1)})


def setup_of(done):
    return json.loads(done.stdout)["models"][0]["setup"]


@pytest.mark.parametrize("setup", [KNOWN, GUESSED])
def test_the_terminal_the_json_and_the_report_say_as_trained_only_of_what_is_known(compare, tmp_path, setup):
    assert setup_of(compare("--json", setup=setup)) == setup.to_json()
    terminal = compare("--report", "r.html", setup=setup).stdout
    for text in (terminal, (tmp_path / "r.html").read_text(encoding="utf-8")):
        assert all(words in text for words in ("NF4", "chatml", "Sort tickets.", "greedy", "1,024 tokens"))
        assert ("as trained" in text) == (setup is KNOWN)
        assert ("a guess" in text) == (setup is GUESSED)


def test_a_server_that_gives_no_setup_is_not_said_to_run_as_trained(compare):
    assert setup_of(compare("--json")) is None and "as trained" not in compare().stdout


def test_rows_that_set_the_trained_prompt_aside_are_not_as_trained(compare):
    def with_systems(*systems):
        rows = [{"text": str(n), "label": TRUTH[n], "system": systems[n % len(systems)]} for n in range(6)]
        return setup_of(compare("--json", setup=KNOWN, rows=rows))

    assert with_systems("Sort tickets.") == KNOWN.to_json()
    other = with_systems("Be brief.")
    assert (other["system"]["value"], other["overruled"], other["as_trained"]) == ("Be brief.", ["system"], False)
    assert not with_systems("Sort tickets.", "Be brief.")["as_trained"]
    raw = setup_of(compare("--json", "--raw", setup=KNOWN))
    assert (raw["template"]["value"], raw["as_trained"]) == ("completion", False)


@pytest.mark.parametrize(
    ("row", "way_out"),
    [
        ({"prompt": "1", "passage": "Bugs are bad.", "answer": "bug"}, ("--prompt-field", "prompt")),
        ({"text": "1"}, ("--raw",)),
    ],
)
def test_an_incomplete_prompt_stops_compare_until_its_way_out_is_taken(compare, row, way_out):
    done = compare(rows=[row])
    assert (done.returncode, done.stdout, done.requests) == (1, "", [])
    assert way_out[0] in done.stderr.partition("error:")[2]
    assert compare(*way_out, rows=[row]).stdout


@pytest.mark.parametrize(
    ("template", "flags", "runs"),
    [
        (Fact("base", "guessed", "the base's files"), (), False),
        (Fact("base", "guessed", "the base's files"), ("--raw",), True),
        (Fact("base", "guessed", "the base's files"), ("--prompt-field", "prompt"), True),
        (Fact("completion", "guessed", "train.jsonl"), (), True),
        (Fact("chatml", "recorded", "args.json"), (), True),
    ],
)
def test_plain_pairs_get_no_guessed_chat_template(compare, template, flags, runs):
    done = compare(*flags, rows=PAIRS, setup=replace(KNOWN, template=template))
    assert (done.returncode == 0) == bool(done.requests) == runs
