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
    """Adjacent rows of a cache that each take the same number of new tokens: one call of attention."""

    kv: BatchKVCache
    rows: slice
    tokens: torch.Tensor  # [rows, new]: where they are in the packed row.
    positions: torch.Tensor  # [rows, new]: where they are in their sequences.
    memo: dict[Any, Any] = field(default_factory=dict)  # What every layer would work out again.

    def indices(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        if device not in self.memo:
            rows = torch.arange(self.rows.start, self.rows.stop)[:, None]
            self.memo[device] = tuple(index.to(device) for index in (self.tokens, rows, self.positions))
        return self.memo[device]

    def mask(self, rule: Callable[..., Any], like: torch.Tensor, sdpa: bool) -> tuple[slice, torch.Tensor | None]:
        """The span of keys that any of the tokens may see, and the mask over it."""
        if (rule, like.device) not in self.memo:
            end, zero = int(self.positions.max()) + 1, torch.zeros(1, 1, 1, 1, dtype=torch.long)
            seen = rule(zero, zero, self.positions[:, None, :, None], torch.arange(end)[None, None, None])
            start = int(seen.flatten(0, 2).any(0).int().argmax())
            seen = seen[..., start:]
            new = seen.shape[2]
            implied = seen.all() if new == 1 else new == end and torch.equal(seen, torch.ones_like(seen).tril())
            mask = torch.zeros(seen.shape, dtype=like.dtype).masked_fill_(~seen, torch.finfo(like.dtype).min)
            self.memo[rule, like.device] = slice(start, end), None if sdpa and implied else mask.to(like.device)
        return self.memo[rule, like.device]


@dataclass
class _Pass:
    groups: list[AttentionMetadata]
    sdpa: bool
    layer: int = 0  # Counts calls, since some models run one module twice.


_current: ContextVar[_Pass] = ContextVar("pass")


@contextmanager
def packed_attention(model: Any, groups: list[AttentionMetadata]) -> Iterator[None]:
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
    """In place of a mask, each layer is handed the rule that it would be made from: causal, or a sliding window."""
    return mask_function


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """query, key and value are [1, heads, tokens, head size]; the result is [1, tokens, heads, head size]."""
    current = _current.get()
    attend = sdpa_attention_forward if current.sdpa else sys.modules[type(module).__module__].eager_attention_forward
    output = query.new_empty(query.shape[2], query.shape[1], value.shape[3])
    for group in current.groups:
        tokens, rows, positions = group.indices(query.device)
        span, mask = group.mask(attention_mask or causal_mask_function, query, current.sdpa)
        held = []
        for index, new in enumerate((key, value), 2 * current.layer):
            tensor = group.kv.tensor(index, new)
            tensor[rows, :, positions] = new[0].transpose(0, 1)[tokens]
            held.append(tensor[group.rows, :, span])
        queries = query[0].transpose(0, 1)[tokens].transpose(1, 2)
        output[tokens] = attend(module, queries, *held, mask, **options)[0]
    current.layer += 1
    return output[None], None


def _leaves_gqa_to_sdpa(mask: torch.Tensor | None, key: torch.Tensor, *others: Any) -> bool:
    """Without the flash kernel only the math one takes `enable_gqa`, and that holds every score in fp32."""
    return not lacks_flash(key) and use_gqa_in_sdpa(mask, key, *others)


sdpa_attention.use_gqa_in_sdpa = _leaves_gqa_to_sdpa
AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask_rule)
