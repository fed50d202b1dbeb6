"""The fast runner on a CPU."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.core import limits
from llmctl.core.errors import UsageError
from llmctl.core.reporter import Reporter
from llmctl.models.blocks import Recurrent
from llmctl.models.families import read_architecture
from llmctl.runners.base import Outcome, Runner, StepFunction, Work
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast import _kernels, decoder, images
from llmctl.runners.fast.checkpoint import Checkpoint
from llmctl.runners.fast.cpu import draft_model
from llmctl.runners.fast.cpu.batch import StepLayout
from llmctl.runners.fast.cpu.draft_model import DraftModel
from llmctl.runners.fast.cpu.kv_cache import Pages
from llmctl.runners.fast.cpu.operations import Buffer, CpuOperations
from llmctl.runners.fast.cpu.states import CpuStates
from llmctl.runners.fast.cpu.tiles import F16, F32
from llmctl.runners.fast.cpu.weight_cache import open_packed
from llmctl.runners.fast.cpu.weights import Variant, Weights
from llmctl.runners.fast.support import applying
from llmctl.runners.fast.updates import read_updates
from llmctl.runners.logit_row import BLOCK
from llmctl.runners.sampler import Row, conclude, pooled_rows
from llmctl.system import hardware

if TYPE_CHECKING:
    from llmctl.runners.head import LinearHead

STEP_TOKENS = 128  # One pass of the kernels. More would be no quicker, and would hold up other answers.
_RECORDED_TOKENS = 16  # In a longer step, the time that Python takes to queue the calls hardly counts.
_RECORDINGS = 24

_NewOperations = Callable[[list[Variant]], CpuOperations]


class CpuRunner(Runner):
    """The Runner that computes with the C kernels, on weights that are mapped from the weight cache."""

    can_undo = True
    is_repeatable = True

    def __init__(self, runner_config: RunnerConfig, reporter: Reporter) -> None:
        precision = runner_config.precision
        is_fp32 = precision.dtype == "fp32"
        self.processor = _kernels.processor(instruction_set(exact=is_fp32), runner_config.cpu_threads)
        self.architecture = architecture = read_architecture(runner_config.base.config or {})
        free_memory = hardware.available_memory()  # Systems differ on whether mapped weights count as free.
        self.weights = Weights(architecture, open_packed(runner_config, architecture, reporter), precision)
        # The per-layer embeddings are half of such a model, so they are not copied into the weight cache.
        if block := architecture.layer_embedding:
            checkpoint = Checkpoint(runner_config.base, architecture, precision)
            self.weights.tables[block.table.name] = checkpoint.rows(block.table)
        self.pages = Pages(architecture, F32 if is_fp32 else F16)
        is_recurrent = bool(architecture.find(Recurrent))
        self.states = CpuStates(architecture, self.weights.parameters, self.processor) if is_recurrent else None
        self._variants: dict[str | None, Variant] = {None: self.weights.base}
        self._heads: dict[str | None, LinearHead] = {}
        self._recordings: dict[Hashable, tuple[CpuOperations, Buffer]] = {}  # Each with its result. Oldest first.
        self.is_unquantised = precision.quant == precision.expert_quant == "none"
        self.has_draft_model = self.is_unquantised and draft_model.fits(self.weights, free_memory)
        self._draft_model = DraftModel(self.weights, self.processor)
        self.parameters = architecture.parameters
        self.context = runner_config.context or architecture.context
        self.long_after = architecture.long_after
        self.splits_images = not architecture.images_see_ahead
        self.needs_snapshots = is_recurrent or any(0 < window < self.context for window in self.pages.page_bytes)
        self.max_batch = runner_config.max_batch or limits.CPU_BATCH
        self.step_tokens = max(STEP_TOKENS, self.max_batch)
        self._token_bytes = self.pages.token_bytes or 1
        budget = min(limits.CPU_KV_BYTES, hardware.available_memory() // 2)
        self.capacity = max(self.footprint(self.context, limits.SNAPSHOTS), budget // self._token_bytes)

    def step(self, works: Sequence[Work]) -> list[Outcome]:
        return self._step(works, self.weights, [self._variants[work.adapter] for work in works])

    def build_draft_model(self) -> bool:
        return self._draft_model.build_slice()

    @contextmanager
    def drafting(self, seqs: Iterable[int]) -> Iterator[StepFunction]:
        def draft_step(works: Sequence[Work]) -> list[Outcome]:
            variants = [self._draft_model.variant(self._variants[work.adapter]) for work in works]
            return self._step(works, self._draft_model.weights, variants)

        with ExitStack() as stack:
            for seq in seqs:
                for cache in self._caches:
                    stack.enter_context(cache.restoring(seq))
            yield draft_step

    def _step(self, works: Sequence[Work], weights: Weights, variants: list[Variant]) -> list[Outcome]:
        layout = StepLayout(self.architecture, works, self.pages, self.states)
        new_operations = partial(CpuOperations, weights, self.processor, self.states, layout)
        hidden = self._forward(works, layout, [variants[i] for i, _ in layout.rows], new_operations)
        places = {row: place for place, row in enumerate(layout.wanted)}

        def logits(rows: list[Row]) -> Iterable[np.ndarray]:
            return self._logits(hidden[[places[row] for row in rows]], [variants[i] for i, _ in rows], new_operations)

        outcomes = conclude(works, logits, partial(block_masses, self.processor))
        for index, position in pooled_rows(works):
            normalised = self._final_norm(hidden[places[index, position]])
            outcomes[index] = self._heads[works[index].adapter].outcome(normalised)
        return outcomes

    def _final_norm(self, hidden: np.ndarray) -> np.ndarray:
        """Normalises one token's last hidden state. For logits, the kernel does that as a part of the product."""
        norm = self.architecture.final_norm
        return hidden / np.sqrt(np.square(hidden).mean() + norm.eps) * self.weights.parameters[norm.weight.key]

    def _forward(
        self, works: Sequence[Work], layout: StepLayout, variants: list[Variant], new_operations: _NewOperations
    ) -> np.ndarray:
        """Returns the last hidden state of each wanted token. `variants` has each token's, in the layout's order."""
        key = (layout.shape, *variants)  # The draft model has variants of its own.
        if key in self._recordings:
            ops, hidden = self._recordings[key]
            ops.replay(layout)
            return hidden.values
        ops = new_operations(variants)
        width = self.architecture.hidden_size
        deepstack = [ops.deepstack(layer, width) for layer in range(images.deepstack_layers(works))]
        hidden = decoder.forward(self.architecture, cast(decoder.Operations, ops), deepstack)
        if ops.has_run or len(variants) > _RECORDED_TOKENS:
            ops.run()
            return hidden.values
        ops.record()
        if len(self._recordings) == _RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self._recordings[key] = ops, hidden
        return hidden.values

    def _logits(
        self, hidden: np.ndarray, variants: list[Variant], new_operations: _NewOperations
    ) -> Iterable[np.ndarray]:
        """Returns each row's logits, with one product for each different head."""
        heads = {id(variant.head) for variant in variants}
        if len(heads) == 1:
            ops = new_operations(variants)
            logits: Buffer = decoder.logits(self.architecture, cast(decoder.Operations, ops), Buffer(hidden))
            ops.run()
            return logits.values
        by_row: dict[int, np.ndarray] = {}
        for head in heads:
            rows = [row for row, variant in enumerate(variants) if id(variant.head) == head]
            part = self._logits(hidden[rows], [variants[row] for row in rows], new_operations)
            by_row.update(zip(rows, part, strict=True))
        return [by_row[row] for row in range(len(hidden))]

    def vocab_size(self, adapter: str | None) -> int:
        return len(self._variants[adapter].embedding)

    def add_adapter(self, key: str, adapter: Adapter) -> None:
        with applying(adapter):
            updates = read_updates(adapter, self.architecture)
        self._variants[key] = self.weights.adapt(updates, self.processor)
        if adapter.head:
            from llmctl.runners.head import LinearHead

            self._heads[key] = LinearHead(adapter)

    def remove_adapter(self, key: str) -> None:
        del self._variants[key]
        self._heads.pop(key, None)
        self._recordings.clear()

    def footprint(self, length: int, snapshots: int = 0) -> int:
        most_bytes = self.pages.most_bytes(length, snapshots, self.step_tokens)
        if self.states:
            most_bytes += (2 + snapshots) * self.states.state_bytes  # The 2 are its state, and one to undo a step.
        return math.ceil(most_bytes / self._token_bytes)

    def reusable(self, seq: int, length: int) -> int:
        candidates = {length, *(snapshot for snapshot in self.pages.snapshots(seq) if snapshot < length)}
        for candidate in sorted(candidates, reverse=True):
            if all(cache.holds(seq, candidate) for cache in self._caches):
                return candidate
        return 0

    def fork(self, source: int, seq: int, length: int) -> None:
        for cache in self._caches:
            cache.fork(source, seq, length)

    def truncate(self, seq: int, length: int) -> None:
        self.fork(seq, seq, length)

    def free(self, seq: int) -> None:
        for cache in self._caches:
            cache.free(seq)

    @property
    def _caches(self) -> list[Pages | CpuStates]:
        return [self.pages, self.states] if self.states else [self.pages]

    def close(self) -> None:
        del self.weights, self.pages, self.states, self.processor, self._draft_model
        self._variants.clear()
        self._recordings.clear()


def block_masses(
    processor: "_kernels.Processor", logits: np.ndarray, peak: float, temperature: float, floor: float
) -> np.ndarray:
    """Returns what `logit_row.block_masses` does, from a kernel."""
    masses = np.empty(math.ceil(len(logits) / BLOCK), np.float32)
    _kernels.run(processor, (("block_masses", len(logits), logits, peak, temperature, floor, masses),))
    return masses


def instruction_set(*, exact: bool = False) -> str:
    """Returns the name of the kernels to run: LLMCTL_KERNELS, or else the best for this CPU.

    An `exact` set does not round the activations of unquantised layers to bf16.
    """
    usable = _kernels.instruction_sets()
    chosen = os.environ.get("LLMCTL_KERNELS") or usable[0]
    if chosen not in usable:
        raise UsageError(f"LLMCTL_KERNELS is {chosen!r}, which this CPU cannot run.", f"Use: {', '.join(usable)}.")
    return chosen.removesuffix("bf16") if exact else chosen
