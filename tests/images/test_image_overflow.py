"""A vision tower that overflows fp16 goes on in fp32 with its decoder, and answers as transformers + peft do."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from llmctl import loader
from llmctl.runners.fast.gpu.runner import GpuRunner
from llmctl.runners.tower.tower import Tower
from support.folders import plan_for
from support.gpu import TapeRecorder
from support.seeing import ONE, OTHER, ask, check


@pytest.fixture
def as_on_a_card(monkeypatch):
    monkeypatch.setattr("llmctl.runners.fast.cpu.runner.CpuRunner", lambda *given: GpuRunner(*given, TapeRecorder))
    monkeypatch.setattr("llmctl.runners.tower.tower.Tower", partial(Tower, in_torch=True))


def test_the_tower_is_widened_with_the_decoder(seeing, as_on_a_card, tmp_path):
    sound_base, lora = seeing("qwen3-vl")
    base = shutil.copytree(sound_base, tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.visual.blocks.0.mlp.linear_fc2.bias"][0] = 70_000  # Past the largest number in fp16.
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    plan = plan_for(lora, model=base, device="cpu", runner="fast", dtype="fp32", quant="none")
    in_fp16 = replace(plan.precision, dtype="fp16")
    plan = replace(plan, precision=in_fp16, settings=replace(plan.settings, dtype="auto"))
    with loader.load(plan) as engine:
        check(ask(engine, ONE), ONE, base, lora)
        assert engine._stepper.runner.dtype == "fp32"
        check(ask(engine, OTHER, model="base"), OTHER, base)
