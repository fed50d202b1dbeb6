"""What a self-check runs: a few layers of a model, at their real widths. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmctl.core.precision import Precision
from llmctl.models.blocks import Attention, Layer, ShortConvolution
from llmctl.models.families import describe, text_half
from llmctl.models.names import CONVOLUTION, FULL, LINEAR, SLIDING
from llmctl.plan import Plan

VOCABULARY = 1024
CONTEXT = 1024
# The fields of a config that describe the model's files, and not its arithmetic.
_FILE_FIELDS = ("quantization_config", "auto_map", "architectures", "_name_or_path", "transformers_version")


@dataclass(frozen=True)
class CheckSpec:
    """The model that a self-check builds with random weights, and the device that runs it."""

    device: str
    config: dict[str, Any]  # From `miniature`.
    precision: Precision


def spec_for(plan: Plan) -> CheckSpec:
    precision = replace(plan.precision, skip_modules=None, prequantised=False)
    return CheckSpec(plan.device, miniature(plan.base.config or {}), precision)


def miniature(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of a model's text half, cut to a small vocabulary and the first layer of each kind.

    A model whose layers are all of one kind keeps its first two.
    """
    _, text_config = text_half(config)
    layers = describe(config).layers
    first_of_kind = {(_layer_type(layer), _shares_keys(layer), _has_rope(layer)): layer for layer in reversed(layers)}
    has_several_kinds = len(first_of_kind) > 1
    kept = sorted(first_of_kind.values(), key=lambda layer: layer.index) if has_several_kinds else layers[:2]

    fields = {name: value for name, value in text_config.items() if name not in _FILE_FIELDS and "dtype" not in name}
    fields |= {name: None for name in (*fields, "pad_token_id") if name.endswith("_token_id")}
    fields |= {name: VOCABULARY for name in fields if name.startswith("vocab_size")}
    fields |= {"num_hidden_layers": len(kept), "tie_word_embeddings": False}
    if has_several_kinds or fields.get("layer_types"):
        fields["layer_types"] = [_layer_type(layer) for layer in kept]
    fields.pop("tie_embedding", None)  # LFM2's name for tie_word_embeddings.
    if "no_rope_layer_interval" in fields:
        fields["no_rope_layers"] = [int(_has_rope(layer)) for layer in kept]
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = sum(map(_shares_keys, kept))
    if fields.get("per_layer_config"):
        overrides = {int(index): override for index, override in fields["per_layer_config"].items()}
        fields["per_layer_config"] = {
            str(position): overrides[layer.index] for position, layer in enumerate(kept) if layer.index in overrides
        }
    return fields


def _layer_type(layer: Layer) -> str:
    """Returns the name that a config's `layer_types` gives a layer."""
    if isinstance(layer.mixer, ShortConvolution):
        return CONVOLUTION
    if not isinstance(layer.mixer, Attention):
        return LINEAR
    return SLIDING if layer.mixer.window else FULL


def _has_rope(layer: Layer) -> bool:
    return isinstance(layer.mixer, Attention) and layer.mixer.rope.rotates


def _shares_keys(layer: Layer) -> bool:
    """Returns whether a layer reads the keys and values of an earlier one."""
    return isinstance(layer.mixer, Attention) and layer.mixer.projected == "q"
