"""The graph layer: what is replayed, what is checked, and what happens when a graph is wrong."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from llmctl.core import limits
from llmctl.runners.base import Work
from llmctl.runners.fast.gpu import operations
from llmctl.runners.fast.gpu.graphs import CudaRecorder
from llmctl.runners.fast.gpu.model import padded_rows
from support.folders import Listener
from support.gpu import Tape, TapeRecorder, open_runner, together
from support.hf import assert_close, greedy, logprobs, random_ids
from support.tiny import reference_logprobs, reference_model

IDS = random_ids(12)


def assert_right_without_graphs(runner, base):
    assert_close(logprobs(runner, IDS, chunks=(4, 1, 1, 1)), reference_logprobs(reference_model(base), IDS))
    assert not len(runner.model.graphs)


def test_batches_are_padded_to_few_sizes():
    assert [padded_rows(count) for count in (1, 2, 3, 4, 5, 8, 9, 16, 17, 32)] == [1, 2, 4, 4, 8, 8, 16, 16, 24, 32]


def test_a_replayed_step_runs_none_of_the_decoders_python(tiny_base, tiny_adapter, device, monkeypatch):
    runner, model = open_runner(tiny_base, tiny_adapter, device=device), reference_model(tiny_base, tiny_adapter)
    together(runner, [("lora", IDS[:4])] * 4)
    monkeypatch.delattr(operations.Decode, "__init__")
    sequences = [("lora", random_ids(8, seed)) for seed in range(3)]  # One row is padding, and held a sequence before.
    for (_, ids), actual in zip(sequences, together(runner, sequences), strict=True):
        assert_close(actual, reference_logprobs(model, ids))
    assert len(runner.model.graphs) == 1


def test_a_host_sync_is_said_at_load_and_the_model_runs_on(tiny_base, device, monkeypatch):
    attend, listener = operations.Decode._attend, Listener()

    def with_a_sync(self, block, queries, *others):
        queries.sum().item()
        return attend(self, block, queries, *others)

    monkeypatch.setattr(operations.Decode, "_attend", with_a_sync)
    runner = open_runner(tiny_base, device=device, reporter=listener)
    (said,) = listener.said
    assert runner.graph_loss.code == "not_recorded" and runner.graph_loss.reason in said
    assert_right_without_graphs(runner, tiny_base)
    assert listener.said == [said]


def test_a_value_baked_into_a_graph_is_caught_at_load(tiny_base, monkeypatch):
    attend, listener = operations.Decode._attend, Listener()

    def with_the_length_read_on_the_host(self, block, queries, held):
        return attend(self, replace(block, window=max(self._positions.tolist()) + 1), queries, held)

    monkeypatch.setattr(operations.Decode, "_attend", with_the_length_read_on_the_host)
    runner = open_runner(tiny_base, reporter=listener)
    (said,) = listener.said
    assert runner.graph_loss.code == "wrong_logits" and runner.graph_loss.reason in said
    assert_right_without_graphs(runner, tiny_base)


def test_a_graph_that_misses_the_cache_write_is_caught(tiny_base, monkeypatch):
    """As when a kernel is launched on a stream that is not being captured."""
    listener, replay = Listener(), Tape.replay

    def without_writes(tape, output):
        tape.calls = [call for call in tape.calls if call[0].overloadpacket is not torch.ops.aten.index_copy_]
        replay(tape, output)

    monkeypatch.setattr(Tape, "replay", without_writes)
    runner = open_runner(tiny_base, reporter=listener)
    assert_right_without_graphs(runner, tiny_base)
    assert runner.graph_loss.code == "wrong_logits"


def test_no_memory_for_a_graph_costs_no_request_is_said_and_passes(tiny_base, monkeypatch):
    class Full(TapeRecorder):
        def __call__(self, run):
            if is_full:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().__call__(run)

    monkeypatch.setattr(limits, "GPU_PLAIN_STEPS", 3)
    listener, is_full, counts = Listener(), False, []
    runner = open_runner(tiny_base, reporter=listener, recorder=Full)
    assert not listener.said and runner.graph_loss is None
    for is_full in (True, False):  # noqa: B007
        for actual in together(runner, [(None, IDS)] * 2):
            assert_close(actual, reference_logprobs(reference_model(tiny_base), IDS))
        counts.append(len(runner.model.graphs))
    assert counts == [0, 1] and len(listener.said) == 1 and runner.graph_loss.code == "card_full"


def test_a_graph_is_not_kept_on_the_word_of_a_step_that_overflows(tiny_base, device):
    runner = open_runner(tiny_base, device=device)
    with torch.inference_mode():
        runner.model.weights.embedding[5] = torch.nan
    assert runner.step([greedy(0, [5]), greedy(1, [6])])[0].error
    assert not len(runner.model.graphs)
    runner.step([greedy(2, [7]), greedy(1, [6])])
    assert len(runner.model.graphs) == 1


def test_graphs_are_bounded_and_make_way_only_for_shapes_that_last(tiny_base, device, monkeypatch):
    monkeypatch.setattr(limits, "GPU_GRAPHS", 2)
    monkeypatch.setattr(limits, "GPU_PLAIN_STEPS", 6)
    runner, expected = open_runner(tiny_base, device=device), reference_logprobs(reference_model(tiny_base), IDS)
    together(runner, [(None, IDS[:4])] * 2)
    kept = dict(runner.model.graphs._graphs)
    assert_close(together(runner, [(None, IDS[:7])] * 4)[0], expected[:7])
    assert runner.model.graphs._graphs.keys() == kept.keys() and len(kept) == 2
    assert_close(together(runner, [(None, IDS)] * 4)[0], expected)
    assert len(runner.model.graphs) == 1 and runner.model.graphs._graphs.keys().isdisjoint(kept)


@pytest.mark.parametrize("poisoned", ["a finished sequence", "a neighbour", "the padding"])
def test_a_nan_in_the_cache_stays_with_its_owner(tiny_base, device, poisoned):
    runner = open_runner(tiny_base, device=device)
    runner.step([Work(0, IDS), Work(1, IDS[:4]), Work(2, IDS[:6])])
    cache = runner.model.cache
    slots = [0] if poisoned == "the padding" else cache.extend(0, 0).tolist()
    with torch.inference_mode():
        cache.layers[0][:, slots] = torch.nan
    if poisoned == "a finished sequence":
        runner.free(0)
    first, *others = runner.step([greedy(0, [5]), greedy(1, IDS[4:5]), greedy(2, IDS[6:7])])
    assert bool(first.error) == (poisoned == "a neighbour")
    expected = reference_logprobs(reference_model(tiny_base), IDS)[[4, 6]]
    assert_close([outcome.score.logprob for outcome in others], expected.max(-1))


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_is_warmed_up_on_its_own_stream_and_always_leaves_it(monkeypatch, fails):
    """The order of the calls to CUDA, which are faked here."""
    calls = []

    def logged(name):
        return lambda *args, **options: calls.append(name)

    def end():
        calls.append("end")
        if fails:
            raise RuntimeError("operation failed due to a previous error during capture")

    @contextmanager
    def on_stream(stream):
        calls.append("enter")
        try:
            yield
        finally:
            calls.append("leave")

    stream = SimpleNamespace(wait_stream=logged("wait"), synchronize=logged("sync"), device=torch.device("cuda:0"))
    graph = SimpleNamespace(capture_begin=logged("begin"), capture_end=end, replay=None)
    fakes = {"Stream": lambda: stream, "current_stream": lambda: stream, "CUDAGraph": lambda: graph}
    fakes |= {"stream": on_stream, "graph_pool_handle": lambda: (0, 1), "empty_cache": logged("empty")}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", logged("release"))
    with pytest.raises(RuntimeError) if fails else nullcontext():
        CudaRecorder()(logged("run"))
    assert " ".join(calls) == "wait enter run sync empty begin run end " + ("release leave" if fails else "leave wait")
