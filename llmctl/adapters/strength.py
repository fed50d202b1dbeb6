"""Scales an adapter's update, for --strength. Runners and exports get an ordinary adapter, and know nothing of it.

At strength X, each weight is the base's plus X times what training added. An adapter whose update cannot be told
without the base's weights is refused, since scaling only a part of it would give some other model.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.fit import TOKEN_TABLES
from llmctl.adapters.peft_config import rewriting_init
from llmctl.adapters.second_file import second_files
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError
from llmctl.files.tensors import Tensor, floats

NOT_SCALABLE = "not_scalable"

# The methods that can be scaled, and the tensors that make up each one's update of a module.
_UPDATE_PARTS = {
    "LORA": {"lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_embedding_A", "lora_embedding_B"},
    "ADALORA": {"lora_A", "lora_B", "lora_E"},
    "IA3": {"ia3_l"},
}
_USE_A_CHECKPOINT = "Run it at strength 1. An earlier checkpoint is nearer to the base: try `compare --checkpoints`."


def at_strength(adapter: Adapter, strength: float) -> Adapter:
    """Returns the adapter with its update multiplied by `strength`. Raises LlmctlError if that cannot be done."""
    if strength == 1:
        return adapter
    _check_method(adapter)
    _check_tensors(adapter)
    config = adapter.config
    tensors = adapter.tensors
    if config["peft_type"] == "LORA":
        config = _with_scaled_alphas(config, strength)
    elif config["peft_type"] == "ADALORA":  # peft takes an AdaLoRA's alpha of 0 to mean that none is set.
        tensors = _with_scaled_part(tensors, "lora_E", strength, neutral=0)
    else:  # IA3 multiplies by a vector, which starts as ones.
        tensors = _with_scaled_part(tensors, "ia3_l", strength, neutral=1)
    scaled_digest = digest(adapter.digest, float(strength))
    return replace(adapter, config=config, tensors=tensors, digest=scaled_digest, strength=strength)


def is_scalable(adapter: Adapter) -> bool:
    """Returns whether the adapter can run at another strength. One with a head cannot: that was trained whole."""
    try:
        _check_method(adapter)
        _check_tensors(adapter)
    except LlmctlError:
        return False
    return not adapter.head


def frozen_tables(adapter: Adapter) -> list[str]:
    """Returns the keys of the embedding and head that peft saved without training them.

    peft saves the base's own tables if the vocabulary was resized, or if a table has a LoRA. They hold no update.
    """
    config = adapter.config
    is_tied_to_trained = config.get("ensure_weight_tying") and config.get("modules_to_save")
    if adapter.format != "peft" or is_tied_to_trained or second_files(adapter.path):
        return []
    frozen = []
    for key in adapter.tensors:
        module, part = keys.split(key)
        is_table = module.endswith(TOKEN_TABLES) and part in ("weight", "base_layer.weight")
        if is_table and not keys.is_saved_whole(module, config):
            frozen.append(key)
    return frozen


def _check_method(adapter: Adapter) -> None:
    """Raises LlmctlError unless the adapter's config describes an update that is simply added to the base."""
    config = adapter.config
    if config["peft_type"] not in _UPDATE_PARTS:
        raise _refusal(adapter, f"it is {config['peft_type']}, and only LoRA, AdaLoRA and IA3 can be scaled")
    if config.get("use_dora"):
        raise _refusal(adapter, "it is a DoRA, whose magnitudes replace the base's instead of adding to them")
    if init := rewriting_init(config):
        fix = f"Put the adapter as saved before training in the run's {init}_init folder, or run it at strength 1."
        reason = f"{init} rewrites the base's weights, so the adapter holds more than its update"
        raise _refusal(adapter, reason, _USE_A_CHECKPOINT if init == "loftq" else fix)
    if config.get("layer_replication"):
        raise _refusal(adapter, "it repeats layers of the base, and those cannot be scaled")
    # peft turns on a variant of LoRA, such as KaSA, by a setting of this form.
    variants = [name for name, value in config.items() if value and name.endswith("_config")]
    if variant := next((name for name in variants if name != "runtime_config"), None):
        raise _refusal(adapter, f"it sets {variant}, and llmctl does not know how that scales")


def _check_tensors(adapter: Adapter) -> None:
    """Raises LlmctlError if the adapter trained a tensor that takes the place of one of the base's."""
    update_parts = _UPDATE_PARTS[adapter.config["peft_type"]]
    frozen = frozen_tables(adapter)
    for key in adapter.tensors:
        _, part = keys.split(key)
        if part not in update_parts and key not in frozen:
            name = key.removeprefix(keys.PREFIX)
            raise _refusal(adapter, f"it trained {name}, which replaces the base's values instead of adding to them")


def _refusal(adapter: Adapter, reason: str, fix: str = _USE_A_CHECKPOINT) -> LlmctlError:
    return LlmctlError(f"The strength of {adapter.name} cannot be changed: {reason}.", fix, code=NOT_SCALABLE)


def _with_scaled_alphas(config: Mapping[str, Any], strength: float) -> dict[str, Any]:
    """Returns a LoRA's config with every alpha scaled. The update is proportional to alpha, in rsLoRA too."""
    patterns = config.get("alpha_pattern") or {}
    return {
        **config,
        "lora_alpha": config["lora_alpha"] * strength,
        "alpha_pattern": {pattern: alpha * strength for pattern, alpha in patterns.items()},
    }


def _with_scaled_part(tensors: Mapping[str, Tensor], part: str, strength: float, neutral: float) -> dict[str, Tensor]:
    """Returns the tensors with this part of each module scaled about `neutral`, the value that changes nothing."""
    scaled = dict(tensors)
    for key, tensor in tensors.items():
        if key.endswith(f".{part}"):
            scaled[key] = Tensor(tensor.shape, np.dtype(np.float32), partial(_read_scaled, tensor, strength, neutral))
    return scaled


def _read_scaled(tensor: Tensor, strength: float, neutral: float) -> np.ndarray:
    return (neutral + strength * (floats(tensor) - neutral)).astype(np.float32)
