"""Which of the scripts near a run trained it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from llmctl.adapters import saved, scripts
from llmctl.core import limits
from llmctl.core.precision import Precision
from llmctl.core.training import LossSettings, RowFile, TrainingRecord
from llmctl.planning import fact_cache
from support.scripts import BASE, NF4, notebook, said, script, unsloth_script, write, write_run

QLORA = f"quantization_config={NF4}"
FOUR_BIT = Precision(quant="nf4")


def precision_near(adapter):
    return said(scripts.read_nearby(adapter).precision)


def test_a_plain_trl_script_gives_its_facts(project):
    run = write_run()
    write("data/train.jsonl", "{}")
    write("data/dev.jsonl", "{}")
    before = "data = load_dataset('json', data_files={'train': 'data/train.jsonl', 'dev': 'data/dev.jsonl'})"
    config = "assistant_only_loss=True, max_length=256, per_device_eval_batch_size=4"
    write(
        "train.py", script(before, load=QLORA, rows="data['train']", trainer="eval_dataset=data['dev']", config=config)
    )

    record = scripts.read_nearby(run)

    def rows(name):
        return (RowFile(name=name, path=project / name, columns={"system": None}),)

    assert {name: fact.value for name, fact in record.facts().items()} == {
        "trainer": "TRL",
        "base": BASE,
        "precision": FOUR_BIT,
        "template": {},
        "rows": rows("data/train.jsonl"),
        "validation": rows("data/dev.jsonl"),
        "loss": LossSettings(tokens="answers", eval_batch_size=4, max_length=256, packing=False),
    }
    assert {(fact.status, fact.source) for fact in record.facts().values()} == {("recorded", "train.py")}
    assert saved.is_storable(record)


@pytest.mark.parametrize(
    "place", ["train.py", "src/sft/train.py", "notebooks/train.ipynb", "out/train.py", "out/run/train.py"]
)
def test_a_script_is_found_where_people_keep_it(place):
    write_run()
    code = script(load=QLORA)
    write(place, notebook(code) if place.endswith(".ipynb") else code)
    assert precision_near(write_run("out/run/checkpoint-20")) == (FOUR_BIT, "recorded")


def test_a_script_is_found_from_another_working_folder(tmp_path, monkeypatch):
    run = write_run()
    write("train.py", script(load=QLORA))
    monkeypatch.chdir(tmp_path)
    assert precision_near(run) == (FOUR_BIT, "recorded")


@pytest.mark.parametrize(
    "pieces",
    [
        {"output": "os.path.join('out', name)", "before": "name = 'run'"},
        {"output": "str(Path(__file__).resolve().parent / 'out' / 'run')"},
        {"output": "r'out\\run'"},
        {"output": "'/content/drive/MyDrive/run'"},
        {"output": "'logs'", "after": "trainer.save_model('out/run')"},
        {"output": "'logs'", "after": "trainer.model.save_pretrained('./out/run/')"},
        {"output": "os.getenv('OUT', 'out/run')"},
    ],
)
def test_its_folder_ties_a_script_as_a_guess_if_it_was_changed_later(pieces):
    write("train.py", script(load=QLORA, **pieces), age=0)
    assert precision_near(write_run()) == (FOUR_BIT, "guessed")


@pytest.mark.parametrize(("age", "status"), [(3600, "recorded"), (0, "guessed")])
@pytest.mark.parametrize("output", ["sys.argv[1]", "os.environ['OUT']", "f'out/{time.time()}'"])
def test_base_and_lora_tie_a_script_whose_folder_is_a_variable(output, age, status):
    write("train.py", script(load=QLORA, output=output), age=age)
    assert precision_near(write_run()) == (FOUR_BIT, status)


@pytest.mark.parametrize("pieces", [{"base": "sys.argv[2]", "output": "sys.argv[1]"}, {"output": "'out/renamed'"}])
def test_a_weaker_tie_gives_guesses(pieces):
    write("train.py", script(load=QLORA, **pieces))
    assert precision_near(write_run()) == (FOUR_BIT, "guessed")


@pytest.mark.parametrize("output", ["'out/run'", "sys.argv[1]"])
@pytest.mark.parametrize(
    "changes",
    [
        {"r": 8},
        {"lora_alpha": 16},
        {"target_modules": ["q_proj", "k_proj"]},
        {"base_model_name_or_path": "Qwen/Qwen2.5-1.5B-Instruct"},
        {"auto_mapping": {"unsloth_fixed": True}},
    ],
)
def test_a_script_that_contradicts_the_run_is_not_its(output, changes):
    write("train.py", script(load=QLORA, output=output))
    assert scripts.read_nearby(write_run(**changes)) == TrainingRecord()


def test_a_script_of_which_nothing_is_known_is_not_tied():
    write("train.py", script(load=QLORA, base="sys.argv[1]", output="sys.argv[2]", lora="r=int(sys.argv[3])"))
    assert scripts.read_nearby(write_run()) == TrainingRecord()


@pytest.mark.parametrize("output", ["'out/other'", "sys.argv[1]"])
def test_the_script_that_names_the_folder_wins(output):
    write("a.py", script(load=QLORA, output=output))
    write("b.py", script())
    assert precision_near(write_run()) == (Precision(), "recorded")


def test_a_run_of_the_same_name_beside_the_script_is_meant():
    write_run("examples/first/out/run")
    write("examples/first/train.py", script(load=QLORA))
    write("train.py", script())
    assert precision_near(write_run()) == (Precision(), "recorded")


def test_scripts_that_tie_alike_give_what_they_agree_on():
    write("lora.py", script(output="sys.argv[1]"))
    write("qlora.py", script(load=QLORA, output="sys.argv[1]"))
    record = scripts.read_nearby(write_run())
    assert record.precision is None
    assert [rows.name for rows in record.rows.value] == ["train.jsonl"]


def test_a_script_that_trains_several_runs_gives_each_its_own():
    body = script(load="quantization_config=quantisation", output="f'out/{name}'").replace("\n", "\n    ")
    write("sweep.py", f"for name, quantisation in [('a', None), ('b', {NF4})]:{body}")
    assert precision_near(write_run("out/a")) == (Precision(), "recorded")
    assert precision_near(write_run("out/b")) == (FOUR_BIT, "recorded")


def test_unsloths_upload_stands_for_the_model_that_the_script_names():
    write("train.py", unsloth_script(base="'Qwen/Qwen3-4B'"))
    run = write_run("lora_model", base_model_name_or_path="unsloth/qwen3-4b-unsloth-bnb-4bit")
    assert precision_near(run) == (FOUR_BIT, "recorded")
    assert precision_near(write_run("lora_model", base_model_name_or_path="unsloth/qwen3-8b-bnb-4bit")) == "unknown"


def test_scripts_that_do_not_train_this_lora_say_nothing():
    load = f"model = AutoModelForCausalLM.from_pretrained({BASE!r}, {QLORA})\n"
    merge = "model = PeftModel.from_pretrained(model, 'out/run')\nmodel.train(False)\nmodel.save_pretrained('out/run')"
    write("merge.py", load + merge)
    write("full.py", load + "# no lora\nTrainer(model, TrainingArguments('out/run')).train()")
    write("broken.py", "trainer.train( lora")
    write("broken.ipynb", '{"cells": ["trainer.train() lora"')
    Path("folder.py").mkdir()
    assert scripts.read_nearby(write_run()) == TrainingRecord()


def test_a_script_that_hands_its_settings_to_a_module_is_followed():
    body = script(load="load_in_8bit=eight_bit", output="folder").replace("\n", "\n    ")
    write("src/training.py", f"def run(folder, eight_bit):{body}")
    write("main.py", "from src.training import run\nrun('out/run', eight_bit=True)")
    assert precision_near(write_run()) == (Precision(quant="int8"), "recorded")


def test_with_a_cache_a_script_is_read_again_only_after_a_change(project, monkeypatch):
    def read():
        return scripts.read_nearby(run, fact_cache.cached)

    run = write_run()
    write("train.py", script())
    assert read().rows.value[0].path is None
    write("train.jsonl", "{}")
    assert read().rows.value[0].path == project / "train.jsonl"
    write("train.py", script(load=QLORA))
    record = read()
    assert record.precision.value == FOUR_BIT
    monkeypatch.setattr(limits, "PARSED_SCRIPTS", 0)
    assert read() == record
    write_run(r=4)
    assert read() == TrainingRecord()


def test_the_reader_is_not_imported_where_no_script_trains():
    write("tool.py", "print('lora')")
    code = (
        "import sys, pathlib; from llmctl.adapters import scripts;"
        f"scripts.read_nearby(pathlib.Path({os.fspath(write_run())!r}));"
        "print([name for name in sys.modules if name.startswith('llmctl.adapters.scripts.')])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
