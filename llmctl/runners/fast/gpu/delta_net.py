"""Gated DeltaNet in torch, as models/blocks.py describes it. It works in fp32, as training does."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from llmctl.models.blocks import DeltaNet

_CHUNK_TOKENS = 64  # The tokens of a prompt that are solved for together.
_UNIT_LENGTH_EPS = 1e-6
_LEAST_KEY = 1e-12  # Decoding divides by a key's entries. Raising one to this changes less than rounding does.


class DeltaState(NamedTuple):
    """Views of what one layer keeps of some sequences. Each head's state S is `row_scales * matrices`.

    The scales are kept apart so that `decode` can decay a matrix and add to it in a single operation.
    """

    matrices: Tensor  # [sequences, value heads, key size, value size]
    row_scales: Tensor  # [sequences, value heads, key size, 1]
    earlier_inputs: Tensor  # Of the convolution: [sequences, taps - 1, channels]


class _Heads(NamedTuple):
    """What tokens bring to the recurrence, each as [sequences, value heads, tokens, size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    beta: Tensor  # How strongly a token writes. Its size is 1.
    log_decay: Tensor  # The logarithm of the share of the state that a token keeps. Its size is 1.


def decode(
    block: DeltaNet, parameters: Mapping[str, Tensor], qkvz: Tensor, gates: Tensor, state: DeltaState, advances: Tensor
) -> Tensor:
    """Returns the output for one token of each sequence, and updates `state` in place.

    `qkvz` and `gates` are [sequences, width]. Where `advances` is false, a sequence's state is left exactly as it was.
    The matrices are far larger than all else here, so they are read twice and written once, and never copied.
    """
    heads, z, later_inputs = _prepare(block, parameters, qkvz[:, None], gates[:, None], state.earlier_inputs)
    decayed_scales = heads.log_decay.exp() * state.row_scales
    readers = torch.cat([heads.keys, heads.queries], 2) * decayed_scales.mT
    at_key, at_query = (readers @ state.matrices).chunk(2, 2)
    written = heads.beta * (heads.values - at_key)
    output = torch.addcmul(at_query, (heads.queries * heads.keys).sum(-1, keepdim=True), written)

    # The new S is decay * S + outer(key, written), which is key * (written + matrices * decayed_scales / key).
    # So the key becomes the row scales, and the bracket the matrices.
    key = heads.keys.mT
    key = torch.where(key.abs() < _LEAST_KEY, _LEAST_KEY, key)
    is_advanced = advances[:, None, None, None]
    factors = torch.where(is_advanced, decayed_scales / key, 1)
    torch.addcmul(torch.where(is_advanced, written, 0), state.matrices, factors, out=state.matrices)
    torch.where(is_advanced, key, state.row_scales, out=state.row_scales)
    torch.where(advances[:, None, None], later_inputs, state.earlier_inputs, out=state.earlier_inputs)
    return _gated_norm(block, parameters, output, z)[:, 0].to(qkvz.dtype)


def prefill(
    block: DeltaNet,
    parameters: Mapping[str, Tensor],
    qkvz: Tensor,
    gates: Tensor,
    before: DeltaState,
    after: DeltaState,
) -> Tensor:
    """Returns the output for one sequence's [tokens, width], from the state `before`, and writes `after`."""
    heads, z, later_inputs = _prepare(block, parameters, qkvz[None], gates[None], before.earlier_inputs)
    state = before.matrices * before.row_scales
    outputs = []
    for tensors in zip(*(tensor.split(_CHUNK_TOKENS, 2) for tensor in heads), strict=True):
        chunk = _Heads(*tensors)
        advance = _advance_one_token if chunk.keys.shape[2] == 1 else _advance_many_tokens
        output, state = advance(state, chunk)
        outputs.append(output)
    after.matrices.copy_(state)
    after.row_scales.fill_(1)
    after.earlier_inputs.copy_(later_inputs)
    return _gated_norm(block, parameters, torch.cat(outputs, 2), z)[0].to(qkvz.dtype)


def _prepare(
    block: DeltaNet, parameters: Mapping[str, Tensor], qkvz: Tensor, gates: Tensor, earlier_inputs: Tensor
) -> tuple[_Heads, Tensor, Tensor]:
    """Returns the heads of [sequences, tokens, width], their output gate z, and the inputs that later tokens need."""
    channels, _, taps = block.convolution.shape
    qkv, z = qkvz.tensor_split([channels], -1)
    inputs = torch.cat([earlier_inputs, qkv.float()], 1)
    convolved = silu((inputs.unfold(1, taps, 1) * parameters[block.convolution.key][:, 0]).sum(-1))
    b, a = gates.float().transpose(1, 2)[..., None].chunk(2, 1)
    log_rate = parameters[block.decay.key][:, None, None]
    bias = parameters[block.decay_bias.key][:, None, None]
    heads = _Heads(*_split_heads(block, convolved), b.sigmoid(), -log_rate.exp() * softplus(a + bias))
    return heads, z, inputs[:, qkv.shape[1] :]


def _split_heads(block: DeltaNet, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values, each as [sequences, value heads, tokens, size]."""
    qk, values = qkv.tensor_split([2 * block.key_heads * block.key_size], -1)
    qk = qk.unflatten(-1, (-1, 1, block.key_size))
    qk = qk * (qk.square().sum(-1, keepdim=True) + _UNIT_LENGTH_EPS).rsqrt()
    queries, keys = qk.expand(-1, -1, -1, block.value_heads // block.key_heads, -1).flatten(2, 3).chunk(2, 2)
    values = values.unflatten(-1, (block.value_heads, -1))
    return queries.transpose(1, 2) * block.key_size**-0.5, keys.transpose(1, 2), values.transpose(1, 2)


def _gated_norm(block: DeltaNet, parameters: Mapping[str, Tensor], output: Tensor, z: Tensor) -> Tensor:
    """Returns norm(output) * silu(z), as [sequences, tokens, width]."""
    normed = rms_norm(output, (block.value_size,), parameters[block.norm.weight.key], block.norm.eps)
    return normed.transpose(1, 2).flatten(2) * silu(z.float())


def _advance_one_token(state: Tensor, heads: _Heads) -> tuple[Tensor, Tensor]:
    """Returns the output and the new S. It avoids `@` for the outer product, which torch would compile with Triton."""
    state = state * heads.log_decay.exp()
    state.addcmul_(heads.keys.mT, heads.beta * (heads.values - heads.keys @ state))
    return heads.queries @ state, state


def _advance_many_tokens(state: Tensor, heads: _Heads) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the new S.

    What each token writes depends on what the earlier ones wrote, which makes a triangular system.
    """
    q, k, v, beta, log_decay = heads
    decayed = log_decay.cumsum(2)  # As a logarithm, since the chunk's start.
    between = (decayed - decayed.mT).tril().exp().tril()  # The decay from each token to each later one.
    wanted = beta * (v - decayed.exp() * (k @ state))
    written = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    output = decayed.exp() * (q @ state) + (between * (q @ k.mT)) @ written
    last = decayed[:, :, -1:]
    return output, last.exp() * state + ((last - decayed).exp() * k).mT @ written
