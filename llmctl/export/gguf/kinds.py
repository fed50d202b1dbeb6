"""llama.cpp's architectures: which one computes a model's description, and the metadata that says so.

Each has much built in that a description may vary. Whatever it would compute differently is refused.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Experts, Mlp, ShortConvolution
from llmctl.models.families import text_half
from llmctl.models.rope import Rope, plain_frequencies

Metadata = dict[str, Any]
_GEMMA3_PERIOD = 6  # Every sixth layer has full attention.
_GEMMA2_PERIOD = 2
_SMOLLM3_PERIOD = 4  # Every fourth layer has no RoPE.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_HUGE_ROPE_FACTOR = 1e30


@dataclass(frozen=True)
class Kind:
    """One of llama.cpp's architectures, with what it has built in."""

    name: str
    extra_metadata: Callable[[Architecture], Metadata] = lambda _: {}
    ropes: tuple[str, ...] = ("default", "linear", "yarn")  # The kinds of RoPE scaling that it has.
    biases: tuple[str, ...] = ()  # The modules that may have a bias, by the end of their names.
    pairs_neighbours: bool = False  # Its RoPE rotates a value with the next, not with its partner in the other half.
    has_windows: bool = False  # It has sliding-window attention.
    heads_fill_width: bool = False  # It takes a head's size to be the model's width over the number of heads.
    renormalises: bool | None = None  # Whether it scales the chosen experts' weights to sum to 1.
    needs_head: bool = False  # It cannot use the embedding as its head.


@dataclass(frozen=True)
class Described:
    """A model in llama.cpp's terms."""

    kind: Kind
    metadata: Metadata  # Without the architecture's name before each key.
    extra: dict[str, np.ndarray]  # Tensors that the model has no weights for.
    context: int
    notes: list[str] = field(default_factory=list)


def kind_of(config: Mapping[str, Any], *, reads_images: bool) -> Kind:
    """Returns the architecture for the language model that a config.json describes."""
    if reads_images and config.get("model_type") in _KINDS_WITH_IMAGES:
        return _KINDS_WITH_IMAGES[config["model_type"]]
    return KINDS[text_half(config)[1]["model_type"]]


def describe(kind: Kind, architecture: Architecture, context: int) -> Described:
    """Describes a model to llama.cpp. Raises Unsupported if llama.cpp would compute it differently."""
    blocks = architecture.find(Attention)
    full = next((block for block in blocks if not block.window), blocks[0])
    _refuse_unsupported(kind, architecture, full)
    context, notes = _usable_context(kind, architecture, context)
    mlps = [layer.mlp if isinstance(layer.mlp, Mlp) else layer.mlp.routed[0] for layer in architecture.layers]
    metadata = {
        "block_count": len(architecture.layers),
        "context_length": context,
        "embedding_length": architecture.hidden_size,
        "feed_forward_length": _by_layer([mlp.down.columns for mlp in mlps]),
        "attention.head_count": full.heads,
        "attention.head_count_kv": _by_layer([block.kv_heads for block in blocks]),
        "attention.key_length": full.head_size,
        "attention.value_length": full.head_size,
        "attention.layer_norm_rms_epsilon": architecture.final_norm.eps,
    }
    metadata |= _rope_metadata(kind, full.rope) | _expert_metadata(architecture) | kind.extra_metadata(architecture)
    return Described(kind, metadata, _rope_factors(kind, full.rope), context, notes)


def _usable_context(kind: Kind, architecture: Architecture, context: int) -> tuple[int, list[str]]:
    """Returns the longest context that llama.cpp computes as the model does, and a note for each cut."""
    notes = []
    window = min((block.window for block in architecture.find(Attention) if block.window), default=context)
    if window < context and not kind.has_windows:
        context = window
        notes.append(
            f"llama.cpp has no sliding window for this family, so the context is cut to its {window:,} tokens."
        )
    if architecture.long_after and architecture.long_after < context:
        context = architecture.long_after
        notes.append(f"The context is {context:,} tokens: with a longer one, llama.cpp stretches even a short prompt.")
    return context, notes


def query_factor(kind: Kind, architecture: Architecture, block: Attention) -> float:
    """Returns what the queries must be multiplied by, since llama.cpp guesses a Gemma's scale from its size."""
    if kind.name not in _GEMMA_27B_LAYERS:
        return 1
    is_largest = len(architecture.layers) == _GEMMA_27B_LAYERS[kind.name]
    assumed_size = architecture.hidden_size // block.heads if is_largest else block.head_size
    return round(block.scale * math.sqrt(assumed_size), 9)


def _refuse_unsupported(kind: Kind, architecture: Architecture, full: Attention) -> None:
    """Raises Unsupported, naming all that the model has and this architecture of llama.cpp's lacks."""
    biased = (module for projection in architecture.projections if projection.has_bias for module in projection.modules)
    mixtures = architecture.find(Experts)
    rope = full.rope
    usual_yarn = {"beta_fast": 32, "beta_slow": 1, "truncate": True} if rope.kind == "yarn" else {}
    lacks = {
        f"{rope.kind} RoPE scaling": rope.kind not in kind.ropes,
        "YaRN with these betas": any(rope.fields.get(key) not in (None, usual) for key, usual in usual_yarn.items()),
        "these biases": any(not module.endswith(kind.biases) for module in biased),
        "heads of this size": kind.heads_fill_width and full.heads * full.head_size != architecture.hidden_size,
        "dense layers among the experts'": 0 < len(mixtures) < len(architecture.layers),
        "this norm_topk_prob": any(block.renormalises != kind.renormalises for block in mixtures),
    }
    lacking = [feature for feature, is_lacking in lacks.items() if is_lacking]
    if lacking:
        raise _unsupported(kind.name, " or ".join(lacking))


def _unsupported(name: str, feature: str) -> Unsupported:
    return Unsupported(f"llama.cpp's {name} cannot have {feature}")


def _by_layer(values: list[int]) -> int | list[int]:
    """Returns one value if all the layers share it, and otherwise the list."""
    return values[0] if len(set(values)) == 1 else values


def _rope_metadata(kind: Kind, rope: Rope) -> Metadata:
    metadata: Metadata = {"rope.dimension_count": rope.size, "rope.freq_base": float(rope.fields["rope_theta"])}
    factor = float(rope.fields["factor"])
    if rope.kind in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": factor}
    if rope.kind in ("yarn", "longrope") or rope.query_growth:
        metadata["rope.scaling.original_context_length"] = int(rope.fields["original_max_position_embeddings"])
    if multiplier := _yarn_log_multiplier(kind, rope):
        metadata["rope.scaling.yarn_log_multiplier"] = multiplier
    # llama.cpp works out YaRN's scale by itself, and multiplies it by this.
    built_in_scale = _yarn_gain(factor, 1) / _yarn_gain(factor, multiplier) if rope.kind == "yarn" else 1
    scale = round(rope.scale / built_in_scale, 7)
    if scale != 1:
        metadata["rope.scaling.attn_factor"] = scale
    if rope.kind == "longrope":
        metadata["rope.scaling.type"] = rope.kind
    return metadata


def _yarn_log_multiplier(kind: Kind, rope: Rope) -> float:
    """Returns `mscale_all_dim` for Ministral 3, and otherwise 0, which means that there is none.

    From 0.30, Ollama sets this key from the `mscale_all_dim` that its older engine needs. A file that has it
    already is computed alike by all three.
    """
    is_read = kind.name == "mistral3" and rope.kind == "yarn"
    return float(rope.fields.get("mscale_all_dim") or 0) if is_read else 0


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _rope_factors(kind: Kind, rope: Rope) -> dict[str, np.ndarray]:
    """Returns the tensors by which llama.cpp divides each plain RoPE frequency."""
    plain = plain_frequencies(rope.fields["rope_theta"], rope.size)
    given = {"rope_freqs": rope.frequencies} if rope.kind == "llama3" or kind.name == "gemma4" else {}
    if rope.long_frequencies is not None:
        given = {"rope_factors_long": rope.long_frequencies, "rope_factors_short": rope.frequencies}
    with np.errstate(divide="ignore"):  # A pair that does not rotate has a frequency of 0.
        return {
            f"{name}.weight": np.minimum(plain / frequencies, _HUGE_ROPE_FACTOR).astype(np.float32)
            for name, frequencies in given.items()
        }


def _expert_metadata(architecture: Architecture) -> Metadata:
    block = next(iter(architecture.find(Experts)), None)
    if block is None:
        return {}
    metadata = {
        "expert_count": len(block.routed),
        "expert_used_count": block.chosen,
        "expert_feed_forward_length": block.routed[0].down.columns,
    }
    if block.shared:
        metadata["expert_shared_feed_forward_length"] = block.shared.down.columns
    return metadata


def _ministral3_metadata(architecture: Architecture) -> Metadata:
    rope = architecture.find(Attention)[0].rope
    # Ollama's own engine reads the second name, and the two mscales.
    growth = {"attention.temperature_scale": float(rope.query_growth), "rope.scaling_beta": float(rope.query_growth)}
    scales = {
        f"rope.scaling.{key}": float(rope.fields[key]) for key in ("mscale", "mscale_all_dim") if rope.fields.get(key)
    }
    return growth | scales


def _axes_metadata(architecture: Architecture) -> Metadata:
    """Returns how many of RoPE's pairs go by an image's time, height and width, and by a fourth axis that none has."""
    rope = architecture.find(Attention)[0].rope
    return {"rope.dimension_sections": [*rope.fields.get("mrope_section", (11, 11, 10)), 0][:4]}


def _qwen3_5_metadata(architecture: Architecture) -> Metadata:
    is_full = [isinstance(layer.mixer, Attention) for layer in architecture.layers]
    period = is_full.index(True) + 1
    is_regular = is_full == [(layer + 1) % period == 0 for layer in range(len(is_full))]
    block = next(iter(architecture.find(DeltaNet)), None)
    if block is None or not is_regular:
        raise _unsupported("qwen35", "this order of layers")
    if block.key_size != block.value_size:
        raise _unsupported("qwen35", "keys and values of different sizes")
    return _axes_metadata(architecture) | {
        "full_attention_interval": period,
        "ssm.conv_kernel": block.convolution.shape[2],
        "ssm.state_size": block.key_size,
        "ssm.group_count": block.key_heads,
        "ssm.time_step_rank": block.value_heads,
        "ssm.inner_size": block.value_heads * block.value_size,
    }


def _window_metadata(architecture: Architecture, name: str) -> Metadata:
    block = next((block for block in architecture.find(Attention) if block.window), None)
    if block is None or block.rope.kind != "default":
        raise _unsupported(name, "these sliding layers")
    return {"attention.sliding_window": block.window, "rope.freq_base_swa": float(block.rope.fields["rope_theta"])}


def _refuse_other_period(name: str, is_usual: list[bool], period: int) -> None:
    """Raises Unsupported unless the unusual layers are every `period`th, which is built into llama.cpp."""
    if is_usual != [(layer + 1) % period != 0 for layer in range(len(is_usual))]:
        raise _unsupported(name, "this order of layers")


def _smollm3_metadata(architecture: Architecture) -> Metadata:
    _refuse_other_period("smollm3", [block.rope.rotates for block in architecture.find(Attention)], _SMOLLM3_PERIOD)
    return {}


def _lfm2_metadata(architecture: Architecture) -> Metadata:
    block = next(iter(architecture.find(ShortConvolution)), None)
    if block is None:
        raise _unsupported("lfm2", "attention in every layer")
    # A layer with no KV heads is a convolution.
    kv_heads = [layer.mixer.kv_heads if isinstance(layer.mixer, Attention) else 0 for layer in architecture.layers]
    return {"attention.head_count_kv": kv_heads, "shortconv.l_cache": block.convolution.shape[2]}


def _gemma2_metadata(architecture: Architecture) -> Metadata:
    blocks = architecture.find(Attention)
    windows = _window_metadata(architecture, "gemma2")
    _refuse_other_period("gemma2", [bool(block.window) for block in blocks], _GEMMA2_PERIOD)
    if not (blocks[0].score_cap and architecture.logit_cap):
        raise _unsupported("gemma2", "scores or logits without a cap")
    return windows | {"attn_logit_softcapping": blocks[0].score_cap, "final_logit_softcapping": architecture.logit_cap}


def _gemma3_metadata(architecture: Architecture) -> Metadata:
    windows = _window_metadata(architecture, "gemma3")
    _refuse_other_period("gemma3", [bool(block.window) for block in architecture.find(Attention)], _GEMMA3_PERIOD)
    return windows | {"rope.local.freq_base": windows["rope.freq_base_swa"]}  # Ollama's name for it.


def _gemma4_metadata(architecture: Architecture) -> Metadata:
    blocks = architecture.find(Attention)
    windows = _window_metadata(architecture, "gemma4")
    sharing = [block for block in blocks if block.projected == "q"]
    writers = len(blocks) - len(sharing)
    # llama.cpp has a sharing layer read the last layer that writes keys, or if it slides, the last but one.
    reads_last_two = all(block.kv_layer == writers - (2 if block.window else 1) for block in sharing)
    if not reads_last_two:
        raise _unsupported("gemma4", "this sharing of keys and values")
    sliding_head_size = next(block.head_size for block in blocks if block.window)
    layer_input = architecture.layers[0].own_input
    return windows | {
        "attention.sliding_window_pattern": [bool(block.window) for block in blocks],
        "attention.shared_kv_layers": len(sharing),
        "embedding_length_per_layer_input": layer_input.gate.rows if layer_input else 0,
        "final_logit_softcapping": float(architecture.logit_cap),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), sliding_head_size
        ),
    }


_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA = Kind(
    "llama", ropes=("default", "linear", "yarn", "llama3", "longrope"), biases=("_proj",), pairs_neighbours=True
)
_GEMMA4 = Kind("gemma4", _gemma4_metadata, ("default", "proportional"), has_windows=True)
# By the names of `models.families.FAMILIES`.
KINDS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": Kind("mistral3", _ministral3_metadata, pairs_neighbours=True),
    "mixtral": replace(_LLAMA, renormalises=True),
    "qwen2": Kind("qwen2", biases=_QKV, heads_fill_width=True),
    "qwen3": Kind("qwen3"),
    "qwen2_moe": Kind("qwen2moe", biases=_QKV, heads_fill_width=True, renormalises=False, needs_head=True),
    "qwen3_moe": Kind("qwen3moe", renormalises=True),
    "qwen3_5_text": Kind("qwen35", _qwen3_5_metadata),
    "qwen3_5_moe_text": Kind("qwen35moe", _qwen3_5_metadata, renormalises=True),
    "gemma2": Kind("gemma2", _gemma2_metadata, ("default",), has_windows=True),
    "gemma3_text": Kind("gemma3", _gemma3_metadata, has_windows=True),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi3": Kind("phi3", lambda _: {"attention.sliding_window": 0}, ("default", "longrope"), heads_fill_width=True),
    "smollm3": Kind("smollm3", _smollm3_metadata, pairs_neighbours=True),
    "lfm2": Kind("lfm2", _lfm2_metadata, heads_fill_width=True),
}
# By the whole model's `model_type`: those whose text runs as in KINDS, and whose images need another architecture.
_KINDS_WITH_IMAGES = {
    "qwen2_5_vl": replace(KINDS["qwen2"], name="qwen2vl", extra_metadata=_axes_metadata),
    "qwen3_vl": Kind("qwen3vl", _axes_metadata),
}
