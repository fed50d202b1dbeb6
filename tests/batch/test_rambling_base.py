"""With labels, `compare` gives up on a base's answer only once it can no longer be one."""

import json

import pytest

from support.cli import invoke
from support.logged_run import write_rows
from support.reciter import make_reciter
from support.tiny import make_adapter

ROWS = [{"question": f"Ticket {number}", "answer": ("yes", "no")[number % 2]} for number in range(4)]
WORDS = [f" word{number:02}" for number in range(30)]


@pytest.fixture
def compare(tmp_path):
    """Returns a function that compares a base that recites some pieces with an adapter that recites them too."""

    def run(pieces, *flags):
        adapter = make_adapter(tmp_path / "lora", make_reciter(tmp_path / "base", pieces), target_modules=["q_proj"])
        files = ["-i", write_rows(tmp_path / "in.jsonl", ROWS), "--rows", tmp_path / "rows.jsonl"]
        done = invoke("compare", "-a", adapter, *files, "--task", "label", "--json", *flags)
        assert done.returncode == 0, done.stderr
        lines = map(json.loads, (tmp_path / "rows.jsonl").read_bytes().splitlines())
        answers = {line["model"]: line["answer"].strip() for line in lines}
        return answers, {entry["model"]: entry for entry in json.loads(done.stdout)["models"]}

    return run


def test_an_essay_is_cut_short_and_still_counts_as_the_adapters(compare):
    answers, models = compare(WORDS)
    assert answers["lora"] == "".join(WORDS).strip() != answers["base"] and answers["lora"].startswith(answers["base"])
    assert (models["lora"]["same_as_base"], models["lora"]["cut_off"], models["base"]["invalid_label"]) == (1, 0, 1)


def test_a_limit_of_the_users_own_holds(compare):
    assert compare(WORDS, "--max-tokens", 99)[0]["base"] == "".join(WORDS).strip()


def test_a_label_after_long_reasoning_is_waited_for(compare):
    answers, models = compare(["<think>\n", *WORDS, "</think>\n\n", "yes"], "--template", "qwen3")
    assert (answers["base"], models["base"]["accuracy"]) == ("yes", 0.5)
