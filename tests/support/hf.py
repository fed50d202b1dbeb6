"""Drives the transformers runner directly, with plans made from folders as they are."""

import json

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.bases.base import Base
from llmctl.core.precision import Precision
from llmctl.core.request import Sampling
from llmctl.files.tensors import Tensor, open_tensors
from llmctl.plan import Plan
from llmctl.runners.base import Draw, Work
from llmctl.runners.hf.runner import TransformersRunner
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent


def plain_config(base, settings=None, config=None, **precision):
    config = json.loads((base / "config.json").read_text(encoding="utf-8")) | (config or {})
    return Plan(
        settings=with_intent(settings or Settings()),
        base=Base(resolved=str(base), folder=base, config=config),
        precision=Precision(**{"dtype": "fp32"} | precision),
        context=512,
    ).runner_config()


def plain_adapter(folder, change=None, **fields):
    """`change` takes the tensors, as a dict of arrays, and gives those to use."""
    arrays = {key: tensor.read() for key, tensor in open_tensors(folder / "adapter_model.safetensors").items()}
    arrays = change(arrays) if change else arrays
    tensors = {key: Tensor(array.shape, array.dtype, array.copy) for key, array in arrays.items()}
    config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    return Adapter(name=folder.name, path=folder, format="peft", config=config, tensors=tensors, digest="", **fields)


def open_runner(base, *adapters, **precision):
    """Each adapter's key is its folder's name."""
    runner = TransformersRunner(plain_config(base, **precision))
    for folder in adapters:
        runner.add_adapter(folder.name, plain_adapter(folder))
    return runner


def random_ids(length, seed=0, below=259):
    return np.random.default_rng(seed).integers(3, below, length).tolist()


def greedy(seq, tokens, adapter=None):
    return Work(seq, tokens, adapter, Draw(Sampling(temperature=0), np.random.default_rng(0), (), 0), top=0)


def scoring(runner, seq, tokens, adapter=None):
    """A work that asks for the whole distribution after each of its tokens."""
    return Work(seq, tokens, adapter, targets=[0] * len(tokens), top=runner.vocab_size(adapter))


def distributions(outcome):
    return np.array([[logprob for _, logprob in sorted(score.top)] for score in outcome.target_scores])


def logprobs(runner, ids, adapter=None, chunks=(7, 5, 1, 1)):
    """As reference_logprobs, but fed in chunks and then the rest."""
    parts = [part.tolist() for part in np.split(np.array(ids), np.cumsum(chunks)) if len(part)]
    rows = [distributions(runner.step([scoring(runner, 999, part, adapter)])[0]) for part in parts]
    runner.free(999)
    return np.concatenate(rows)


def assert_close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
