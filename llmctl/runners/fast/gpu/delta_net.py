"""Gated DeltaNet in torch, as models/blocks.py describes it. It works in fp32, as training does."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from llmctl.models.blocks import DeltaNet

_CHUNK = 64  # Tokens that are solved for together.


def delta_net(
    block: DeltaNet, parameters: Mapping[str, Tensor], qkvz: Tensor, gates: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """From [sequences, tokens, width] and [sequences, state size], the output and the new state."""
    channels = block.convolution.shape[0]
    matrices, earlier = state.tensor_split([block.value_heads * block.key_size * block.value_size], 1)
    matrices = matrices.unflatten(1, (block.value_heads, block.key_size, -1))
    qkv, z = qkvz.float().tensor_split([channels], -1)
    qkv, earlier = _convolve(parameters[block.convolution.key], qkv, earlier.unflatten(1, (-1, channels)))
    b, a = gates.float().transpose(1, 2)[..., None].chunk(2, 1)
    rate, bias = (parameters[vector.key][:, None, None] for vector in (block.decay, block.decay_bias))
    inputs = (*_heads(block, qkv), b.sigmoid(), -rate.exp() * softplus(a + bias))
    outputs = []
    for chunk in zip(*(tensor.split(_CHUNK, 2) for tensor in inputs), strict=True):
        output, matrices = (_one_token if chunk[0].shape[2] == 1 else _many_tokens)(matrices, *chunk)
        outputs.append(output)
    out = rms_norm(torch.cat(outputs, 2), (block.value_size,), parameters[block.norm.weight.key], block.norm.eps)
    out = out.transpose(1, 2).flatten(2) * silu(z)
    return out.to(qkvz.dtype), torch.cat([matrices.flatten(1), earlier.flatten(1)], 1)


def _convolve(weights: Tensor, x: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the inputs that later tokens will need."""
    inputs = torch.cat([earlier, x], 1)
    return silu((inputs.unfold(1, weights.shape[-1], 1) * weights[:, 0]).sum(-1)), inputs[:, x.shape[1] :]


def _heads(block: DeltaNet, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, as [sequences, value heads, tokens, size]."""
    qk, values = qkv.tensor_split([2 * block.key_heads * block.key_size], -1)
    qk = qk.unflatten(-1, (-1, 1, block.key_size))
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = qk.expand(-1, -1, -1, block.value_heads // block.key_heads, -1).flatten(2, 3).chunk(2, 2)
    values = values.unflatten(-1, (block.value_heads, -1))
    return queries.transpose(1, 2) * block.key_size**-0.5, keys.transpose(1, 2), values.transpose(1, 2)


def _one_token(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    state = state * decay.exp()
    state.addcmul_(k.mT, beta * (v - k @ state))  # Not `@`: torch gives an outer product to Triton, which compiles.
    return q @ state, state


def _many_tokens(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """What each token writes depends on what the earlier ones wrote, which makes a triangular system."""
    decayed = decay.cumsum(2)  # As a logarithm, since the chunk's start.
    between = (decayed - decayed.mT).tril().exp().tril()
    wanted = beta * (v - decayed.exp() * (k @ state))
    written = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    output = decayed.exp() * (q @ state) + (between * (q @ k.mT)) @ written
    last = decayed[:, :, -1:]
    return output, last.exp() * state + ((last - decayed).exp() * k).mT @ written
