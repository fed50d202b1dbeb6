"""Finding a run's rows by its log, and proving its precision and prompt by the logged validation loss."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest

from llmctl.adapters.trainer_log import TrainerLog, log_of
from llmctl.core.reporter import SILENT
from llmctl.core.training import RowFile, Split
from llmctl.data.training import examples_of
from llmctl.evaluate.verify import check_log, with_guesses_verified
from llmctl.planning.model_info import planned_info
from support.cli import invoke
from support.folders import Listener, copy_adapter, edit_json, plan_for, write_json, write_yaml
from support.logged_run import SYSTEM, chats, train, write_rows

TRAINING = chats(range(100, 148))
VALIDATION = chats(range(11, 21))  # The last batch is short.
# Real rows differ in their loss. If none did here, other rows would come as near to the log as rounding lets these.
VALIDATION[4]["messages"][-1]["content"] = "Who knows?"


@pytest.fixture(scope="module")
def runs(tiny_base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    train(folder / "nf4", tiny_base, TRAINING, VALIDATION, "nf4", answers_only=True, gradient_accumulation_steps=2)
    train(folder / "none", tiny_base, TRAINING, VALIDATION, answers_only=True, seed=1)
    return folder


@pytest.fixture
def project(runs, tmp_path, monkeypatch):
    """Gives a working folder with one of the runs as out/run, among rows that it was and was not trained on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLMCTL_CACHE", str(tmp_path / ".cache"))
    write_rows(Path("data/a.jsonl"), chats(range(100, 148), system=None))
    write_rows(Path("data/b.jsonl"), TRAINING)
    write_rows(Path("data/train.jsonl"), chats(range(100, 148), system="Name the number's parity."))
    write_rows(Path("data/held.jsonl"), VALIDATION)
    write_rows(Path("data/test.jsonl"), chats(range(31, 41)))
    return lambda name: shutil.copytree(runs / name, Path("out/run"))


def statuses(plan):
    return {part: (fact.value, fact.status) for part, fact in plan.setup.parts().items()}


@pytest.mark.parametrize("save", ["", "checkpoint-6"])
def test_the_rows_are_those_whose_tokens_the_log_counted(project, save):
    plan = plan_for(project("nf4") / save)
    assert [rows.path.name for rows in plan.models[plan.default_name].record.row_files] == ["b.jsonl"]
    assert statuses(plan)["system"] == (SYSTEM, "verified")
    assert plan.setup.guesses == ["precision"]
    assert plan.sampling.temperature == 0 and planned_info(plan).model(None).classifies


def test_rows_that_do_not_fit_the_log_are_not_taken(project):
    Path("data/b.jsonl").unlink()
    plan = plan_for(project("nf4"))
    assert statuses(plan)["system"] == (None, "guessed")
    assert plan.sampling.temperature == 0.7 and not planned_info(plan).model(None).classifies


@pytest.mark.parametrize("has_the_right_file", [True, False])
def test_another_system_prompt_of_the_same_length_is_found_out(project, has_the_right_file):
    run = project("none")
    write_rows(Path("data/0.jsonl"), chats(range(100, 148), system=SYSTEM.upper()))
    if has_the_right_file:
        assert plan_for(run).setup.system.is_guess
    else:
        Path("data/b.jsonl").unlink()
    plan = with_guesses_verified(plan_for(run, quant="none"), SILENT)
    assert statuses(plan)["system"] == (SYSTEM, "verified")


def test_named_rows_that_no_longer_fit_the_log_are_a_guess(project):
    run = project("none")
    shutil.rmtree("data")
    write_yaml(Path("sft.yaml"), {"use_peft": True, "output_dir": "out/run", "dataset_name": "rows.jsonl"})
    write_rows(Path("rows.jsonl"), TRAINING)
    assert statuses(plan_for(run))["system"] == (SYSTEM, "recorded")
    write_rows(Path("rows.jsonl"), chats(range(100, 148), system="A much longer one than training had."))
    assert plan_for(run).setup.system.is_guess


def test_a_file_that_changes_is_read_again(project):
    run = project("nf4")
    assert plan_for(run).setup.system.value == SYSTEM
    write_rows(Path("data/b.jsonl"), TRAINING[:9])
    assert plan_for(run).setup.system.value is None


def test_with_no_token_count_one_file_named_for_training_is_a_guess(project):
    run = project("none")
    state = json.loads((run / "checkpoint-24/trainer_state.json").read_bytes())
    history = [{key: value for key, value in entry.items() if key != "num_tokens"} for entry in state["log_history"]]
    edit_json(run / "checkpoint-24/trainer_state.json", log_history=history)
    assert statuses(plan_for(run))["system"] == ("Name the number's parity.", "guessed")
    Path("data/train.jsonl").unlink()
    assert plan_for(run).models["run"].record.rows is None  # Two files fit, and nothing tells them apart.


def test_a_final_save_has_the_log_of_the_checkpoints_that_hold_its_weights(project, runs):
    run = project("nf4")
    elsewhere = copy_adapter(run / "checkpoint-12", Path("out/lora_model"))
    (elsewhere / "trainer_state.json").unlink()
    assert log_of(elsewhere).identity == log_of(run / "checkpoint-6").identity
    shutil.copy(runs / "none/adapter_model.safetensors", run)  # Trained again, with no checkpoints.
    assert log_of(run) is None


@pytest.mark.parametrize("quant", ["nf4", "none"])
def test_the_precision_that_reproduces_the_log_is_verified_and_remembered(project, quant):
    run = project(quant)
    assert statuses(plan_for(run))["precision"] == ("none", "guessed")
    listener = Listener()
    plan = with_guesses_verified(plan_for(run), listener)
    assert statuses(plan)["precision"] == (quant, "verified")
    assert plan.setup.is_as_trained and len(listener.said) == 1
    copied = shutil.copytree(next(run.glob("checkpoint-*")), Path("elsewhere/best"))
    shutil.rmtree("data")
    assert statuses(plan_for(copied))["precision"] == (quant, "verified")
    assert statuses(plan_for(copied))["system"] == (SYSTEM, "verified")
    assert plan_for(copied).sampling.temperature == 0
    assert plan_for(run, quant="fp4").setup.overruled == ("precision",)


def test_the_losses_are_the_trainers(project):
    check = check_log(plan_for(project("none"), runner="transformers", dtype="fp32", quant="none"), SILENT)
    assert check.steps == [12, 24]
    assert check.attempts[0].losses == pytest.approx(check.logged, rel=1e-4)
    assert Path(check.attempts[0].rows) == Path("data/held.jsonl")


def test_other_validation_rows_prove_nothing_and_are_tried_once(project):
    run = project("nf4")
    Path("data/held.jsonl").unlink()
    first, second = Listener(), Listener()
    assert with_guesses_verified(plan_for(run), first).setup.guesses == ["precision"]
    assert with_guesses_verified(plan_for(run), second).setup.guesses == ["precision"]
    assert first.said and not second.said


def test_the_probe_goes_by_the_log_and_a_saved_checkpoint_keeps_what_it_found(project):
    run = project("nf4")
    assert "No problems found" not in invoke("inspect-adapter", run).stdout
    done = invoke("inspect-adapter", run, "--probe", "data/b.jsonl", "--top-k", 3, "--save", "--json")
    report = json.loads(done.stdout)
    assert report["probe_log"]["reproduced"] and report["setup"]["as_trained"]
    assert (report["quant"], report["probe_advice"]["quant"]) == ("nf4", "nf4")
    copied = shutil.copytree(run / "checkpoint-6", Path("elsewhere/best"))
    for folder in ("data", "out", ".cache"):
        shutil.rmtree(folder)
    plan = plan_for(copied)
    assert statuses(plan)["precision"] == ("nf4", "verified") and plan.setup.system.value == SYSTEM
    assert (plan.sampling.temperature, plan.sampling.top_k) == (0, 3)
    assert "No problems found" in invoke("inspect-adapter", copied).stdout


def test_the_first_line_of_a_load_marks_the_guesses(project):
    first = invoke("generate", "-a", project("nf4"), "--max-tokens", 1, "7").stderr.splitlines()[0]
    assert "unquantised (a guess)" in first and f'"{SYSTEM}" (verified)' in first


def test_the_steps_of_a_log_fit_the_rows_that_made_them():
    chance = random.Random(0)
    for _ in range(300):
        rows, batch_size, accumulation = chance.randint(200, 9000), chance.choice([1, 2, 8]), chance.choice([1, 4, 16])
        batches = math.ceil(rows / batch_size)
        steps = math.ceil(batches / accumulation)
        step = chance.randint(1, steps)
        epoch = min(1, step * accumulation / batches)
        log = TrainerLog(Path(), {"global_step": step, "epoch": epoch, "train_batch_size": batch_size})
        assert log.could_be_of(rows)
        assert steps < 4 or not log.could_be_of(rows // accumulation // 2)


@pytest.mark.parametrize("junk", [None, "text", [], [1], {"a": 1}, -1, 0, 1e308, True])
def test_a_log_with_any_field_of_the_wrong_kind_stops_no_load(project, junk):
    run = project("nf4") / "checkpoint-12"
    state = json.loads((run / "trainer_state.json").read_bytes())
    changed = [state | {key: junk} for key in ("epoch", "global_step", "log_history", "train_batch_size", "max_steps")]
    for key in ("epoch", "step", "num_tokens", "eval_loss", "eval_runtime", "eval_samples_per_second"):
        changed.append(state | {"log_history": [entry | {key: junk} for entry in state["log_history"]]})
    for each in changed:
        write_json(run / "trainer_state.json", each)
        assert plan_for(run).setup.precision.is_guess


def test_the_test_side_of_a_split_is_that_of_datasets(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(n), "completion": "x"} for n in range(23)])

    def side(**split):
        examples = examples_of(RowFile(name="rows", path=file, split=Split(part="test", **split)))
        return [int(example.request.messages[0]["content"]) for example in examples]

    # As datasets' train_test_split gives them.
    assert side(test_size=0.2, seed=42) == [18, 10, 17, 22, 16]
    assert side(test_size=3, shuffle=False) == [20, 21, 22]


def test_the_logged_loss_is_reproduced_at_full_strength_whatever_strength_is_given(project):
    run = project("nf4")
    plan = with_guesses_verified(plan_for(run, strength=0.3), SILENT)
    assert statuses(plan)["precision"] == ("nf4", "verified") and plan.adapters[0].strength == 0.3
    assert plan_for(run).setup.is_as_trained
