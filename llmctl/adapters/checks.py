"""Finds the faults in an adapter's weights that show without its base."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from llmctl.adapters import keys
from llmctl.core.errors import Problem
from llmctl.core.wording import some
from llmctl.files.tensors import Tensor

_LINEAR_MATRICES = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_MATRICES = ("lora_embedding_A", "lora_embedding_B")
_USE_SAVED_CONFIG = "Use the adapter_config.json that was saved with these weights."
_SAVE_AGAIN = "Save the adapter again, or use another checkpoint."
# The exponent bits, all of which are set in NaN and infinity. numpy's isfinite is slow on 16-bit floats.
_EXPONENT_BITS = {"bfloat16": 0x7F80, "float16": 0x7C00}


def check_shapes(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Problem]:
    """Returns the faults that the tensors' names and shapes show. No tensor's values are read."""
    if not tensors:
        message = "The weights file holds no tensors: the save was empty."
        return [Problem("error", "empty_weights", message, _SAVE_AGAIN)]
    matrices = _LINEAR_MATRICES + _EMBEDDING_MATRICES
    flat = [key for key, tensor in tensors.items() if key.endswith(matrices) and len(tensor.shape) < 2]
    if config["peft_type"] != "ADALORA":  # AdaLoRA prunes some modules to rank 0, so its tensors may be empty.
        flat += [key for key, tensor in tensors.items() if tensor.size == 0 and key not in flat]
    if flat:
        message = f"The weights were saved without gathering their ZeRO-3 or FSDP shards: {flat[0]} is flat or empty."
        fix = "Save with stage3_gather_16bit_weights_on_model_save or a full state dict, or run zero_to_fp32.py."
        return [Problem("error", "ungathered", message, fix)]
    return list(_check_lora(config, tensors)) if config["peft_type"] == "LORA" else []


def _check_lora(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[Problem]:
    """Yields an error for LoRA tensors that are missing, that the config does not target, or of the wrong rank."""
    missing_tensors = []
    untargeted_modules = []
    rank_mismatches = []
    for module, parts in keys.by_module(tensors).items():
        if not any(part.startswith("lora_") for part in parts):
            continue
        is_embedding = any("embedding" in part for part in parts)
        a_name, b_name = _EMBEDDING_MATRICES if is_embedding else _LINEAR_MATRICES
        needed = [a_name, b_name]
        if config.get("use_dora"):
            needed.append("lora_magnitude_vector")
        missing_tensors += [f"{module}.{part}" for part in needed if part not in parts]
        if a_name not in parts or b_name not in parts:
            continue
        if "experts" in module or config.get("target_parameters"):
            continue  # peft renames and stacks experts as it loads them, so their names and ranks prove nothing.
        possible_names = (module, module.replace("language_model.", ""))
        if not any(keys.is_targeted(name, config) for name in possible_names):
            untargeted_modules.append(module)
        config_rank = keys.patterned(module, config.get("rank_pattern"), config["r"])
        saved_ranks = {parts[a_name].shape[0], parts[b_name].shape[1]}
        # BD-LoRA stores only the blocks of a block-diagonal matrix, so its shapes need not show the rank.
        if not config.get("use_bdlora") and saved_ranks != {config_rank}:
            rank_mismatches.append(f"{module} has rank {parts[a_name].shape[0]} where the config says {config_rank}")

    if missing_tensors:
        yield Problem("error", "missing_tensor", f"The weights lack {some(missing_tensors)}.", _SAVE_AGAIN)
    elif not keys.lora_ranks(tensors):
        message = f"The weights hold no LoRA tensors, only {some(tensors)}."
        yield Problem("error", "missing_tensor", message, _SAVE_AGAIN)
    if untargeted_modules:
        message = f"target_modules leaves out {some(untargeted_modules)}, so their tensors would not be applied."
        yield Problem("error", "untargeted_tensor", message, _USE_SAVED_CONFIG)
    if rank_mismatches:
        yield Problem("error", "rank_mismatch", f"{rank_mismatches[0]}, so its scale is unknown.", _USE_SAVED_CONFIG)


def scan_values(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[str, list[Problem]]:
    """Reads every tensor once, and returns the adapter's digest with an error if any value is NaN or infinite.

    The digest covers the tensors and the config, except for the base's name, which differs between machines.
    """
    settings = {name: value for name, value in config.items() if name != "base_model_name_or_path"}
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    not_finite: list[str] = []
    for key in sorted(tensors):
        values = np.ascontiguousarray(tensors[key].read()).reshape(-1)
        digest.update(f"{key}{tensors[key].shape}{values.dtype}".encode())
        digest.update(values.view(np.uint8).data)
        if not _is_finite(values):
            not_finite.append(key)
    problems = []
    if not_finite:
        message = f"Training diverged: there are NaN or infinite values in {some(not_finite)}."
        fix = "Use an earlier checkpoint, or train again in bf16 or at a lower learning rate."
        problems.append(Problem("error", "not_finite", message, fix))
    return digest.hexdigest(), problems


def _is_finite(values: np.ndarray) -> bool:
    """Returns whether an array is free of NaN and infinity. For 16-bit floats, that is read from the exponent bits."""
    if mask := _EXPONENT_BITS.get(values.dtype.name):
        return int((values.view(np.uint16) & mask).max(initial=0)) != mask
    return bool(np.isfinite(values).all())
