"""What --dtype auto gives the transformers runner on a CPU that is quick at bf16. torch can compute it on any."""

import json

import numpy as np
import pytest
import torch

from llmctl.api.open import open_engine
from llmctl.system import hardware
from support.cli import invoke, refusal
from support.folders import IDS, reference_scores, scores, settings_for
from support.tiny import make_base, reference_model

LONG = [*IDS, *range(100, 200)]


@pytest.fixture(autouse=True)
def cpu_with_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)


@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_scores_are_as_near_to_fp32_as_those_of_transformers_in_bf16(tiny_adapter, tmp_path, quant):
    base = make_base(tmp_path / "base", dtype=torch.bfloat16)  # So that both precisions quantise the same weights.
    reference = reference_model(base, tiny_adapter, quant)
    exact = reference_scores(reference, LONG)
    theirs = np.abs(reference_scores(reference.to(torch.bfloat16), LONG) - exact).mean()
    with open_engine(
        settings_for(tiny_adapter, model=base, runner="transformers", device="cpu", quant=quant)
    ) as engine:
        ours = np.abs(scores(engine, LONG) - exact).mean()
    assert 1e-3 < ours < 2 * theirs  # In fp32 it would be far below the first.


def test_a_batch_in_bf16_is_not_resumed_in_fp32(tiny_adapter, tmp_path):
    (tmp_path / "rows.txt").write_bytes(b"Hi\nBye\n")
    model = ("-a", tiny_adapter, "--runner", "transformers", "--device", "cpu")
    assert json.loads(invoke("inspect-adapter", *model, "--json").stdout)["dtype"] == "bf16"
    command = ("generate", *model, "--max-tokens", 3, "-i", tmp_path / "rows.txt")
    assert "2 answered, 0 failed" in invoke(*command).stderr
    assert "already has all" in invoke(*command, "--dtype", "bf16").stderr
    assert refusal(*command, "--dtype", "fp32") == ("cannot_resume", "other_engine")
