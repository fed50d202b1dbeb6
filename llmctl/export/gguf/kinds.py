"""llama.cpp's architectures: which one computes a model's description, and the metadata that says so.

Each has much built in that a description may vary. Whatever it would compute differently is refused.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Experts, Mlp
from llmctl.models.rope import Rope, plain_frequencies

Metadata = dict[str, Any]
_GEMMA3_PERIOD, _GEMMA3_27B_LAYERS = 6, 62


@dataclass(frozen=True)
class Kind:
    name: str
    own: Callable[[Architecture], Metadata] = lambda _: {}
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    biases: tuple[str, ...] = ()  # The modules that may have one, by the end of their names.
    pairs_neighbours: bool = False  # Its RoPE turns a value with the next, not with its partner in the other half.
    has_windows: bool = False
    heads_fill_width: bool = False  # It takes a head's size to be the width over their number.
    renormalises: bool | None = None  # What it does with the chosen experts' weights.
    needs_head: bool = False  # It cannot use the embedding for one.


@dataclass(frozen=True)
class Described:
    kind: Kind
    metadata: Metadata  # Without the architecture's name before each key.
    extra: dict[str, np.ndarray]  # Tensors that the model has no weights for.
    context: int
    notes: list[str] = field(default_factory=list)


def describe(family: str, architecture: Architecture, context: int) -> Described:
    """Raises Unsupported."""
    kind, blocks = KINDS[family], architecture.find(Attention)
    full, notes = next((block for block in blocks if not block.window), blocks[0]), []
    _check(kind, architecture, full)
    window = min((block.window for block in blocks if block.window and not kind.has_windows), default=context)
    if window < context:
        context = window
        notes.append(
            f"llama.cpp has no sliding window for this family, so the context is cut to its {window:,} tokens."
        )
    if (short := architecture.long_after) and short < context:
        context = short
        notes.append(f"The context is {short:,} tokens: with a longer one, llama.cpp stretches even a short prompt.")
    mlps = [layer.mlp for layer in architecture.layers]
    metadata = {
        "block_count": len(architecture.layers),
        "context_length": context,
        "embedding_length": architecture.hidden_size,
        "feed_forward_length": _by_layer([(m if isinstance(m, Mlp) else m.routed[0]).down.columns for m in mlps]),
        "attention.head_count": full.heads,
        "attention.head_count_kv": _by_layer([block.kv_heads for block in blocks]),
        "attention.key_length": full.head_size,
        "attention.value_length": full.head_size,
        "attention.layer_norm_rms_epsilon": architecture.final_norm.eps,
    }
    metadata |= _rope(kind, full.rope) | _experts(architecture) | kind.own(architecture)
    return Described(kind, metadata, _rope_factors(kind, full.rope), context, notes)


def query_factor(kind: Kind, architecture: Architecture, block: Attention) -> float:
    """What the queries must be multiplied by, since llama.cpp guesses Gemma 3's scale from its size."""
    if kind.name != "gemma3":
        return 1
    is_largest = len(architecture.layers) == _GEMMA3_27B_LAYERS
    return round(block.scale * math.sqrt(architecture.hidden_size // block.heads if is_largest else block.head_size), 9)


def _check(kind: Kind, architecture: Architecture, full: Attention) -> None:
    biased = (module for p in architecture.projections if p.has_bias for module in p.modules)
    mixtures, rope = architecture.find(Experts), full.rope
    usual_yarn = {"beta_fast": 32, "beta_slow": 1, "truncate": True} if rope.kind == "yarn" else {}
    lacks = {
        f"{rope.kind} RoPE scaling": rope.kind not in kind.ropes,
        "YaRN with these betas": any(rope.fields.get(key) not in (None, usual) for key, usual in usual_yarn.items()),
        "these biases": any(not module.endswith(kind.biases) for module in biased),
        "heads of this size": kind.heads_fill_width and full.heads * full.head_size != architecture.hidden_size,
        "dense layers among the experts'": 0 < len(mixtures) < len(architecture.layers),
        "this norm_topk_prob": any(block.renormalises != kind.renormalises for block in mixtures),
    }
    _require(kind.name, **{what: not is_lacking for what, is_lacking in lacks.items()})


def _require(name: str, **needs: bool) -> None:
    if unmet := [what for what, is_met in needs.items() if not is_met]:
        raise Unsupported(f"llama.cpp's {name} cannot have {' or '.join(unmet)}")


def _by_layer(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _rope(kind: Kind, rope: Rope) -> Metadata:
    metadata: Metadata = {"rope.dimension_count": rope.size, "rope.freq_base": float(rope.fields["rope_theta"])}
    factor, trained = float(rope.fields["factor"]), int(rope.fields["original_max_position_embeddings"])
    if rope.kind in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": factor}
    if rope.kind in ("yarn", "longrope") or rope.query_growth:
        metadata["rope.scaling.original_context_length"] = trained
    if multiplier := _yarn_log_multiplier(kind, rope):
        metadata["rope.scaling.yarn_log_multiplier"] = multiplier
    # llama.cpp works out YaRN's scale by itself, and multiplies it by this.
    own_scale = _yarn_gain(factor, 1) / _yarn_gain(factor, multiplier) if rope.kind == "yarn" else 1
    if (scale := round(rope.scale / own_scale, 7)) != 1:
        metadata["rope.scaling.attn_factor"] = scale
    return metadata | ({"rope.scaling.type": rope.kind} if rope.kind == "longrope" else {})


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
    """What llama.cpp divides each plain frequency by."""
    plain = plain_frequencies(rope.fields["rope_theta"], rope.size)
    given = {"rope_freqs": rope.frequencies} if rope.kind == "llama3" or kind.name == "gemma4" else {}
    if rope.long_frequencies is not None:
        given = {"rope_factors_long": rope.long_frequencies, "rope_factors_short": rope.frequencies}
    with np.errstate(divide="ignore"):  # A pair that does not turn gets a huge one.
        return {f"{name}.weight": np.minimum(plain / own, 1e30).astype(np.float32) for name, own in given.items()}


def _experts(architecture: Architecture) -> Metadata:
    if not (block := next(iter(architecture.find(Experts)), None)):
        return {}
    shared = {"expert_shared_feed_forward_length": block.shared.down.columns} if block.shared else {}
    counts = {"expert_count": len(block.routed), "expert_used_count": block.chosen}
    return counts | {"expert_feed_forward_length": block.routed[0].down.columns} | shared


def _ministral3(architecture: Architecture) -> Metadata:
    rope = architecture.find(Attention)[0].rope
    # Ollama's own engine reads the second name, and the two mscales.
    growth = {"attention.temperature_scale": float(rope.query_growth), "rope.scaling_beta": float(rope.query_growth)}
    scales = {
        f"rope.scaling.{key}": float(rope.fields[key]) for key in ("mscale", "mscale_all_dim") if rope.fields.get(key)
    }
    return growth | scales


def _qwen3_5(architecture: Architecture) -> Metadata:
    is_full = [isinstance(layer.mixer, Attention) for layer in architecture.layers]
    period, block = is_full.index(True) + 1, next(iter(architecture.find(DeltaNet)), None)
    is_regular = block is not None and is_full == [(n + 1) % period == 0 for n in range(len(is_full))]
    _require("qwen35", **{"this order of layers": is_regular})
    assert block
    _require("qwen35", **{"keys and values of different sizes": block.key_size == block.value_size})
    rope = architecture.find(Attention)[0].rope
    return {
        "full_attention_interval": period,
        "rope.dimension_sections": [*rope.fields.get("mrope_section", (11, 11, 10)), 0][:4],
        "ssm.conv_kernel": block.convolution.shape[2],
        "ssm.state_size": block.key_size,
        "ssm.group_count": block.key_heads,
        "ssm.time_step_rank": block.value_heads,
        "ssm.inner_size": block.value_heads * block.value_size,
    }


def _windows(architecture: Architecture, name: str) -> Metadata:
    block = next((block for block in architecture.find(Attention) if block.window), None)
    _require(name, **{"these sliding layers": block is not None and block.rope.kind == "default"})
    assert block
    return {"attention.sliding_window": block.window, "rope.freq_base_swa": float(block.rope.fields["rope_theta"])}


def _gemma3(architecture: Architecture) -> Metadata:
    blocks, windows = architecture.find(Attention), _windows(architecture, "gemma3")
    is_regular = all(bool(block.window) == bool((n + 1) % _GEMMA3_PERIOD) for n, block in enumerate(blocks))
    _require("gemma3", **{"this order of layers": is_regular})
    return windows | {"rope.local.freq_base": windows["rope.freq_base_swa"]}  # Ollama's name for it.


def _gemma4(architecture: Architecture) -> Metadata:
    blocks, windows = architecture.find(Attention), _windows(architecture, "gemma4")
    sharing = [block for block in blocks if block.projected == "q"]
    writers = len(blocks) - len(sharing)
    reads_last_two = all(block.kv_layer == writers - (2 if block.window else 1) for block in sharing)
    _require("gemma4", **{"this sharing of keys and values": reads_last_two})
    size, own = next(block.head_size for block in blocks if block.window), architecture.layers[0].own_input
    return windows | {
        "attention.sliding_window_pattern": [bool(block.window) for block in blocks],
        "attention.shared_kv_layers": len(sharing),
        "embedding_length_per_layer_input": own.gate.rows if own else 0,
        "final_logit_softcapping": float(architecture.logit_cap),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), size),
    }


_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA = Kind(
    "llama", ropes=("default", "linear", "yarn", "llama3", "longrope"), biases=("_proj",), pairs_neighbours=True
)
_GEMMA4 = Kind("gemma4", _gemma4, ("default", "proportional"), has_windows=True)
# By the names of `models.families.FAMILIES`.
KINDS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": Kind("mistral3", _ministral3, pairs_neighbours=True),
    "qwen2": Kind("qwen2", biases=_QKV, heads_fill_width=True),
    "qwen3": Kind("qwen3"),
    "qwen2_moe": Kind("qwen2moe", biases=_QKV, heads_fill_width=True, renormalises=False, needs_head=True),
    "qwen3_moe": Kind("qwen3moe", renormalises=True),
    "qwen3_5_text": Kind("qwen35", _qwen3_5),
    "qwen3_5_moe_text": Kind("qwen35moe", _qwen3_5, renormalises=True),
    "gemma3_text": Kind("gemma3", _gemma3, has_windows=True),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi3": Kind("phi3", lambda _: {"attention.sliding_window": 0}, ("default", "longrope"), heads_fill_width=True),
}
