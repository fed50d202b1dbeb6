"""The fast CPU runner, driven without an engine."""

import numpy as np
import pytest
import torch

from llmctl import loader
from llmctl.core.reporter import SILENT
from llmctl.planning.planner import make_plan
from llmctl.runners import sampler
from llmctl.runners.base import Work
from llmctl.runners.fast.cpu import runner as cpu_runner
from llmctl.settings import Settings


def open_runner(**settings):
    """The runner that the settings plan, and the key of its adapter."""
    plan = loader.prepare(make_plan(Settings(runner="fast", **settings)))
    runner = cpu_runner.CpuRunner(plan.runner_config(), SILENT)
    for adapter in plan.adapters:
        runner.add_adapter("adapter", adapter)
    return runner, "adapter" if plan.adapters else None


def step_logits(runner, *works):
    """The logits of every token that the works score."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_runner, "conclude", lambda works, logits, masses: logits(sampler.needed_rows(works)))
        return runner.step(works)


def scored(seq, tokens, adapter=None, **more):
    return Work(seq, tokens, adapter, targets=tokens, **more)


def logprobs(ids, chunk=128, is_long=False, **settings):
    """The whole distribution after each token."""
    runner, key = open_runner(**settings)
    chunks = [ids[start : start + chunk] for start in range(0, len(ids), chunk)]
    rows = [step_logits(runner, scored(0, tokens, key, is_long=is_long)) for tokens in chunks]
    return torch.from_numpy(np.concatenate(rows)).log_softmax(-1).numpy()


def mean_kl(reference, ours):
    return float((np.exp(reference) * (reference - ours)).sum(-1).mean())
