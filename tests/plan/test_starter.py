"""The starter model answers a first try, and never stands in for the user's own run."""

from pathlib import Path

import pytest

from llmctl import Settings, open_engine
from llmctl.core.errors import LlmctlError
from llmctl.planning import selection
from llmctl.settings.chain import apply_files
from llmctl.settings.intent import with_intent
from support.cli import invoke
from support.folders import WEIGHTS, copy_adapter, copy_base, plan_for, write_json


@pytest.fixture
def starter(tiny_base, monkeypatch):
    monkeypatch.setattr(selection, "STARTER", str(tiny_base))
    Path("rows.jsonl").write_text('{"prompt": "Hi", "completion": "Hello"}\n', encoding="utf-8")


def unfinished(adapter, run):
    checkpoint = copy_adapter(adapter, Path(run, "checkpoint-30"))
    write_json(checkpoint / "trainer_state.json", {"global_step": 30, "max_steps": 90})
    return checkpoint


def refusal():
    with pytest.raises(LlmctlError) as caught:
        plan_for(intent={"allows_starter": True})
    return caught.value


@pytest.mark.parametrize("command", [["generate", "Hi"], ["generate", "-i", "rows.jsonl"], ["chat"]])
def test_a_first_try_gets_the_starter_and_is_told(starter, command):
    done = invoke(*command, "--max-tokens", 1, input="Hi\n")
    assert done.returncode == 0 and "starter model, not one of yours" in done.stderr


@pytest.mark.parametrize(
    "command",
    [["export", "-o", "mine.gguf"], ["merge", "-o", "mine"], ["compare", "-i", "rows.jsonl"], ["inspect-adapter"]],
)
def test_it_is_never_written_or_measured_unasked(starter, command):
    done = invoke(*command)
    assert done.returncode == 1 and "--adapter or --model" in done.stderr
    assert not list(Path().glob("mine*"))


def test_a_program_that_names_nothing_gets_an_error():
    with pytest.raises(LlmctlError) as caught:
        open_engine(Settings())
    assert caught.value.code == "no_model"


@pytest.mark.parametrize("run", ["out/sql", "results", "experiments/june/my run"])
def test_an_unfinished_run_is_named_with_the_flag_that_loads_it(tiny_adapter, run):
    checkpoint = unfinished(tiny_adapter, run)
    error = refusal()
    assert error.code == "unfinished_run" and "-a " in error.fix and str(Path(run)) in error.fix
    plan = plan_for(run)
    assert plan.adapters[0].path == checkpoint.absolute() and "as named" not in plan.reasons["model"]
    assert selection.is_named(plan.settings)


def test_the_model_folder_does_not_stand_in_for_an_unfinished_run_either(tiny_base, tiny_adapter):
    copy_base(tiny_base, Path("model"))
    settings = plan_for().settings
    assert (settings.model, selection.is_named(settings), selection.is_base_named(settings)) == (
        "./model",
        False,
        False,
    )
    unfinished(tiny_adapter, "out/sql")
    assert refusal().code == "unfinished_run"


def test_a_run_without_weights_and_a_checkpoint_without_an_adapter(tiny_adapter):
    Path("out/full/checkpoint-5").mkdir(parents=True)
    assert "checkpoint-5" in refusal().message
    (copy_adapter(tiny_adapter, Path("out/sql")) / WEIGHTS).unlink()
    assert refusal().code == "unfinished_run"


def test_a_finished_run_in_an_unusual_folder_is_suggested_but_a_projects_example_is_not(tiny_adapter):
    copy_adapter(tiny_adapter, Path("examples/adapter"))
    assert plan_for(intent={"allows_starter": True}).settings.intent.found == "starter"
    copy_adapter(tiny_adapter, Path("experiments/june"))
    assert str(Path("experiments/june")) in refusal().fix


def test_a_hosts_settings_files_keep_what_the_command_loads_the_model_for():
    Path("llmctl.toml").write_text("threads = 1", encoding="utf-8")
    settings = apply_files(with_intent(Settings(), allows_starter=True, needs_images=True))
    assert (settings.threads, settings.intent.allows_starter, settings.intent.needs_images) == (1, True, True)
