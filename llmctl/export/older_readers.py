"""Rewrites a merged folder's small files, so that programs on transformers 4 read them as transformers 5 does.

Those programs ignore fields that they do not know, so a model with only `rope_parameters` would run with the default
theta.
"""

from llmctl.core.request import Json
from llmctl.models.names import FULL, SLIDING

# What merging may change. In everything else, the base's own values stand.
_CHANGED = (
    "architectures",
    "model_type",
    "auto_map",
    "vocab_size",
    "vocab_size_per_layer_input",
    "tie_word_embeddings",
)
_DROPPED = ("quantization_config", "unsloth_fixed", "_name_or_path")


def model_config(saved: Json, original: Json) -> Json:
    """Returns the config to write. `saved` is what transformers wrote, and `original` is the base's."""
    if "text_config" not in saved and isinstance(original.get("text_config"), dict):  # Only that half was loaded.
        original = original["text_config"]
    config = saved | original | {key: saved[key] for key in _CHANGED if key in saved}
    for key, value in saved.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(original.get(key), dict):
            config[key] = model_config(value, original[key])
    if dtype := saved.get("dtype"):
        config |= {"dtype": dtype, "torch_dtype": dtype}
    if "num_local_experts" in config and str(config.get("model_type")).startswith("qwen"):
        config.setdefault("num_experts", config["num_local_experts"])
    has_only_older_rope = original.keys() & {"rope_theta", "rope_scaling"} and "rope_parameters" not in original
    if has_only_older_rope:
        config.pop("rope_parameters", None)
    elif not original.get("rope_scaling"):
        config |= _older_rope(config)
    return {key: value for key, value in config.items() if key not in _DROPPED}


def _older_rope(config: Json) -> Json:
    """Returns the fields in which transformers 4 reads what `rope_parameters` says."""
    rope = dict(config.get("rope_parameters") or {})
    older = {}
    if config.get("model_type") == "gemma3_text" and rope.keys() == {SLIDING, FULL}:
        older["rope_local_base_freq"] = rope[SLIDING]["rope_theta"]
        rope = dict(rope[FULL])
    if "rope_theta" not in rope:
        return {}
    older |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if config.get("model_type") == "phi3" and kind == "longrope":  # Its class takes these three fields, and no more.
        rope = {"type": kind, "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    return older if kind == "default" else older | {"rope_scaling": rope}


def tokenizer_config(config: Json, template: str | None) -> Json:
    """Returns the tokenizer's config with the template in it: Ollama and transformers 4.46 look nowhere else."""
    config = {key: value for key, value in config.items() if key != "chat_template"}
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # In transformers 4, this name is for a mapping.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if template:
        config["chat_template"] = template
    return config
