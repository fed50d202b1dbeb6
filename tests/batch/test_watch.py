"""`compare --watch`, beside a replay of what a trainer does to its folder."""

import json
import os
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from llmctl import loader
from llmctl.adapters import live_run
from llmctl.evaluate import watch
from llmctl.system import hardware
from support.cli import COMMAND, invoke
from support.tiny import make_adapter

WEIGHTS = "adapter_model.safetensors"
NO_CACHE = {"LLMCTL_ANSWER_CACHE_MB": 0}
ROWS = "".join(json.dumps({"question": f"Question {n}", "answer": f"Answer {n}"}) + "\n" for n in range(3))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_base):
    """Four adapters from the best to the worst, each with the loss that a plain compare gives it."""
    folder = tmp_path_factory.mktemp("adapters")
    flags = [word for seed in range(4) for word in ("-a", make_adapter(folder / f"seed{seed}", tiny_base, seed=seed))]
    done = invoke("compare", "-i", "-", "--loss-only", "--json", *flags, input=ROWS)
    ranked = [model for model in json.loads(done.stdout)["models"] if model["model"] != "base"]
    return [SimpleNamespace(path=folder / model["model"], loss=model["loss"]) for model in ranked]


@pytest.fixture
def run(tmp_path, monkeypatch, cached_answers):
    """The folder of a run that has not begun. No file needs to be left alone for any time."""
    for name in ("QUIET_SECONDS", "QUIET_SECONDS_WITH_LOG", "FINAL_SAVE_SECONDS"):
        monkeypatch.setattr(live_run, name, 0)
    monkeypatch.setattr(hardware, "lower_priority", mock.Mock())
    return tmp_path / "run"


def save(folder, adapter, step=None, max_steps=100, **state):
    shutil.copytree(adapter.path, folder, dirs_exist_ok=True, copy_function=shutil.copy)
    if step:
        log = [{"step": step, "loss": 1 / step}, {"step": step, "eval_loss": 2 / step}]
        state |= {"global_step": step, "max_steps": max_steps, "log_history": log}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def watching(run, trainer, *flags, **options):
    """Watches a run. The generator `trainer` takes its next step whenever llmctl waits, and Ctrl-C follows its last."""

    def wait(seconds):
        if next(trainer, "ended") == "ended":
            raise KeyboardInterrupt

    with mock.patch.object(watch, "time", sleep=wait):
        done = invoke("compare", "-i", "-", "--checkpoints", run, "--watch", "--json", *flags, input=ROWS, **options)
    done.json = json.loads(done.stdout or "null")
    done.losses = {model["model"]: model["loss"] for model in done.json["models"]} if done.json else None
    return done


def test_each_checkpoint_is_scored_once_whole_and_stays_after_it_is_deleted(run, adapters, tmp_path):
    report = tmp_path / "report.html"
    order = {10: adapters[1], 20: adapters[0], 30: adapters[2], 40: adapters[3]}
    reported = []

    def trainer():
        for step, adapter in order.items():
            folder = save(run / f"checkpoint-{step}", adapter)
            os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size - 1)
            yield
            reported.append(report.exists() and folder.name in report.read_text(encoding="utf-8"))
            save(folder, adapter, step)
            shutil.rmtree(run / f"checkpoint-{step - 10}", ignore_errors=True)
            yield
            reported.append(folder.name in report.read_text(encoding="utf-8"))
        save(run, adapters[3])
        yield

    done = watching(run, trainer(), "--loss-only", "--report", report)
    assert done.returncode == 0 and done.json["left_out"] == [], done.stderr
    assert reported == [False, True] * 4
    expected = {f"checkpoint-{step}": adapter.loss for step, adapter in order.items()} | {"final": adapters[3].loss}
    assert done.losses == expected | {"base": mock.ANY}
    assert [model["same_as"] for model in done.json["models"] if model["model"] == "final"] == ["checkpoint-40"]
    history = done.json["watch"]
    assert history["checkpoints"][1] == {"model": "checkpoint-20", "step": 20, "train_loss": 0.05, "eval_loss": 0.1}
    assert history["stopped_improving"] == {"metric": "loss", "at": "checkpoint-20"}
    assert history["deleted"] == ["checkpoint-10", "checkpoint-20", "checkpoint-30"] and not history["interrupted"]


def test_ctrl_c_gives_what_a_plain_compare_gives_and_a_scorer_sees_no_answer_twice(run, adapters, tmp_path):
    scorer = tmp_path / "scorer.py"
    scorer.write_text("def score(answer, reference, row):\n    print('SCORED', repr((answer, row)))\n    return 1")
    flags = ("--max-tokens", 3, "--scorer", scorer)

    def trainer():
        for step in (1, 2):
            yield save(run / f"checkpoint-{step}", adapters[2 - step], step)

    done = watching(run, trainer(), *flags)
    history = done.json.pop("watch")
    assert done.returncode == 130 and history["interrupted"] and history["stopped_improving"] is None
    calls = [line for line in done.stderr.split("\n") if line.startswith("SCORED")]
    assert len(calls) == len(set(calls)) >= 3
    plain = invoke("compare", "-i", "-", "--checkpoints", run, "--json", *flags, input=ROWS, env=NO_CACHE)
    assert done.json == json.loads(plain.stdout)


def test_the_verdict_warns_if_the_best_checkpoint_has_been_deleted(run, adapters):
    def trainer():
        yield save(run / "checkpoint-1", adapters[0], 1)
        shutil.rmtree(run / "checkpoint-1")
        yield save(run / "checkpoint-2", adapters[1], 2, max_steps=2)

    verdict = watching(run, trainer(), "--loss-only").json["verdict"]
    assert verdict["keep"] == "checkpoint-1"
    assert any("checkpoint-1" in warning and "checkpoint-2" in warning for warning in verdict["warnings"])


def test_a_checkpoint_that_diverged_or_vanishes_costs_no_other(run, adapters):
    diverged = save(run / "checkpoint-1", adapters[0], 1) / WEIGHTS
    save_file({name: tensor * float("nan") for name, tensor in load_file(diverged).items()}, diverged)
    save(run / "checkpoint-2", adapters[1], 2)
    save(run / "checkpoint-3", adapters[2], 3, max_steps=3)
    load = loader.load

    def deleting(plan, *rest):
        shutil.rmtree(run / "checkpoint-2", ignore_errors=True)
        return load(plan, *rest)

    with mock.patch.object(loader, "load", deleting):
        done = watching(run, iter(()), "--loss-only", env=NO_CACHE)
    assert done.returncode == 1 and done.losses == {"checkpoint-3": adapters[2].loss, "base": mock.ANY}
    assert [(model["model"], model["code"]) for model in done.json["left_out"]] == [("checkpoint-1", "not_finite")]


def test_a_fault_of_the_command_stops_it_at_once(run, adapters):
    save(run / "checkpoint-1", adapters[0], 1)
    assert watching(run, iter(()), "--template", "no-such-template").returncode in (1, 2)
    assert watching(run, iter(()), "-a", adapters[1].path).returncode == 2
    assert invoke("compare", "-i", "-", "--watch", input=ROWS).returncode == 2
    assert watching(run / "absent", iter(())).returncode == 130


def test_the_card_and_half_the_cores_are_left_to_the_trainer_unless_a_flag_says(run, adapters, tmp_path):
    save(run, adapters[0])
    (tmp_path / "llmctl.toml").write_text('device = "cuda"\nthreads = 7\n')

    def settings_with(*flags):
        with mock.patch.object(loader, "load", wraps=loader.load) as load:
            watching(run, iter(()), "--loss-only", *flags, cwd=tmp_path, env=NO_CACHE)
        settings = load.call_args.args[0].settings
        return settings.device, settings.threads

    with mock.patch.object(hardware, "cpu_threads", return_value=4):
        assert settings_with() == ("cpu", 2)
        assert settings_with("--device", "auto", "--threads", 1) == ("auto", 1)
    assert hardware.lower_priority.called


def age(folder, seconds):
    os.utime(folder / WEIGHTS, (time.time() - seconds,) * 2)


def test_what_shows_that_a_run_has_ended(run, adapters):
    def has_ended(folder=run):
        return live_run.read_run(folder).has_ended

    age(save(run, adapters[0]), 500)  # From before the run was resumed.
    save(run / "checkpoint-5", adapters[0], 5)
    assert not has_ended()
    stopped_early = {"TrainerControl": {"args": {"should_training_stop": True}}}
    save(run / "checkpoint-6", adapters[0], 6, stateful_callbacks=stopped_early)
    assert has_ended()
    age(run / "checkpoint-6", 400)  # A new training in the same folder has got as far as step 5.
    assert not has_ended()
    save(run, adapters[0])
    assert has_ended()

    swift = run.with_name("swift")
    save(swift / "v0-20260101-030405", adapters[0])
    assert has_ended(swift)
    (swift / "v1-20260102-030405").mkdir()
    assert not has_ended(swift)


def test_a_checkpoint_is_not_whole_while_its_files_are_new_or_cut_short(run, adapters, monkeypatch):
    def is_whole():
        return live_run.read_run(run).saves[0].is_whole

    folder = save(run / "checkpoint-1", adapters[0], 1)
    assert is_whole()
    with mock.patch.object(live_run, "QUIET_SECONDS_WITH_LOG", 3600):
        assert not is_whole()
    (folder / "tokenizer.json").write_text('{"model": {"vocab')
    assert not is_whole()


@pytest.mark.skipif(os.name != "posix", reason="Sends SIGINT")
def test_the_real_command_gives_way_and_answers_a_real_ctrl_c(run, adapters, tmp_path):
    save(run / "checkpoint-1", adapters[0], 1)
    (tmp_path / "rows.jsonl").write_text(ROWS)
    flags = ["-i", "rows.jsonl", "--checkpoints", "run", "--watch", "--loss-only", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*COMMAND, "compare", *flags], cwd=tmp_path, **pipes) as process:
        next(line for line in process.stderr if line.startswith("checkpoint-1  "))  # Its row of the table.
        priority = os.getpriority(os.PRIO_PROCESS, process.pid)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate()[0])
    assert process.returncode == 130 and priority >= 10
    assert result["watch"]["checkpoints"][0]["model"] == "checkpoint-1"
