"""Runs whole texts through a merged model in fp32, holding one matrix at a time.

The runners round activations, which moves their logits as far as Q8_0 does, so they could not measure it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from llmctl.export.merged_weights import Merged, pieces
from llmctl.models.blocks import Activation, Attention, DeltaNet, Experts, Mlp, Norm, Parameter, Projection, Table
from llmctl.runners.fast import decoder
from llmctl.runners.fast.cpu.routing import route, sigmoid

Array = np.ndarray


@dataclass(frozen=True)
class States:
    """What a model's head reads, at some positions."""

    model: Merged
    values: Array


@dataclass(frozen=True)
class Divergence:
    """Each has a value for each position."""

    kl: Array  # KL(first ‖ second), in nats.
    agrees: Array  # Both have the same likeliest token.
    logprobs: Array  # The first one's, of the targets.


@np.errstate(all="ignore")  # The caller looks for what is not finite.
def states(model: Merged, texts: Sequence[Sequence[int]], wanted: Array, advance: Callable[[int], None]) -> States:
    """`wanted` counts positions through all the texts. Advances by one for each layer."""
    ops = _Operations(model, texts, advance)
    hidden = decoder.forward(model.architecture, ops)
    return States(model, ops.normalised(model.architecture.final_norm, hidden[wanted]))


@np.errstate(all="ignore")
def divergence(first: States, second: States, targets: Array) -> Divergence:
    """A part of the vocabulary at a time, since all the logits would take gigabytes."""
    parts, start, picked = [], 0, np.zeros(len(targets))
    for rows in zip(pieces(first.model.head), pieces(second.model.head), strict=True):
        a, b = (_capped(each.values @ own.T, each.model) for each, own in zip((first, second), rows, strict=True))
        inside = (start <= targets) & (targets < start + a.shape[1])
        picked[inside] = a[inside, targets[inside] - start]
        total = _log_sum(a)
        gap = (np.exp(a - total[:, None]) * (a - b)).sum(1)
        parts.append((total, _log_sum(b), gap, a.max(1), b.max(1), start + a.argmax(1), start + b.argmax(1)))
        start += a.shape[1]
    ours, theirs, gaps, peaks_a, peaks_b, best_a, best_b = np.array(parts).transpose(1, 2, 0)
    total, every = _log_sum(ours), np.arange(len(targets))
    kl = (np.exp(ours - total[:, None]) * gaps).sum(1) - total + _log_sum(theirs)
    agrees = best_a[every, peaks_a.argmax(1)] == best_b[every, peaks_b.argmax(1)]
    return Divergence(np.maximum(kl, 0), agrees, picked - total)


def _capped(logits: Array, model: Merged) -> Array:
    cap, logits = model.architecture.logit_cap, logits.astype(np.float64)
    return cap * np.tanh(logits / cap) if cap else logits


def _log_sum(x: Array) -> Array:
    peak = x.max(-1)
    return peak + np.log(np.exp(x - peak[..., None]).sum(-1))


def _activated(activation: Activation, x: Array) -> Array:
    return x * sigmoid(x if activation == "silu" else 1.5957691216 * (x + 0.044715 * x * x * x))


def _unit(x: Array, eps: float) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps))


class _Operations:
    """`decoder.Operations`, with no cache: the texts lie one after another."""

    def __init__(self, model: Merged, texts: Sequence[Sequence[int]], advance: Callable[[int], None]) -> None:
        self._tensors, self._advance = model.tensors, advance
        self._tokens = np.concatenate(texts)
        self._positions = np.concatenate([np.arange(len(text)) for text in texts])
        self._spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, texts))])]
        self._shared = {block.kv_layer for block in model.architecture.find(Attention) if block.projected == "q"}
        self._kept: dict[int, tuple[Array, Array]] = {}

    def embed(self, table: Table) -> Array:
        read = self._tensors[f"{table.name}.weight"].read_rows
        assert read
        tokens, places = np.unique(self._tokens, return_inverse=True)
        return np.concatenate([read(token, token + 1) for token in tokens.tolist()])[places] * np.float32(table.scale)

    def linear(
        self,
        weights: Projection,
        x: Array,
        *,
        norm: Norm | None = None,
        gated: Activation | None = None,
        add_to: Array | None = None,
    ) -> Array:
        x = self.normalised(norm, x)
        if gated:
            gate, up = np.split(x, 2, axis=1)
            x = _activated(gated, gate) * up
        out = np.empty((len(x), weights.rows), np.float32)
        for module, rows in weights.slices.items():
            out[:, rows] = x @ self._read(f"{module}.weight").T
            out[:, rows] += self._read(f"{module}.bias") if weights.has_bias else 0
        return out if add_to is None else add_to + out

    def attention(self, block: Attention, qkv: Array) -> Array:
        count, size = len(qkv), block.head_size
        queries, rest = np.split(qkv, [block.heads * size * (1 + block.gated)], axis=1)
        queries, gates = np.split(queries.reshape(count, block.heads, -1), [size], axis=2)
        queries = self._turned(block, self.normalised(block.query_norm, queries))
        queries *= (block.rope.query_scales(self._positions) * np.float32(block.scale))[:, None, None]
        keys, values = self._kept[block.kv_layer] if block.projected == "q" else self._keys_and_values(block, rest)
        out = np.concatenate([_attend(queries[s], keys[s], values[s], block.window) for s in self._spans])
        self._advance(1)
        return (out * sigmoid(gates) if block.gated else out).reshape(count, -1)

    def _keys_and_values(self, block: Attention, projected: Array) -> tuple[Array, Array]:
        parts = projected.reshape(len(projected), -1, block.kv_heads, block.head_size)
        keys, values = self._turned(block, self.normalised(block.key_norm, parts[:, 0])), parts[:, -1]
        if block.normalises_values and block.key_norm:
            values = _unit(values, block.key_norm.eps)
        if block.kv_layer in self._shared:
            self._kept[block.kv_layer] = keys, values
        return keys, values

    def _turned(self, block: Attention, heads: Array) -> Array:
        cos, sin = np.split(block.rope.table(self._positions)[:, None], 2, axis=2)
        first, second, rest = np.split(heads, [block.rope.size // 2, block.rope.size], axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)

    def delta_net(self, block: DeltaNet, qkvz: Array, gates: Array) -> Array:
        taps, width = self._read(block.convolution.key)[:, 0], block.key_heads * block.key_size
        qkv, z = np.split(qkvz, [len(taps)], axis=1)
        mixed = np.zeros_like(qkv)
        for back, tap in enumerate(taps.T[::-1]):
            mixed += np.roll(qkv, back, axis=0) * tap * (self._positions >= back)[:, None]
        q, k, v = np.split(_activated("silu", mixed), [width, 2 * width], axis=1)
        q, k = (_length_one(each, block) for each in (q, k))
        b, a = np.split(gates, 2, axis=1)
        rate = np.exp(self._read(block.decay.key)) * np.logaddexp(0, a + self._read(block.decay_bias.key))
        inputs = (q / np.float32(block.key_size**0.5), k, v.reshape(len(v), block.value_heads, -1), sigmoid(b))
        out = np.concatenate([_recur(*(each[s] for each in (*inputs, np.exp(-rate)))) for s in self._spans])
        self._advance(1)
        return self.normalised(block.norm, out).reshape(z.shape) * _activated("silu", z)

    def experts(self, block: Experts, x: Array, norm: Norm) -> Array:
        inputs = self.normalised(norm, x)
        chosen, shares = route(block, self.linear(block.router, inputs))
        for expert in np.unique(chosen).tolist():
            rows, places = np.nonzero(chosen == expert)
            x[rows] += self._mlp(block.routed[expert], inputs[rows]) * shares[rows, places, None]
        if block.shared and block.shared_gate:
            x += self._mlp(block.shared, inputs) * sigmoid(self.linear(block.shared_gate, inputs))
        return x

    def _mlp(self, mlp: Mlp, x: Array) -> Array:
        return self.linear(mlp.down, self.linear(mlp.gate_up, x), gated=mlp.activation)

    def add_norm(self, norm: Norm, x: Array, add_to: Array, scale: Parameter | float = 1) -> Array:
        factor = self._read(scale.key) if isinstance(scale, Parameter) else np.float32(scale)
        return (add_to + self.normalised(norm, x)) * factor

    def gate(self, activation: Activation, x: Array, inputs: Array, index: int) -> Array:
        return _activated(activation, x) * inputs.reshape(len(x), -1, x.shape[1])[:, index]

    def cap(self, x: Array, limit: float) -> Array:
        return limit * np.tanh(x / limit)

    def narrow(self, *arrays: Array) -> tuple[Array, ...]:
        return arrays

    def normalised(self, norm: Norm | None, x: Array) -> Array:
        if norm is None:
            return x
        weight = self._read(norm.weight.key)
        return (_unit(x.reshape(-1, len(weight)), norm.eps) * weight).reshape(x.shape)

    def _read(self, key: str) -> Array:
        return self._tensors[key].read()


def _attend(queries: Array, keys: Array, values: Array, window: int) -> Array:
    """Each is [tokens, heads, size]."""
    keys, values = (each.repeat(queries.shape[1] // each.shape[1], axis=1) for each in (keys, values))
    back = np.subtract.outer(*[np.arange(len(queries))] * 2)
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0)
    scores[:, (back < 0) | (back >= (window or len(queries)))] = -np.inf
    return (np.exp(scores - _log_sum(scores)[..., None]) @ values.transpose(1, 0, 2)).transpose(1, 0, 2)


def _length_one(x: Array, block: DeltaNet) -> Array:
    """With a copy of its key head for each value head."""
    heads = x.reshape(len(x), block.key_heads, -1).repeat(block.value_heads // block.key_heads, axis=1)
    return heads / np.sqrt((heads * heads).sum(-1, keepdims=True) + np.float32(1e-6))


def _recur(queries: Array, keys: Array, values: Array, strengths: Array, decays: Array) -> Array:
    state, out = np.zeros((*keys.shape[1:], values.shape[2]), np.float32), np.empty_like(values)
    for n, (q, k, v) in enumerate(zip(queries[:, :, None], keys[:, :, None], values[:, :, None], strict=True)):
        state *= decays[n, :, None, None]
        state += k.transpose(0, 2, 1) * ((v - k @ state) * strengths[n, :, None, None])
        out[n] = (q @ state)[:, 0]
    return out
