"""The size of a model, from its config alone: exact for the families, and a rough guess for any other."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Table
from llmctl.models.families import describe

_QUANT_BYTES = {"nf4": 0.516, "fp4": 0.516, "int8": 1.03}  # For each weight, with its share of the scales.
_WORKING_BYTES = 500_000_000  # The libraries, activations and a short KV cache.
_WEIGHT_MARGIN = 1.05


@dataclass(frozen=True)
class Shape:
    """A model's sizes. It has an `architecture` only if they are exact."""

    vocab: int
    hidden: int
    layers: int
    linear_parameters: int
    table_parameters: int  # The embeddings and the head.
    architecture: Architecture | None = None
    bare_parameters: int = 0  # The linear parameters that loading leaves unquantised.
    expert_parameters: int = 0  # Those of them that are in routed experts, which can be quantised on request.

    @property
    def parameters(self) -> int:
        """The number of parameters, without norms and biases."""
        return self.linear_parameters + self.table_parameters

    def memory(self, quant: str, float_bytes: int = 2, *, maps_tables: bool = False, expert_quant: str = "none") -> int:
        """Returns about how many bytes the model takes to run.

        With `maps_tables`, per-layer embeddings stay on disk.
        """
        tables = self.table_parameters
        layer_embedding = self.architecture.layer_embedding if self.architecture else None
        if maps_tables and layer_embedding:
            tables -= layer_embedding.table.rows * layer_embedding.table.width
        floats = tables + self.bare_parameters - self.expert_parameters
        quantised = self.linear_parameters - self.bare_parameters
        weights = quantised * _QUANT_BYTES.get(quant, float_bytes) + floats * float_bytes
        weights += self.expert_parameters * _QUANT_BYTES.get(expert_quant, float_bytes)
        return int(weights * _WEIGHT_MARGIN) + _WORKING_BYTES


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a multimodal config's `text_config`, or else the config itself."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def first_count(config: Mapping[str, Any], *names: str) -> int:
    """Returns the first of the named fields that is a positive integer, or 0."""
    return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), 0)


def shape_of(config: Mapping[str, Any] | None) -> Shape | None:
    """Returns a model's sizes, or None if its config does not give even its width and depth."""
    config = config or {}
    with suppress(Unsupported):
        model = describe(config)
        tables = sum(table.rows * table.width for table in model.find(Table))
        if not model.tied:
            tables += model.vocab_size * model.hidden_size
        linear = sum(map(math.prod, model.linears.values()))
        is_stored_quantised = config.get("quantization_config")  # Then the experts may be quantised too.
        bare = 0 if is_stored_quantised else sum(math.prod(model.linears[name]) for name in model.bare_weights)
        experts = sum(math.prod(model.linears[name]) for name in model.expert_weights) if bare else 0
        return Shape(model.vocab_size, model.hidden_size, len(model.layers), linear, tables, model, bare, experts)
    return _guess(config)


def _guess(config: Mapping[str, Any]) -> Shape | None:
    """Estimates the sizes of an unknown architecture, from the names that most configs give them."""
    text = text_config(config)
    hidden = first_count(text, "hidden_size", "n_embd", "d_model")
    layers = first_count(text, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if not hidden or not layers:
        return None
    heads = first_count(text, "num_attention_heads", "n_head", "n_heads") or 1
    kv_heads = first_count(text, "num_key_value_heads") or heads
    head_size = first_count(text, "head_dim") or hidden // heads
    attention = 2 * (heads + kv_heads) * head_size  # Queries and output; keys and values.
    width = first_count(text, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner") or 4 * hidden
    if experts := first_count(text, "num_experts", "num_local_experts", "n_routed_experts"):
        width = experts * (first_count(text, "moe_intermediate_size") or width)
        width += first_count(text, "shared_expert_intermediate_size")
    # Models with an RMS norm mostly have a gated MLP, and those with a layer norm a plain one.
    has_layer_norm = any(name.startswith("layer_norm_eps") for name in text)
    is_gated = "rms_norm_eps" in text or not has_layer_norm
    is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
    vocab = first_count(text, "vocab_size", "padded_vocab_size")
    linear = layers * hidden * (attention + width * (3 if is_gated else 2))
    return Shape(vocab, hidden, layers, linear, vocab * hidden * (1 if is_tied else 2))
