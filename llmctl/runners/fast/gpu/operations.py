"""The decoder's operations over torch. None waits for the device or reads from the host, so a graph can hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu

from llmctl.models.blocks import Activation, Attention, DeltaNet, Norm, Parameter, Projection, Table
from llmctl.models.names import EMBEDDING
from llmctl.models.rope import Rope
from llmctl.runners.fast.gpu.attention import FUSED_WIDTH, attend_fused, attend_split, is_cheaper_in_place
from llmctl.runners.fast.gpu.delta_net import delta_net
from llmctl.runners.fast.gpu.kv_cache import Cache, whole_splits
from llmctl.runners.fast.gpu.stacks import Lora
from llmctl.runners.fast.gpu.states import Segment, States
from llmctl.runners.fast.gpu.weights import Matrix, Weights, joined

_Reader = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]  # Of queries, a layer's cache and the scale.
_ACTIVATIONS = {"silu": silu, "gelu": partial(gelu, approximate="tanh")}


class Tokens(NamedTuple):
    """What a pass is told of each of its tokens. A row of zeros is harmless padding."""

    embedded: torch.Tensor  # [tokens, hidden], and beside that any per-layer embeddings.
    rotation: torch.Tensor  # [tokens, 2, the RoPEs' sizes]: what each multiplies a head by, and its swapped halves by.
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
            x = self._normalise(norm, x)
        if gated:
            gate, up = x.chunk(2, -1)
            x = _ACTIVATIONS[gated](gate).mul_(up)
        y = self._matrices[weights.name](x)
        if lora := self._loras.get(weights.name):
            self._add(lora, x, y)
        return y if add_to is None else y.add_(add_to)

    def cap(self, x: torch.Tensor, limit: float) -> torch.Tensor:
        return x.float().div_(limit).tanh_().mul_(limit)

    def _normalise(self, norm: Norm, x: torch.Tensor) -> torch.Tensor:
        groups = x.unflatten(1, (-1, *norm.weight.shape))
        return rms_norm(groups, norm.weight.shape, self._weights.parameters[norm.weight.key], norm.eps).flatten(1)

    def _add(self, lora: Lora, x: torch.Tensor, y: torch.Tensor) -> None:
        low, affine = x @ lora.down.T, lora.affine
        if lora.owners is not None:
            assert self._numbers is not None
            if id(lora.owners) not in self._foreign:
                self._foreign[id(lora.owners)] = self._numbers[:, None] != lora.owners
            low.masked_fill_(self._foreign[id(lora.owners)], 0)
        y.addmm_(low, lora.up)
        if affine is not None:
            gain, shift = (affine if affine.dim() == 2 else affine.index_select(0, self._numbers)).unbind(-2)
            y.add_(torch.addcmul(shift, y, gain))


class Caches(NamedTuple):
    tokens: Cache
    states: States


class Pass(Linears, ABC):
    """decoder.Operations, but for how a token finds the earlier ones of its sequence."""

    def __init__(self, weights: Weights, loras: Mapping[str, Lora], caches: Caches, tokens: Tokens) -> None:
        self._positions, self._written, numbers = tokens.places
        super().__init__(weights, weights.matrices, loras, numbers)
        self._cache, self._states = caches
        self._embedded = tokens.embedded
        self._set_rotation(tokens.rotation)

    def embed(self, table: Table) -> torch.Tensor:
        rows = self._embedded[:, : table.width] if table.name == EMBEDDING else self._embedded[:, -table.width :]
        return rows if table.scale == 1 else rows * table.scale

    def attention(self, block: Attention, qkv: torch.Tensor) -> torch.Tensor:
        heads, gates = qkv.view(len(qkv), -1, block.head_size), None
        if block.gated:
            queries, gates = heads[:, : 2 * block.heads].unflatten(1, (-1, 2)).unbind(2)
            heads = torch.cat([queries, heads[:, 2 * block.heads :]], 1)
        if block.projected == "qk":
            heads = torch.cat([heads, heads[:, block.heads :]], 1)
        turned, values = heads.tensor_split([block.heads + block.kv_heads], 1)  # Both are changed in place.
        if block.query_norm:
            normed = rms_norm(turned, (block.head_size,), None, block.query_norm.eps)
            turned.copy_(normed.mul_(self._weights.head_norms[block]))
        if block.normalises_values and block.key_norm:
            values.copy_(rms_norm(values, (block.head_size,), None, block.key_norm.eps))
        self._turn(block.rope, turned, heads[:, : block.heads])
        held = self._cache.layers[block.kv_layer]
        if block.projected != "q":
            held.index_copy_(1, self._written, heads[:, block.heads :].unflatten(1, (2, -1)).transpose(0, 1))
        attended = self._attend(block, heads[:, : block.heads].unflatten(1, (block.kv_heads, -1)), held)
        return attended if gates is None else attended * gates.sigmoid().flatten(1)

    def add_norm(self, norm: Norm, x: torch.Tensor, add_to: torch.Tensor, scale: Parameter | float = 1) -> torch.Tensor:
        y = self._normalise(norm, x).add_(add_to)
        if isinstance(scale, Parameter):
            return y.mul_(self._weights.parameters[scale.key])
        return y if scale == 1 else y.mul_(scale)

    def gate(self, activation: Activation, x: torch.Tensor, inputs: torch.Tensor, index: int) -> torch.Tensor:
        return _ACTIVATIONS[activation](x).mul_(inputs.unflatten(1, (-1, x.shape[1]))[:, index])

    @abstractmethod
    def _attend(self, block: Attention, queries: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
        """From [tokens, KV heads, queries for each, head size] to [tokens, heads * head size]."""

    def _set_rotation(self, rotation: torch.Tensor) -> None:
        ropes, self._rotation = self._weights.ropes, rotation
        parts = rotation.split([rope.size for rope in ropes], -1)
        self._angles = {rope: part.split(1, 1) for rope, part in zip(ropes, parts, strict=True)}

    def _turn(self, rope: Rope, heads: torch.Tensor, queries: torch.Tensor) -> None:
        (cos, sin), turned = self._angles[rope], heads[..., : rope.size]
        swapped = turned.roll(rope.size // 2, -1)
        turned.mul_(cos).addcmul_(swapped, sin)
        if rope.query_growth:
            periods = (self._positions // rope.growth_period).float()
            queries.mul_((1 + rope.query_growth * periods.log1p())[:, None, None])

    def _mask(self, hidden: torch.Tensor) -> torch.Tensor:
        """Made once a pass, where SDPA would convert booleans in every layer. Its kernel wants aligned rows."""
        rows, keys = hidden.shape
        mask = self._embedded.new_zeros(rows, keys + -keys % 16)[:, :keys]
        return mask.masked_fill_(hidden, -torch.inf)


class Decode(Pass):
    """One token for each sequence, in shapes that depend only on the table's."""

    def __init__(
        self,
        weights: Weights,
        loras: Mapping[str, Lora],
        caches: Caches,
        tokens: Tokens,
        table: torch.Tensor,
        ages: torch.Tensor,
        moves: torch.Tensor,
    ) -> None:
        """A row of `table` has a sequence's slots, newest first, so that a window is its first columns.

        `ages` is empty, unless a lone sequence can be read in place. It then says how far back in that sequence each
        of the pool's first slots is. `moves` is [2, sequences]: the slot of each one's state, before and after.
        """
        super().__init__(weights, loras, caches, tokens)
        self._before, self._after = moves
        self._table, self._ages = table, ages
        self._readers: dict[int, _Reader] = {}  # By window.

    def delta_net(self, block: DeltaNet, qkvz: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        pool, inputs = self._states.layers[block], (qkvz[:, None], gates[:, None])
        out, states = delta_net(block, self._weights.parameters, *inputs, pool.index_select(0, self._before))
        pool.index_copy_(0, self._after, states)
        return out[:, 0]

    def _attend(self, block: Attention, queries: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
        if block.window not in self._readers:
            self._readers[block.window] = self._reader(block.window)
        return self._readers[block.window](queries, held, block.scale)

    def _reader(self, window: int) -> _Reader:
        """Works out, once a pass, which keys the layers with this window see."""
        width, span = min(whole_splits(window) or self._table.shape[1], self._table.shape[1]), len(self._ages)
        oldest = (self._positions.clamp(max=window - 1) if window else self._positions)[:, None]
        if span and is_cheaper_in_place(span, width):
            foreign = self._ages > oldest
            return lambda queries, held, scale: attend_split(queries, held[:, :span, None], foreign, scale)
        hidden = torch.arange(width, device=oldest.device) > oldest
        attend, mask = (attend_fused, self._mask(hidden)) if width <= FUSED_WIDTH else (attend_split, hidden)
        rows = max(1, self._cache.capacity // width)  # Gather no more at once than a layer's cache holds.
        turns = [
            (slots.T.flatten(), own)
            for slots, own in zip(self._table[:, :width].split(rows), mask.split(rows), strict=True)
        ]

        def gathered(queries: torch.Tensor, held: torch.Tensor, scale: float) -> torch.Tensor:
            pairs = zip(queries.split(rows), turns, strict=True)
            return joined(
                [
                    attend(q, held.index_select(1, slots).unflatten(1, (width, -1)), own, scale)
                    for q, (slots, own) in pairs
                ]
            )

        return gathered

    def narrow(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return arrays


class Prompt(NamedTuple):
    """A sequence's part of a prefill."""

    slots: torch.Tensor  # All of them, by position.
    segments: list[Segment]  # Of its new tokens.
    kept: int  # How many of those need logits.

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)


class Prefill(Pass):
    """Several tokens for each sequence, end to end."""

    def __init__(
        self,
        weights: Weights,
        loras: Mapping[str, Lora],
        caches: Caches,
        tokens: Tokens,
        prompts: list[Prompt],
        kept: torch.Tensor,
    ) -> None:
        """`kept` lists the tokens that need logits, in order."""
        super().__init__(weights, loras, caches, tokens)
        self._prompts = prompts
        self._counts = [prompt.tokens for prompt in prompts]
        self._kept = kept
        self._masks: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def delta_net(self, block: DeltaNet, qkvz: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        pool, results = self._states.layers[block], []
        segments = [segment for prompt in self._prompts for segment in prompt.segments]
        parts = (tensor[None].split([segment.tokens for segment in segments], 1) for tensor in (qkvz, gates))
        for segment, own_qkvz, own_gates in zip(segments, *parts, strict=True):
            out, state = delta_net(block, self._weights.parameters, own_qkvz, own_gates, pool[segment.before, None])
            pool[segment.after] = state[0]
            results.append(out[0])
        return joined(results)

    def _attend(self, block: Attention, queries: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
        # Only SDPA's flash kernel knows GQA, and it takes no mask. So KV heads are the batch, and repeat by stride 0.
        if block.window not in self._masks:
            pairs = zip(self._prompts, self._positions.split(self._counts), strict=True)
            self._masks[block.window] = [self._slots_and_mask(*pair, block.window) for pair in pairs]
        results = []
        for own, (slots, mask) in zip(queries.split(self._counts), self._masks[block.window], strict=True):
            if len(own):
                seen = held.index_select(1, slots).transpose(1, 2)[:, :, None]
                keys, values = seen.expand(-1, -1, queries.shape[2], -1, -1)
                attended = scaled_dot_product_attention(own.permute(1, 2, 0, 3), keys, values, mask, scale=block.scale)
                results.append(attended.permute(2, 0, 1, 3).flatten(1))
        return joined(results)

    def _slots_and_mask(
        self, prompt: Prompt, positions: torch.Tensor, window: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots that any of a sequence's new tokens may see, and the mask over them."""
        first = max(0, len(prompt.slots) - prompt.tokens - window + 1) if window else 0
        keys, own = torch.arange(first, len(prompt.slots), device=positions.device), positions[:, None]
        hidden = (keys > own) | (keys <= own - window) if window else keys > own
        return prompt.slots[first:], self._mask(hidden)[None, None]

    def narrow(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert self._numbers is not None
        given = (self._numbers, self._positions, self._rotation, *arrays)
        self._numbers, self._positions, rotation, *kept = (array.index_select(0, self._kept) for array in given)
        self._set_rotation(rotation)
        self._counts, self._foreign, self._masks = [prompt.kept for prompt in self._prompts], {}, {}
        return tuple(kept)
