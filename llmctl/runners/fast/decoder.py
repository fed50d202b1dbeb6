"""The Llama-family decoder, over four operations that each device supplies."""

from typing import Any, Protocol

from llmctl.models.architecture import FINAL_NORM, Architecture, Layer, Projection

Array = Any  # [tokens, width], of the device's own kind.


class Operations(Protocol):
    """One step's tokens, with their positions, adapters and KV caches."""

    def embed(self) -> Array: ...

    def linear(
        self, weights: Projection, x: Array, *, norm: str | None = None, gated: bool = False, add_to: Array = None
    ) -> Array:
        """The projection with each token's LoRA. x first goes through the named RMS norm, or through SwiGLU."""

    def attention(self, layer: Layer, qkv: Array) -> Array:
        """Applies the head norms and RoPE, appends to the KV caches, and attends."""

    def narrow(self, *arrays: Array) -> tuple[Array, ...]:
        """Keeps just the tokens whose logits are wanted, in these arrays and in later operations."""


def forward(architecture: Architecture, ops: Operations) -> Array:
    """The last hidden state of each token whose logits are wanted."""
    hidden = ops.embed()
    for layer in architecture.layers:
        attended = ops.attention(layer, ops.linear(layer.qkv, hidden, norm=layer.attention_norm))
        if layer is architecture.layers[-1]:  # The other tokens have now written all that later ones will read.
            hidden, attended = ops.narrow(hidden, attended)
        hidden = ops.linear(layer.output, attended, add_to=hidden)
        gate_up = ops.linear(layer.gate_up, hidden, norm=layer.mlp_norm)
        hidden = ops.linear(layer.down, gate_up, gated=True, add_to=hidden)
    return hidden


def logits(architecture: Architecture, ops: Operations, hidden: Array) -> Array:
    return ops.linear(architecture.head, hidden, norm=FINAL_NORM)
