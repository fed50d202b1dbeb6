"""Attention over sequences that are packed end to end in one row, plugged into transformers' attention interface.

The arithmetic and the masks' rules stay the model's own; this only keeps each sequence to its own keys.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import sdpa_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa
from transformers.masking_utils import causal_mask_function

from llmctl.runners.device import lacks_flash
from llmctl.runners.hf.kv_cache import BatchKVCache

_NAME = "llmctl"


@dataclass
class AttentionMetadata:
    """Describes one call of attention: adjacent rows of a cache that each take the same number of new tokens."""

    kv: BatchKVCache
    rows: slice
    tokens: torch.Tensor  # [rows, new]: where the new tokens are in the packed row.
    positions: torch.Tensor  # [rows, new]: where they are in their sequences.
    memo: dict[Any, Any] = field(default_factory=dict)  # Results that every layer would otherwise work out again.

    def indices(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Returns `tokens`, `rows` and `positions` as tensors on a device."""
        if device not in self.memo:
            rows = torch.arange(self.rows.start, self.rows.stop)[:, None]
            self.memo[device] = tuple(index.to(device) for index in (self.tokens, rows, self.positions))
        return self.memo[device]

    def mask(self, rule: Callable[..., Any], like: torch.Tensor, sdpa: bool) -> tuple[slice, torch.Tensor | None]:
        """Returns the span of keys that any new token may see, and the mask over it, or None if SDPA needs none."""
        if (rule, like.device) not in self.memo:
            self.memo[rule, like.device] = self._make_mask(rule, like, sdpa)
        return self.memo[rule, like.device]

    def _make_mask(self, rule: Callable[..., Any], like: torch.Tensor, sdpa: bool) -> tuple[slice, torch.Tensor | None]:
        end = int(self.positions.max()) + 1
        zero = torch.zeros(1, 1, 1, 1, dtype=torch.long)  # For the batch and the head, which no rule here reads.
        visible = rule(zero, zero, self.positions[:, None, :, None], torch.arange(end)[None, None, None])
        start = int(visible.flatten(0, 2).any(0).int().argmax())
        visible = visible[..., start:]
        # With no mask, SDPA lets a single token see every key, and makes several tokens causal from the first key on.
        new_count = visible.shape[2]
        if new_count == 1:
            is_implied = bool(visible.all())
        else:
            is_implied = new_count == end and torch.equal(visible, torch.ones_like(visible).tril())
        if sdpa and is_implied:
            return slice(start, end), None
        mask = torch.zeros(visible.shape, dtype=like.dtype).masked_fill_(~visible, torch.finfo(like.dtype).min)
        return slice(start, end), mask.to(like.device)


@dataclass
class _Pass:
    """The forward pass that is running."""

    groups: list[AttentionMetadata]
    sdpa: bool
    layer: int = 0  # Counts calls, since some models run one module twice.


_current: ContextVar[_Pass] = ContextVar("pass")


@contextmanager
def packed_attention(model: Any, groups: list[AttentionMetadata]) -> Iterator[None]:
    """Has the model use this module's attention for one forward pass."""
    config = model.config.get_text_config()
    usual = config._attn_implementation
    token = _current.set(_Pass(groups, usual == "sdpa"))
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual
        _current.reset(token)


def _mask_rule(mask_function: Callable[..., Any] = causal_mask_function, **_: Any) -> Callable[..., Any]:
    """Returns the rule of a mask, causal or a sliding window, which transformers hands each layer as its mask."""
    return mask_function


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Adds a layer's new keys and values to the caches, and has each sequence attend to its own.

    query, key and value are [1, heads, tokens, head size]. The result is [1, tokens, heads, head size].
    """
    current = _current.get()
    attend = sdpa_attention_forward if current.sdpa else sys.modules[type(module).__module__].eager_attention_forward
    output = query.new_empty(query.shape[2], query.shape[1], value.shape[3])
    for group in current.groups:
        tokens, rows, positions = group.indices(query.device)
        span, mask = group.mask(attention_mask or causal_mask_function, query, current.sdpa)
        keys_and_values = []
        for index, new in enumerate((key, value), 2 * current.layer):
            cached = group.kv.tensor(index, new)
            cached[rows, :, positions] = new[0].transpose(0, 1)[tokens]
            keys_and_values.append(cached[group.rows, :, span])
        queries = query[0].transpose(0, 1)[tokens].transpose(1, 2)
        output[tokens] = attend(module, queries, *keys_and_values, mask, **options)[0]
    current.layer += 1
    return output[None], None


def _leaves_gqa_to_sdpa(mask: torch.Tensor | None, key: torch.Tensor, *others: Any) -> bool:
    """Returns whether SDPA may share key heads by itself, rather than be given copies.

    Without the flash kernel, only the math kernel takes `enable_gqa`, and that one holds every score in fp32.
    """
    return not lacks_flash(key) and use_gqa_in_sdpa(mask, key, *others)


sdpa_attention.use_gqa_in_sdpa = _leaves_gqa_to_sdpa
AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask_rule)
