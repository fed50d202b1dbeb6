"""Parses the keys of an adapter's tensors, and follows PEFT's rules for which modules a config matches.

A key is PREFIX, a module and a part: "base_model.model." + "model.layers.0.mlp.up_proj" + ".lora_A.weight".
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llmctl.core.errors import LlmctlError
from llmctl.files.tensors import Tensor
from llmctl.models.names import stacked_experts

PREFIX = "base_model.model."
HEAD_KEY = re.compile(r"(^|\.)(score|classifier|qa_outputs)\.")  # A tensor of a head that writes no text.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LEADING = re.compile(r"^(module\.|base_model\.model\.)+")
_PART = r"lora_(?:A|B|E|embedding_A|embedding_B|magnitude_vector)|ia3_l|trainable_tokens_delta"
_ADAPTER_NAME = re.compile(rf"\.({_PART})\.(?!weight$|bias$)[^.]+")  # As "default" is in ".lora_A.default.weight".
_SPLIT = re.compile(rf"(.+?)\.((?:{_PART}|token_adapter)(?:\..+)?|(?:base_layer\.)?(?:weight|bias)|[^.]+)")
_TARGET_FILTERS = ("layers_to_transform", "layers_pattern", "exclude_modules")  # These narrow target_modules.


def normalise(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under the keys that peft's save_pretrained would give them, without redundant copies.

    Raises LlmctlError if two tensors come to the same key, as when a file holds several adapters.
    """
    result: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if ".original_module." in key:
            continue  # This is the frozen original of a module that was trained whole.
        if ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in tensors:
            continue  # peft saves a resized table under both names, and loads the plain one.
        plain_key = _plain_key(key)
        if plain_key in result:
            message = f"The weights hold {plain_key} twice, so they are of several adapters."
            raise LlmctlError(message, "Save one adapter with save_pretrained.", code="duplicate_tensor")
        result[plain_key] = tensor
    return result


def _plain_key(key: str) -> str:
    """Returns a key without what torch.compile, DDP, FSDP, double wrapping and a raw state_dict() add to it."""
    key = _WRAPPERS.sub("", key)
    key = _ADAPTER_NAME.sub(r".\1", key)
    key = re.sub(r"\.modules_to_save\.(?:[^.]+\.)?", ".", key)
    key = key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
    key = _LEADING.sub("", key)
    # Tensors that belong to no module of the model, such as prompt tuning's, have no prefix.
    is_in_model = "." in key and not key.startswith(("base_model.", "prompt_encoder."))
    return PREFIX + key if is_in_model else key


def split(key: str) -> tuple[str, str]:
    """Splits a tensor's key into its module and its part, such as ("model.layers.0.mlp.up_proj", "lora_A.weight").

    The module is "" for a key that has none.
    """
    match = _SPLIT.fullmatch(key.removeprefix(PREFIX))
    return (match[1], match[2]) if match else ("", key)


def by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Groups an adapter's tensors by module, and within each module by part, such as "lora_A.weight"."""
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        module, part = split(key)
        modules.setdefault(module, {})[part] = tensor
    return modules


def lora_ranks(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns the rank of each module that has a LoRA, which is the number of rows in its A matrix."""
    ranks = {}
    for key, tensor in tensors.items():
        module, part = split(key)
        if tensor.shape and part.startswith(("lora_A", "lora_embedding_A")):
            ranks[module] = tensor.shape[0]
    return ranks


def adapted_modules(config: Mapping[str, Any], tensor_keys: Iterable[str]) -> list[str]:
    """Returns the modules that target_modules must name for peft to load these tensors.

    Modules that were saved whole are left out, and so are those that are adapted through target_parameters.
    """
    split_keys = map(split, tensor_keys)
    if config.get("peft_type") == "LORA":
        modules = {module for module, part in split_keys if part.startswith("lora_")}
    else:
        modules = {module for module, part in split_keys if not part.startswith(("weight", "bias", "token_adapter"))}
    parameters = config.get("target_parameters")
    return sorted(name for name in modules if not stacked_experts(name) and not is_listed(f"{name}.weight", parameters))


def with_exact_targets(config: Mapping[str, Any], modules: Iterable[str]) -> dict[str, Any]:
    """Returns a copy of a config that targets just these modules, with the settings that narrow targets cleared."""
    cleared = {name: None for name in _TARGET_FILTERS if name in config}
    return {**config, **cleared, "target_modules": sorted(modules)}


def layer_of(module: str) -> int | None:
    """Returns the index of the layer that a module lies in, or None for a module outside the layers."""
    match = re.search(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)(?:\.|$)", module)
    return int(match[1]) if match else None


def is_listed(module: str, names: str | Iterable[str] | None) -> bool:
    """Returns whether a setting such as target_modules matches a module, by PEFT's rules.

    A string is a regex for the module's whole name. A list holds whole names, or their last parts.
    """
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(module == name or module.endswith(f".{name}") for name in names or ())


def is_saved_whole(module: str, config: Mapping[str, Any]) -> bool:
    """Returns whether modules_to_save names this module, or a module that contains it."""
    return any(f"{name}." in f"{module}." for name in config.get("modules_to_save") or ())


def is_targeted(module: str, config: Mapping[str, Any]) -> bool:
    """Returns whether peft would put an adapter on this module, given the config's targets, exclusions and layers."""
    if is_listed(module, config.get("exclude_modules")) or is_saved_whole(module, config):
        return False
    targets = config.get("target_modules")
    if targets == "all-linear":
        return layer_of(module) is not None
    if not is_listed(module, targets):
        return False
    layers = config.get("layers_to_transform")
    if isinstance(layers, int):
        layers = [layers]
    # layers_to_transform narrows neither a regex nor a module that the list names in full.
    if layers and isinstance(targets, list) and module not in targets:
        return layer_of(module) in layers
    return True


def patterned(module: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """Returns the value that a rank_pattern or alpha_pattern gives a module, or else `default`.

    Each key of `patterns` is a regex for the end of a module's name, and the first that matches wins.
    """
    patterns = patterns or {}
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return patterns.get(module, default)


def lora_scale(config: Mapping[str, Any], module: str | None = None) -> float:
    """Returns the factor that a LoRA's B @ A is multiplied by: alpha over the rank, or over its root for rsLoRA.

    With a `module`, the config's rank_pattern and alpha_pattern are heeded.
    """
    rank = config["r"]
    alpha = config["lora_alpha"]
    if module is not None:
        rank = patterned(module, config.get("rank_pattern"), rank)
        alpha = patterned(module, config.get("alpha_pattern"), alpha)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
