"""The one decoder: it walks a model's description, over the operations that each device supplies."""

from typing import Any, Protocol

from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Activation, Attention, DeltaNet, Experts, Layer, Norm, Parameter, Projection, Table

Array = Any  # [tokens, width], of the device's own kind.


class Operations(Protocol):
    """One step's tokens, with their positions, adapters and caches.

    An operation may overwrite `add_to`, and any array that says so; other arrays stay as they are. A device needs
    only the operations of the models that `support.py` sends it.
    """

    def embed(self, table: Table) -> Array:
        """Each token's row, with its LoRA, times the table's scale."""

    def linear(
        self,
        weights: Projection,
        x: Array,
        *,
        norm: Norm | None = None,
        gated: Activation | None = None,
        add_to: Array = None,
    ) -> Array:
        """The projection with each token's LoRA. First x is normalised, or becomes gated(first half) * second half."""

    def attention(self, block: Attention, qkv: Array) -> Array:
        """Applies the head norms and RoPE, appends to the KV cache, attends, and applies any gate. Overwrites qkv."""

    def delta_net(self, block: DeltaNet, qkvz: Array, gates: Array) -> Array:
        """All of the block between its projections. It moves each sequence's state on."""

    def experts(self, block: Experts, x: Array, norm: Norm) -> Array:
        """x + the block's result for norm(x). May overwrite x."""

    def add_norm(self, norm: Norm, x: Array, add_to: Array, scale: Parameter | float = 1) -> Array:
        """(add_to + norm(x)) * scale."""

    def gate(self, activation: Activation, x: Array, inputs: Array, index: int) -> Array:
        """activation(x) times the `index`th run of as many columns in `inputs`. May overwrite x."""

    def cap(self, x: Array, limit: float) -> Array:
        """limit * tanh(x / limit). May overwrite x."""

    def narrow(self, *arrays: Array) -> tuple[Array, ...]:
        """Keeps just the tokens whose logits are wanted, in these arrays and in later operations."""


def forward(architecture: Architecture, ops: Operations) -> Array:
    """The last hidden state of each token whose logits are wanted."""
    hidden = ops.embed(architecture.embedding)
    inputs = []  # The layers' own, if they have any.
    if block := architecture.layer_embedding:
        inputs = [ops.add_norm(block.norm, ops.linear(block.projection, hidden), ops.embed(block.table), block.scale)]
    for layer in architecture.layers:
        mixed = _mix(layer, ops, hidden)
        if layer is architecture.last_writer:  # The other tokens have now written all that later ones will read.
            hidden, mixed, *inputs = ops.narrow(hidden, mixed, *inputs)
        hidden = _finish(layer, ops, hidden, mixed, *inputs)
    return hidden


def logits(architecture: Architecture, ops: Operations, hidden: Array) -> Array:
    result = ops.linear(architecture.head, hidden, norm=architecture.final_norm)
    return ops.cap(result, architecture.logit_cap) if architecture.logit_cap else result


def _mix(layer: Layer, ops: Operations, hidden: Array) -> Array:
    """The part of a layer in which tokens see each other."""
    block, norm = layer.mixer, layer.mixer_norm
    if isinstance(block, Attention):
        return ops.attention(block, ops.linear(block.qkv, hidden, norm=norm))
    return ops.delta_net(block, ops.linear(block.qkvz, hidden, norm=norm), ops.linear(block.gates, hidden, norm=norm))


def _finish(layer: Layer, ops: Operations, hidden: Array, mixed: Array, inputs: Array = None) -> Array:
    """The rest of a layer, which takes each token by itself."""
    if layer.after_mixer:
        hidden = ops.add_norm(layer.after_mixer, ops.linear(layer.mixer.output, mixed), hidden)
    else:
        hidden = ops.linear(layer.mixer.output, mixed, add_to=hidden)
    mlp, own, scale = layer.mlp, layer.own_input, layer.scale or 1
    if isinstance(mlp, Experts):
        return ops.experts(mlp, hidden, layer.mlp_norm)
    gate_up = ops.linear(mlp.gate_up, hidden, norm=layer.mlp_norm)
    if not layer.after_mlp:
        return ops.linear(mlp.down, gate_up, gated=mlp.activation, add_to=hidden)
    down = ops.linear(mlp.down, gate_up, gated=mlp.activation)
    if not own:
        return ops.add_norm(layer.after_mlp, down, hidden, scale)
    hidden = ops.add_norm(layer.after_mlp, down, hidden)
    gated = ops.gate(own.activation, ops.linear(own.gate, hidden), inputs, layer.index)
    return ops.add_norm(own.norm, ops.linear(own.output, gated), hidden, scale)
