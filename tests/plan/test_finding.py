"""From what the user names, or does not name, to an adapter."""

import json
import os
import shutil
from pathlib import Path

import pytest

from llmctl.adapters.find import checkpoints
from llmctl.core.errors import UsageError
from llmctl.planning.selection import STARTER
from support.cli import invoke
from support.folders import WEIGHTS, codes, copy_adapter, copy_base, only_error, open_exact, plan_for, write_json


@pytest.fixture
def put(tiny_adapter):
    def put(path, age=0, step=None, **config):
        folder = copy_adapter(tiny_adapter, Path(path), **config)
        os.utime(folder / WEIGHTS, (1.7e9 - age,) * 2)
        if step:
            write_json(folder / "trainer_state.json", {"global_step": step, "max_steps": 10})
        return folder.absolute()

    return put


@pytest.mark.parametrize("typo", ["./out/adaptr", "out/adaptr", "uot/adapter", "out\\adaptr", "adaptr", "Out/Adapter"])
def test_a_typo_names_the_close_match_and_is_not_tried_on_the_hub(put, typo):
    put("out/adapter")
    error = only_error(plan_for(typo))
    assert error.code == "adapter_not_found"
    assert error.fix.removesuffix("?").split()[-1] in (str(Path("out/adapter")), "adapter")


@pytest.mark.parametrize("text", ["/no/such", "~/no-such", "C:\\no\\such", "a/b/c", "../no-such"])
def test_what_looks_like_a_path_is_not_an_id(text):
    assert codes(plan_for(text)) == ["adapter_not_found"]
    assert codes(plan_for(model=text)) == ["model_not_found"]


def test_a_mistyped_model_folder_names_the_close_match(tiny_base):
    copy_base(tiny_base, Path("models/tiny"))
    assert str(Path("models/tiny")) in only_error(plan_for(model="modls/tiny")).fix


@pytest.mark.parametrize("file", [WEIGHTS, "adapter_config.json"])
def test_a_file_stands_for_its_folder(put, file):
    folder = put("我的 lora")
    (adapter,) = plan_for(folder / file).adapters
    assert (adapter.path, adapter.name) == (folder, "我的 lora")


def test_a_run_folder_stands_for_its_highest_checkpoint_with_weights(put):
    best, last = put("run/checkpoint-9"), put("run/checkpoint-10")
    Path("run/checkpoint-11").mkdir()
    write_json(last / "trainer_state.json", {"best_model_checkpoint": "D:\\old\\checkpoint-9"})
    plan = plan_for("run")
    assert checkpoints(best.parent) == [best, last]
    assert (plan.adapters[0].path, plan.adapters[0].name) == (last, "run")
    assert "checkpoint-10" in plan.reasons["model"]
    (note,) = plan.problems
    assert note.code == "best_checkpoint" and note.fix.endswith(f"--adapter {Path('run/checkpoint-9')}")


@pytest.mark.parametrize(
    "older, newer",
    [
        ("v0-20250101-120000/checkpoint-50", "v1-20250102-120000/checkpoint-5"),
        ("epoch_9", "epoch_10"),
        ("step_20", "step_100"),
        ("checkpoint-1", "."),
        ("pissa_init", "my_adapter"),
        (".", "pissa_converted"),
    ],
)
def test_nested_layouts(put, older, newer):
    put(f"run/{older}")
    expected = put(f"run/{newer}")
    assert plan_for("run").adapters[0].path == expected


def test_unrelated_adapters_are_listed_and_not_chosen_from(put):
    put("out/cats"), put("out/dogs/checkpoint-3")
    error = only_error(plan_for("out"))
    assert error.code == "several_adapters" and "cats" in error.message and "dogs" in error.message


def test_a_config_without_weights_falls_back_to_the_last_checkpoint(put):
    (put("run") / WEIGHTS).unlink()
    last = put("run/checkpoint-4", step=4)
    plan = plan_for("run")
    assert plan.adapters[0].path == last and codes(plan) == ["unfinished"]


def test_a_full_model_is_not_an_adapter_but_an_adapter_works_as_model(tiny_base, tiny_adapter):
    error = only_error(plan_for(tiny_base))
    assert error.code == "full_model" and "--model" in error.fix
    plan = plan_for(model=tiny_adapter)
    assert (plan.adapters[0].path, plan.base.folder) == (tiny_adapter, tiny_base)


def test_names(put):
    put("a/checkpoint-1"), put("b/checkpoint-1"), put("lr=1e-4"), put("x/base")
    plan = plan_for("a/checkpoint-1", "b/checkpoint-1", "lr=1e-4", "mine=lr=1e-4", "x/base")
    names = ["a-checkpoint-1", "b-checkpoint-1", "lr=1e-4", "mine", "x-base"]
    assert [adapter.name for adapter in plan.adapters] == names
    assert list(plan.models) == [*names, "base"]
    for clash in (["base=a"], ["n=a", "n=b"], ["a", "a"]):
        with pytest.raises(UsageError, match="--adapter NAME="):
            plan_for(*clash)


def test_the_order_of_choice(put, tiny_base, monkeypatch):
    Path("output").write_text("A log, not a folder of runs.", encoding="utf-8")
    assert plan_for(intent={"allows_starter": True}).base.resolved == STARTER
    model = copy_base(tiny_base, Path("model")).absolute()
    assert plan_for().base.folder == model
    put("out/running/checkpoint-5", step=5)
    older = put("here", age=20)
    assert plan_for().adapters[0].path == older
    newer = put("saves/Qwen/lora/train_1/checkpoint-10", age=10, step=10)
    assert plan_for().adapters[0].path == newer
    assert plan_for().settings.intent.found == "adapter"
    monkeypatch.setenv("LLMCTL_MODEL", "model")
    assert not plan_for().adapters
    monkeypatch.setenv("LLMCTL_ADAPTER", "here")
    assert plan_for().adapters[0].path == older and "LLMCTL_ADAPTER" in plan_for().reasons["model"]
    assert plan_for(newer).adapters[0].path == newer
    monkeypatch.setenv("LLMCTL_ADAPTER", f"a={older}; b={newer}")  # As the commands read it.
    assert [(adapter.name, adapter.path) for adapter in plan_for().adapters] == [("a", older), ("b", newer)]


def test_nothing_falls_through(put, monkeypatch):
    put("out/good", age=10)
    (put("out/newest") / WEIGHTS).write_bytes(b"")
    assert only_error(plan_for()).code == "empty_file"
    monkeypatch.setenv("LLMCTL_ADAPTER", "./gone")
    assert "LLMCTL_ADAPTER" in only_error(plan_for()).message


def test_adapters_lists_runs_newest_first_and_each_id_loads(put, tiny_base):
    put("out/old", age=30), put("out/old/checkpoint-5", step=5)
    put("saves/deep/new_qlora/checkpoint-10", age=5, step=10, use_dora=False)
    put("out/same", age=10), put("other/same", age=20)
    put("out/running/checkpoint-3", step=3)
    (put("out/bad", age=40) / WEIGHTS).write_bytes(b"version https://git-lfs.github.com/spec/v1")
    put(".venv/hidden")
    rows = json.loads(invoke("adapters", "--json").stdout)
    assert [row["id"] for row in rows] == ["new_qlora", str(Path("out/same")), str(Path("other/same")), "old"]
    facts = {"base": str(tiny_base), "peft_type": "LORA", "method": "lora", "task_type": "CAUSAL_LM"}
    assert facts.items() <= rows[3].items() and rows[3]["time"].startswith("2023-11-1")
    assert rows[0]["method"] == "qlora"
    for row in rows:
        assert plan_for(row["id"]).adapters[0].path == Path(row["path"])
    every = json.loads(invoke("adapters", "out", "--all", "--json").stdout)
    assert {row["id"]: row["state"] for row in every if row["detail"]} == {"running": "unfinished", "bad": "broken"}
    table = invoke("adapters", "--all").stdout
    assert "running is unfinished: step 3 of 10" in table and str(tiny_base) in table
    assert only_error(plan_for("same")).code == "several_adapters"


def test_adapters_with_nothing_to_list(put):
    assert json.loads(invoke("adapters", "--json").stdout) == []
    shutil.rmtree(put("out/x"))
    done = invoke("adapters", "outt")
    assert done.returncode == 1 and "Did you mean out?" in done.stderr


@pytest.mark.parametrize("layout", ["hub/models--me--{}/snapshots/12fd25f", "models/me--{}/snapshots/master"])
def test_a_path_into_a_cache_is_named_after_its_repository(tiny_base, tiny_adapter, layout):
    base = copy_base(tiny_base, Path(layout.format("tiny")))
    with open_exact(copy_adapter(tiny_adapter, Path(layout.format("lora"))), model=base) as engine:
        assert (engine.info.base_name, engine.info.default) == ("me/tiny", "lora")
