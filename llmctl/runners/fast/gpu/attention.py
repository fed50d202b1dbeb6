"""Attention for one new token in each sequence, as a few products that fill a card however few the sequences are."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from llmctl.runners.fast.gpu.kv_cache import SPLIT

# Up to here SDPA's one launch is quicker, though it gives a thread block to each KV head and no more.
FUSED_WIDTH = 512


def is_cheaper_in_place(span: int, width: int) -> bool:
    """Whether to read all of the pool's first `span` slots. Gathering `width` would read, write and read them again."""
    return width > FUSED_WIDTH and span <= 2 * width


def attend_fused(queries: Tensor, seen: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`queries` is [rows, KV heads, queries for each, head size], and `seen` is [2, width, rows, KV heads, head size].

    The queries that share a KV head stand where a prompt's tokens would, so keys are never repeated for them.
    """
    keys, values = seen.permute(0, 2, 3, 1, 4)
    return scaled_dot_product_attention(queries, keys, values, mask[:, None, None], scale=scale).flatten(1)


def attend_split(queries: Tensor, seen: Tensor, hidden: Tensor, scale: float) -> Tensor:
    """The same, with the keys shared out among many thread blocks. It only views `seen`, and copies none of it."""
    (rows, heads, group, size), parts = queries.shape, seen.shape[1] // SPLIT
    keys, values = seen.flatten(2, 3)
    scores = _product_in_fp32(queries.flatten(0, 1), keys.permute(1, 2, 0)).view(rows, heads * group, -1)
    chances = scores.mul_(scale).masked_fill_(hidden[:, None], -torch.inf).softmax(-1)
    # A part takes every `parts`th key. That puts parts and heads at one stride, which a batched product needs.
    chances = chances.view(rows * heads, group, SPLIT, parts).permute(3, 0, 1, 2)
    chances = chances.to(seen.dtype, copy=True, memory_format=torch.contiguous_format).flatten(0, 1)
    return torch.bmm(chances, values.view(SPLIT, -1, size).transpose(0, 1)).view(parts, rows, -1).sum(0)


def _product_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Scores are too coarse in bf16, and Qwen2.5's overflow fp16. Only CUDA widens a result without its inputs."""
    if a.is_cpu or a.dtype == torch.float32:
        return torch.bmm(a.float(), b.float())
    return torch.bmm(a, b, out_dtype=torch.float32)
