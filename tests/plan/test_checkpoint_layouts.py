"""Runs whose checkpoints lie in subfolders or have other names, and runs that change while they are read."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from llmctl.adapters import find, listing
from llmctl.adapters.read import read_adapter
from llmctl.api.machine import Machine
from llmctl.core.reporter import SILENT
from support.folders import WEIGHTS, copy_adapter, plan_for, write_json


@pytest.mark.parametrize(
    "saves",
    [
        ["global_step_9/actor/lora_adapter", "global_step_10/actor/lora_adapter"],
        ["epoch_0_step_90/model", "epoch_0_step_100/model", "epoch_1_step_20/model"],
        ["step_5/policy/weights/model", "step_10/policy/weights/model"],
        ["checkpoint-9/adapter_model", "checkpoint-10/adapter_model"],
        ["global_step9_hf", "global_step10_hf"],
        ["checkpoint-epoch-9", "checkpoint-epoch-10"],
        ["epoch=0-step=9", "epoch=1-step=18"],
    ],
)
def test_the_checkpoints_are_one_run(tiny_adapter, saves):
    run = Path("outputs/try")
    paths = [copy_adapter(tiny_adapter, run / save) for save in saves]
    last_step = run / Path(saves[-1]).parts[0]
    (run / "LATEST").symlink_to(last_step.name, target_is_directory=True)
    assert find.checkpoints(run) == paths
    assert {find.run_of(path) for path in paths} == {run.absolute()}
    assert [(row["id"], row["state"]) for row in listing.list_adapters(Path())] == [("try", "finished")]
    for named in ([], ["try"], [run], [last_step]):
        assert plan_for(*named).adapters[0].path == paths[-1].absolute()
    compared = plan_for(*Machine(SILENT).checkpoints(str(run))).adapters
    assert [adapter.path for adapter in compared] == [path.absolute() for path in paths]
    assert all(adapter.name.startswith(Path(save).parts[0]) for adapter, save in zip(compared, saves, strict=True))


def test_a_critic_is_not_taken_for_the_policy(tiny_adapter):
    for role in ("actor", "critic"):
        copy_adapter(tiny_adapter, Path("run/global_step_5", role, "lora_adapter"))
    for named in ("run", "run/global_step_5"):
        assert find.locate(Path(named)) == Path("run/global_step_5/actor/lora_adapter")


def test_stages_of_a_project_stay_runs_of_their_own(tiny_adapter):
    for folder in ("step1/sft", "step2/model", "step2/model/checkpoint-5"):
        copy_adapter(tiny_adapter, Path(folder))
    assert sorted(run for run, _ in find.runs_under(Path())) == [Path("step1/sft"), Path("step2/model")]


@pytest.mark.parametrize("kept", [0, 0.5, 1])
def test_a_checkpoint_that_is_being_saved_is_not_finished(tiny_adapter, kept):
    first, second = (copy_adapter(tiny_adapter, Path(f"out/run/checkpoint-{step}")) for step in (10, 20))
    write_json(first / "trainer_state.json", {"global_step": 10, "max_steps": 30})
    os.truncate(second / WEIGHTS, int(kept * (second / WEIGHTS).stat().st_size))
    (row,) = listing.list_adapters(Path())
    assert row["state"] != "finished" and listing.why_unfinished(second)


def test_a_checkpoint_may_be_deleted_at_any_moment(tiny_adapter, monkeypatch):
    """Each try deletes it one look at the disk later than the try before."""
    checkpoint, stat, codes = Path("run/checkpoint-10"), os.stat, set()
    copy_adapter(tiny_adapter, Path("run/checkpoint-5"))
    for moment in itertools.count():
        copy_adapter(tiny_adapter, checkpoint)
        looks = itertools.count()

        def stat_and_delete(*arguments, looks=looks, moment=moment, **options):
            status = stat(*arguments, **options)
            if next(looks) == moment:
                shutil.rmtree(checkpoint)
            return status

        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", stat_and_delete)
            for run in listing.newest_first(find.runs_under(Path("run"))):
                listing.why_unfinished(run.adapter)
                codes |= {problem.code for problem in read_adapter("run", run.adapter).problems}
        if checkpoint.exists():
            break
    assert codes == {"unreadable"}
