"""The decoder's operations over torch. None waits for the device or reads from the host, so a graph can hold them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from llmctl.models.blocks import Activation, Attention, Norm, Projection, Table
from llmctl.runners.fast.gpu.adapters import Lora
from llmctl.runners.fast.gpu.kv_cache import Cache
from llmctl.runners.fast.gpu.weights import Matrix, Weights, joined


class Tokens(NamedTuple):
    """What a pass is told of each of its tokens. A row of zeros is harmless padding."""

    embedded: torch.Tensor  # [tokens, hidden]
    rotation: torch.Tensor  # [tokens, 2, head size]: what RoPE multiplies a head by, and its swapped halves by.
    places: torch.Tensor  # [3, tokens]: positions, the slots to write, and the numbers of the adapters.


class Linears:
    """All that the head needs."""

    def __init__(
        self,
        weights: Weights,
        matrices: Mapping[str, Matrix],
        loras: Mapping[str, Lora],
        numbers: torch.Tensor | None = None,
    ) -> None:
        self._weights = weights
        self._matrices = matrices
        self._loras = loras
        self._numbers = numbers  # Of each token's adapter; needed if the loras are stacks.
        self._foreign: dict[int, torch.Tensor] = {}

    def linear(
        self,
        weights: Projection,
        x: torch.Tensor,
        *,
        norm: Norm | None = None,
        gated: Activation | None = None,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if norm:
            x = rms_norm(x, x.shape[-1:], self._weights.parameters[norm.weight.key], norm.eps)
        if gated:
            gate, up = x.chunk(2, -1)
            x = silu(gate).mul_(up)
        y = self._matrices[weights.name](x)
        if lora := self._loras.get(weights.name):
            self._add(lora, x, y)
        return y if add_to is None else y.add_(add_to)

    def _add(self, lora: Lora, x: torch.Tensor, y: torch.Tensor) -> None:
        low, affine = x @ lora.down.T, lora.affine
        if lora.owners is not None:
            assert self._numbers is not None
            if id(lora.owners) not in self._foreign:
                self._foreign[id(lora.owners)] = self._numbers[:, None] != lora.owners
            low.masked_fill_(self._foreign[id(lora.owners)], 0)
            affine = None if affine is None else affine.index_select(0, self._numbers)
        y.addmm_(low, lora.up)
        if affine is not None:
            gain, shift = affine.unbind(-2)
            y.add_(torch.addcmul(shift, y, gain))


class Pass(Linears, ABC):
    """decoder.Operations, but for which keys each token attends to."""

    def __init__(self, weights: Weights, loras: Mapping[str, Lora], cache: Cache, tokens: Tokens) -> None:
        self._positions, self._written, numbers = tokens.places
        super().__init__(weights, weights.matrices, loras, numbers)
        self._cache = cache
        self._embedded = tokens.embedded
        self._cos, self._sin = tokens.rotation.split(1, 1)

    def embed(self, table: Table) -> torch.Tensor:
        return self._embedded

    def attention(self, block: Attention, qkv: torch.Tensor) -> torch.Tensor:
        heads = qkv.view(len(qkv), -1, block.head_size)
        turned = heads[:, : block.heads + block.kv_heads]  # Queries and keys, changed in place.
        if block.query_norm:
            normed = rms_norm(turned, (block.head_size,), None, block.query_norm.eps)
            turned.copy_(normed.mul_(self._weights.head_norms[block]))
        swapped = turned.roll(block.head_size // 2, -1)
        turned.mul_(self._cos).addcmul_(swapped, self._sin)
        held = self._cache.layers[block.kv_layer]
        held.index_copy_(0, self._written, heads[:, block.heads :])
        return self._attend(heads[:, : block.heads].unflatten(1, (block.kv_heads, -1)), held, block.window)

    @abstractmethod
    def _attend(self, queries: torch.Tensor, held: torch.Tensor, window: int) -> torch.Tensor:
        """From [tokens, KV heads, queries for each, head size] to [tokens, heads * head size]."""

    def _mask(self, hidden: torch.Tensor) -> torch.Tensor:
        """Made once a pass, where SDPA would convert booleans in every layer. Its kernel wants aligned rows."""
        rows, keys = hidden.shape
        mask = self._embedded.new_zeros(rows, keys + -keys % 16)[:, :keys]
        return mask.masked_fill_(hidden, -torch.inf)


class Decode(Pass):
    """One token for each sequence, in shapes that depend only on the table's."""

    def __init__(
        self, weights: Weights, loras: Mapping[str, Lora], cache: Cache, tokens: Tokens, table: torch.Tensor
    ) -> None:
        """A row of `table` has a sequence's slots, newest first, so that a window is its first columns."""
        super().__init__(weights, loras, cache, tokens)
        self._table = table
        ages = torch.arange(table.shape[1], device=table.device)
        self._too_old = self._mask(ages > self._positions[:, None])[:, None, None]

    def _attend(self, queries: torch.Tensor, held: torch.Tensor, window: int) -> torch.Tensor:
        # The queries that share a KV head stand where a prompt's tokens would, so keys are never repeated for them.
        width = min(window or self._table.shape[1], self._table.shape[1])
        rows = max(1, self._cache.capacity // width)  # Gather no more at once than a layer's cache holds.
        parts = (tensor.split(rows) for tensor in (queries, self._table[:, :width], self._too_old[..., :width]))
        results = []
        for own, slots, mask in zip(*parts, strict=True):
            keys, values = held.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2).chunk(2, 1)
            results.append(scaled_dot_product_attention(own, keys, values, mask).flatten(1))
        return joined(results)

    def narrow(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return arrays


class Prefill(Pass):
    """Several tokens for each sequence, end to end."""

    def __init__(
        self,
        weights: Weights,
        loras: Mapping[str, Lora],
        cache: Cache,
        tokens: Tokens,
        sequences: list[tuple[int, torch.Tensor]],
        kept: torch.Tensor,
    ) -> None:
        """A sequence is its number of new tokens, and all its slots. `kept` lists the tokens that need logits."""
        super().__init__(weights, loras, cache, tokens)
        self._sequences = sequences
        self._kept = kept
        self._masks: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def _attend(self, queries: torch.Tensor, held: torch.Tensor, window: int) -> torch.Tensor:
        # Only SDPA's flash kernel knows GQA, and it takes no mask. So KV heads are the batch, and repeat by stride 0.
        if window not in self._masks:
            self._masks[window] = [self._slots_and_mask(count, slots, window) for count, slots in self._sequences]
        results, counts = [], [count for count, _ in self._sequences]
        for own, (slots, mask) in zip(queries.split(counts), self._masks[window], strict=True):
            seen = held.index_select(0, slots).transpose(0, 1)[:, None]
            keys, values = seen.expand(-1, queries.shape[2], -1, -1).chunk(2)
            attended = scaled_dot_product_attention(own.permute(1, 2, 0, 3), keys, values, mask)
            results.append(attended.permute(2, 0, 1, 3).flatten(1))
        return joined(results)

    def _slots_and_mask(self, count: int, slots: torch.Tensor, window: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots that any of a sequence's new tokens may see, and the mask over them."""
        slots = slots[-(count + window - 1) :] if window else slots
        keys = torch.arange(len(slots), device=slots.device)
        own = keys[-count:, None]
        hidden = (keys > own) | (keys <= own - window) if window else keys > own
        return slots, self._mask(hidden)[None, None]

    def narrow(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert self._numbers is not None
        self._numbers, self._foreign = self._numbers.index_select(0, self._kept), {}
        return tuple(array.index_select(0, self._kept) for array in arrays)
