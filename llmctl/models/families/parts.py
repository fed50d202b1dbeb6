"""What the families' files share: the blocks of a Llama layer, which each one varies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from llmctl.core import limits
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Activation, Attention, Experts, Layer, Mlp, Norm, Parameter, Projection, Table
from llmctl.models.names import EMBEDDING, FULL, LAYERS
from llmctl.models.rope import Rope

Config = dict[str, Any]

# Entries for `Family.allowed`.
SILU = {"hidden_act": ("silu", "swish")}
WHOLE_HEAD_ROPE = {"partial_rotary_factor": (1,)}


@dataclass(frozen=True)
class Family:
    """How to read the configs of one `model_type`."""

    describe: Callable[[Config], Architecture]
    defaults: Config  # What transformers' config class assumes for a field that is missing.
    # Fields that change the arithmetic but not the shapes, with the only values that `describe` stands for.
    allowed: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    stock_class: str | None = None  # Remote code whose class has this name is replaced by transformers' class.


def norm(config: Config, name: str, size: int | None = None, offset: float = 0) -> Norm:
    weight = Parameter(f"{name}.weight", (size or int(config["hidden_size"]),), offset)
    return Norm(weight, float(config.get("rms_norm_eps", 1e-6)))


def fused(block: str, rows: dict[str, int], columns: int, has_bias: bool = False) -> Projection:
    """Returns one projection for some modules of a block. `rows` gives each module's name and number of rows."""
    modules = {f"{block}.{name}": int(count) for name, count in rows.items()}
    name = "_".join(module.removesuffix("_proj") for module in rows)
    return Projection(f"{block}.{name}", modules, int(columns), has_bias)


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def layer_types(config: Config, other: str, period: int) -> list[str]:
    """Returns each layer's type, which must be FULL or `other`.

    If the config has no list, every `period`th layer is FULL.
    """
    count = config["num_hidden_layers"]
    types = config.get("layer_types") or [other if (i + 1) % period else FULL for i in range(count)]
    if len(types) < count or set(types) - {other, FULL}:
        raise ValueError("layer_types")
    return list(types[:count])


def attention(config: Config, index: int, rope: Rope, *, qkv_bias: bool | None = None, **variant: Any) -> Attention:
    """Returns the attention of layer `index`, as Llama has it. `variant` sets other fields of the block."""
    block = f"{LAYERS}.{index}.self_attn"
    hidden = config["hidden_size"]
    size = head_size(config)
    heads = int(config["num_attention_heads"])
    bias = bool(config.get("attention_bias"))
    kv_heads = int(config.get("num_key_value_heads") or heads)
    if heads % kv_heads:
        raise ValueError("head counts")
    rows = {"q": heads * size * (2 if variant.get("gated") else 1), "k": kv_heads * size, "v": kv_heads * size}
    projected = {f"{name}_proj": rows[name] for name in variant.get("projected", "qkv")}
    fields = {
        "qkv": fused(block, projected, hidden, bias if qkv_bias is None else qkv_bias),
        "output": fused(block, {"o_proj": hidden}, heads * size, bias),
        "scale": size**-0.5,
        "kv_layer": index,
    }
    return Attention(heads=heads, kv_heads=kv_heads, head_size=size, rope=rope, **fields | variant)


def head_norms(config: Config, index: int, offset: float = 0) -> dict[str, Any]:
    """Returns the `query_norm` and `key_norm` of layer `index`, as arguments for `attention`."""
    block = f"{LAYERS}.{index}.self_attn"
    size = head_size(config)
    return {
        "query_norm": norm(config, f"{block}.q_norm", size, offset),
        "key_norm": norm(config, f"{block}.k_norm", size, offset),
    }


def mlp(config: Config, block: str, width: int, activation: Activation = "silu", has_bias: bool = False) -> Mlp:
    hidden = config["hidden_size"]
    gate_up = fused(block, {"gate_proj": width, "up_proj": width}, hidden, has_bias)
    return Mlp(gate_up, fused(block, {"down_proj": hidden}, width, has_bias), activation)


def experts(config: Config, index: int, *, renormalises: bool, has_shared: bool) -> Experts:
    block = f"{LAYERS}.{index}.mlp"
    hidden = config["hidden_size"]
    chosen = int(config["num_experts_per_tok"])
    count = config.get("num_local_experts") or config["num_experts"]  # transformers saves it under the first name.
    if not 0 < chosen <= count <= limits.MODEL_EXPERTS // config["num_hidden_layers"]:
        raise ValueError("num_experts")
    return Experts(
        name=f"{block}.experts",
        router=fused(block, {"gate": count}, hidden),
        routed=tuple(mlp(config, f"{block}.experts.{n}", config["moe_intermediate_size"]) for n in range(count)),
        chosen=chosen,
        renormalises=renormalises,
        shared=mlp(config, f"{block}.shared_expert", config["shared_expert_intermediate_size"]) if has_shared else None,
        shared_gate=fused(block, {"shared_expert_gate": 1}, hidden) if has_shared else None,
    )


def layer(config: Config, index: int, offset: float = 0, **blocks: Any) -> Layer:
    """Returns a layer with a norm before the mixer and another before the MLP.

    `offset` is that of the norms' weights. `blocks` gives the mixer, and any field that differs from Llama's.
    """
    name = f"{LAYERS}.{index}"
    fields: dict[str, Any] = {
        "mixer_norm": norm(config, f"{name}.input_layernorm", offset=offset),
        "mlp_norm": norm(config, f"{name}.post_attention_layernorm", offset=offset),
    }
    if "mlp" not in blocks:
        fields["mlp"] = mlp(config, f"{name}.mlp", config["intermediate_size"])
    return Layer(index=index, **fields | blocks)


def model(config: Config, layers: Iterable[Layer], offset: float = 0, scale: float = 1, **more: Any) -> Architecture:
    """Returns the Architecture around some layers. `offset` is the final norm's, and `scale` the embedding's."""
    return Architecture(
        embedding=Table(EMBEDDING, int(config["vocab_size"]), int(config["hidden_size"]), scale),
        layers=tuple(layers),
        final_norm=norm(config, "model.norm", offset=offset),
        tied=bool(config.get("tie_word_embeddings")),
        context=int(config["max_position_embeddings"]),
        **more,
    )
