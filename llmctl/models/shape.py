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


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    layers: int
    linear_parameters: int
    table_parameters: int  # The embeddings and the head.
    architecture: Architecture | None = None
    bare_parameters: int = 0  # Of the linear ones, those that loading never quantises.

    @property
    def parameters(self) -> int:
        """Without norms and biases."""
        return self.linear_parameters + self.table_parameters

    def memory(self, quant: str, float_bytes: int = 2, *, maps_tables: bool = False) -> int:
        """About how many bytes it takes to run. With `maps_tables`, per-layer embeddings stay on disk."""
        tables = self.table_parameters
        if maps_tables and self.architecture and (mapped := self.architecture.layer_embedding):
            tables -= mapped.table.rows * mapped.table.width
        floats = tables + self.bare_parameters
        quantised = self.linear_parameters - self.bare_parameters
        weights = quantised * _QUANT_BYTES.get(quant, float_bytes) + floats * float_bytes
        return int(weights * 1.05) + _WORKING_BYTES


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def first_count(config: Mapping[str, Any], *names: str) -> int:
    return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), 0)


def shape_of(config: Mapping[str, Any] | None) -> Shape | None:
    with suppress(Unsupported):
        model = describe(config or {})
        tables = sum(table.rows * table.width for table in model.find(Table))
        tables += 0 if model.tied else model.vocab_size * model.hidden_size
        linear = sum(map(math.prod, model.linears.values()))
        is_stored_quantised = (config or {}).get("quantization_config")  # Such files may have their experts so too.
        bare = 0 if is_stored_quantised else sum(math.prod(model.linears[name]) for name in model.bare_weights)
        return Shape(model.vocab_size, model.hidden_size, len(model.layers), linear, tables, model, bare)
    return _guess(config or {})


def _guess(config: Mapping[str, Any]) -> Shape | None:
    """From the names that most architectures give their sizes."""
    text = text_config(config)
    hidden = first_count(text, "hidden_size", "n_embd", "d_model")
    layers = first_count(text, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if not hidden or not layers:
        return None
    heads = first_count(text, "num_attention_heads", "n_head", "n_heads") or 1
    all_heads = heads + (first_count(text, "num_key_value_heads") or heads)
    attention = 2 * all_heads * (first_count(text, "head_dim") or hidden // heads)
    width = first_count(text, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner") or 4 * hidden
    if experts := first_count(text, "num_experts", "num_local_experts", "n_routed_experts"):
        width = experts * (first_count(text, "moe_intermediate_size") or width)
        width += first_count(text, "shared_expert_intermediate_size")
    is_gated = not any(name.startswith("layer_norm_eps") for name in text) or "rms_norm_eps" in text
    is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
    vocab = first_count(text, "vocab_size", "padded_vocab_size")
    linear = layers * hidden * (attention + width * (3 if is_gated else 2))
    return Shape(vocab, hidden, layers, linear, vocab * hidden * (1 if is_tied else 2))
