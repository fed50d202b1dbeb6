"""What a self-check runs: a few layers of a model, at their real widths. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmctl.core.precision import Precision
from llmctl.models.blocks import Attention, Layer
from llmctl.models.families import describe, text_half
from llmctl.models.names import FULL, LINEAR, SLIDING
from llmctl.plan import Plan

VOCABULARY = 1024
CONTEXT = 1024
_OF_THE_FILES = ("quantization_config", "auto_map", "architectures", "_name_or_path", "transformers_version")


@dataclass(frozen=True)
class Trial:
    device: str
    config: dict[str, Any]
    precision: Precision


def trial_for(plan: Plan) -> Trial:
    precision = replace(plan.precision, skip_modules=None, prequantised=False)
    return Trial(plan.device, miniature(plan.base.config or {}), precision)


def miniature(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the text half, cut to a small vocabulary and the first layer of each kind, or the first two."""
    text, layers = text_half(config)[1], describe(config).layers
    firsts = {(_type(layer), _shares_keys(layer)): layer for layer in reversed(layers)}
    kept = sorted(firsts.values(), key=lambda layer: layer.index) if len(firsts) > 1 else layers[:2]
    fields = {name: value for name, value in text.items() if name not in _OF_THE_FILES and "dtype" not in name}
    fields |= {name: None for name in (*fields, "pad_token_id") if name.endswith("_token_id")}
    fields |= {name: VOCABULARY for name in fields if name.startswith("vocab_size")}
    fields |= {"num_hidden_layers": len(kept), "tie_word_embeddings": False}
    if len(firsts) > 1 or fields.get("layer_types"):
        fields["layer_types"] = [_type(layer) for layer in kept]
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = sum(map(_shares_keys, kept))
    if changes := {int(index): own for index, own in (fields.get("per_layer_config") or {}).items()}:
        fields["per_layer_config"] = {str(n): changes[x.index] for n, x in enumerate(kept) if x.index in changes}
    return fields


def _type(layer: Layer) -> str:
    if not isinstance(layer.mixer, Attention):
        return LINEAR
    return SLIDING if layer.mixer.window else FULL


def _shares_keys(layer: Layer) -> bool:
    return isinstance(layer.mixer, Attention) and layer.mixer.projected == "q"
