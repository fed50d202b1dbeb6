"""Turns a step's works into the tensors of a pass, and its result into logits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmctl.models.blocks import Attention
from llmctl.models.names import HEAD
from llmctl.runners.base import Work
from llmctl.runners.budget import cached_token_bytes, state_bytes
from llmctl.runners.device import send
from llmctl.runners.fast import decoder, images
from llmctl.runners.fast.gpu.adapters import Embeddings, GpuAdapters
from llmctl.runners.fast.gpu.attention import is_cheaper_in_place
from llmctl.runners.fast.gpu.graphs import Graphs
from llmctl.runners.fast.gpu.kv_cache import KvPool, whole_splits
from llmctl.runners.fast.gpu.linears import Linears
from llmctl.runners.fast.gpu.operations import (
    Decode,
    ImageInputs,
    Pass,
    Pools,
    Prefill,
    PromptPart,
    TokenInputs,
)
from llmctl.runners.fast.gpu.stacks import LoraChoice, next_power_of_two
from llmctl.runners.fast.gpu.states import StatePool
from llmctl.runners.fast.gpu.weights import GpuWeights
from llmctl.runners.sampler import Row, needed_rows

Logits = Callable[[list[Row]], torch.Tensor]  # Computes the logits of some rows of a pass.

NARROWEST = 256  # The fewest columns in a decode step's table of slots. Each doubling takes another graph.
_SPANS_PER_DOUBLING = 4  # A lone sequence is read in place up to a multiple of this part of a power of two.
_ROW_MULTIPLE = 8
# Not cuDNN's, which compiles a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# How far a replay's logits may be from a plain step's, as a share of their norm. The kernels are the same, but need
# not add in the same order.
_REPLAY_TOLERANCE = 0.02
_GATHER_PASSES = 3  # Gathered keys and values are read, written and read again.
_SWAP_PASSES = 8  # Two batches that take turns at a state's slot each copy one state out and another in.


class GpuModel:
    """The weights, the adapters and the pools on one device, with the prefill and decode passes over them."""

    def __init__(self, weights: GpuWeights, cache: KvPool, states: StatePool, graphs: Graphs) -> None:
        self.weights = weights
        self.cache = cache
        self.states = states
        self._pools = Pools(cache, states)
        self.graphs = graphs
        self.adapters = GpuAdapters(weights)
        self._architecture = weights.architecture
        windows = [block.window or cache.capacity for block in self._architecture.find(Attention)]
        self._widest_table = whole_splits(min(max(windows), cache.capacity))  # No layer looks further back.
        self._last_read_in_place: tuple[int, int] | None = None  # The last pass's sequence and span, if it did so.
        # Costs are counted in the memory traffic of one cell of a table.
        cell_bytes = _GATHER_PASSES * cached_token_bytes(self._architecture, weights.dtype.itemsize)
        weight_bytes = sum(part.values.nbytes for matrix in weights.matrices.values() for part in matrix.parts)
        self._pass_cost = weight_bytes / cell_bytes
        self._swap_cost = _SWAP_PASSES * state_bytes(self._architecture) / cell_bytes

    def batches(self, works: Sequence[Work]) -> list[list[Work]]:
        """Groups works of one token: in two batches if padding the short to the long costs more than another pass."""
        if not works:
            return []
        works = sorted(works, key=lambda work: self.cache.length(work.seq))
        widths = [self._table_width(self.cache.length(work.seq) + 1) for work in works]

        def cost(short_count: int) -> float:
            long_count = len(works) - short_count
            long_cost = padded_rows(long_count) * widths[-1]
            if not short_count:
                return long_cost
            short_cost = padded_rows(short_count) * widths[short_count - 1]
            return long_cost + short_cost + self._pass_cost + self._swap_cost * min(short_count, long_count)

        cuts = [cut for cut in range(1, len(works)) if widths[cut - 1] < widths[cut]]
        cut = min([0, *cuts], key=cost)
        return [batch for batch in (works[:cut], works[cut:]) if batch]

    def decode(self, works: Sequence[Work], whole_step: Sequence[Work] = ()) -> Logits:
        """Runs works of one token each, padded to one of a few shapes so that a graph can be replayed.

        `whole_step` has all the works of the step, if these are only some of them.
        """
        whole_step = whole_step or works
        rows = padded_rows(len(works))
        ordered = self.states.begin_decode(works, rows)
        slots = [self.cache.extend(work.seq, 1) for work in ordered]
        table = self._slot_table(slots, rows)
        self.adapters.stacks.bring_forward({work.adapter for work in whole_step if len(work.tokens) == 1})
        choice, tokens = self._token_inputs(ordered, slots, rows)
        lone_seq = works[0].seq if len(whole_step) == 1 else None
        ages = self._ages(lone_seq, slots[0], table.shape[1])
        inputs = (*tokens, torch.from_numpy(table), torch.from_numpy(ages))
        advances = np.arange(rows) < len(works)
        hidden = self.graphs.run(
            choice.key,
            partial(self._decode, choice),
            inputs=(*inputs, torch.from_numpy(advances)),
            trial_inputs=(*inputs, torch.from_numpy(np.zeros_like(advances))),
            agree=partial(self._agree, len(works)),
        )
        row_of = {work.seq: row for row, work in enumerate(ordered)}
        return partial(self._logits, works, hidden, {(i, 0): row_of[work.seq] for i, work in enumerate(works)})

    def prefill(self, works: Sequence[Work]) -> Logits:
        """Runs works of any number of tokens, end to end and without a graph."""
        self._last_read_in_place = None
        counts = [len(work.tokens) for work in works]
        slots = [self.cache.extend(work.seq, len(work.tokens)) for work in works]
        choice, tokens = self._token_inputs(works, slots, sum(counts))
        tokens = TokenInputs(*(send(tensor, self.weights.device) for tensor in tokens))

        wanted = sorted(set(needed_rows(works))) or [(0, 0)]  # Kernels need at least one row.
        starts = [0, *accumulate(counts)]
        kept = self._indices([starts[i] + position for i, position in wanted])
        kept_counts = Counter(i for i, _ in wanted)
        device_slots = self._indices(np.concatenate(slots)).split([*map(len, slots)])
        segments = self.states.begin_prefill(works)
        prompts = [PromptPart(device_slots[i], segments[i], kept_counts[i]) for i in range(len(works))]
        image_inputs = self._image_inputs(works, slots)
        ops = Prefill(self.weights, choice.loras, self._pools, tokens, prompts, kept, image_inputs)
        hidden = self._forward(ops, ops.deepstack())
        return partial(self._logits, works, hidden, {row: place for place, row in enumerate(wanted)})

    def fork(self, source: int, seq: int, length: int) -> None:
        for pool in self._pools:
            pool.fork(source, seq, length)

    def free(self, seq: int) -> None:
        for pool in self._pools:
            pool.free(seq)

    def _table_width(self, length: int) -> int:
        return min(max(NARROWEST, next_power_of_two(length)), self._widest_table)

    def _slot_table(self, slots: list[np.ndarray], rows: int) -> np.ndarray:
        """Returns a row of KV slots for each sequence, newest first, as Decode takes them."""
        width = self._table_width(max(map(len, slots)))
        table = np.zeros((rows, width), np.int64)
        for row, sequence_slots in zip(table, slots, strict=False):
            # The masked columns repeat one of the sequence's slots, since a mask does not hide a NaN in another's.
            row[:] = sequence_slots[-1]
            row[: len(sequence_slots)] = sequence_slots[::-1][:width]
        return table

    def _ages(self, lone_seq: int | None, slots: np.ndarray, width: int) -> np.ndarray:
        """Returns how far back in a lone sequence each of the pool's first slots is, and readies them to be read.

        A slot that is not the sequence's is given an age past its start. The result is empty if the step has several
        sequences, or if gathering `width` slots is cheaper.
        """
        used = int(slots.max()) + 1
        step = max(NARROWEST, next_power_of_two(used)) // _SPANS_PER_DOUBLING  # Each span takes another graph.
        span = min(used + -used % step, self.cache.size)
        last_read = self._last_read_in_place
        self._last_read_in_place = None
        if lone_seq is None or not is_cheaper_in_place(span, width):
            return np.zeros(0, np.int32)
        if last_read != (lone_seq, span):  # Other sequences may have written there since.
            self.cache.contain_overflows(span)
        self._last_read_in_place = (lone_seq, span)
        ages = np.full(span, len(slots), np.int32)
        ages[slots[::-1]] = np.arange(len(slots))
        return ages

    def _decode(self, choice: LoraChoice, *inputs: torch.Tensor) -> torch.Tensor:
        """Runs the part of a decode step that a graph holds."""
        *tokens, table, ages, advances = inputs
        ops = Decode(self.weights, choice.loras, self._pools, TokenInputs(*tokens), table, ages, advances)
        return self._forward(ops)

    def _forward(self, ops: Pass, deepstack: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        with sdpa_kernel(_KERNELS):
            return decoder.forward(self._architecture, cast(decoder.Operations, ops), deepstack)

    def _image_inputs(self, works: Sequence[Work], slots: list[np.ndarray]) -> ImageInputs | None:
        """Returns what a prefill is told of its image tokens, or None if it has none."""
        runs = [run for work in works for run in work.image_runs]
        if not runs:
            return None
        rows: list[int] = []
        last_visible: list[int] = []
        for work, held in zip(works, slots, strict=True):
            first_position = len(held) - len(work.tokens)
            positions = np.arange(first_position, len(held))
            for run in work.image_runs:
                rows += range(len(last_visible) + run.start, len(last_visible) + run.stop)
                positions[run.start : run.stop] = first_position + run.stop - 1
            last_visible += positions.tolist()
        embeddings = torch.cat([run.embeddings for run in runs]).to(self.weights.dtype)
        by_layer = zip(*(run.deepstack for run in runs), strict=True)
        deepstack = [torch.cat(parts).to(self.weights.dtype) for parts in by_layer]
        return ImageInputs(self._indices(rows), embeddings, deepstack, self._indices(last_visible))

    def _token_inputs(
        self, works: Sequence[Work], slots: list[np.ndarray], rows: int
    ) -> tuple[LoraChoice, TokenInputs]:
        """Returns the LoRAs that the works need, and their tokens padded to `rows`. `slots` has each one's KV slots."""
        keys = [work.adapter for work in works for _ in work.tokens]
        count = len(keys)
        choice, adapter_numbers = self.adapters.stacks.choose(keys)
        new_positions = [
            np.arange(len(held) - len(work.tokens), len(held)) for work, held in zip(works, slots, strict=True)
        ]
        places = np.zeros((3, rows), np.int64)
        places[0, :count] = np.concatenate(new_positions)
        places[1, :count] = np.concatenate([held[new] for held, new in zip(slots, new_positions, strict=True)])
        places[2, :count] = adapter_numbers
        is_long = np.zeros(rows, bool)
        is_long[:count] = [work.is_long for work in works for _ in work.tokens]
        ids = np.zeros(rows, np.int64)
        ids[:count] = [token for work in works for token in images.table_ids(work, self._architecture)]
        padded_keys = keys + [keys[-1]] * (rows - count)
        embedded = self._embed(ids, padded_keys)
        rope_positions = places[0]
        if self._architecture.has_position_axes and any(work.images for work in works):
            rope_positions = np.zeros((3, rows), np.int64)
            rope_positions[:, :count] = np.hstack(
                [
                    images.grid_positions(work.images, len(held) - len(work.tokens), len(held))
                    for work, held in zip(works, slots, strict=True)
                ]
            )
        return choice, TokenInputs(embedded, self._rotation(rope_positions, is_long), torch.from_numpy(places))

    def _embed(self, ids: np.ndarray, keys: list[str | None]) -> torch.Tensor:
        """Returns each token's embedding under its adapter, and beside that any per-layer embeddings."""
        device = self.weights.device
        embedded = self._by_embeddings(keys, lambda embeddings, rows: embeddings.embed(ids[rows], device))
        if not self.weights.layer_rows:
            return embedded
        per_layer = self.weights.on_host(self.weights.layer_rows(ids.tolist()))
        return torch.cat([embedded, send(per_layer, device)], 1)

    def _rotation(self, positions: np.ndarray, is_long: np.ndarray) -> torch.Tensor:
        """Returns RoPE's factors for each token, as `TokenInputs.rotation` holds them."""
        parts = []
        for rope in self.weights.ropes:
            cos, sin = np.split(rope.table(positions, is_long), 2, 1)
            parts.append(np.hstack([cos, cos, -sin, sin]).reshape(len(cos), 2, -1))
        return self.weights.on_host(np.concatenate(parts, -1))

    def _logits(
        self, works: Sequence[Work], hidden: torch.Tensor, places: dict[Row, int], rows: list[Row]
    ) -> torch.Tensor:
        """Returns the logits of `rows`, or their normalised hidden states if heads are to read them.

        `places` says where each row's hidden state lies in `hidden`.
        """
        if all(works[i].pools for i, _ in rows):
            pooled = hidden.index_select(0, self._indices([places[row] for row in rows]))
            return Linears(self.weights, {}, {}).normalise(self._architecture.final_norm, pooled)

        def apply_head(embeddings: Embeddings, group: list[int]) -> torch.Tensor:
            indices = self._indices([places[rows[n]] for n in group])
            return self._head(embeddings, hidden.index_select(0, indices))

        return self._by_embeddings([works[i].adapter for i, _ in rows], apply_head)

    def _head(self, embeddings: Embeddings, hidden: torch.Tensor) -> torch.Tensor:
        ops = Linears(self.weights, {HEAD: embeddings.head}, embeddings.loras)
        return decoder.logits(self._architecture, cast(decoder.Operations, ops), hidden)

    def _by_embeddings(
        self, keys: list[str | None], compute: Callable[[Embeddings, list[int]], torch.Tensor]
    ) -> torch.Tensor:
        """Returns a row for each adapter key, from one call of `compute` for each different embedding and head.

        The logits of a smaller vocabulary are padded with minus infinity.
        """
        groups = defaultdict(list)
        for row, key in enumerate(keys):
            groups[self.adapters.embeddings[key]].append(row)
        parts = [compute(embeddings, rows) for embeddings, rows in groups.items()]
        if len(parts) == 1:
            return parts[0]
        result = parts[0].new_full((len(keys), max(part.shape[1] for part in parts)), -torch.inf)
        for part, rows in zip(parts, groups.values(), strict=True):
            result[:, : part.shape[1]].index_copy_(0, self._indices(rows), part)
        return result

    def _agree(self, rows: int, replayed: torch.Tensor, expected: torch.Tensor) -> bool | None:
        """Returns whether the first rows of two hidden states give the same logits.

        Returns None for a step that overflows anyway, which shows nothing of its graph and is the sampler's to report.
        """
        base = self.adapters.embeddings[None]
        actual_logits = self._head(base, replayed[:rows]).float()
        expected_logits = self._head(base, expected[:rows]).float()
        if not expected_logits.isfinite().all():
            return None
        errors = actual_logits.sub_(expected_logits).norm(dim=1)
        return bool((errors <= _REPLAY_TOLERANCE * expected_logits.norm(dim=1)).all())

    def _indices(self, values: Sequence[int] | np.ndarray) -> torch.Tensor:
        return send(np.asarray(values, np.int64), self.weights.device)


def padded_rows(count: int) -> int:
    """Returns the size that a batch is padded to: 1, 2, 4, 8, and then multiples of 8."""
    return next_power_of_two(count) if count <= _ROW_MULTIPLE else count + -count % _ROW_MULTIPLE
