"""The fast runner on a CPU."""

import math
import os
from collections.abc import Sequence
from typing import cast

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.core import limits
from llmctl.core.errors import UsageError
from llmctl.core.reporter import Reporter
from llmctl.models.blocks import DeltaNet
from llmctl.models.families import read_architecture
from llmctl.runners.base import Outcome, Runner, Work
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast import _kernels, decoder, images
from llmctl.runners.fast.checkpoint import Checkpoint
from llmctl.runners.fast.cpu.kv_cache import Pages
from llmctl.runners.fast.cpu.operations import Buffer, CpuOperations
from llmctl.runners.fast.cpu.states import CpuStates
from llmctl.runners.fast.cpu.tiles import F16, F32
from llmctl.runners.fast.cpu.weight_cache import open_packed
from llmctl.runners.fast.cpu.weights import Variant, Weights
from llmctl.runners.fast.support import applying
from llmctl.runners.fast.updates import read_updates
from llmctl.runners.sampler import Row, conclude
from llmctl.system import hardware

STEP_TOKENS = 128  # One pass of the kernels. More would be no quicker, and would hold up other answers.


class CpuRunner(Runner):
    """The Runner that computes with the C kernels, on weights that are mapped from the weight cache."""

    can_undo = True
    is_repeatable = True

    def __init__(self, runner_config: RunnerConfig, reporter: Reporter) -> None:
        precision = runner_config.precision
        is_fp32 = precision.dtype == "fp32"
        self.processor = _kernels.processor(instruction_set(exact=is_fp32), runner_config.cpu_threads)
        self.architecture = architecture = read_architecture(runner_config.base.config or {})
        self.weights = Weights(architecture, open_packed(runner_config, architecture, reporter), precision)
        # The per-layer embeddings are half of such a model, so they are not copied into the weight cache.
        if block := architecture.layer_embedding:
            checkpoint = Checkpoint(runner_config.base, architecture, precision)
            self.weights.tables[block.table.name] = checkpoint.rows(block.table)
        self.pages = Pages(architecture, F32 if is_fp32 else F16)
        is_recurrent = bool(architecture.find(DeltaNet))
        self.states = CpuStates(architecture, self.weights.parameters, self.processor) if is_recurrent else None
        self._variants: dict[str | None, Variant] = {None: self.weights.base}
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
        variants = [self._variants[work.adapter] for work in works]
        architecture = self.architecture
        ops = CpuOperations(architecture, self.weights, self.processor, self.pages, self.states, works, variants)
        deepstack = [ops.deepstack(layer, architecture.hidden_size) for layer in range(images.deepstack_layers(works))]
        hidden = decoder.forward(architecture, cast(decoder.Operations, ops), deepstack).values
        ops.run()
        places = {row: place for place, row in enumerate(ops.wanted)}

        def logits(rows: list[Row]) -> np.ndarray:
            return self._logits(ops, hidden[[places[row] for row in rows]], [variants[i] for i, _ in rows])

        return conclude(works, logits)

    def _logits(self, ops: CpuOperations, hidden: np.ndarray, variants: list[Variant]) -> np.ndarray:
        """Returns each row's logits, with one product for each different head. Shorter vocabularies are padded."""
        heads = {id(variant.head) for variant in variants}
        if len(heads) == 1:
            ops.assign_variants(variants)
            logits = decoder.logits(self.architecture, cast(decoder.Operations, ops), Buffer(hidden)).values
            ops.run()
            return logits
        logits = np.full((len(hidden), max(len(variant.embedding) for variant in variants)), -np.inf, np.float32)
        for head in heads:
            rows = [row for row, variant in enumerate(variants) if id(variant.head) == head]
            part = self._logits(ops, hidden[rows], [variants[row] for row in rows])
            logits[rows, : part.shape[1]] = part
        return logits

    def vocab_size(self, adapter: str | None) -> int:
        return len(self._variants[adapter].embedding)

    def add_adapter(self, key: str, adapter: Adapter) -> None:
        with applying(adapter):
            updates = read_updates(adapter, self.architecture)
        self._variants[key] = self.weights.adapt(updates, self.processor)

    def remove_adapter(self, key: str) -> None:
        del self._variants[key]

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
        del self.weights, self.pages, self.states, self.processor
        self._variants.clear()


def instruction_set(*, exact: bool = False) -> str:
    """Returns the name of the kernels to run: LLMCTL_KERNELS, or else the best for this CPU.

    An `exact` set does not round the activations of unquantised layers to bf16.
    """
    usable = _kernels.instruction_sets()
    chosen = os.environ.get("LLMCTL_KERNELS") or usable[0]
    if chosen not in usable:
        raise UsageError(f"LLMCTL_KERNELS is {chosen!r}, which this CPU cannot run.", f"Use: {', '.join(usable)}.")
    return chosen.removesuffix("bf16") if exact else chosen
