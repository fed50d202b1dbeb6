"""The decoder's operations over torch. None waits for the device or reads from the host, so a graph can hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from llmctl.models.blocks import Activation, Attention, DeltaNet, Norm, Parameter, ShortConvolution, Table
from llmctl.models.names import EMBEDDING
from llmctl.models.rope import Rope
from llmctl.runners.fast.gpu import delta_net
from llmctl.runners.fast.gpu.attention import FUSED_WIDTH, attend_fused, attend_split, is_cheaper_in_place
from llmctl.runners.fast.gpu.kv_cache import KvPool, whole_splits
from llmctl.runners.fast.gpu.linears import ACTIVATIONS, Linears
from llmctl.runners.fast.gpu.short_convolution import convolve
from llmctl.runners.fast.gpu.stacks import Lora
from llmctl.runners.fast.gpu.states import Segment, StatePool
from llmctl.runners.fast.gpu.weights import GpuWeights, joined

# Attends with the queries, a layer's KV cache and the scale of the scores.
_Attend = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]
_MASK_ALIGNMENT = 16  # SDPA's kernel wants each row of a mask to start at a multiple of this.


class TokenInputs(NamedTuple):
    """What a pass is told of each of its tokens. A row of zeros is harmless padding."""

    embedded: torch.Tensor  # [tokens, hidden], and beside that any per-layer embeddings.
    rotation: torch.Tensor  # [tokens, 2, the RoPEs' sizes]: what each multiplies a head by, and its swapped halves by.
    places: torch.Tensor  # [3, tokens]: positions, the slots to write, and the numbers of the adapters.


class Pools(NamedTuple):
    """All that is kept of the sequences between steps."""

    kv: KvPool
    states: StatePool


class Pass(Linears, ABC):
    """The part of decoder.Operations that Decode and Prefill share: all but how a token finds the earlier ones."""

    def __init__(self, weights: GpuWeights, loras: Mapping[str, Lora], pools: Pools, tokens: TokenInputs) -> None:
        self._positions, self._new_slots, adapter_numbers = tokens.places
        super().__init__(weights, weights.matrices, loras, adapter_numbers)
        self._cache, self._states = pools
        self._embedded = tokens.embedded
        self._set_rotation(tokens.rotation)

    def embed(self, table: Table) -> torch.Tensor:
        rows = self._embedded[:, : table.width] if table.name == EMBEDDING else self._embedded[:, -table.width :]
        return rows if table.scale == 1 else rows * table.scale

    def attention(self, block: Attention, qkv: torch.Tensor) -> torch.Tensor:
        heads, gates = _split_heads(block, qkv)
        queries = heads[:, : block.heads]
        # These are views of `heads`, and are changed in place.
        queries_and_keys, values = heads.tensor_split([block.heads + block.kv_heads], 1)
        if block.query_norm:
            normed = rms_norm(queries_and_keys, (block.head_size,), None, block.query_norm.eps)
            queries_and_keys.copy_(normed.mul_(self._weights.head_norms[block]))
        if block.normalises_values and block.key_norm:
            values.copy_(rms_norm(values, (block.head_size,), None, block.key_norm.eps))
        self._apply_rope(block.rope, queries_and_keys, queries)
        cached = self._cache.layers[block.kv_layer]
        if block.projected != "q":
            cached.index_copy_(1, self._new_slots, heads[:, block.heads :].unflatten(1, (2, -1)).transpose(0, 1))
        attended = self._attend(block, queries.unflatten(1, (block.kv_heads, -1)), cached)
        return attended if gates is None else attended * gates.sigmoid().flatten(1)

    def add_norm(self, norm: Norm, x: torch.Tensor, add_to: torch.Tensor, scale: Parameter | float = 1) -> torch.Tensor:
        y = self.normalise(norm, x).add_(add_to)
        if isinstance(scale, Parameter):
            return y.mul_(self._weights.parameters[scale.key])
        return y if scale == 1 else y.mul_(scale)

    def gate(self, activation: Activation, x: torch.Tensor, inputs: torch.Tensor, index: int) -> torch.Tensor:
        return ACTIVATIONS[activation](x).mul_(inputs.unflatten(1, (-1, x.shape[1]))[:, index])

    @abstractmethod
    def _attend(self, block: Attention, queries: torch.Tensor, cached: torch.Tensor) -> torch.Tensor:
        """Returns [tokens, heads * head size], from queries of [tokens, KV heads, queries for each, head size]."""

    def _set_rotation(self, rotation: torch.Tensor) -> None:
        ropes = self._weights.ropes
        parts = rotation.split([rope.size for rope in ropes], -1)
        self._rotation = rotation
        self._cos_and_sin = {rope: part.split(1, 1) for rope, part in zip(ropes, parts, strict=True)}

    def _apply_rope(self, rope: Rope, heads: torch.Tensor, queries: torch.Tensor) -> None:
        """Rotates `heads` in place. `queries` is their first part, which some models also scale by position."""
        cos, sin = self._cos_and_sin[rope]
        rotated = heads[..., : rope.size]
        swapped = rotated.roll(rope.size // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, sin)
        if rope.query_growth:
            periods = (self._positions // rope.growth_period).float()
            queries.mul_((1 + rope.query_growth * periods.log1p())[:, None, None])

    def _additive_mask(self, is_masked: torch.Tensor) -> torch.Tensor:
        """Returns a mask of 0 and minus infinity. Given booleans, SDPA would make this again in every layer."""
        rows, keys = is_masked.shape
        mask = self._embedded.new_zeros(rows, keys + -keys % _MASK_ALIGNMENT)[:, :keys]
        return mask.masked_fill_(is_masked, -torch.inf)


def _split_heads(block: Attention, qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the query, key and value heads side by side, as [tokens, heads, head size], and any output gates."""
    heads = qkv.view(len(qkv), -1, block.head_size)
    gates = None
    if block.gated:
        queries, gates = heads[:, : 2 * block.heads].unflatten(1, (-1, 2)).unbind(2)
        heads = torch.cat([queries, heads[:, 2 * block.heads :]], 1)
    if block.projected == "qk":  # The raw keys are the values too.
        heads = torch.cat([heads, heads[:, block.heads :]], 1)
    return heads, gates


class Decode(Pass):
    """A pass over one token for each sequence, in shapes that depend only on the table's."""

    def __init__(
        self,
        weights: GpuWeights,
        loras: Mapping[str, Lora],
        pools: Pools,
        tokens: TokenInputs,
        table: torch.Tensor,
        ages: torch.Tensor,
        advances: torch.Tensor,
    ) -> None:
        """Begins the pass. A row of `table` has a sequence's slots, newest first, so a window is its first columns.

        `ages` is empty, unless a lone sequence can be read in place. It then says how far back in that sequence each
        of the pool's first slots is. `advances` says for each row whether to update its recurrent state, which lies in
        the slot of the row's number.
        """
        super().__init__(weights, loras, pools, tokens)
        self._table = table
        self._ages = ages
        self._advances = advances
        self._attend_by_window: dict[int, _Attend] = {}

    def delta_net(self, block: DeltaNet, qkvz: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        state = delta_net.DeltaState(*self._states.view(block, 0, len(qkvz)))
        return delta_net.decode(block, self._weights.parameters, qkvz, gates, state, self._advances)

    def short_convolution(self, block: ShortConvolution, bcx: torch.Tensor) -> torch.Tensor:
        [state] = self._states.view(block, 0, len(bcx))
        output, later_inputs = convolve(self._weights.parameters[block.convolution.key], bcx[:, None], state)
        torch.where(self._advances[:, None, None], later_inputs, state, out=state)
        return output[:, 0]

    def narrow(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return arrays

    def _attend(self, block: Attention, queries: torch.Tensor, cached: torch.Tensor) -> torch.Tensor:
        if block.window not in self._attend_by_window:
            self._attend_by_window[block.window] = self._prepare_attention(block.window)
        return self._attend_by_window[block.window](queries, cached, block.scale)

    def _prepare_attention(self, window: int) -> _Attend:
        """Works out, once a pass, which keys the layers with this window see, and returns how they attend."""
        width = self._table.shape[1]
        oldest_age = self._positions[:, None]
        if window:
            width = min(width, whole_splits(window))
            oldest_age = oldest_age.clamp(max=window - 1)
        span = len(self._ages)
        if span and is_cheaper_in_place(span, width):
            is_masked = self._ages > oldest_age
            return lambda queries, cached, scale: attend_split(queries, cached[:, :span, None], is_masked, scale)
        return self._prepare_gathering(width, oldest_age)

    def _prepare_gathering(self, width: int, oldest_age: torch.Tensor) -> _Attend:
        """Returns attention over copies of the table's first `width` slots, for a group of rows at a time."""
        is_masked = torch.arange(width, device=oldest_age.device) > oldest_age
        is_fused = width <= FUSED_WIDTH
        attend = attend_fused if is_fused else attend_split
        mask = self._additive_mask(is_masked) if is_fused else is_masked
        group_rows = max(1, self._cache.capacity // width)  # Gather no more at once than a layer's cache holds.
        group_slots = [slots.T.flatten() for slots in self._table[:, :width].split(group_rows)]
        group_masks = mask.split(group_rows)

        def attend_in_groups(queries: torch.Tensor, cached: torch.Tensor, scale: float) -> torch.Tensor:
            groups = zip(queries.split(group_rows), group_slots, group_masks, strict=True)
            results = [
                attend(group, cached.index_select(1, slots).unflatten(1, (width, -1)), group_mask, scale)
                for group, slots, group_mask in groups
            ]
            return joined(results)

        return attend_in_groups


class PromptPart(NamedTuple):
    """A sequence's part of a prefill."""

    slots: torch.Tensor  # All of the sequence's KV slots, by position.
    segments: list[Segment]  # Its new tokens, cut at its snapshots.
    kept: int  # How many of its new tokens need logits.

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)


class ImageInputs(NamedTuple):
    """What a prefill is told of the tokens that stand for images."""

    rows: torch.Tensor  # Where those tokens lie among all of the pass's.
    embeddings: torch.Tensor  # A row for each of them.
    deepstack: list[torch.Tensor]  # As `embeddings`, to add to the output of each of the first layers.
    last_visible: torch.Tensor  # For every token of the pass: the last position that it sees where images see ahead.


class Prefill(Pass):
    """A pass over several tokens for each sequence, end to end."""

    def __init__(
        self,
        weights: GpuWeights,
        loras: Mapping[str, Lora],
        pools: Pools,
        tokens: TokenInputs,
        prompts: list[PromptPart],
        kept: torch.Tensor,
        images: ImageInputs | None = None,
    ) -> None:
        """`kept` lists the tokens that need logits, in order."""
        super().__init__(weights, loras, pools, tokens)
        self._prompts = prompts
        self._counts = [prompt.tokens for prompt in prompts]
        self._kept = kept
        self._images = images
        self._last_visible = images.last_visible if images else None
        # `_slots_and_mask` of each sequence, by the window and by whether images see ahead.
        self._visible: dict[tuple[int, bool], list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def embed(self, table: Table) -> torch.Tensor:
        rows = super().embed(table)
        if self._images and table.name == EMBEDDING:
            return rows.index_copy(0, self._images.rows, self._images.embeddings)
        return rows

    def deepstack(self) -> list[torch.Tensor]:
        """Returns the images' features for each of the first layers, with zeros for the other tokens."""
        if not self._images:
            return []
        return [
            features.new_zeros(len(self._embedded), features.shape[1]).index_copy_(0, self._images.rows, features)
            for features in self._images.deepstack
        ]

    def add(self, x: torch.Tensor, add_to: torch.Tensor) -> torch.Tensor:
        return add_to.add_(x)

    def delta_net(self, block: DeltaNet, qkvz: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        segments = [segment for prompt in self._prompts for segment in prompt.segments]
        lengths = [segment.tokens for segment in segments]
        results = []
        for segment, segment_qkvz, segment_gates in zip(
            segments, qkvz.split(lengths), gates.split(lengths), strict=True
        ):
            before = delta_net.DeltaState(*self._states.view(block, segment.before))
            after = delta_net.DeltaState(*self._states.view(block, segment.after))
            results.append(
                delta_net.prefill(block, self._weights.parameters, segment_qkvz, segment_gates, before, after)
            )
        return joined(results)

    def short_convolution(self, block: ShortConvolution, bcx: torch.Tensor) -> torch.Tensor:
        segments = [segment for prompt in self._prompts for segment in prompt.segments]
        results = []
        for segment, segment_bcx in zip(segments, bcx.split([segment.tokens for segment in segments]), strict=True):
            [before] = self._states.view(block, segment.before)
            [after] = self._states.view(block, segment.after)
            output, later_inputs = convolve(self._weights.parameters[block.convolution.key], segment_bcx[None], before)
            after.copy_(later_inputs)
            results.append(output[0])
        return joined(results)

    def narrow(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert self._adapter_numbers is not None
        self._adapter_numbers = self._adapter_numbers.index_select(0, self._kept)
        self._positions = self._positions.index_select(0, self._kept)
        if self._last_visible is not None:
            self._last_visible = self._last_visible.index_select(0, self._kept)
        self._set_rotation(self._rotation.index_select(0, self._kept))
        self._counts = [prompt.kept for prompt in self._prompts]
        self._rank_masks = {}
        self._visible = {}
        return tuple(array.index_select(0, self._kept) for array in arrays)

    def _attend(self, block: Attention, queries: torch.Tensor, cached: torch.Tensor) -> torch.Tensor:
        prompts = zip(queries.split(self._counts), self._visible_in(block), strict=True)
        results = [
            _attend_prompt(prompt_queries, cached.index_select(1, slots), mask, block.scale)
            for prompt_queries, (slots, mask) in prompts
            if len(prompt_queries)
        ]
        return joined(results)

    def _visible_in(self, block: Attention) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns `_slots_and_mask` of each sequence. They are made once a pass for each kind of layer."""
        last_visible = self._positions
        if block.images_see_ahead and self._last_visible is not None:
            last_visible = self._last_visible
        key = (block.window, last_visible is not self._positions)
        if key not in self._visible:
            parts = zip(
                self._prompts, self._positions.split(self._counts), last_visible.split(self._counts), strict=True
            )
            self._visible[key] = [self._slots_and_mask(*part, block.window) for part in parts]
        return self._visible[key]

    def _slots_and_mask(
        self, prompt: PromptPart, positions: torch.Tensor, last_visible: torch.Tensor, window: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the slots that any of a sequence's new tokens may see, and the mask over them."""
        first = max(0, len(prompt.slots) - prompt.tokens - window + 1) if window else 0
        key_positions = torch.arange(first, len(prompt.slots), device=positions.device)
        is_masked = key_positions > last_visible[:, None]
        if window:
            is_masked |= key_positions <= positions[:, None] - window
        return prompt.slots[first:], self._additive_mask(is_masked)[None, None]


def _attend_prompt(queries: torch.Tensor, keys_values: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """Attends for one sequence's tokens. `keys_values` is [2, slots, KV heads, head size].

    Only SDPA's flash kernel knows GQA, and it takes no mask. So KV heads are the batch, and repeat by a stride of 0.
    """
    keys, values = keys_values.transpose(1, 2)[:, :, None].expand(-1, -1, queries.shape[2], -1, -1)
    attended = scaled_dot_product_attention(queries.permute(1, 2, 0, 3), keys, values, mask, scale=scale)
    return attended.permute(2, 0, 1, 3).flatten(1)
