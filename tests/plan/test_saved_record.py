"""llmctl.json: what `inspect-adapter --save` keeps in an adapter's folder."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmctl.adapters import saved
from llmctl.core.precision import Precision
from llmctl.prompts import sample
from support.changes import with_any_value
from support.cli import invoke
from support.folders import codes, copy_adapter, copy_base, edit_json, only_error, plan_for, write_json, write_yaml

VERSION_1 = Path(__file__).with_name("llmctl-version-1.json")  # Never edited: files like it are in users' folders.


@pytest.fixture
def run(tiny_adapter):
    copy_adapter(tiny_adapter, Path("run/checkpoint-1"))
    Path("run/trainer_log.jsonl").touch()
    return copy_adapter(tiny_adapter, Path("run"))


def save(*args):
    done = invoke("inspect-adapter", *args, "--save", "--json")
    assert done.returncode == 0, done.stderr
    return Path(json.loads(done.stdout)["saved"])


def test_a_file_of_version_1(run, tiny_adapter):
    shutil.copy(VERSION_1, run / "llmctl.json")
    copy_adapter(tiny_adapter, Path("sft"))
    Path("rows.jsonl").touch()
    plan = plan_for(run / "checkpoint-1", dtype="fp32")
    record = plan.models["checkpoint-1"].record
    assert sample(plan.models["checkpoint-1"].prompt) == (
        "<|im_start|>system\n抽取姓名。<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert plan.precision == Precision(quant="fp4", double_quant=False, skip_modules=("lm_head",), dtype="fp32")
    assert (plan.context, plan.adapters[0].config["r"], codes(plan)) == (1024, 8, ["stacked"])
    assert (record.system.status, record.rows.value[0].path) == ("guessed", Path("rows.jsonl").absolute())
    assert saved.to_json(record, run.absolute()) == json.loads(VERSION_1.read_bytes())["facts"]


def test_found_and_given_facts_travel_with_the_run_and_flags_win(run):
    config = {"stage": "sft", "template": "vicuna", "default_system": "S", "output_dir": "run"}
    write_yaml(Path("train.yaml"), config)
    assert save(run, "--quant", "nf4") == Path("run/llmctl.json").absolute()
    Path("train.yaml").unlink()
    moved = Path(shutil.move(run, "moved"))
    for adapter in (moved, moved / "checkpoint-1"):
        plan = plan_for(adapter)
        assert sample(plan.models[adapter.name].prompt) == "SUSER: Hello ASSISTANT:"
        assert plan.precision.quant == "nf4" and not plan.problems
    plan = plan_for(moved, system="T", quant="none")
    assert (plan.models["moved"].prompt.system, plan.precision.quant) == ("T", "none")

    save(moved, "--system", "T")  # Saving again keeps the rest.
    facts = json.loads(invoke("inspect-adapter", moved, "--json").stdout)["facts"]
    assert facts["system"] == {"value": "T", "status": "given", "source": "--system", "saved": True}
    assert (facts["template"]["status"], facts["template"]["source"]) == ("recorded", "train.yaml")
    assert sorted(file.name for file in moved.iterdir() if "llmctl" in file.name) == ["llmctl.json"]


@pytest.mark.parametrize(
    "options",
    [
        {"template": "alpaca", "system": ""},
        {"template": "mine.jinja", "system": "S"},
        {"template": "qwen3", "system": "S", "think": False},
        {"template": "chatml", "system": "S", "rope_scaling": "yarn:2", "model": "copy"},
        {"template": "chatml", "system": "S", "rope_scaling": "dynamic:3"},
    ],
)
def test_saved_flags_act_as_the_flags_did(run, tiny_base, options):
    Path("mine.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}", encoding="utf-8")
    copy_base(tiny_base, Path("copy"))
    before = plan_for(run, **options)
    flags = [
        f"--{name.replace('_', '-')}={value}" if name != "think" else "--no-think" for name, value in options.items()
    ]
    save(run, *flags)
    Path("mine.jinja").unlink()
    after = plan_for(run)
    assert sample(after.models["run"].prompt) == sample(before.models["run"].prompt) and not after.problems
    assert (after.base.folder, after.base.config, after.context) == (
        before.base.folder,
        before.base.config,
        before.context,
    )


def test_a_named_checkpoint_keeps_its_own_file(run):
    save(run, "--template", "chatml", "--system", "Run")
    assert save(run / "checkpoint-1", "--system", "Mine").parent.name == "checkpoint-1"
    alone = Path(shutil.move(run / "checkpoint-1", "alone"))
    assert [plan_for(each).models[each.name].prompt.system for each in (run, alone)] == ["Run", "Mine"]
    assert not plan_for(alone).problems


def test_training_again_into_the_folder_outdates_the_file(run, tiny_adapter):
    save(run, "--template", "chatml", "--system", "Old")
    copy_adapter(tiny_adapter, run, lambda tensors: {key: 2 * value for key, value in tensors.items()})
    write_yaml(Path("train.yaml"), {"stage": "sft", "template": "chatml", "default_system": "New", "output_dir": "run"})
    plan = plan_for(run)
    assert plan.models["run"].prompt.system == "New" and codes(plan, "warning") == ["outdated_record"]
    save(run)
    assert not plan_for(run).problems


def test_it_never_switches_on_remote_code(run, tiny_base):
    base = copy_base(tiny_base, Path("own"), model_type="mine", auto_map={"AutoModelForCausalLM": "code.Model"})
    file = save(run, "--model", base, "--trust-remote-code", "--template", "chatml")
    assert "trust" not in file.read_text(encoding="utf-8")
    facts = json.loads(file.read_bytes())["facts"] | {"trust_remote_code": {"value": True}}
    edit_json(file, trust_remote_code=True, facts=facts)
    plan = plan_for(run)
    assert only_error(plan).code == "remote_code" and "unknown_facts" in codes(plan, "warning")


@pytest.mark.parametrize(
    "text, words",
    [
        ('{"version": 2, "facts": []}', "Install a newer llmctl"),
        ('{"version": 1, "facts": {', "not valid JSON"),
        ("", "empty"),
        ('{"system": "S"}', '"version": 1'),
        ('{"version": 1, "facts": {"system": {"value": 5}}}', '"system" in run'),
        ('{"version": 1, "facts": {"precision": {"value": {"quant": "nf3"}}}}', '"precision" in run'),
    ],
)
def test_a_newer_or_broken_file_is_an_error_and_is_left_alone(run, text, words):
    (run / "llmctl.json").write_text(text, encoding="utf-8")
    assert words in str(only_error(plan_for(run))) and "llmctl.json" in only_error(plan_for(run)).message
    done = invoke("inspect-adapter", run, "--save")
    assert done.returncode == 1 and "Nothing was saved" in done.stderr
    assert (run / "llmctl.json").read_text(encoding="utf-8") == text


def test_a_failed_save_leaves_the_old_file(run, monkeypatch):
    before = save(run, "--system", "Old").read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    done = invoke("inspect-adapter", run, "--system", "New", "--save")
    assert done.returncode == 1 and "No space left" in done.stderr
    assert [file.read_bytes() for file in run.iterdir() if "llmctl" in file.name] == [before]


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_value_anywhere_is_used_or_refused(run, data):
    write_json(run / "llmctl.json", with_any_value(json.loads(VERSION_1.read_bytes()), data))
    assert all(problem.message for problem in plan_for(run).problems)
