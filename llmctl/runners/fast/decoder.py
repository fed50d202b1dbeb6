"""The one decoder: it walks a model's description, over the operations that each device supplies."""

from collections.abc import Sequence
from typing import Any, Protocol

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Layer,
    Norm,
    Parameter,
    Projection,
    ShortConvolution,
    Table,
)

Array = Any  # [tokens, width], of the device's own kind.


class Operations(Protocol):
    """One step's tokens, with their positions, adapters and caches.

    An operation may overwrite `add_to`, and any array that says so; other arrays stay as they are. A device needs
    only the operations of the models that `support.py` sends it.
    """

    def embed(self, table: Table) -> Array:
        """Returns each token's row, with its LoRA, times the table's scale.

        In the token embedding, an image's tokens get the vision tower's output instead.
        """

    def linear(
        self,
        weights: Projection,
        x: Array,
        *,
        norm: Norm | None = None,
        gated: Activation | None = None,
        add_to: Array = None,
    ) -> Array:
        """Returns the projection of x, with each token's LoRA, plus `add_to`.

        With `norm`, x is normalised first. With `gated`, x first becomes gated(its first half) * its second half.
        """

    def attention(self, block: Attention, qkv: Array) -> Array:
        """Applies the head norms and RoPE, appends to the KV cache, attends, and applies any gate. Overwrites qkv."""

    def delta_net(self, block: DeltaNet, qkvz: Array, gates: Array) -> Array:
        """Computes all of the block between its projections, and advances each sequence's state."""

    def short_convolution(self, block: ShortConvolution, bcx: Array) -> Array:
        """Computes all of the block between its projections, and advances each sequence's state."""

    def experts(self, block: Experts, x: Array, norm: Norm) -> Array:
        """Returns x + the block's result for norm(x). May overwrite x."""

    def add_norm(self, norm: Norm, x: Array, add_to: Array, scale: Parameter | float = 1) -> Array:
        """Returns (add_to + norm(x)) * scale."""

    def add(self, x: Array, add_to: Array) -> Array:
        """Returns add_to + x."""

    def gate(self, activation: Activation, x: Array, inputs: Array, index: int) -> Array:
        """Returns activation(x) times the `index`th run of as many columns in `inputs`. May overwrite x."""

    def cap(self, x: Array, limit: float) -> Array:
        """Returns limit * tanh(x / limit). May overwrite x."""

    def narrow(self, *arrays: Array) -> tuple[Array, ...]:
        """Keeps just the tokens whose logits are wanted, in these arrays and in later operations."""


def forward(architecture: Architecture, ops: Operations, deepstack: Sequence[Array] = ()) -> Array:
    """Runs every layer, and returns the last hidden state of each token whose logits are wanted.

    `deepstack` holds images' features to add to the output of each of the first layers, with zeros for text.
    """
    hidden = ops.embed(architecture.embedding)
    layer_inputs = []  # Empty, or one array with every layer's own input side by side.
    if block := architecture.layer_embedding:
        layer_inputs = [
            ops.add_norm(block.norm, ops.linear(block.projection, hidden), ops.embed(block.table), block.scale)
        ]
    for layer in architecture.layers:
        mixed = _mix_tokens(layer, ops, hidden)
        if layer is architecture.last_caching_layer:  # Tokens whose logits are not wanted have nothing more to add.
            hidden, mixed, *others = ops.narrow(hidden, mixed, *layer_inputs, *deepstack)
            deepstack = others[len(layer_inputs) :]
            layer_inputs = others[: len(layer_inputs)]
        hidden = _finish_layer(layer, ops, hidden, mixed, *layer_inputs)
        if layer.index < len(deepstack):
            hidden = ops.add(deepstack[layer.index], hidden)
    return hidden


def logits(architecture: Architecture, ops: Operations, hidden: Array) -> Array:
    result = ops.linear(architecture.head, hidden, norm=architecture.final_norm)
    return ops.cap(result, architecture.logit_cap) if architecture.logit_cap else result


def _mix_tokens(layer: Layer, ops: Operations, hidden: Array) -> Array:
    """Runs the part of a layer in which tokens see each other, up to the mixer's output projection."""
    block = layer.mixer
    norm = layer.mixer_norm
    if isinstance(block, Attention):
        return ops.attention(block, ops.linear(block.qkv, hidden, norm=norm))
    if isinstance(block, ShortConvolution):
        return ops.short_convolution(block, ops.linear(block.input, hidden, norm=norm))
    qkvz = ops.linear(block.qkvz, hidden, norm=norm)
    gates = ops.linear(block.gates, hidden, norm=norm)
    return ops.delta_net(block, qkvz, gates)


def _finish_layer(layer: Layer, ops: Operations, hidden: Array, mixed: Array, layer_inputs: Array = None) -> Array:
    """Runs the rest of a layer, which takes each token by itself, and returns the new hidden state."""
    if layer.after_mixer:
        hidden = ops.add_norm(layer.after_mixer, ops.linear(layer.mixer.output, mixed), hidden)
    else:
        hidden = ops.linear(layer.mixer.output, mixed, add_to=hidden)
    mlp = layer.mlp
    if isinstance(mlp, Experts):
        return ops.experts(mlp, hidden, layer.mlp_norm)
    gate_up = ops.linear(mlp.gate_up, hidden, norm=layer.mlp_norm)
    if not layer.after_mlp:
        return ops.linear(mlp.down, gate_up, gated=mlp.activation, add_to=hidden)
    down = ops.linear(mlp.down, gate_up, gated=mlp.activation)
    scale = layer.scale or 1
    input_block = layer.own_input
    if not input_block:
        return ops.add_norm(layer.after_mlp, down, hidden, scale)
    hidden = ops.add_norm(layer.after_mlp, down, hidden)
    gated = ops.gate(input_block.activation, ops.linear(input_block.gate, hidden), layer_inputs, layer.index)
    return ops.add_norm(input_block.norm, ops.linear(input_block.output, gated), hidden, scale)
