"""Memory: the budget, running out, and a 3B model's tensors counted on torch's meta device, which holds no data."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from llmctl.bases.base import Base
from llmctl.core.precision import Precision
from llmctl.core.reporter import SILENT
from llmctl.files.tensors import Tensor
from llmctl.models.families import read_architecture
from llmctl.runners.base import Work
from llmctl.runners.budget import CardBudget, share_out
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast import checkpoint
from llmctl.runners.fast.gpu import operations, stacks, weights
from llmctl.runners.fast.gpu.graphs import Graphs
from llmctl.runners.fast.gpu.kv_cache import KvPool
from llmctl.runners.fast.gpu.model import GpuModel
from llmctl.runners.fast.gpu.states import StatePool
from llmctl.runners.fast.updates import LowRank, Updates, read_updates
from llmctl.runners.sampler import needed_rows
from support import kinds
from support.errors import raises_code
from support.folders import Listener
from support.gpu import QWEN_3B, gpu_config, open_runner, together
from support.hf import assert_close, greedy, plain_adapter, random_ids
from support.meta_device import MetaCard
from support.published import weights_of
from support.tiny import make_adapter, make_base, reference_logprobs, reference_model

GB = 10**9
SMALL = 0.73  # The gigabytes that the weights leave of a small card, beside what is spared for CUDA.
IDS = random_ids(12)


def config_3b(config=QWEN_3B, **settings):
    base, precision = Base(config=config), Precision(quant="nf4", dtype="bf16")
    return RunnerConfig(base=base, precision=precision, device="cuda:0", context=settings.get("max_seq"), **settings)


def budget(free, config=QWEN_3B, **settings):
    return share_out(config_3b(config, **settings), read_architecture(config), int(free * GB))


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_a_large_card_is_not_filled():
    assert budget(70, max_seq=4096) == CardBudget(context=4096, capacity=16384, max_batch=32, step_tokens=512)
    assert budget(70, QWEN_3B | {"max_position_embeddings": 131072}).capacity == 32768
    assert budget(70, max_seq=4096, max_batch=128).capacity == 65536


def test_a_small_card_gets_a_shorter_context_and_a_smaller_batch():
    small = budget(SMALL)
    assert 4096 < small.context == small.capacity < 16384
    assert small.max_batch == small.capacity // 512


def test_a_context_that_was_asked_for_is_refused_with_one_that_fits():
    with raises_code("out_of_memory", f"--max-seq {budget(SMALL).context}."):
        budget(SMALL, max_seq=32768)
    assert budget(SMALL, max_seq=budget(SMALL).context).context == budget(SMALL).context
    with raises_code("out_of_memory") as caught:
        budget(0.03)
    assert "--max-seq" not in str(caught.value)  # No context would fit.


def test_a_shortened_context_is_said(tiny_base, monkeypatch):
    monkeypatch.setattr("llmctl.core.limits.GPU_CONTEXT", 100)
    listener = Listener()
    assert open_runner(tiny_base, reporter=listener).context == 100
    assert "a context of 100 tokens, of the model's 512" in listener.said[0]


def test_a_prompt_that_runs_out_of_memory_ends_no_answer(tiny_base, device, monkeypatch):
    runner, expected = open_runner(tiny_base, device=device), reference_logprobs(reference_model(tiny_base), IDS)
    runner.step([Work(0, IDS[:5])])
    with monkeypatch.context() as patch:
        patch.setattr(operations.Prefill, "_attend", out_of_memory)
        failed, answered = runner.step([greedy(1, IDS), greedy(0, IDS[5:6])])
        (alone,) = runner.step([greedy(2, IDS)])
    assert failed.out_of_memory and alone.out_of_memory and not answered.out_of_memory
    assert len(runner.model.cache.free_slots) == runner.capacity - 6
    later = runner.step([greedy(0, IDS[6:7]), greedy(1, IDS)])
    assert_close([outcome.score.logprob for outcome in (answered, *later)], expected[[5, 6, -1]].max(-1))


def test_a_step_that_runs_out_of_memory_does_not_turn_graphs_off(tiny_base, monkeypatch):
    monkeypatch.setattr("llmctl.core.limits.GPU_PLAIN_STEPS", 4)
    runner = open_runner(tiny_base, reporter=Listener())
    with monkeypatch.context() as patch:
        patch.setattr(operations.Decode, "_attend", out_of_memory)
        assert all(outcome.out_of_memory for outcome in runner.step([greedy(0, [5]), greedy(1, [6])]))
    assert_close(together(runner, [(None, IDS)] * 2)[0], reference_logprobs(reference_model(tiny_base), IDS))
    assert len(runner.model.graphs) == 1


def test_no_memory_for_adding_or_removing_an_adapter_leaves_the_others(tiny_base, tiny_adapter, tmp_path, monkeypatch):
    second = make_adapter(tmp_path / "second", tiny_base, seed=2)
    runner = open_runner(tiny_base, tiny_adapter, second)
    monkeypatch.setattr(stacks, "_stacked", out_of_memory)
    with raises_code("out_of_memory", "second"):
        runner.add_adapter("third", plain_adapter(second))
    runner.remove_adapter("lora")
    for folder, actual in zip((second, None), together(runner, [("second", IDS), (None, IDS)]), strict=True):
        assert_close(actual, reference_logprobs(reference_model(tiny_base, folder), IDS))


def test_weights_that_do_not_fit(tiny_base, monkeypatch):
    monkeypatch.setattr(weights, "_fuse_parts", out_of_memory)
    with raises_code("out_of_memory", "cpu", "--quant nf4"):
        open_runner(tiny_base)


@pytest.fixture
def meta(monkeypatch):
    monkeypatch.setattr("bitsandbytes.functional.name2qmap", {})  # It keeps a table on the last device that it used.
    return MetaCard()


def on_meta(plan, capacity):
    architecture, meta = read_architecture(plan.base.config), torch.device("meta")
    loaded = weights.GpuWeights(replace(plan, device="meta"), architecture, SILENT)
    caches = KvPool(architecture, capacity, loaded.dtype, meta), StatePool(architecture, 0, meta)
    return GpuModel(loaded, *caches, Graphs(meta, None, SILENT))


def logits_of(run, works):
    return run(works)(needed_rows(works))


def test_no_operation_mixes_the_device_with_the_host(tmp_path, meta):
    base = make_base(
        tmp_path / "base", "qwen3", head_dim=16, attention_bias=True, use_sliding_window=True, max_window_layers=1
    )
    folders = [make_adapter(tmp_path / name, base, kinds.KINDS[name]()) for name in ("dora", "embedding", "head")]
    folders.append(kinds.make_resized(tmp_path / "resized", base, 300))
    with meta:
        model = on_meta(gpu_config(base, quant="nf4", dtype="bf16"), 64)
        for folder in folders:
            model.adapters.add(folder.name, read_updates(plain_adapter(folder), model.weights.architecture))
        for run, tokens in ((model.prefill, IDS[:4]), (model.decode, IDS[4:5])):
            logits = logits_of(run, [greedy(seq, tokens, key) for seq, key in enumerate(model.adapters.embeddings)])
            assert (logits.shape, logits.dtype, logits.is_meta) == ((5, 300), torch.bfloat16, True)


def test_a_3b_qlora_holds_under_3_3_gb_of_tensors(monkeypatch, meta):
    """That leaves room under 4 GB for what only a card shows: CUDA itself, and memory that torch keeps in reserve."""
    monkeypatch.setattr(checkpoint, "open_weights", lambda base: weights_of(base.config))

    def zeros(*shape):
        return Tensor(shape, np.float32, lambda: np.zeros(shape, np.float32))

    shapes = {
        name: (rows, p.columns) for p in read_architecture(QWEN_3B).projections for name, rows in p.modules.items()
    }
    lora = {name: LowRank(zeros(16, columns), zeros(rows, 16), 2) for name, (rows, columns) in shapes.items()}
    with meta:
        model = on_meta(config_3b(max_seq=4096), budget(6, max_seq=4096).capacity)
        model.adapters.add("lora", Updates(lora))
        model.cache.extend(0, 4095 - 512)
        logits_of(model.prefill, [greedy(0, [0] * 512, "lora")])
        for seq in range(1, 16):
            model.cache.extend(seq, 512)
        logits_of(model.decode, [greedy(seq, [0], "lora") for seq in range(16)])
    one_long, all_short = ([Work(seq, [0]) for seq in range(first, 16)] for first in (0, 1))
    assert [[len(batch) for batch in model.batches(works)] for works in (one_long, all_short)] == [[15, 1], [15]]
    assert 2.8 * GB < meta.peak < 3.3 * GB
