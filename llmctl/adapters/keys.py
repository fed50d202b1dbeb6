"""The names of an adapter's tensors, and PEFT's rules for matching modules."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llmctl.core.errors import LlmctlError
from llmctl.files.tensors import Tensor
from llmctl.models.names import stacked_experts

PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LEADING = re.compile(r"^(module\.|base_model\.model\.)+")
_PART = r"lora_(?:A|B|E|embedding_A|embedding_B|magnitude_vector)|ia3_l|trainable_tokens_delta"
_ADAPTER_NAME = re.compile(rf"\.({_PART})\.(?!weight$|bias$)[^.]+")
_SPLIT = re.compile(rf"(.+?)\.((?:{_PART}|token_adapter)(?:\..+)?|(?:base_layer\.)?(?:weight|bias)|[^.]+)")


def normalise(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo what torch.compile, DDP, FSDP, double wrapping and a raw state_dict() add to the keys."""
    result: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if ".original_module." in key:  # The frozen twin of a saved module.
            continue
        if ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in tensors:
            continue  # peft saves a resized table under both names, and loads the plain one.
        name = _WRAPPERS.sub("", key)
        name = re.sub(r"\.modules_to_save\.(?:[^.]+\.)?", ".", _ADAPTER_NAME.sub(r".\1", name))
        name = name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
        bare = _LEADING.sub("", name)
        if "." in bare and not bare.startswith(("base_model.", "prompt_encoder.")):
            bare = PREFIX + bare
        if bare in result:
            message = f"The weights hold {bare} twice, so they are of several adapters."
            raise LlmctlError(message, "Save one adapter with save_pretrained.", code="duplicate_tensor")
        result[bare] = tensor
    return result


def split(key: str) -> tuple[str, str]:
    """A key's module and its part, such as ("model.layers.0.mlp.up_proj", "lora_A.weight")."""
    match = _SPLIT.fullmatch(key.removeprefix(PREFIX))
    return (match[1], match[2]) if match else ("", key)


def by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        module, part = split(key)
        modules.setdefault(module, {})[part] = tensor
    return modules


def lora_ranks(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The rows of each module's A matrix."""
    parts = ((*split(key), tensor.shape) for key, tensor in tensors.items())
    return {module: shape[0] for module, part, shape in parts if shape and re.match(r"lora_(embedding_)?A", part)}


def adapted_modules(config: Mapping[str, Any], tensor_keys: Iterable[str]) -> list[str]:
    """Returns the modules that target_modules must name: not those saved whole, nor those of target_parameters."""
    is_lora = config.get("peft_type") == "LORA"
    modules = {
        module
        for module, part in map(split, tensor_keys)
        if (part.startswith("lora_") if is_lora else not part.startswith(("weight", "bias", "token_adapter")))
    }
    parameters = config.get("target_parameters")
    return sorted(name for name in modules if not stacked_experts(name) and not is_listed(f"{name}.weight", parameters))


def layer_of(module: str) -> int | None:
    match = re.search(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)(?:\.|$)", module)
    return int(match[1]) if match else None


def is_listed(module: str, names: str | Iterable[str] | None) -> bool:
    """A string is a regex for the whole name; a list holds whole names or their last parts."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(module == name or module.endswith(f".{name}") for name in names or ())


def is_saved_whole(module: str, config: Mapping[str, Any]) -> bool:
    """Whether modules_to_save names this module or one above it."""
    return any(f"{name}." in f"{module}." for name in config.get("modules_to_save") or ())


def is_targeted(module: str, config: Mapping[str, Any]) -> bool:
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if is_listed(module, config.get("exclude_modules")) or is_saved_whole(module, config):
        return False
    if targets == "all-linear":
        return layer_of(module) is not None
    if isinstance(targets, list) and module not in targets and layers not in (None, []):
        return is_listed(module, targets) and layer_of(module) in ([layers] if isinstance(layers, int) else layers)
    return is_listed(module, targets)


def patterned(module: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """The value that a rank_pattern or alpha_pattern gives a module; the first match wins."""
    patterns = patterns or {}
    first = next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), module)
    return patterns.get(first, default)


def lora_scale(config: Mapping[str, Any], module: str | None = None) -> float:
    """What B @ A is multiplied by, in one module or by default."""
    rank, alpha = config["r"], config["lora_alpha"]
    if module is not None:
        rank = patterned(module, config.get("rank_pattern"), rank)
        alpha = patterned(module, config.get("alpha_pattern"), alpha)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
