"""llmctl.json: what `inspect-adapter --save` keeps in an adapter's folder."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import fields
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmctl.adapters import saved, saved_schema, trainers
from llmctl.adapters.trainers.common import Config
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.training import Resize, TrainingRecord
from llmctl.planning import fact_cache
from llmctl.prompts import sample
from llmctl.settings import cache_folder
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
    "text, code, words",
    [
        ('{"version": 2, "facts": []}', "newer_record", "version 2"),
        ('{"version": 1, "facts": {', "bad_config", "JSON"),
        ("", "empty_file", "empty"),
        ('{"system": "S"}', "bad_record", '"version": 1'),
        ('{"version": 1, "facts": {"system": {"value": 5}}}', "bad_record", '"system" in run'),
        ('{"version": 1, "facts": {"precision": {"value": {"quant": "nf3"}}}}', "bad_record", '"precision" in run'),
    ],
)
def test_a_newer_or_broken_file_is_an_error_and_is_left_alone(run, text, code, words):
    (run / "llmctl.json").write_text(text, encoding="utf-8")
    error = only_error(plan_for(run))
    assert error.code == code and words in error.message and "llmctl.json" in error.message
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


def test_the_schema_covers_every_fact():
    assert saved_schema.VALUE_TYPES.keys() == {field.name for field in fields(TrainingRecord)} - {"problems"}
    assert set(saved_schema.VALUE_TYPES["resize"].__struct_fields__) == {field.name for field in fields(Resize)}


@pytest.mark.parametrize(
    "name, value",
    [
        ("hub", "\ud800"),
        ("precision", {"quant": "nf4", "dtype": "fp32"}),
        ("precision", {"double_quant": True}),
        ("template", {"stop_tokens": "</s>"}),
        ("thinking", 1),
        ("rope", {"parameters": {}, "length": True}),
        ("resize", {"size": [1, 2, 3]}),
        ("resize", {"max_pixels": 10**30}),
        ("resize", {"options": {"trust_remote_code": True}}),
        ("rows", [{"name": "rows", "split": {"part": "test", "test_size": float("nan")}}]),
        ("rows", [{"name": "rows", "split": {"part": "test", "test_size": 10**400}}]),
        ("sampling", {"temperature": -1}),
        ("sampling", {"heat": 1}),
        ("loss", {"max_length": 0}),
    ],
)
def test_a_fact_of_the_wrong_shape_is_refused_by_name(name, value):
    with pytest.raises(LlmctlError, match=f'"{name}"') as refusal:
        saved.from_json({"version": 1, "facts": {name: {"value": value}}}, Path("llmctl.json"))
    assert refusal.value.code == "bad_record"


def test_damaged_facts_in_a_batchs_record_are_refused():
    with pytest.raises(LlmctlError) as refusal:
        saved.from_facts({"system": {"value": 5}})
    assert refusal.value.code == "bad_record"


def test_damaged_facts_in_the_cache_are_not_recalled(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMCTL_CACHE", str(tmp_path / "cache"))
    record = TrainingRecord(template=Fact({"template": "vicuna"}, "recorded", "train.py"))
    fact_cache.keep("key", record)
    assert fact_cache.recall("key") == record
    [file] = cache_folder().rglob("key.json")
    file.write_bytes(file.read_bytes().replace(b"vicuna", b"vicune"))
    assert fact_cache.recall("key") is None


def test_cached_facts_are_found_again_once_the_code_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMCTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fact_cache, "_PACKAGE", tmp_path)
    monkeypatch.setattr(fact_cache, "code_stamp", fact_cache.code_stamp.__wrapped__)
    older, newer = TrainingRecord(), TrainingRecord(system=Fact("Be brief.", "recorded", "train.py"))
    code = tmp_path / "reader.py"
    code.write_text("older", encoding="utf-8")
    assert fact_cache.cached("question", [], lambda: older) == older
    assert fact_cache.cached("question", [], lambda: newer) == older
    code.write_text("a newer one", encoding="utf-8")
    assert fact_cache.cached("question", [], lambda: newer) == newer


ROPE = {"type": "yarn", "factor": 2}
TRAINERS_CONFIGS = [
    {
        "stage": "sft",
        "dataset": "rows",
        "rope_scaling": "yarn",
        "cutoff_len": 9,
        "image_min_pixels": 4,
        "image_max_pixels": 9,
    },
    {"tuner_type": "lora", "dataset": ["rows"], "columns": {"q": "query"}, "rope_scaling": ROPE, "max_model_len": 9},
    {"tuner_type": "lora", "template": "qwen", "max_pixels": 9, "model_kwargs": {"MIN_PIXELS": 4}},
    {"base_model": "base", "image_size": [2, 3], "image_resize_algorithm": "lanczos", "eot_tokens": ["</s>"]},
    {"base_model": "base", "model_config": {"rope_scaling": ROPE, "max_position_embeddings": 9}},
    {"base_model": "base", "datasets": [{"path": "rows", "type": {"field_input": "q", "format": "{input}"}}]},
    {
        "base_model": "base",
        "datasets": [{"path": "rows", "type": "chat_template", "field_messages": "talk", "roles": {"user": ["me"]}}],
    },
    {"use_peft": True, "datasets": [{"path": "json", "data_files": ["rows"]}], "chat_template_kwargs": {"a": 1}},
    {"model": {"_component_": "qlora_llama"}, "dataset": {"new_system_prompt": "S"}},
]
ODD_VALUES = [None, True, -1, 0, 1.5, 10**6, 10**30, "", "text", [], [1, 2, 3], ["text"], {}, {"key": 1}]


def with_each_value_replaced(values, odd):
    """Yields copies of nested settings, each with `odd` in the place of another value."""
    yield odd
    if isinstance(values, dict | list):
        for key in values if isinstance(values, dict) else range(len(values)):
            for changed in with_each_value_replaced(values[key], odd):
                copy = values.copy()
                copy[key] = changed
                yield copy


@pytest.mark.parametrize("values", TRAINERS_CONFIGS)
def test_what_a_trainers_config_gives_can_be_saved_and_read_back(values):
    """The readers check their settings without the schema, to keep it out of a warm start. The two must agree."""
    reader = trainers.reader_of(values)
    file = Path("train.yaml").absolute()
    assert saved.is_storable(trainers.read_with(reader, Config(values, file, file.name)))
    for odd in ODD_VALUES:
        for changed in islice(with_each_value_replaced(values, odd), 1, None):
            try:
                record = trainers.read_with(reader, Config(changed, file, file.name))
            except LlmctlError as error:
                assert error.code == "bad_config"
            else:
                assert saved.is_storable(record), changed


def test_only_a_saved_record_imports_the_schema(run):
    def imports_schema():
        script = (
            "import sys; from llmctl.cli.main import main\n"
            "sys.argv = ['llmctl', 'inspect-adapter', 'run', '--json']\n"
            "try: main()\n"
            "finally: print('msgspec' in sys.modules)"
        )
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=True)
        return done.stdout.split()[-1] == "True"

    write_yaml(Path("train.yaml"), {"stage": "sft", "template": "vicuna", "dataset": "rows", "output_dir": "run"})
    assert not imports_schema()
    save(run)
    assert imports_schema()
