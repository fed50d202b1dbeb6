"""The fast runner on a GPU."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import torch

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.models.families import read_architecture
from llmctl.runners import memory
from llmctl.runners.base import Outcome, Runner, Work
from llmctl.runners.budget import STATES_IN_A_STEP, share_out
from llmctl.runners.config import RunnerConfig
from llmctl.runners.device import open_cards
from llmctl.runners.device_sampler import DeviceSampler
from llmctl.runners.fast.gpu.graphs import CudaRecorder, GraphLoss, GraphRecorder, Graphs
from llmctl.runners.fast.gpu.kv_cache import KvPool
from llmctl.runners.fast.gpu.model import GpuModel, Logits
from llmctl.runners.fast.gpu.states import StatePool
from llmctl.runners.fast.gpu.weights import GpuWeights
from llmctl.runners.fast.support import applying
from llmctl.runners.fast.updates import read_updates
from llmctl.runners.head import LinearHead

T = TypeVar("T")
_TRIAL_SEQ = -1  # The engine's sequences count from 0.
_TRIAL_TOKENS = [0, 1, 2]


class GpuRunner(Runner):
    """Runs the fast decoder in torch on one card. It sets the memory for its sequences aside when it loads."""

    def __init__(
        self,
        runner_config: RunnerConfig,
        reporter: Reporter = SILENT,
        recorder: Callable[[], GraphRecorder] | None = None,
    ) -> None:
        """`recorder` stands in for CUDA's graphs. Without one, a CPU runs the same padded steps directly."""
        self._config = runner_config
        self._heads: dict[str | None, LinearHead] = {}
        self._device = torch.device(runner_config.device)
        self._architecture = read_architecture(runner_config.base.config or {})
        self.parameters = self._architecture.parameters
        self.long_after = self._architecture.long_after
        self.splits_images = not self._architecture.images_see_ahead
        if runner_config.threads:
            torch.set_num_threads(runner_config.threads)
        if self._device.type == "cuda":
            open_cards([self._device.index])
            recorder = recorder or CudaRecorder
        graphs = Graphs(self._device, recorder if runner_config.graphs else None, reporter)
        model = self._if_it_fits(lambda: self._load(graphs, reporter))
        if model is None:
            message = f"The model does not fit in the memory of {runner_config.device}."
            can_quantise = runner_config.precision.quant == "none"
            fix = "Free some of it, or pass --quant nf4." if can_quantise else "Free some of it."
            raise LlmctlError(message, fix, code="out_of_memory")
        self.model = model

    def _load(self, graphs: Graphs, reporter: Reporter) -> GpuModel:
        weights = GpuWeights(self._config, self._architecture, reporter)
        memory.give_back()
        budget = share_out(self._config, self._architecture, memory.usable_bytes(self._device))
        self.context = budget.context
        self.capacity = budget.capacity
        self.max_batch = budget.max_batch
        self.step_tokens = budget.step_tokens
        self.needs_snapshots = budget.states > 0
        self.can_undo = not self.needs_snapshots
        longest = self._config.context or self._architecture.context
        if self.context < longest:
            reporter.note(
                f"Memory is set aside for a context of {self.context:,} tokens, of the model's {longest:,}. "
                "--max-seq asks for more."
            )
        cache = KvPool(self._architecture, self.capacity, weights.dtype, self._device)
        model = GpuModel(weights, cache, StatePool(self._architecture, budget.states, self._device), graphs)
        if self.capacity >= len(_TRIAL_TOKENS):  # A first graph is recorded and checked, so that a fault is known now.
            model.prefill([Work(_TRIAL_SEQ, _TRIAL_TOKENS[:-1])])
            model.decode([Work(_TRIAL_SEQ, _TRIAL_TOKENS[-1:])])
            model.free(_TRIAL_SEQ)
        return model

    @property
    def graph_loss(self) -> GraphLoss | None:
        """Why steps last had to run without CUDA graphs, or None if they never had to."""
        return self.model.graphs.loss

    def step(self, works: Sequence[Work]) -> list[Outcome]:
        """Runs answers in progress apart from prompts, so that a prompt that runs out of memory holds up no answer."""
        sampler = DeviceSampler(self._heads)
        answers = [work for work in works if _fits_a_graph(work)]
        prompts = [work for work in works if not _fits_a_graph(work)]
        for batch in self.model.batches(answers):
            self._run_pass(sampler, partial(self.model.decode, whole_step=works), batch)
        if prompts:
            self._run_pass(sampler, self.model.prefill, prompts)
        outcomes = self._if_it_fits(sampler.outcomes) or {}
        if unrun := [work.seq for work in works if work.seq not in outcomes]:
            for seq in unrun:
                self.free(seq)
            self.model.graphs.clear()  # Their pool only ever grows.
            memory.give_back()
        return [outcomes.get(work.seq) or Outcome(out_of_memory=True) for work in works]

    def _run_pass(self, sampler: DeviceSampler, run: Callable[[Sequence[Work]], Logits], works: list[Work]) -> None:
        """Runs a pass and gives the sampler its logits. If memory runs out, the works get no outcome."""
        self._if_it_fits(lambda: sampler.add(works, run(works)))

    def vocab_size(self, adapter: str | None) -> int:
        return len(self.model.adapters.embeddings[adapter].embedding)

    def add_adapter(self, key: str, adapter: Adapter) -> None:
        with applying(adapter):
            updates = read_updates(adapter, self._architecture)
            self.model.graphs.clear()
            added = self._if_it_fits(lambda: self.model.adapters.add(key, updates))
        if added is None:
            message = f"There is not enough memory left for the adapter {adapter.name}."
            raise LlmctlError(message, "Load fewer adapters, or start with a lower --max-seq.", code="out_of_memory")
        if adapter.head:
            self._heads[key] = LinearHead(adapter)

    def remove_adapter(self, key: str) -> None:
        self._heads.pop(key, None)
        self.model.graphs.clear()
        self._if_it_fits(lambda: self.model.adapters.remove(key))
        memory.give_back()

    def footprint(self, length: int, snapshots: int = 0) -> int:
        """Returns the larger of a sequence's shares of the KV cache and of the recurrent states, in tokens."""
        slots = self.model.states.count
        if not slots:
            return length
        return max(length, math.ceil((STATES_IN_A_STEP + snapshots) * self.capacity / slots))

    def reusable(self, seq: int, length: int) -> int:
        return self.model.states.reusable(seq, length)

    def fork(self, source: int, seq: int, length: int) -> None:
        self.model.fork(source, seq, length)

    def truncate(self, seq: int, length: int) -> None:
        self.model.fork(seq, seq, length)

    def free(self, seq: int) -> None:
        self.model.free(seq)

    def close(self) -> None:
        if model := vars(self).pop("model", None):
            model.graphs.clear()
        del model
        memory.give_back()

    def _if_it_fits(self, work: Callable[[], T]) -> T | None:
        """Returns `work()`, run on this card in inference mode, or None if memory runs out.

        Both settings belong to a thread, and the engine's thread is not the one that loaded the model.
        """
        card = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with card, torch.inference_mode():
            return memory.if_it_fits(work)


def _fits_a_graph(work: Work) -> bool:
    """Returns whether a decode pass can run a work. That takes one token of each sequence, and no image's features."""
    return len(work.tokens) <= 1 and not work.image_runs
