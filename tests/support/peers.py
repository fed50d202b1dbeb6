"""The real llama.cpp, Ollama and transformers 4, from the folder that LLMCTL_TEST_PEERS names. `.ci/run` fills it."""

import os
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(os.environ.get("LLMCTL_TEST_PEERS", "absent")).absolute()
EXACTLY = ["-c", "256", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"]


def peer(name):
    folder = FOLDER / name
    if not folder.is_dir():
        pytest.skip(f"LLMCTL_TEST_PEERS has no {name}")
    return folder


def put_on_path(monkeypatch, name):
    monkeypatch.setenv("PATH", f"{peer(name) / 'bin'}{os.pathsep}{os.environ['PATH']}")


def next_logprobs(server, ids, size):
    """llama-server's whole distribution after these tokens."""
    options = {"n_predict": 1, "n_probs": size, "cache_prompt": False, "logit_bias": [[40, 100]], "temperature": 0}
    top = server.post("/completion", prompt=ids, **options)["completion_probabilities"][0]["top_logprobs"]
    row = np.full(size, np.nan)
    row[[each["id"] for each in top]] = [each["logprob"] for each in top]
    return row
