"""The size of a model, from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DENSE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # Those whose every linear layer `Shape.linears` knows.
_QUANT_BYTES = {"nf4": 0.516, "fp4": 0.516, "int8": 1.03}  # For each weight, with its share of the scales.
_WORKING_BYTES = 500_000_000  # The libraries, activations and a short KV cache.


@dataclass(frozen=True)
class Shape:
    family: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head: int
    width: int  # Of the feed-forward block; of all its experts together.
    gated: bool
    tied: bool

    def linears(self) -> dict[str, tuple[int, int]]:
        """[out, in] of one layer's linears."""
        queries, values = self.heads * self.head, self.kv_heads * self.head
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (values, self.hidden),
            "self_attn.v_proj": (values, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            **({"mlp.gate_proj": (self.width, self.hidden)} if self.gated else {}),
            "mlp.up_proj": (self.width, self.hidden),
            "mlp.down_proj": (self.hidden, self.width),
        }

    @property
    def linear_parameters(self) -> int:
        return self.layers * sum(rows * columns for rows, columns in self.linears().values())

    @property
    def parameters(self) -> int:
        """Without norms and biases, and roughly for unusual architectures."""
        return self.linear_parameters + self.vocab * self.hidden * (1 if self.tied else 2)

    def memory(self, quant: str, float_bytes: int = 2) -> int:
        """About how many bytes it takes to run."""
        linear = self.linear_parameters
        weights = linear * _QUANT_BYTES.get(quant, float_bytes) + (self.parameters - linear) * float_bytes
        return int(weights * 1.05) + _WORKING_BYTES


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def first_count(config: Mapping[str, Any], *names: str) -> int:
    return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), 0)


def shape_of(config: Mapping[str, Any] | None) -> Shape | None:
    text = text_config(config or {})
    hidden = first_count(text, "hidden_size", "n_embd", "d_model")
    layers = first_count(text, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if not config or not hidden or not layers:
        return None
    heads = first_count(text, "num_attention_heads", "n_head", "n_heads") or 1
    width = first_count(text, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner") or 4 * hidden
    if experts := first_count(text, "num_experts", "num_local_experts", "n_routed_experts"):
        width = experts * (first_count(text, "moe_intermediate_size") or width)
        width += first_count(text, "shared_expert_intermediate_size")
    family = str(config.get("model_type"))
    return Shape(
        family=family,
        vocab=first_count(text, "vocab_size", "padded_vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=first_count(text, "num_key_value_heads") or heads,
        head=first_count(text, "head_dim") or (128 if family == "qwen3" else hidden // heads),
        width=width,
        gated=not any(name.startswith("layer_norm_eps") for name in text) or "rms_norm_eps" in text,
        tied=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings", family not in DENSE_FAMILIES))),
    )
