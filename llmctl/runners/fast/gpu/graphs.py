"""CUDA graphs: a step's thousand kernel launches, recorded once for each shape and then replayed as one."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from llmctl.core import limits
from llmctl.core.errors import summary
from llmctl.core.reporter import Reporter, throttled
from llmctl.runners import memory
from llmctl.runners.device import send

# Says whether a replayed output matches a plain one, or returns None if it cannot tell.
Agree = Callable[[torch.Tensor, torch.Tensor], bool | None]

_ONE_CAPTURE = threading.Lock()  # torch allows one at a time in a process.
_SECONDS_BETWEEN_WARNINGS = 600


@dataclass(frozen=True)
class GraphLoss:
    """Why steps had to run without graphs. Only after "card_full" are graphs tried again."""

    code: Literal["card_full", "not_recorded", "wrong_logits"]
    reason: str  # In words, for the user.


class GraphRecorder(Protocol):
    """Records graphs that live and die together."""

    def __call__(self, run: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """Returns a function that repeats `run`'s work on the same memory, and the tensor that it fills."""


class CudaRecorder:
    """Records CUDA graphs that share their working memory. Read one graph's output before replaying another."""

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
                    self._end_capture(graph)
            torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay, output

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # The allocator may still think that a capture is under way.
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
            raise


@dataclass(frozen=True)
class _Graph:
    """A recorded step, with the tensors that it always reads and the tensor that it always fills."""

    inputs: list[torch.Tensor]
    replay: Callable[[], None]
    output: torch.Tensor

    def __call__(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        for static, given in zip(self.inputs, inputs, strict=True):
            send(given, static)
        self.replay()
        return self.output


class Graphs:
    """Runs steps through graphs, recording and checking one for each new shape. Falls back to plain steps."""

    def __init__(
        self, device: torch.device, make_recorder: Callable[[], GraphRecorder] | None, reporter: Reporter
    ) -> None:
        self._device = device
        self._make_recorder = make_recorder
        self._warn = reporter.warn
        self._warn_seldom = throttled(reporter.warn, _SECONDS_BETWEEN_WARNINGS)
        self._recorder: GraphRecorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._pause = 0  # Steps that must run without a graph before another is recorded.
        self.loss: GraphLoss | None = None  # The latest, if graphs were ever lost.

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self,
        key: Hashable,
        forward: Callable[..., torch.Tensor],
        *,
        inputs: Sequence[torch.Tensor],
        trial_inputs: Sequence[torch.Tensor],
        agree: Agree,
    ) -> torch.Tensor:
        """Returns `forward(*inputs)`, which is valid until the next call.

        A new graph is recorded on zeros and then checked on `trial_inputs`, which shows any value that was baked in.
        Those must give the same output as `inputs`. Neither they nor zeros may change what `forward` gives later.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        if key in self._graphs:
            return self._graphs[key](inputs)
        inputs = [send(tensor, self._device) for tensor in inputs]
        graph = self._try_recording(forward, trial_inputs) if self._may_record() else None
        if graph is None:
            return forward(*inputs)
        is_right = None
        try:
            expected = forward(*inputs)  # Second, so that a replay cannot pass on what this wrote to the KV cache.
            is_right = agree(graph.output, expected)
        finally:
            self._keep_if_right(key, graph, is_right)
        return expected

    def clear(self) -> None:
        """Drops every graph. Call it before freeing anything that a graph reads.

        No graph can be dropped alone, since they share a memory pool and cuBLAS's workspace.
        """
        self._graphs = {}
        self._recorder = None

    def _may_record(self) -> bool:
        """Returns whether this step may record a graph, and counts down any pause.

        At the limit on graphs, the present ones stay until many steps have needed others, and are then all dropped.
        """
        if self._pause:
            self._pause -= 1
            if not self._pause and len(self._graphs) >= limits.GPU_GRAPHS:
                self.clear()
            return False
        return self._make_recorder is not None

    def _try_recording(self, forward: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor]) -> _Graph | None:
        """Returns a new graph that has been replayed once on `inputs`, or None if recording failed."""
        assert self._make_recorder
        try:
            self._recorder = self._recorder or self._make_recorder()
            graph = _record(self._recorder, forward, inputs, self._device)
            graph(inputs)
            return graph
        except Exception as error:  # Whatever the cause, the plain step may still work.
            if memory.is_out_of_memory(error):
                self._pause = limits.GPU_PLAIN_STEPS
                self.loss = GraphLoss("card_full", "the card is full")
                self._warn_seldom(f"Running without CUDA graphs for a while, which is slower: {self.loss.reason}.")
            else:
                self._give_up(GraphLoss("not_recorded", f"one could not be recorded ({summary(error)})"))
        self.clear()
        return None

    def _keep_if_right(self, key: Hashable, graph: _Graph, is_right: bool | None) -> None:
        if is_right:
            self._graphs[key] = graph
            self._pause = limits.GPU_PLAIN_STEPS if len(self._graphs) >= limits.GPU_GRAPHS else 0
            return
        self.clear()  # Dropping even an unchecked graph spoils the others.
        if is_right is not None:
            self._give_up(GraphLoss("wrong_logits", "a replayed step did not give the same logits as a plain one"))

    def _give_up(self, loss: GraphLoss) -> None:
        self.loss = loss
        self._make_recorder = None
        self._warn(f"Running without CUDA graphs, which is slower: {loss.reason}.")


def _record(
    recorder: GraphRecorder, forward: Callable[..., torch.Tensor], like: Sequence[torch.Tensor], device: torch.device
) -> _Graph:
    """Records `forward` on zeros that have the shapes and types of `like`."""
    static = [torch.zeros_like(tensor, device=device) for tensor in like]
    return _Graph(static, *recorder(lambda: forward(*static)))
