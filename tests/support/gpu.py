"""Drives the GPU runner, on a card or on the CPU with a stand-in for CUDA's graphs."""

from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from llmctl.runners.fast.gpu.runner import GpuRunner
from llmctl.settings import Settings
from support.folders import Listener
from support.hf import distributions, plain_adapter, plain_config, scoring

QWEN_3B = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
aten = torch.ops.aten
# These wait for the device, or bring in values from the host. CUDA refuses both while it captures.
UNCAPTURABLE = {aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.lift_fresh, aten.lift_fresh_copy}


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the tensors and numbers that they had, with no Python between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in UNCAPTURABLE or torch.Tag.dynamic_output_shape in func.tags:
            raise RuntimeError(f"{func} is not permitted when a stream is capturing")
        result = func(*args, **kwargs or {})
        self.calls.append((func, (args, kwargs or {}), result))
        return result

    def replay(self, output):
        fresh = {}
        for func, given, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), given)
            fresh.update(zip(map(id, tree_leaves(recorded)), tree_leaves(func(*args, **kwargs)), strict=True))
        output.copy_(fresh[id(output)])


class TapeRecorder:
    """As in a shared pool, replaying one graph spoils the others' outputs."""

    def __init__(self):
        self.outputs = []

    def __call__(self, run):
        with Tape() as tape:
            output = run()
        self.outputs.append(output.fill_(torch.nan))  # A capture computes nothing.

        def replay():
            for other in self.outputs:
                other.fill_(torch.nan)
            tape.replay(output)

        return replay, output


class NoWarnings(Listener):
    def warn(self, text):
        raise AssertionError(text)


def gpu_config(base, device="cpu", context=512, settings=None, graphs=True, **precision):
    return replace(
        plain_config(base, settings or Settings(), **precision),
        device=device,
        context=context,
        graphs=graphs,
    )


def open_runner(base, *adapters, device="cpu", reporter=None, recorder=None, **options):
    """Each adapter's key is its folder's name. Unless given a reporter, it fails rather than go without graphs."""
    recorder = recorder or (TapeRecorder if device == "cpu" else None)
    runner = GpuRunner(gpu_config(base, device, **options), reporter or NoWarnings(), recorder)
    for folder in adapters:
        runner.add_adapter(folder.name, plain_adapter(folder))
    return runner


def together(runner, sequences, prompt=3):
    """Runs (adapter, ids) pairs in shared steps: a prompt, then a token at a time. Gives each one's distributions."""
    rows = [[] for _ in sequences]
    for begin in [0, *range(prompt, max(len(ids) for _, ids in sequences))]:
        works = [
            scoring(runner, seq, ids[begin : begin + 1 if begin else prompt], adapter)
            for seq, (adapter, ids) in enumerate(sequences)
            if begin < len(ids)
        ]
        for work, outcome in zip(works, runner.step(works), strict=True):
            # Beside a larger vocabulary, a row has room for that one's tokens too.
            rows[work.seq].append(distributions(outcome)[:, : runner.vocab_size(work.adapter)])
    for seq in range(len(sequences)):
        runner.free(seq)
    return [np.concatenate(own) for own in rows]


def mean_kl(expected, actual):
    return float((np.exp(expected) * (expected - actual)).sum(-1).mean())
