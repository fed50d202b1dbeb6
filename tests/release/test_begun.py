"""A batch goes on with the facts, runner and sampling that it began with, though more may be known by now."""

import json
import shutil

import pytest
from release.begun import BATCHES, PROJECT, run_batch, workplace

from support.folders import plan_for


def generations(file):
    return [json.loads(line)["generation"] for line in file.read_bytes().splitlines()]


def prompts(file):
    return [generation["prompt"] for generation in generations(file)]


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_that_a_release_began_goes_on_alike(name, tmp_path):
    folder = workplace(tmp_path)
    output = folder / f"{name}.jsonl"
    kept = output.read_bytes().rpartition(b"\n")[0]
    assert run_batch(folder, name, "--min-p", 0.5).returncode == 1
    done = run_batch(folder, name)
    assert done.returncode == 0, done.stderr
    assert output.read_bytes().startswith(kept)
    assert prompts(output) == prompts(PROJECT / f"{name}.whole")
    only_runner_differs = name in ("gemma3", "images")
    assert ("More is known now" in done.stderr) != only_runner_differs
    assert ("with the transformers runner" in done.stderr) == only_runner_differs
    assert "as it began" in done.stderr


def test_a_batch_keeps_its_facts_when_a_script_turns_up_or_goes(tmp_path):
    folder = workplace(tmp_path)
    output, script = folder / "script.jsonl", folder / "train.py"
    for hidden_at_first in (True, False):
        if hidden_at_first:
            script.unlink()
        assert run_batch(folder, "script", "--overwrite").returncode == 0
        whole = generations(output)
        output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
        shutil.copy(PROJECT / "train.py", script) if hidden_at_first else script.unlink()
        done = run_batch(folder, "script")
        assert generations(output) == whole and "as it began" in done.stderr
        assert ("Odd or even?" in whole[0]["prompt"]) != hidden_at_first


def test_a_record_that_the_release_saved_opens_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(workplace(tmp_path))
    plan = plan_for("out/saved")
    assert [fact.value for fact in plan.setup.parts().values()] == ["nf4", "alpaca", "Odd or even?"]
    assert plan.models["saved"].record.row_files[0].path == tmp_path / "data" / "train.jsonl"
