"""A dense Llama-family model's shape, read from its config as transformers reads it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmctl.models.rope import Rope, Unsupported, read_rope

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"

# What each config class assumes for a key that is missing.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


@dataclass(frozen=True)
class Projection:
    """Linear modules that read the same input, fused into one matrix."""

    name: str
    modules: dict[str, int]  # Each one's rows, in order.
    columns: int
    has_bias: bool = False

    @cached_property
    def rows(self) -> int:
        return sum(self.modules.values())


@dataclass(frozen=True)
class Layer:
    index: int
    qkv: Projection
    output: Projection
    gate_up: Projection
    down: Projection
    attention_norm: str
    mlp_norm: str
    head_norms: tuple[str, ...]  # Qwen3's, of queries and of keys.
    window: int  # 0 is none.


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    context: int
    tied: bool
    rope: Rope
    layers: tuple[Layer, ...]

    @cached_property
    def head(self) -> Projection:
        return Projection(HEAD, {HEAD: self.vocab_size}, self.hidden_size)

    @cached_property
    def projections(self) -> list[Projection]:
        """All but the head."""
        return [part for layer in self.layers for part in (layer.qkv, layer.output, layer.gate_up, layer.down)]

    @cached_property
    def norms(self) -> dict[str, int]:
        """Each one's size."""
        sizes = {FINAL_NORM: self.hidden_size}
        for layer in self.layers:
            sizes |= dict.fromkeys((layer.attention_norm, layer.mlp_norm), self.hidden_size)
            sizes |= dict.fromkeys(layer.head_norms, self.head_size)
        return sizes

    @property
    def parameters(self) -> int:
        tables = self.vocab_size * self.hidden_size * (1 if self.tied else 2)
        return tables + sum(self.norms.values()) + sum(p.rows * (p.columns + p.has_bias) for p in self.projections)


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Raises Unsupported for anything that the stock class would compute differently."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise Unsupported(f"it runs dense Llama, Mistral, Qwen2 and Qwen3 models, and this is {kind}")
    config = _DEFAULTS[kind] | config
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise Unsupported(f"the config's hidden_act is {config['hidden_act']}")
    for key in ("auto_map", "per_layer_config", "attention_chunk_size"):
        if config.get(key):
            raise Unsupported(f"the config sets {key}")
    if config.get("is_causal") is False:
        raise Unsupported("the config turns is_causal off")
    try:
        return _read(kind, config)
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Unsupported(f"the config has a missing or odd field ({error})") from error


def _read(kind: str, config: dict[str, Any]) -> Architecture:
    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    kv_heads = int(config.get("num_key_value_heads") or heads)
    head_size = int(config.get("head_dim") or hidden // heads)
    if heads % kv_heads or head_size % 2:
        raise ValueError("head counts")
    layers = (
        _layer(kind, config, i, heads * head_size, kv_heads * head_size) for i in range(config["num_hidden_layers"])
    )
    return Architecture(
        vocab_size=int(config["vocab_size"]),
        hidden_size=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=float(config.get("rms_norm_eps", 1e-6)),
        context=int(config["max_position_embeddings"]),
        tied=bool(config.get("tie_word_embeddings")),
        rope=read_rope(config, head_size),
        layers=tuple(layers),
    )


def _layer(kind: str, config: dict[str, Any], index: int, queries: int, keys: int) -> Layer:
    hidden, inner, prefix = int(config["hidden_size"]), int(config["intermediate_size"]), f"model.layers.{index}"
    attention_bias = kind in ("llama", "qwen3") and bool(config.get("attention_bias"))
    mlp_bias = kind == "llama" and bool(config.get("mlp_bias"))

    def fuse(block: str, rows: dict[str, int], columns: int, has_bias: bool) -> Projection:
        modules = {f"{prefix}.{block}.{name}_proj": count for name, count in rows.items()}
        return Projection(f"{prefix}.{block}.{'_'.join(rows)}", modules, columns, has_bias)

    return Layer(
        index=index,
        qkv=fuse("self_attn", {"q": queries, "k": keys, "v": keys}, hidden, attention_bias or kind == "qwen2"),
        output=fuse("self_attn", {"o": hidden}, queries, attention_bias),
        gate_up=fuse("mlp", {"gate": inner, "up": inner}, hidden, mlp_bias),
        down=fuse("mlp", {"down": hidden}, inner, mlp_bias),
        attention_norm=f"{prefix}.input_layernorm",
        mlp_norm=f"{prefix}.post_attention_layernorm",
        head_norms=(f"{prefix}.self_attn.q_norm", f"{prefix}.self_attn.k_norm") if kind == "qwen3" else (),
        window=_window(kind, config, index),
    )


def _window(kind: str, config: dict[str, Any], index: int) -> int:
    layer_type = config["layer_types"][index] if config.get("layer_types") else None
    if layer_type not in (None, "full_attention", "sliding_attention") or (layer_type and kind == "mistral"):
        raise Unsupported("the config sets layer_types")
    if kind == "mistral":
        return int(config["sliding_window"] or 0)
    if kind == "llama" or not config.get("use_sliding_window"):
        return 0
    slides = layer_type == "sliding_attention" if layer_type else index >= config["max_window_layers"]
    return int(config["sliding_window"] or 0) if slides else 0
