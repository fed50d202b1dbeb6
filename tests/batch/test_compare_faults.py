"""One bad checkpoint, or a full disk, costs compare nothing else."""

import errno
import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from llmctl import loader
from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.evaluate import load_groups
from support.cli import invoke
from support.given import compare_given, right_in
from support.tiny import make_adapter

WEIGHTS = "adapter_model.safetensors"
ROWS = "".join(json.dumps({"question": f"Question {n}", "answer": f"Answer {n}"}) + "\n" for n in range(3))


@pytest.fixture(scope="module")
def sound_run(tmp_path_factory, tiny_base):
    run = tmp_path_factory.mktemp("sound") / "qlora-run"
    for step in range(1, 7):
        make_adapter(run / f"checkpoint-{step}", tiny_base, seed=step)
    shutil.copytree(run / "checkpoint-6", run, dirs_exist_ok=True)
    return run


@pytest.fixture
def run(sound_run, tmp_path):
    return shutil.copytree(sound_run, tmp_path / sound_run.name)


def compare(*flags):
    return invoke("compare", "-i", "-", "--loss-only", "--json", *flags, input=ROWS)


def losses_of(done):
    assert done.stdout, done.stderr
    return {model["model"]: model["loss"] for model in json.loads(done.stdout)["models"]}


def left_out_of(done):
    return [each["model"] for each in json.loads(done.stdout)["left_out"]]


@pytest.fixture(scope="module")
def whole(sound_run):
    return compare("--checkpoints", sound_run)


def without(done, *names):
    return {name: loss for name, loss in losses_of(done).items() if name not in names}


def change_weights(folder, change):
    save_file(
        {name: change(tensor).contiguous() for name, tensor in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS
    )


def before_each_load(monkeypatch, action):
    load = loader.load

    def watched(plan, *rest):
        action([adapter.name for adapter in plan.adapters])
        return load(plan, *rest)

    monkeypatch.setattr(loader, "load", watched)


def test_a_guessed_precision_stays_a_guess_over_several_loads(whole):
    setups = [model["setup"] for model in json.loads(whole.stdout)["models"]]
    assert whole.returncode == 0 and len(setups) == 8
    assert {(setup["precision"]["status"], setup["as_trained"]) for setup in setups} == {("guessed", False)}


def test_faulty_checkpoints_are_named_and_the_others_get_the_same_figures(run, whole, tmp_path):
    (run / "checkpoint-1" / WEIGHTS).write_bytes((run / "checkpoint-1" / WEIGHTS).read_bytes()[:-100])
    change_weights(run / "checkpoint-3", lambda tensor: tensor * float("nan"))
    change_weights(
        run / "checkpoint-4", lambda tensor: tensor.repeat(*(1 if n == min(tensor.shape) else 2 for n in tensor.shape))
    )
    (tmp_path / "train.jsonl").write_text(ROWS, encoding="utf-8")
    told = ("--trained-with", f"checkpoint-3={tmp_path / 'train.jsonl'}")
    done = compare("--checkpoints", run, *told, "--report", tmp_path / "r.html")
    faulty = ["checkpoint-1", "checkpoint-3", "checkpoint-4"]
    assert done.returncode == 1 and sorted(left_out_of(done)) == faulty
    assert losses_of(done) == without(whole, *faulty)
    assert all(f"{name} is left out" in (tmp_path / "r.html").read_text(encoding="utf-8") for name in faulty)


def test_a_checkpoint_that_is_whole_a_moment_later_is_compared(run, whole, monkeypatch):
    weights = run / "checkpoint-2" / WEIGHTS
    saved = weights.read_bytes()
    weights.write_bytes(saved[:-100])
    plan = load_groups.make_plan

    def plan_then_finish_saving(*arguments):
        planned = plan(*arguments)
        if weights.stat().st_size < len(saved):
            weights.write_bytes(saved)
        return planned

    monkeypatch.setattr(load_groups, "make_plan", plan_then_finish_saving)
    done = compare("--checkpoints", run)
    assert done.returncode == 0 and losses_of(done) == losses_of(whole)


def test_final_stands_in_for_its_duplicate_that_is_deleted_meanwhile(run, whole, monkeypatch):
    before_each_load(monkeypatch, lambda _: shutil.rmtree(run / "checkpoint-6", ignore_errors=True))
    done = compare("--checkpoints", run)
    assert (done.returncode, left_out_of(done)) == (1, ["checkpoint-6"])
    assert losses_of(done) == without(whole, "checkpoint-6")


@pytest.mark.parametrize(
    ("name", "error", "lost"),
    [
        ("checkpoint-1", FileNotFoundError(errno.ENOENT, "No such file", WEIGHTS), ["checkpoint-1"]),
        ("checkpoint-5", EngineGone("The connection was lost."), ["checkpoint-5", "checkpoint-6", "final"]),
    ],
)
def test_a_load_that_fails_keeps_the_work_of_the_others(sound_run, whole, monkeypatch, name, error, lost):
    def fail(names):
        if name in names:
            raise error

    before_each_load(monkeypatch, fail)
    done = compare("--checkpoints", sound_run)
    assert done.returncode == 1 and losses_of(done) == without(whole, *lost)


def test_a_fault_of_the_base_is_blamed_on_no_checkpoint(sound_run, monkeypatch):
    loads = []

    def fail(names):
        loads.append(names)
        raise LlmctlError("The base does not fit.")

    before_each_load(monkeypatch, fail)
    done = compare("--checkpoints", sound_run)
    assert (done.returncode, done.stdout, len(loads)) == (1, "", 2) and "left out" not in done.stderr


@pytest.mark.parametrize("flags", [("-a", "./mistyped"), ("--trained-with", "none.yaml"), ("--template", "none.jinja")])
def test_a_mistake_in_the_command_still_stops_it(sound_run, flags):
    done = compare("--checkpoints", sound_run, *flags)
    assert done.returncode and not done.stdout and "left out" not in done.stderr


def test_folders_with_an_equals_sign_keep_their_names_over_several_loads(sound_run, tmp_path):
    folders = [shutil.copytree(sound_run / f"checkpoint-{n}", tmp_path / f"lr={n}") for n in range(1, 6)]
    done = compare(*(word for folder in folders for word in ("-a", folder)))
    assert done.returncode == 0 and set(losses_of(done)) == {"base", *(folder.name for folder in folders)}


@pytest.mark.parametrize(("flag", "name"), [("--report", "r.html"), ("--rows", "r.jsonl"), ("--rows", "r.csv")])
def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch, flag, name):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert compare_given(tmp_path, {"a": right_in(30, 1)}, flag, name).returncode == 0
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", refuse)
    done = compare_given(tmp_path, {"b": right_in(9, 1)}, flag, name)
    assert done.returncode == 1 and name in done.stderr.partition("error:")[2]
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
