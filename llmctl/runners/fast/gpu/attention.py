"""Attention for one new token in each sequence, as a few products that fill a card however few the sequences are.

In both kinds, `queries` is [rows, KV heads, queries for each, head size], `keys_values` is
[2, width, rows, KV heads, head size], and the result is [rows, heads * head size].
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from llmctl.runners.fast.gpu.kv_cache import SPLIT

# Up to this many keys SDPA's one launch is quicker, though it gives a thread block to each KV head and no more.
FUSED_WIDTH = 512


def is_cheaper_in_place(span: int, width: int) -> bool:
    """Returns whether reading the pool's first `span` slots costs less than gathering `width` of them.

    Gathered slots are read, written and read again.
    """
    return width > FUSED_WIDTH and span <= 2 * width


def attend_fused(queries: Tensor, keys_values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attends with one call of SDPA. `mask` is [rows, width], and is added to the scores.

    The queries that share a KV head stand where a prompt's tokens would, so keys are never repeated for them.
    """
    keys, values = keys_values.permute(0, 2, 3, 1, 4)
    return scaled_dot_product_attention(queries, keys, values, mask[:, None, None], scale=scale).flatten(1)


def attend_split(queries: Tensor, keys_values: Tensor, is_masked: Tensor, scale: float) -> Tensor:
    """Attends with the keys shared out among many thread blocks, and copies none. `is_masked` is [rows, width]."""
    rows, kv_heads, group, head_size = queries.shape
    parts = keys_values.shape[1] // SPLIT
    keys, values = keys_values.flatten(2, 3)
    scores = _product_in_fp32(queries.flatten(0, 1), keys.permute(1, 2, 0)).view(rows, kv_heads * group, -1)
    weights = scores.mul_(scale).masked_fill_(is_masked[:, None], -torch.inf).softmax(-1)
    # A part takes every `parts`th key. That puts parts and heads at one stride, which a batched product needs.
    weights = weights.view(rows * kv_heads, group, SPLIT, parts).permute(3, 0, 1, 2)
    weights = weights.to(values.dtype, copy=True, memory_format=torch.contiguous_format).flatten(0, 1)
    return torch.bmm(weights, values.view(SPLIT, -1, head_size).transpose(0, 1)).view(parts, rows, -1).sum(0)


def _product_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Returns the batched product in fp32, since scores are too coarse in bf16, and Qwen2.5's overflow fp16."""
    if a.is_cpu or a.dtype == torch.float32:  # Only CUDA widens a result without widening its inputs.
        return torch.bmm(a.float(), b.float())
    return torch.bmm(a, b, out_dtype=torch.float32)
