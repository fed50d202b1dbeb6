"""Turns a step's works into the tensors of a pass, and its result into logits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmctl.files.tensors import to_torch
from llmctl.models.blocks import Attention
from llmctl.models.names import HEAD
from llmctl.runners.base import Work
from llmctl.runners.device import send
from llmctl.runners.fast import decoder
from llmctl.runners.fast.gpu.adapters import Adapters, Embeddings
from llmctl.runners.fast.gpu.attention import is_cheaper_in_place
from llmctl.runners.fast.gpu.graphs import Graphs
from llmctl.runners.fast.gpu.kv_cache import Cache, token_bytes, whole_splits
from llmctl.runners.fast.gpu.operations import Caches, Decode, Linears, Pass, Prefill, Prompt, Tokens
from llmctl.runners.fast.gpu.stacks import Choice
from llmctl.runners.fast.gpu.states import States
from llmctl.runners.fast.gpu.weights import Weights
from llmctl.runners.sampler import Row, needed_rows

Logits = Callable[[list[Row]], torch.Tensor]

NARROWEST = 256  # Of a decode step's table. Each doubling takes another graph.
# Not cuDNN's, which compiles a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_AGREEMENT = 0.02  # Of the logits' norm. The kernels are the same, but need not add in the same order.


class Model:
    def __init__(self, weights: Weights, cache: Cache, states: States, graphs: Graphs) -> None:
        self.weights = weights
        self.cache = cache
        self.states = states
        self._caches = Caches(cache, states)
        self.graphs = graphs
        self.adapters = Adapters(weights)
        self._shape = weights.architecture
        windows = [block.window or cache.capacity for block in self._shape.find(Attention)]
        self._reach = whole_splits(min(max(windows), cache.capacity))  # No layer looks further back.
        self._contained: tuple[int, int] | None = None  # The sequence and span that the last pass read in place.
        weight_bytes = sum(part.values.nbytes for matrix in weights.matrices.values() for part in matrix.parts)
        # What a pass costs anyway, in cells of a table. A cell's keys and values are read, written and read again.
        self._pass_cost = weight_bytes / (3 * token_bytes(self._shape, weights.dtype))

    def batches(self, works: Sequence[Work]) -> list[list[Work]]:
        """Works of one token, in two batches if padding the short to the long would cost more than another pass."""
        works = sorted(works, key=lambda work: self.cache.length(work.seq))
        widths = [self._width(self.cache.length(work.seq) + 1) for work in works]

        def cost(cut: int) -> float:
            short = self._pass_cost + padded_rows(cut) * widths[cut - 1] if cut else 0
            return short + padded_rows(len(works) - cut) * widths[-1]

        cuts = [cut for cut in range(1, len(works)) if widths[cut - 1] < widths[cut]]
        cut = min([0, *cuts], key=cost) if works else 0
        return [batch for batch in (works[:cut], works[cut:]) if batch]

    def decode(self, works: Sequence[Work], beside: Sequence[Work] = ()) -> Logits:
        """Works of one token each, padded to one of a few shapes so that a graph can be replayed.

        `beside` is the whole step that they are part of.
        """
        slots = [self.cache.extend(work.seq, 1) for work in works]
        rows, width = padded_rows(len(works)), self._width(max(map(len, slots)))
        table = np.zeros((rows, width), np.int64)
        for row, own in zip(table, slots, strict=False):
            # The masked columns repeat a slot of its own, since a mask does not hide a NaN in another's.
            row[:] = own[-1]
            row[: len(own)] = own[::-1][:width]
        self.adapters.stacks.bring_forward({work.adapter for work in beside or works if len(work.tokens) == 1})
        choice, tokens = self._tokens(works, slots, rows)
        ages = self._ages(works[0].seq if len(beside or works) == 1 else None, slots[0], width)
        moves = np.zeros((2, rows), np.int64)
        moves.T[: len(works)] = [(segment.before, segment.after) for (segment,) in self.states.extend(works)]
        inputs = (*tokens, *map(torch.from_numpy, (table, ages, moves)))
        hidden = self.graphs.run(choice.key, partial(self._decode, choice), inputs, partial(self._agree, len(works)))
        return partial(self._logits, works, hidden, {(i, 0): i for i in range(len(works))})

    def prefill(self, works: Sequence[Work]) -> Logits:
        self._contained, counts = None, [len(work.tokens) for work in works]
        slots = [self.cache.extend(work.seq, count) for work, count in zip(works, counts, strict=True)]
        choice, tokens = self._tokens(works, slots, sum(counts))
        starts, wanted = [0, *accumulate(counts)], sorted(set(needed_rows(works))) or [(0, 0)]  # Kernels need a row.
        kept, each = self._indices([starts[i] + position for i, position in wanted]), Counter(i for i, _ in wanted)
        held = self._indices(np.concatenate(slots)).split([*map(len, slots)])
        prompts = [Prompt(held[i], segments, each[i]) for i, segments in enumerate(self.states.extend(works))]
        tokens = Tokens(*(send(tensor, self.weights.device) for tensor in tokens))
        hidden = self._forward(Prefill(self.weights, choice.loras, self._caches, tokens, prompts, kept))
        return partial(self._logits, works, hidden, {row: place for place, row in enumerate(wanted)})

    def fork(self, source: int, seq: int, length: int) -> None:
        for cache in self._caches:
            cache.fork(source, seq, length)

    def free(self, seq: int) -> None:
        for cache in self._caches:
            cache.free(seq)

    def _width(self, length: int) -> int:
        return min(max(NARROWEST, 1 << (length - 1).bit_length()), self._reach)

    def _ages(self, lone: int | None, slots: np.ndarray, width: int) -> np.ndarray:
        """As Decode takes them."""
        used = int(slots.max()) + 1
        step = max(NARROWEST, 1 << (used - 1).bit_length()) // 4  # Each span takes another graph.
        span, contained, self._contained = min(used + -used % step, self.cache.size), self._contained, None
        if lone is None or not is_cheaper_in_place(span, width):
            return np.zeros(0, np.int32)
        if contained != (lone, span):  # Others have written there since it was last looked at.
            self.cache.contain_overflows(span)
        self._contained, ages = (lone, span), np.full(span, len(slots), np.int32)
        ages[slots[::-1]] = np.arange(len(slots))
        return ages

    def _decode(self, choice: Choice, *inputs: torch.Tensor) -> torch.Tensor:
        *tokens, table, ages, moves = inputs
        return self._forward(Decode(self.weights, choice.loras, self._caches, Tokens(*tokens), table, ages, moves))

    def _forward(self, ops: Pass) -> torch.Tensor:
        with sdpa_kernel(_KERNELS):
            return decoder.forward(self._shape, cast(decoder.Operations, ops))

    def _tokens(self, works: Sequence[Work], slots: list[np.ndarray], rows: int) -> tuple[Choice, Tokens]:
        """Which LoRAs the works need, and their tokens padded to `rows`."""
        keys = [work.adapter for work in works for _ in work.tokens]
        choice, numbers = self.adapters.stacks.choose(keys)
        spans = [(own, len(own) - len(work.tokens)) for work, own in zip(works, slots, strict=True)]
        places = np.zeros((3, rows), np.int64)
        places[0, : len(keys)] = np.concatenate([np.arange(start, len(own)) for own, start in spans])
        places[1, : len(keys)] = np.concatenate([own[start:] for own, start in spans])
        places[2, : len(keys)] = numbers
        is_long = np.array([work.is_long for work in works for _ in work.tokens] + [False] * (rows - len(keys)))
        ids = np.array([token for work in works for token in work.tokens] + [0] * (rows - len(keys)), np.int64)
        embedded = self._by_embeddings(
            keys + keys[-1:] * (rows - len(keys)), lambda embeddings, own: embeddings.embed(ids[own])
        )
        if read_rows := self.weights.layer_rows:
            embedded = torch.cat(
                [embedded, send(to_torch(read_rows(ids.tolist())).to(embedded.dtype), embedded.device)], 1
            )
        return choice, Tokens(embedded, self._rotation(places[0], is_long), torch.from_numpy(places))

    def _rotation(self, positions: np.ndarray, is_long: np.ndarray) -> torch.Tensor:
        halves = (np.split(rope.table(positions, is_long), 2, 1) for rope in self.weights.ropes)
        parts = [np.hstack([cos, cos, -sin, sin]).reshape(len(positions), 2, -1) for cos, sin in halves]
        return torch.from_numpy(np.concatenate(parts, -1)).to(self.weights.dtype)

    def _logits(
        self, works: Sequence[Work], hidden: torch.Tensor, places: dict[Row, int], rows: list[Row]
    ) -> torch.Tensor:
        def run(embeddings: Embeddings, own: list[int]) -> torch.Tensor:
            return self._head(embeddings, hidden.index_select(0, self._indices([places[rows[n]] for n in own])))

        return self._by_embeddings([works[i].adapter for i, _ in rows], run)

    def _head(self, embeddings: Embeddings, hidden: torch.Tensor) -> torch.Tensor:
        ops = Linears(self.weights, {HEAD: embeddings.head}, embeddings.loras)
        return decoder.logits(self._shape, cast(decoder.Operations, ops), hidden)

    def _by_embeddings(
        self, keys: list[str | None], run: Callable[[Embeddings, list[int]], torch.Tensor]
    ) -> torch.Tensor:
        """A row for each key, from one call for each different embedding and head. Short vocabularies are padded."""
        groups = defaultdict(list)
        for row, key in enumerate(keys):
            groups[self.adapters.embeddings[key]].append(row)
        parts = [run(embeddings, rows) for embeddings, rows in groups.items()]
        if len(parts) == 1:
            return parts[0]
        result = parts[0].new_full((len(keys), max(part.shape[1] for part in parts)), -torch.inf)
        for part, rows in zip(parts, groups.values(), strict=True):
            result[:, : part.shape[1]].index_copy_(0, self._indices(rows), part)
        return result

    def _agree(self, rows: int, replayed: torch.Tensor, expected: torch.Tensor) -> bool | None:
        """A step that overflows anyway shows nothing of its graph, and is the sampler's to report."""
        got, wanted = (
            self._head(self.adapters.embeddings[None], hidden[:rows]).float() for hidden in (replayed, expected)
        )
        if not wanted.isfinite().all():
            return None
        return bool(((got - wanted).norm(dim=1) <= _AGREEMENT * wanted.norm(dim=1)).all())

    def _indices(self, values: Sequence[int] | np.ndarray) -> torch.Tensor:
        return send(np.asarray(values, np.int64), self.weights.device)


def padded_rows(count: int) -> int:
    """1, 2, 4, 8, and then multiples of 8."""
    return 1 << (count - 1).bit_length() if count <= 8 else count + -count % 8
