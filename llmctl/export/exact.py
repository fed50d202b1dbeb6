"""Runs whole texts through a merged model in fp32, holding one matrix at a time.

The runners round activations, which moves their logits as far as Q8_0 does, so they could not measure it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from llmctl.export.merged_weights import MergedModel, pieces
from llmctl.models.blocks import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Mlp,
    Norm,
    Parameter,
    Projection,
    ShortConvolution,
    Table,
)
from llmctl.runners.fast import decoder
from llmctl.runners.fast.cpu.routing import route, sigmoid

Array = np.ndarray
# The constants of GELU's tanh approximation, written as a sigmoid.
_GELU_SCALE = 1.5957691216  # 2 * sqrt(2 / pi)
_GELU_CUBIC = 0.044715
_L2_NORM_EPS = 1e-6


@dataclass(frozen=True)
class HiddenStates:
    """A model, with the vectors that its head reads at some positions."""

    model: MergedModel
    values: Array


@dataclass(frozen=True)
class Divergence:
    """How two models differ. Each array has a value for each position."""

    kl: Array  # KL(first ‖ second), in nats.
    agrees: Array  # Both have the same likeliest token.
    logprobs: Array  # The first model's log-probabilities of the target tokens.


@np.errstate(all="ignore")  # The caller looks for what is not finite.
def hidden_states(
    model: MergedModel, texts: Sequence[Sequence[int]], wanted: Array, advance: Callable[[int], None]
) -> HiddenStates:
    """Runs the texts through the model, and returns the head's inputs at the `wanted` positions.

    `wanted` counts positions through all the texts. `advance` is called with 1 for each layer.
    """
    ops = _ExactOperations(model, texts, advance)
    hidden = decoder.forward(model.architecture, ops)
    return HiddenStates(model, ops.normalised(model.architecture.final_norm, hidden[wanted]))


@np.errstate(all="ignore")
def divergence(first: HiddenStates, second: HiddenStates, targets: Array) -> Divergence:
    """Compares two models' predictions, a slice of the vocabulary at a time: all the logits would take gigabytes."""
    first_summary = _LogitSummary()
    second_summary = _LogitSummary()
    gaps = []  # For each slice, the mean of first - second logit, weighted by the first model's probabilities in it.
    target_logits = np.zeros(len(targets))
    start = 0
    for first_rows, second_rows in zip(pieces(first.model.head), pieces(second.model.head), strict=True):
        first_logits = _logits(first, first_rows)
        second_logits = _logits(second, second_rows)
        first_summary.add(first_logits, start)
        second_summary.add(second_logits, start)
        probabilities = np.exp(first_logits - first_summary.log_sums[-1][:, None])
        gaps.append((probabilities * (first_logits - second_logits)).sum(1))
        stop = start + len(first_rows)
        in_slice = (start <= targets) & (targets < stop)
        target_logits[in_slice] = first_logits[in_slice, targets[in_slice] - start]
        start = stop
    first_total = first_summary.log_total()
    slice_probabilities = np.exp(np.array(first_summary.log_sums) - first_total)
    kl = (slice_probabilities * gaps).sum(0) - first_total + second_summary.log_total()
    agrees = first_summary.likeliest() == second_summary.likeliest()
    return Divergence(np.maximum(kl, 0), agrees, target_logits - first_total)


class _LogitSummary:
    """What is kept of one model's logits: for each slice of the vocabulary, a few values for each position."""

    def __init__(self) -> None:
        self.log_sums: list[Array] = []
        self._peaks: list[Array] = []
        self._peak_tokens: list[Array] = []

    def add(self, logits: Array, first_token: int) -> None:
        self.log_sums.append(_log_sum_exp(logits))
        self._peaks.append(logits.max(1))
        self._peak_tokens.append(first_token + logits.argmax(1))

    def log_total(self) -> Array:
        """Returns the logarithm of softmax's denominator at each position."""
        return _log_sum_exp(np.array(self.log_sums).T)

    def likeliest(self) -> Array:
        """Returns the likeliest token at each position."""
        best_slices = np.argmax(self._peaks, axis=0)
        return np.array(self._peak_tokens)[best_slices, np.arange(len(best_slices))]


def _logits(states: HiddenStates, head_rows: Array) -> Array:
    """Returns the logits of some rows of the head, in fp64, with the model's soft cap applied."""
    logits = (states.values @ head_rows.T).astype(np.float64)
    cap = states.model.architecture.logit_cap
    return cap * np.tanh(logits / cap) if cap else logits


def _log_sum_exp(x: Array) -> Array:
    peak = x.max(-1)
    return peak + np.log(np.exp(x - peak[..., None]).sum(-1))


def _activate(activation: Activation, x: Array) -> Array:
    if activation == "silu":
        return x * sigmoid(x)
    return x * sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))


def _rms_normalise(x: Array, eps: float) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps))


class _ExactOperations:
    """Implements `decoder.Operations` in numpy, with no KV cache. The texts' tokens lie one after another."""

    def __init__(self, model: MergedModel, texts: Sequence[Sequence[int]], advance: Callable[[int], None]) -> None:
        self._tensors = model.tensors
        self._advance = advance
        self._tokens = np.concatenate(texts)
        self._positions = np.concatenate([np.arange(len(text)) for text in texts])
        self._spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, texts))])]
        # Some layers project only queries, and read the keys and values of an earlier layer.
        self._shared_layers = {block.kv_layer for block in model.architecture.find(Attention) if block.projected == "q"}
        self._shared_kv: dict[int, tuple[Array, Array]] = {}

    def embed(self, table: Table) -> Array:
        read = self._tensors[f"{table.name}.weight"].read_rows
        assert read
        tokens, places = np.unique(self._tokens, return_inverse=True)
        rows = np.concatenate([read(token, token + 1) for token in tokens.tolist()])
        return rows[places] * np.float32(table.scale)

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
            x = _activate(gated, gate) * up
        out = np.empty((len(x), weights.rows), np.float32)
        for module, rows in weights.slices.items():
            out[:, rows] = x @ self._read(f"{module}.weight").T
            if weights.has_bias:
                out[:, rows] += self._read(f"{module}.bias")
        return out if add_to is None else add_to + out

    def attention(self, block: Attention, qkv: Array) -> Array:
        tokens = len(qkv)
        head_width = 2 * block.head_size if block.gated else block.head_size  # A gate follows each head's query.
        queries, projected_kv = np.split(qkv, [block.heads * head_width], axis=1)
        queries, gates = np.split(queries.reshape(tokens, block.heads, -1), [block.head_size], axis=2)
        queries = self._apply_rope(block, self.normalised(block.query_norm, queries))
        queries *= (block.rope.query_scales(self._positions) * np.float32(block.scale))[:, None, None]
        if block.projected == "q":
            keys, values = self._shared_kv[block.kv_layer]
        else:
            keys, values = self._keys_and_values(block, projected_kv)
        out = np.concatenate([_attend(queries[span], keys[span], values[span], block) for span in self._spans])
        if block.gated:
            out = out * sigmoid(gates)
        self._advance(1)
        return out.reshape(tokens, -1)

    def _keys_and_values(self, block: Attention, projected: Array) -> tuple[Array, Array]:
        parts = projected.reshape(len(projected), -1, block.kv_heads, block.head_size)
        keys = self._apply_rope(block, self.normalised(block.key_norm, parts[:, 0]))
        values = parts[:, -1]  # With only one part, the keys' projection gives the values too.
        if block.normalises_values and block.key_norm:
            values = _rms_normalise(values, block.key_norm.eps)
        if block.kv_layer in self._shared_layers:
            self._shared_kv[block.kv_layer] = keys, values
        return keys, values

    def _apply_rope(self, block: Attention, heads: Array) -> Array:
        cos, sin = np.split(block.rope.table(self._positions)[:, None], 2, axis=2)
        first, second, rest = np.split(heads, [block.rope.size // 2, block.rope.size], axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)

    def delta_net(self, block: DeltaNet, qkvz: Array, gates: Array) -> Array:
        taps = self._read(block.convolution.key)[:, 0]
        qkv, z = np.split(qkvz, [len(taps)], axis=1)
        key_width = block.key_heads * block.key_size
        q, k, v = np.split(_activate("silu", self._convolve(qkv, taps)), [key_width, 2 * key_width], axis=1)
        queries = _unit_key_heads(q, block) / np.float32(block.key_size**0.5)
        keys = _unit_key_heads(k, block)
        values = v.reshape(len(v), block.value_heads, -1)
        b, a = np.split(gates, 2, axis=1)
        strengths = sigmoid(b)
        rates = np.exp(self._read(block.decay.key)) * np.logaddexp(0, a + self._read(block.decay_bias.key))
        decays = np.exp(-rates)
        out = np.concatenate(
            [
                _delta_rule(queries[span], keys[span], values[span], strengths[span], decays[span])
                for span in self._spans
            ]
        )
        self._advance(1)
        return self.normalised(block.norm, out).reshape(z.shape) * _activate("silu", z)

    def short_convolution(self, block: ShortConvolution, bcx: Array) -> Array:
        b, c, x = np.split(bcx, 3, axis=1)
        self._advance(1)
        return c * self._convolve(b * x, self._read(block.convolution.key)[:, 0])

    def _convolve(self, x: Array, taps: Array) -> Array:
        """Applies a causal convolution to each channel. It never reaches back into the text before."""
        out = np.zeros_like(x)
        for back, tap in enumerate(taps.T[::-1]):
            out += np.roll(x, back, axis=0) * tap * (self._positions >= back)[:, None]
        return out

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

    def add(self, x: Array, add_to: Array) -> Array:
        return add_to + x

    def gate(self, activation: Activation, x: Array, inputs: Array, index: int) -> Array:
        return _activate(activation, x) * inputs.reshape(len(x), -1, x.shape[1])[:, index]

    def cap(self, x: Array, limit: float) -> Array:
        return limit * np.tanh(x / limit)

    def narrow(self, *arrays: Array) -> tuple[Array, ...]:
        return arrays

    def normalised(self, norm: Norm | None, x: Array) -> Array:
        if norm is None:
            return x
        weight = self._read(norm.weight.key)
        return (_rms_normalise(x.reshape(-1, len(weight)), norm.eps) * weight).reshape(x.shape)

    def _read(self, key: str) -> Array:
        return self._tensors[key].read()


def _attend(queries: Array, keys: Array, values: Array, block: Attention) -> Array:
    """Returns causal attention over one text. The arrays are [tokens, heads, size]."""
    queries_per_key = queries.shape[1] // keys.shape[1]
    keys = keys.repeat(queries_per_key, axis=1)
    values = values.repeat(queries_per_key, axis=1)
    positions = np.arange(len(queries))
    distances = np.subtract.outer(positions, positions)
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0)
    if block.score_cap:
        scores = block.score_cap * np.tanh(scores / block.score_cap)
    scores[:, (distances < 0) | (distances >= (block.window or len(queries)))] = -np.inf
    weights = np.exp(scores - _log_sum_exp(scores)[..., None])
    return (weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2)


def _unit_key_heads(x: Array, block: DeltaNet) -> Array:
    """Splits queries or keys into heads of length 1, with a copy of its key head for each value head."""
    heads = x.reshape(len(x), block.key_heads, -1).repeat(block.value_heads // block.key_heads, axis=1)
    return heads / np.sqrt((heads * heads).sum(-1, keepdims=True) + np.float32(_L2_NORM_EPS))


def _delta_rule(queries: Array, keys: Array, values: Array, strengths: Array, decays: Array) -> Array:
    """Runs Gated DeltaNet's recurrence over one text, a token at a time."""
    state = np.zeros((*keys.shape[1:], values.shape[2]), np.float32)  # [heads, key size, value size]
    out = np.empty_like(values)
    for n, (q, k, v) in enumerate(zip(queries[:, :, None], keys[:, :, None], values[:, :, None], strict=True)):
        state *= decays[n, :, None, None]
        state += k.transpose(0, 2, 1) * ((v - k @ state) * strengths[n, :, None, None])
        out[n] = (q @ state)[:, 0]
    return out
