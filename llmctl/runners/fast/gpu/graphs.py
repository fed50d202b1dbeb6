"""CUDA graphs: a step's thousand kernel launches, recorded once for each shape and then replayed as one."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import torch

from llmctl.core import limits
from llmctl.core.errors import summary
from llmctl.core.reporter import Reporter, throttled
from llmctl.runners import memory
from llmctl.runners.device import send

Agree = Callable[[torch.Tensor, torch.Tensor], bool | None]  # Of a replayed output and a plain one. None is no verdict.

_ONE_CAPTURE = threading.Lock()  # torch allows one at a time in a process.


class Recorder(Protocol):
    """Records graphs that live and die together."""

    def __call__(self, run: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """A function that repeats `run`'s work on the same memory, and the tensor that it fills."""


class CudaRecorder:
    """Its graphs share their working memory, so each one's output must be read before another is replayed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        # Not `torch.cuda.graph`, which leaves the thread on its side stream if the capture fails.
        graph = torch.cuda.CUDAGraph()
        with _ONE_CAPTURE:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                try:
                    run()  # Kernels load, and cuBLAS sets up this thread and stream, on first use.
                finally:
                    self._stream.synchronize()
                torch.cuda.empty_cache()  # A capture cannot free cached blocks to make room.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = run()
                finally:
                    self._end(graph)
            torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay, output

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # The allocator may still think that a capture is under way.
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
            raise


@dataclass(frozen=True)
class _Graph:
    inputs: list[torch.Tensor]
    replay: Callable[[], None]
    output: torch.Tensor

    def __call__(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        for static, given in zip(self.inputs, inputs, strict=True):
            send(given, static)
        self.replay()
        return self.output


class Graphs:
    def __init__(self, device: torch.device, make_recorder: Callable[[], Recorder] | None, reporter: Reporter) -> None:
        self._device = device
        self._make_recorder = make_recorder
        self._warn, self._warn_seldom = reporter.warn, throttled(reporter.warn, 600)
        self._recorder: Recorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._pause = 0  # Steps that must run without a graph before another is recorded.

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self, key: Hashable, forward: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], agree: Agree
    ) -> torch.Tensor:
        """`forward(*inputs)`, good until the next call. It must be safe to repeat, and to run on zeros.

        A new graph is recorded on zeros and then checked on the real inputs, which shows any value that was baked in.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        if key in self._graphs:
            return self._graphs[key](inputs)
        inputs = [send(tensor, self._device) for tensor in inputs]
        graph = self._try_recording(forward, inputs) if self._may_record() else None
        if graph is None:
            return forward(*inputs)
        is_right = None
        try:
            expected = forward(*inputs)  # Second, so that a replay cannot pass on what this wrote to the KV cache.
            is_right = agree(graph.output, expected)
        finally:
            self._settle(key, graph, is_right)
        return expected

    def clear(self) -> None:
        """Call before freeing anything that a graph reads. All go at once: they share a pool and cuBLAS's workspace."""
        self._graphs, self._recorder = {}, None

    def _may_record(self) -> bool:
        """With no room for another, those that there are stay until many steps have needed others."""
        if self._pause:
            self._pause -= 1
            if not self._pause and len(self._graphs) >= limits.GPU_GRAPHS:
                self.clear()
            return False
        return self._make_recorder is not None

    def _try_recording(self, forward: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> _Graph | None:
        """A graph that has been replayed once."""
        assert self._make_recorder
        try:
            self._recorder = self._recorder or self._make_recorder()
            (graph := _record(self._recorder, forward, inputs))(inputs)
            return graph
        except Exception as error:  # Whatever the cause, the plain step may still work.
            if memory.is_out_of_memory(error):
                self._pause = limits.GPU_PLAIN_STEPS
                self._warn_seldom("Running without CUDA graphs for a while, which is slower: the card is full.")
            else:
                self._give_up(f"one could not be recorded ({summary(error)})")
        self.clear()
        return None

    def _settle(self, key: Hashable, graph: _Graph, is_right: bool | None) -> None:
        if is_right:
            self._graphs[key] = graph
            self._pause = limits.GPU_PLAIN_STEPS if len(self._graphs) >= limits.GPU_GRAPHS else 0
            return
        self.clear()  # Dropping even an unchecked graph spoils the others.
        if is_right is not None:
            self._give_up("a replayed step did not give the same logits as a plain one")

    def _give_up(self, fault: str) -> None:
        self._make_recorder = None
        self._warn(f"Running without CUDA graphs, which is slower: {fault}.")


def _record(recorder: Recorder, forward: Callable[..., torch.Tensor], like: Sequence[torch.Tensor]) -> _Graph:
    static = [torch.zeros_like(tensor) for tensor in like]
    return _Graph(static, *recorder(lambda: forward(*static)))
