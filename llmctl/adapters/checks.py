"""Faults in an adapter's weights, found without its base."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from llmctl.adapters import keys
from llmctl.core.errors import Problem
from llmctl.core.wording import some
from llmctl.files.tensors import Tensor

_MATRICES = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
_SAVE_AGAIN = "Save the adapter again, or use another checkpoint."
# The exponent bits, all of which are set in NaN and infinity. numpy's isfinite is slow on 16-bit floats.
_EXPONENT = {"bfloat16": 0x7F80, "float16": 0x7C00}


def check_shapes(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Problem]:
    """What the file's header shows."""
    if not tensors:
        return [
            Problem("error", "empty_weights", "The weights file holds no tensors: the save was empty.", _SAVE_AGAIN)
        ]
    flat = [key for key, tensor in tensors.items() if key.endswith(_MATRICES) and len(tensor.shape) < 2]
    if config["peft_type"] != "ADALORA":  # It prunes some modules to rank 0.
        flat += [key for key, tensor in tensors.items() if tensor.size == 0 and key not in flat]
    if flat:
        message = f"The weights were saved without gathering their ZeRO-3 or FSDP shards: {flat[0]} is flat or empty."
        fix = "Save with stage3_gather_16bit_weights_on_model_save or a full state dict, or run zero_to_fp32.py."
        return [Problem("error", "ungathered", message, fix)]
    return list(_check_lora(config, tensors)) if config["peft_type"] == "LORA" else []


def _check_lora(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[Problem]:
    missing, untargeted, misranked = [], [], []
    for module, parts in keys.by_module(tensors).items():
        if not any(part.startswith("lora_") for part in parts):
            continue
        a, b = _MATRICES[2:] if any("embedding" in part for part in parts) else _MATRICES[:2]
        needed = [a, b, *(["lora_magnitude_vector"] if config.get("use_dora") else [])]
        missing += [f"{module}.{part}" for part in needed if part not in parts]
        if a not in parts or b not in parts or "experts" in module or config.get("target_parameters"):
            continue  # peft renames and stacks experts as it loads them.
        if not any(keys.is_targeted(name, config) for name in (module, module.replace("language_model.", ""))):
            untargeted.append(module)
        rank = keys.patterned(module, config.get("rank_pattern"), config["r"])
        if not config.get("use_bdlora") and {parts[a].shape[0], parts[b].shape[1]} != {rank}:
            misranked.append(f"{module} has rank {parts[a].shape[0]} where the config says {rank}")
    same_run = "Use the adapter_config.json that was saved with these weights."
    if not keys.lora_ranks(tensors) and not missing:
        yield Problem(
            "error", "missing_tensor", f"The weights hold no LoRA tensors, only {some(tensors)}.", _SAVE_AGAIN
        )
    if missing:
        yield Problem("error", "missing_tensor", f"The weights lack {some(missing)}.", _SAVE_AGAIN)
    if untargeted:
        message = f"target_modules leaves out {some(untargeted)}, so their tensors would not be applied."
        yield Problem("error", "untargeted_tensor", message, same_run)
    if misranked:
        yield Problem("error", "rank_mismatch", f"{misranked[0]}, so its scale is unknown.", same_run)


def scan_values(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[str, list[Problem]]:
    """Read every tensor once, for the adapter's digest and for faults in the numbers."""
    settings = {name: value for name, value in config.items() if name != "base_model_name_or_path"}
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    broken: list[str] = []
    for key in sorted(tensors):
        values = np.ascontiguousarray(tensors[key].read()).reshape(-1)
        digest.update(f"{key}{tensors[key].shape}{values.dtype}".encode())
        digest.update(values.view(np.uint8).data)
        if not _is_finite(values):
            broken.append(key)
    problems = []
    if broken:
        message = f"Training diverged: there are NaN or infinite values in {some(broken)}."
        fix = "Use an earlier checkpoint, or train again in bf16 or at a lower learning rate."
        problems.append(Problem("error", "not_finite", message, fix))
    return digest.hexdigest(), problems


def _is_finite(values: np.ndarray) -> bool:
    if exponent := _EXPONENT.get(values.dtype.name):
        return int((values.view(np.uint16) & exponent).max(initial=0)) != exponent
    return bool(np.isfinite(values).all())
