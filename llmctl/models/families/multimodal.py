"""The multimodal classes whose language model is one of the families, and how each reads that model's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmctl.models.families.parts import Config
from llmctl.models.rope import rope_fields, written_rope

# Of a Qwen2.5-VL config that has the language model's fields at its top level: those that are not that model's.
_OUTER_FIELDS = ("text_config", "vision_config", "architectures")


@dataclass(frozen=True)
class Multimodal:
    """How a multimodal class reads the config of its language model."""

    defaults: Config  # What it assumes for a missing field, where the family assumes otherwise.
    fixed: Config | None = None  # What holds whatever the config says.
    rope_defaults: Config | None = None  # As `defaults`, for the fields of `rope_parameters`.
    may_be_flat: bool = False  # Without a `text_config`, the language model's fields lie at the top level.

    def text_config(self, config: Mapping[str, Any]) -> Config:
        """Returns the language model's config, as its family reads it; or `config` itself, if it holds none."""
        inner = config.get("text_config")
        if inner is None and self.may_be_flat:
            inner = {name: value for name, value in config.items() if name not in _OUTER_FIELDS}
        if not isinstance(inner, dict):
            return dict(config)
        text = self.defaults | inner | (self.fixed or {})
        # Classes differ in which config they take this from. A checkpoint's own head, if it has one, is read anyway.
        ties = [part["tie_word_embeddings"] for part in (config, inner) if "tie_word_embeddings" in part]
        if ties:
            text["tie_word_embeddings"] = any(ties)
        return _with_rope_defaults(text, self.rope_defaults) if self.rope_defaults else text


def _with_rope_defaults(text: Config, defaults: Config) -> Config:
    """Returns a config with all that it says of RoPE in `rope_parameters`, and the gaps there filled in."""
    if not isinstance(written_rope(text), dict):
        return text  # The family refuses it.
    rope = defaults | rope_fields(text)
    rope.pop("type", None)  # The older name of `rope_type`.
    if rope["rope_type"] == "mrope":  # It says only that positions have three axes.
        rope["rope_type"] = "default"
    rope["mrope_interleaved"] = defaults["mrope_interleaved"]  # The class decides this, and never reads it.
    others = {name: value for name, value in text.items() if name != "rope_scaling"}
    return others | {"rope_parameters": rope}


_QWEN2_5_VL = Multimodal(
    defaults={"rope_theta": 1_000_000, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80},
    fixed={"model_type": "qwen2"},
    rope_defaults={"mrope_section": [16, 24, 24], "mrope_interleaved": False},
    may_be_flat=True,
)
_QWEN3_VL = Multimodal(
    defaults={"rope_theta": 500_000, "max_position_embeddings": 128_000},
    fixed={"model_type": "qwen3", "use_sliding_window": False},
    rope_defaults={"mrope_section": [24, 20, 20], "mrope_interleaved": True},
)
_SMOLVLM = Multimodal({"model_type": "llama", "num_attention_heads": 32})

# By `model_type`.
MULTIMODAL = {
    "mistral3": Multimodal({"model_type": "mistral", "tie_word_embeddings": True}),
    "qwen2_5_vl": _QWEN2_5_VL,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_5": Multimodal({"model_type": "qwen3_5_text"}),
    "qwen3_5_moe": Multimodal({"model_type": "qwen3_5_moe_text"}),
    "gemma3": Multimodal({"model_type": "gemma3_text"}),
    "gemma4": Multimodal({"model_type": "gemma4_text"}),
    "gemma4_unified": Multimodal({"model_type": "gemma4_unified_text"}),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}
