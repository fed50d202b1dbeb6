"""Every family's CUDA path on fake tensors, which show mixed devices, wrong shapes and types, and reads of values."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.families import ON_CARDS
from support.tiny import make_adapter, make_base


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for CUDA's device guard is for Linux's torch")
def test_every_family_loads_and_steps_in_both_16_bit_types(family, seeing, tmp_path):
    models = [family(name) for name in ON_CARDS]
    vision_models = [seeing(name) for name in ("qwen2.5-vl", "qwen3-vl", "gemma4 large", "smolvlm")]
    models += vision_models
    for kind in ("llama", "mistral", "qwen2", "qwen3"):
        base = make_base(tmp_path / kind, kind, head_dim=16, tie_word_embeddings=kind == "qwen2")
        models.append((base, make_adapter(tmp_path / f"{kind}-lora", base, use_dora=kind == "qwen3")))
    command = [sys.executable, "-m", "support.fake_card", *(str(folder) for model in models for folder in model)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == 2 * len(models)
    for result in results:
        vocabulary = 267 if any(result["base"] == str(base) for base, _ in vision_models) else 259
        assert result["logits"] == [["cuda:0", rows, vocabulary] for rows in (3, 3, 2, 1, 2, 2)], result["logits"]
