"""The blocks that models are made of. Every name is the one that transformers' text-only class gives the module."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

from llmctl.models.rope import Rope

Activation = Literal["silu", "gelu"]  # GELU is the tanh approximation.


@dataclass(frozen=True)
class Parameter:
    """A small tensor, which is never quantised."""

    key: str
    shape: tuple[int, ...]
    offset: float = 0  # Added to what is saved: some families save a norm's weights less one.


@dataclass(frozen=True)
class Table:
    """An embedding: a row for each token, which is multiplied by the scale."""

    name: str
    rows: int
    width: int
    scale: float = 1


@dataclass(frozen=True)
class Projection:
    """Linear modules that read the same input, fused into one matrix."""

    name: str
    modules: dict[str, int]  # Each module's number of rows, in order.
    columns: int
    has_bias: bool = False

    @cached_property
    def rows(self) -> int:
        return sum(self.modules.values())

    @property
    def slices(self) -> dict[str, slice]:
        """Each module's rows within the fused matrix."""
        ends = accumulate(self.modules.values())
        return {name: slice(end - rows, end) for (name, rows), end in zip(self.modules.items(), ends, strict=True)}


@dataclass(frozen=True)
class Norm:
    """An RMS norm. A row that is longer than the weights is normalised in groups of their length."""

    weight: Parameter
    eps: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """Causal attention. Heads are normalised, and then rotated by RoPE."""

    qkv: Projection
    output: Projection
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # Multiplies the attention scores.
    score_cap: float = 0  # The scaled scores become cap * tanh(score / cap); 0 is none.
    rope: Rope
    kv_layer: int  # The layer whose keys and values are read: its own, unless `projected` is "q".
    window: int = 0  # How many tokens a token sees, itself included; 0 is all.
    images_see_ahead: bool = False  # Each of an image's tokens also sees the later ones of that image.
    projected: Literal["qkv", "qk", "q"] = "qkv"  # What `qkv` gives. With "qk", the raw keys are the values too.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    normalises_values: bool = False  # Values get an RMS norm with no weights, and the key norm's eps.
    gated: bool = False  # Each query head is followed by as many gates, whose sigmoids multiply its output.


class Recurrent:
    """A mixer that keeps a state of fixed size for each sequence, in place of keys and values."""

    output: Projection
    convolution: Parameter

    @property
    def state_size(self) -> int:
        """The number of floats that a sequence keeps: the convolution's earlier inputs."""
        channels, _, taps = self.convolution.shape
        return channels * (taps - 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShortConvolution(Recurrent):
    """A gated causal convolution of each channel: c * convolution(b * x), with no activation."""

    input: Projection  # b, c and x, side by side.
    output: Projection
    convolution: Parameter  # [channels, 1, taps]; the last tap is the token's own.


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaNet(Recurrent):
    """Gated DeltaNet: linear attention, which keeps a state of fixed size in place of keys and values.

    Queries, keys and values go through a short causal convolution and SiLU, and queries and keys get length 1. Each
    value head has a state S of [key size, value size], and shares a key head with its neighbours. For each token:

        S *= exp(-exp(decay) * softplus(a + decay_bias))
        S += outer(k, (v - k @ S) * sigmoid(b))
        out = norm(q @ S / sqrt(key size)) * silu(z)
    """

    qkvz: Projection
    gates: Projection  # b, then a: one of each for a value head.
    output: Projection
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Parameter  # [channels, 1, taps]; the last tap is the token's own.
    decay: Parameter
    decay_bias: Parameter
    norm: Norm

    @property
    def state_size(self) -> int:
        """The number of floats that a sequence keeps: every S, and the convolution's earlier inputs."""
        return self.value_heads * self.key_size * self.value_size + super().state_size


@dataclass(frozen=True, eq=False)
class Mlp:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    gate_up: Projection
    down: Projection
    activation: Activation


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts:
    """A mixture of MLPs. A token goes through those with its highest softmax(router(x)), which weights their sum."""

    name: str  # The module that holds them.
    router: Projection
    routed: tuple[Mlp, ...]  # Named one by one, as transformers 4 had them; transformers 5 stacks their weights.
    chosen: int  # How many experts each token goes through.
    renormalises: bool  # The chosen weights are made to sum to one.
    shared: Mlp | None = None  # Every token goes through it too, weighted by sigmoid(shared_gate(x)).
    shared_gate: Projection | None = None

    @property
    def stacks(self) -> dict[str, list[Projection]]:
        """Every expert's part of each weight that transformers 5 stacks, by that weight's name and in its order."""
        return {"gate_up_proj": [mlp.gate_up for mlp in self.routed], "down_proj": [mlp.down for mlp in self.routed]}


@dataclass(frozen=True, eq=False)
class LayerEmbedding:
    """The source of every layer's own input.

    The inputs lie side by side in (table[token] + norm(projection(embedding))) * scale.
    """

    table: Table
    projection: Projection
    norm: Norm
    scale: float
    image_id: int = 0  # The row of the table that an image's tokens take.


@dataclass(frozen=True, eq=False)
class LayerInput:
    """The block that adds a layer's own input to x, as norm(output(activation(gate(x)) * input))."""

    gate: Projection
    output: Projection
    norm: Norm
    activation: Activation


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """One decoder layer.

    It computes x += after_mixer(mixer(mixer_norm(x))), and then the same with the MLP. Last, it adds its own input and
    multiplies x by its scale, if it has those.
    """

    index: int
    mixer_norm: Norm
    mixer: Attention | DeltaNet | ShortConvolution
    after_mixer: Norm | None = None
    mlp_norm: Norm
    mlp: Mlp | Experts
    after_mlp: Norm | None = None
    own_input: LayerInput | None = None
    scale: Parameter | None = None  # Only in a layer that ends with a norm.
