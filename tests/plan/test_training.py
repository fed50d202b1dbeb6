"""How an adapter was trained: from --trained-with, from a config nearby, and from the rows."""

import json
import shutil
from pathlib import Path

import pyarrow.feather
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.data.training import examples_of
from llmctl.planning import planner
from llmctl.planning.planner import make_plan
from llmctl.prompts import sample
from llmctl.remote.cluster.artifacts import Artifacts
from support.changes import with_any_value
from support.cli import invoke
from support.folders import codes, copy_adapter, only_error, plan_for, write_json, write_yaml

SYSTEM = "你是抽取器。"


def chat(system=SYSTEM):
    turns = [("system", system)] * bool(system) + [("user", "Q"), ("assistant", "A")]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def write_rows(name, *rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return name


def factory(name="train.yaml", **values):
    """A config of LLaMA-Factory's."""
    usual = {"stage": "sft", "template": "vicuna", "default_system": SYSTEM, "output_dir": "saves/run"}
    return str(write_yaml(Path(name), usual | values))


def tagged(folder, tag):
    (folder / "README.md").write_text(f"---\ntags:\n- lora\n- {tag}\n---\n", encoding="utf-8")
    return folder


@pytest.fixture
def run(tiny_adapter):
    """As LLaMA-Factory's command line leaves it."""
    for name in ("saves/run/checkpoint-1", "saves/run"):
        folder = tagged(copy_adapter(tiny_adapter, Path(name)), "llama-factory")
    return folder


def test_an_unrecorded_template_is_guessed_to_be_the_trainers_own(run):
    copy_adapter(run, Path("other"), base_model_name_or_path="Qwen/Qwen3-4B-Instruct-2507")
    plan = plan_for(tagged(Path("other"), "llama-factory"))
    assert (plan.setup.template.value, plan.setup.template.status) == ("llamafactory:qwen3_nothink", "guessed")
    assert codes(plan) == ["template_unknown"] and "--trained-with" in plan.problems[0].fix
    assert codes(plan_for(run / "checkpoint-1")) == ["template_unknown"]
    assert codes(plan_for(run, template="chatml")) == ["system_unknown"]
    assert codes(plan_for(run, template="chatml", system="S")) == []


def test_trl_gets_a_note_until_its_rows_are_seen(tiny_adapter):
    folder = tagged(copy_adapter(tiny_adapter, Path("sft")), "trl")
    assert codes(plan_for(folder), "note") == codes(plan_for(folder)) == ["system_unknown"]
    for system in (SYSTEM, None):
        plan = plan_for(folder, trained_with=(write_rows("rows.jsonl", chat(system), chat(system)),))
        assert plan.models["sft"].prompt.system == system and not plan.problems
    for other in ("Another.", None):
        plan = plan_for(folder, trained_with=(write_rows("rows.jsonl", chat(), chat(other)),))
        assert plan.models["sft"].prompt.system is None and codes(plan) == ["systems_differ"]
    assert (
        plan_for(folder, system="Mine", trained_with=(write_rows("r.jsonl", chat()),)).models["sft"].prompt.system
        == "Mine"
    )


@pytest.mark.parametrize(
    "values, trainer, precision",
    [
        ({"stage": "sft", "template": "chatml", "dataset": "mine", "quantization_bit": 4}, "LLaMA-Factory", "nf4 True"),
        (
            {
                "load_in_8bit": True,
                "base_model": "base",
                "datasets": [{"path": "data/r.jsonl", "type": "chat_template"}],
            },
            "Axolotl",
            "int8 True",
        ),
        (
            {
                "model": "base",
                "template": "chatml",
                "dataset": ["data/r.jsonl#5"],
                "quant_method": "bnb",
                "quant_bits": 4,
            }
            | {"bnb_4bit_quant_type": "fp4"},
            "ms-swift",
            "fp4 True",
        ),
        (
            {
                "use_peft": True,
                "load_in_4bit": True,
                "datasets": [{"path": "json", "data_files": {"train": "data/r.jsonl"}}],
            },
            "TRL",
            "nf4 False",
        ),
    ],
)
@pytest.mark.parametrize("name", ["elsewhere/job.yml", "elsewhere/job.json"])
def test_each_trainer_s_config_leads_to_its_rows(run, values, trainer, precision, name):
    write_rows("elsewhere/data/r.jsonl", chat(), chat())
    entry = {"file_name": "r.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}
    write_json(Path("elsewhere/data/dataset_info.json"), {"mine": entry})
    (write_json if name.endswith("json") else write_yaml)(Path(name), values)
    plan = plan_for(run, trained_with=(name,))
    record = plan.models["run"].record
    assert (record.trainer.value, record.trainer.status, plan.problems) == (trainer, "given", ())
    assert f"{plan.precision.quant} {plan.precision.double_quant}" == precision
    assert [rows.path for rows in record.rows.value] == [Path("elsewhere/data/r.jsonl").absolute()]
    assert f"system\n{SYSTEM}<|im_end|>" in sample(plan.models["run"].prompt)


@pytest.mark.parametrize("named", ["set", "set/train"])
def test_a_config_may_name_a_folder_that_datasets_saved(run, named):
    write_json(Path("set/dataset_dict.json"), {"splits": ["test", "train"]})
    write_json(Path("set/train/state.json"), {"_data_files": [{"filename": "a.arrow"}]})
    write_json(Path("set/train/dataset_info.json"), {"features": {}})
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist([chat()]), "set/train/a.arrow")
    write_yaml(Path("job.yml"), {"base_model": "base", "datasets": [{"path": named, "type": "chat_template"}]})
    assert plan_for(run, trained_with=("job.yml",)).models["run"].prompt.system == SYSTEM


@pytest.mark.parametrize(
    "entry, row, system",
    [
        ({}, {"instruction": "Q", "output": "A", "system": "A column that is not named"}, SYSTEM),
        ({"columns": {"prompt": "问", "response": "答", "system": "角色"}}, {"问": "Q", "答": "A", "角色": "R"}, "R"),
        (
            {"formatting": "sharegpt", "columns": {"messages": "talk"}}
            | {
                "tags": {
                    "role_tag": "who",
                    "content_tag": "say",
                    "user_tag": "u",
                    "assistant_tag": "a",
                    "system_tag": "s",
                }
            },
            {"talk": [{"who": "s", "say": "R"}, {"who": "u", "say": "Q"}, {"who": "a", "say": "A"}]},
            "R",
        ),
        ({"formatting": "openai", "columns": {"messages": "messages"}}, chat(None), "detailed thinking off"),
        ({"formatting": "openai", "columns": {"messages": "messages"}}, chat("R"), "R\ndetailed thinking off"),
    ],
)
def test_rows_are_read_by_llama_factory_s_columns(run, entry, row, system):
    write_json(Path("sets/dataset_info.json"), {"mine": {"file_name": "rows.json"} | entry})
    write_json(Path("sets/rows.json"), [row, row])
    factory(dataset="mine", dataset_dir="sets")
    plan = plan_for(run)
    assert plan.models["run"].prompt.system == system
    example = next(examples_of(plan.models["run"].record.rows.value[0]))
    assert (example.request.messages[-1]["content"], example.reference) == ("Q", "A")


def test_rows_that_are_not_all_here_decide_nothing(run):
    write_rows("data/a.jsonl", chat("R"))
    here = {"file_name": "a.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}
    write_json(Path("data/dataset_info.json"), {"a": here, "b": {"hf_hub_url": "owner/name"}})
    factory(dataset="a, b")
    plan = plan_for(run)
    assert plan.models["run"].prompt.system == SYSTEM
    assert [bool(rows.path) for rows in plan.models["run"].record.rows.value] == [True, False]


def test_trl_joins_a_prompt_and_a_completion_with_no_template(run):
    write_rows("pairs/train.jsonl", {"prompt": "Q", "completion": " A"})
    write_rows("pairs/test.jsonl", chat())
    write_yaml(Path("sft.yaml"), {"dataset_name": "pairs", "output_dir": "saves/run"})
    assert codes(plan_for(run)) == ["template_unknown"]  # TRL did not write this run.
    assert sample(plan_for(tagged(run, "trl")).models["run"].prompt) == "Hello"


@pytest.mark.parametrize("name", ["train.yaml", "configs/a.yml", "examples/train_lora/a.yaml", "saves/run/a.yaml"])
def test_a_config_that_trains_into_the_run_is_found(run, name):
    factory(name)
    factory("another.yaml", output_dir="saves/run2", template="alpaca")
    factory("predict.yaml", do_predict=True, adapter_name_or_path="saves/run", template="alpaca")
    Path("broken.yaml").write_text("output_dir: saves/run\n\t: [", encoding="utf-8")
    plan = plan_for(run, run / "checkpoint-1")
    assert {sample(plan.models[adapter.name].prompt) for adapter in plan.adapters} == {
        f"{SYSTEM}USER: Hello ASSISTANT:"
    }
    (note,) = plan.problems
    assert note.severity == "note" and str(Path(name)) in note.message


def test_a_config_above_the_run_is_found_from_another_folder(run, tmp_path_factory, monkeypatch):
    factory()
    run = run.absolute()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert [problem.code for problem in plan_for(run).problems] == ["found_config"]


def test_a_run_of_the_same_name_elsewhere_is_not_this_one(run):
    factory()
    shutil.copytree(run, "old/saves/run")
    assert codes(plan_for("old/saves/run")) == ["template_unknown"]


def test_the_search_is_bounded(run, monkeypatch):
    factory("configs/a/b/c/d.yaml")
    factory("notes/a.yaml")
    assert codes(plan_for(run)) == ["template_unknown"]
    factory("configs/z.yaml")
    assert codes(plan_for(run)) == ["found_config"]
    monkeypatch.setattr(limits, "CONFIG_FILES", 1)
    assert codes(plan_for(run)) == ["template_unknown"]


def test_two_configs_that_disagree_are_an_error_until_one_is_named(run):
    factory("a.yaml"), factory("b.yaml", learning_rate=0.1)
    assert codes(plan_for(run)) == ["found_config"]
    factory("b.yaml", default_system=None)
    error = only_error(plan_for(run))
    assert error.code == "configs_disagree" and all(word in error.message for word in ("a.yaml", "b.yaml", "system"))
    assert plan_for(run, trained_with=("b.yaml",)).models["run"].prompt.system is None
    assert only_error(plan_for(run, trained_with=("a.yaml", "b.yaml"))).code == "configs_disagree"


def test_each_of_several_adapters_gets_its_own_files(run):
    for name in ("b", "c", "late"):
        shutil.copytree(run, name)
    files = (factory("x/a.yaml"), factory("x/b.yaml", output_dir="b", default_system="B"))
    plan = plan_for(run, "b", "c", trained_with=(*files, "c=" + write_rows("rows.jsonl", chat("C"))))
    assert [plan.models[name].prompt.system for name in ("run", "b", "c", "base")] == [SYSTEM, "B", "C", None]

    plan = plan_for("c", trained_with=files[:1])  # A copy of the run that it trained.
    assert plan.models["c"].prompt.system == SYSTEM
    late = {path: planner.plan_adapter(plan, "new", path) for path in ("c/checkpoint-1", "saves/run", "late")}
    assert [each.models["new"].prompt.system for each in late.values()] == [SYSTEM, SYSTEM, None]
    assert codes(late["late"]) == ["template_unknown"]


def test_a_full_model_takes_its_prompt_from_the_config(tiny_base, tmp_path):
    plan = plan_for(model=tiny_base, trained_with=(factory(quantization_bit=4),))
    assert sample(plan.models["base"].prompt).startswith(f"{SYSTEM}USER") and plan.precision.quant == "none"
    there = make_plan(Artifacts.pack(plan, plan.settings).unpack(tmp_path / "worker"))
    assert there.models["base"].prompt == plan.models["base"].prompt


def test_a_cluster_s_worker_needs_neither_config_nor_rows(run, tmp_path):
    plan = plan_for(run, trained_with=(factory("x/a.yaml", quantization_bit=4), write_rows("x/r.jsonl", chat("R"))))
    artifacts = Artifacts.pack(plan, plan.settings)
    shutil.rmtree("x"), shutil.rmtree("saves")
    theirs = make_plan(artifacts.unpack(tmp_path / "worker"))
    assert sample(theirs.models["run"].prompt) == "RUSER: Hello ASSISTANT:"
    assert theirs.precision == plan.precision and not theirs.problems


@pytest.mark.parametrize(
    "name, text, code, words",
    [
        ("trian.yaml", None, "file_not_found", "train.yaml"),
        ("saves", None, "file_not_found", "not a file"),
        ("nobody=train.yaml", None, "no_adapter", "The adapters are run"),
        ("a.yaml", "stage: sft\n\ttemplate: [", "bad_config", "line 2"),
        ("a.yaml", "services: {}", "bad_config", "not a config of"),
        ("a.yaml", "- stage", "bad_config", "settings by name"),
        ("a.yaml", "base_model: b\ndatasets: [5]", "bad_config", "does not take"),
        ("a.yaml", "stage: !!python/object/apply:os.mkdir [ran]", "bad_config", "not valid YAML"),
        ("a.json", '{"stage": "sft",', "bad_config", "not valid JSON"),
        ("train.sh", "llamafactory-cli train --template qwen", "bad_rows", "--template"),
    ],
)
def test_a_bad_file_is_named(run, name, text, code, words):
    factory(output_dir="elsewhere")
    if text:
        Path(name).write_text(text, encoding="utf-8")
    plan = plan_for(run, trained_with=(name,))
    error = only_error(plan)
    assert words in str(error) and code == error.code and not Path("ran").exists()
    assert codes(plan) == [error.code]


WHOLE_CONFIGS = [
    {"stage": "sft", "template": "qwen", "default_system": "S", "rope_scaling": "yarn", "cutoff_len": 900}
    | {"dataset": "mine", "adapter_name_or_path": "a,b", "deepspeed": "z2.json", "tool_format": "qwen"},
    {"model": "base", "template": "qwen3", "system": "S", "dataset": ["data/r.jsonl"], "columns": {"q": "query"}}
    | {"rope_scaling": {"type": "yarn", "factor": 2}, "max_model_len": 900, "response_prefix": "A"},
    {"base_model": "base", "chat_template": "chatml", "chat_template_kwargs": {"a": 1}, "eot_tokens": ["<e>"]}
    | {
        "datasets": [{"path": "data/r.jsonl", "type": "chat_template", "field_messages": "m", "roles": {"user": ["u"]}}]
    },
    {"base_model": "base", "datasets": [{"path": "data", "type": {"format": "{instruction}", "field_input": "i"}}]},
    {"use_peft": True, "datasets": [{"path": "json", "data_files": {"train": ["data/r.jsonl"]}}]},
]


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_value_anywhere_in_a_config_is_used_or_refused(run, data):
    write_rows("data/r.jsonl", chat())
    write_json(Path("data/dataset_info.json"), {"mine": {"file_name": "r.jsonl"}})
    write_yaml(Path("a.yaml"), with_any_value(data.draw(st.sampled_from(WHOLE_CONFIGS)), data))
    assert all(problem.message for problem in plan_for(run, trained_with=("a.yaml",)).problems)


def test_the_config_of_another_base_gets_a_warning(run):
    plan = plan_for(run, trained_with=(factory(model_name_or_path="Qwen/Qwen3-8B"),))
    assert codes(plan) == ["other_config"]


def test_a_late_adapter_s_bad_record_is_refused(run, tiny_base):
    factory("a.yaml"), factory("b.yaml", template="alpaca")
    with pytest.raises(LlmctlError) as raised:
        planner.plan_adapter(plan_for(model=tiny_base), "late", run)
    assert raised.value.code == "configs_disagree"


def test_inspection_gives_the_standing_of_each_fact(run):
    def standings(*args):
        facts = json.loads(invoke("inspect-adapter", *args, "--json").stdout)["facts"]
        return [f"{facts[name]['status']} {facts[name]['source']}" for name in ("precision", "template", "system")]

    shutil.copytree(run, "my_qlora")
    assert standings("my_qlora") == ['guessed "qlora" in the folder\'s name', "unknown None", "unknown None"]
    assert standings("my_qlora", "--trained-with", factory(), "--system", "S") == [
        "given train.yaml",
        "given train.yaml",
        "given --system",
    ]
    assert standings(run) == ["recorded train.yaml"] * 3
    text = invoke("inspect-adapter", "my_qlora").stdout
    assert "No problems found" not in text and "Guessed    precision" in text and "Unknown    template, " in text


def test_axolotl_s_checkpoints_are_prompted_as_its_run(tiny_adapter, tiny_base):
    checkpoint = tagged(copy_adapter(tiny_adapter, Path("out/checkpoint-1")), "lora")
    for file in (tiny_base / "config.json", tiny_adapter / "adapter_config.json"):
        shutil.copy(file, "out")
    assert codes(plan_for(checkpoint)) == ["template_unknown"]  # Training has not ended.
    Path("mine.jinja").write_text("{{ mood }}: {{ messages[-1].content }}", encoding="utf-8")
    config = {"base_model": "Qwen/Qwen3-8B", "revision_of_model": "abc", "default_system_message": "Never sent."}
    config |= {"chat_template": "jinja", "chat_template_jinja": "mine.jinja", "chat_template_kwargs": {"mood": "calm"}}
    readme = f"<summary>See axolotl config</summary>\n```yaml\n{yaml.safe_dump(config)}```\n"
    Path("out/README.md").write_text(readme, encoding="utf-8")
    plan = plan_for(checkpoint)
    assert sample(plan.models["checkpoint-1"].prompt) == "calm: Hello" and not plan.problems
    copy_adapter(tiny_adapter, checkpoint, base_model_name_or_path="Qwen/Qwen3-8B")
    assert plan_for(checkpoint).base.revision == "abc"
