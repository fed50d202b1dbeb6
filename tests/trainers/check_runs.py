"""The folders that the real trainers have just written run as they were trained."""

import os
from pathlib import Path

import pytest

from llmctl import loader
from llmctl.core.request import Request, Sampling
from support.trainers import RUNS, check_prompts, plan_run


@pytest.fixture(autouse=True)
def in_the_project(monkeypatch):
    monkeypatch.chdir(Path(os.environ["TRAINERS_FOLDER"], "runs"))


@pytest.mark.parametrize("at_checkpoint", [False, True], ids=["run", "checkpoint"])
@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_the_prompt_is_the_trainers_encoded_row(run, at_checkpoint):
    check_prompts(run, plan_run(run, at_checkpoint))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_the_run_loads_and_answers(run):
    request = Request(messages=[{"role": "user", "content": "Hello"}], sampling=Sampling(max_tokens=2))
    with loader.load(plan_run(run, at_checkpoint=False)) as engine:
        assert engine.submit(request).result().finish.usage.completion_tokens > 0
