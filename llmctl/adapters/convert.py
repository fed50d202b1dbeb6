"""Converts adapters of mlx-lm, Tinker and MiniMind to PEFT's form, and renames modules for another model class."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from llmctl.adapters import keys
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.wording import some
from llmctl.files.tensors import Tensor, floats
from llmctl.models.names import mlx_expert, stacked_experts, target_name

T = TypeVar("T")
Converted = tuple[dict[str, Any], dict[str, Tensor]]  # A config and its tensors, in PEFT's form.

# PEFT's name for each of mlx-lm's tensors.
_MLX_LINEAR = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_MLX_EMBEDDING = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}
# Modules that Unsloth may train whole on a Mac. MLX stores others, such as norms and convolutions, in its own way.
_MLX_WHOLE = re.compile(r"(?P<module>(.+\.)?(embed_tokens|lm_head))(\.embedding|\.linear)?\.(?P<part>weight|bias)")
_TINKER_HEAD = "unembed_tokens"
# A tower is the part of a multimodal model that encodes images or audio. These patterns find its modules in a key.
AUDIO = re.compile(r"(^|\.)(audio_\w+|embed_audio)\.")
_VISION_MODULES = r"vis(ion|ual)\w*|(multi_modal|mm)_projector|connector|embed_vision"
TOWER_KEYS = re.compile(rf"(^|\.)({_VISION_MODULES})\.|{AUDIO.pattern}")


def vision_keys(keys: Iterable[str]) -> list[str]:
    """Returns those of an adapter's keys that belong to the vision tower or its projector."""
    return [key for key in keys if TOWER_KEYS.search(key) and not AUDIO.search(key)]


def from_mlx(recorded: Mapping[str, Any], saved: Mapping[str, Tensor]) -> Converted:
    """Returns PEFT's config and tensors for an mlx-lm adapter, given its adapter_config.json and its saved tensors.

    mlx-lm multiplies the update by `scale`, whatever alpha says, so PEFT's alpha is the scale times the rank.
    """
    if recorded.get("fine_tune_type") == "full":
        message = "This MLX run trained all the weights, so it is not an adapter."
        raise LlmctlError(
            message, "Make a model of it with `mlx_lm.fuse --dequantize`, and give that as --model.", code="mlx_full"
        )
    tensors = _convert_mlx_tensors(saved)
    parameters = recorded["lora_parameters"] if isinstance(recorded["lora_parameters"], dict) else {}
    rank = parameters.get("rank")
    scale = parameters.get("scale")
    if not isinstance(rank, int) or not isinstance(scale, int | float):
        raise LlmctlError("lora_parameters in adapter_config.json needs a rank and a scale.", code="bad_config")
    config = _lora_config(tensors, rank, alpha=scale * rank)
    config["use_dora"] = recorded.get("fine_tune_type") == "dora" or bool(recorded.get("use_dora"))
    return config | _mlx_patterns(recorded, tensors), tensors


def _convert_mlx_tensors(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns mlx-lm's tensors under PEFT's keys. mlx-lm stores both LoRA matrices transposed, which is undone here."""
    tensors: dict[str, Tensor] = {}
    for key, tensor in saved.items():
        module, _, part = key.rpartition(".")
        peft_parts = _MLX_EMBEDDING if module.endswith(("embed_tokens", "wte")) else _MLX_LINEAR
        if trained_whole := _MLX_WHOLE.fullmatch(key):
            owner = trained_whole["module"]
            if f"{owner}.lora_a" in saved:  # PEFT keeps the weight of a module that has a LoRA under base_layer.
                owner += ".base_layer"
            tensors[f"{keys.PREFIX}{owner}.{trained_whole['part']}"] = tensor
        elif part not in peft_parts:
            raise LlmctlError(f"llmctl cannot apply the mlx-lm tensor {key}.", code="unknown_tensor")
        elif len(tensor.shape) == 3:
            tensors |= _split_mlx_experts(module, peft_parts[part], tensor)
        else:
            tensors[f"{keys.PREFIX}{module}.{peft_parts[part]}"] = tensor.transposed()
    return tensors


def _mlx_patterns(recorded: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns PEFT's rank_pattern and alpha_pattern for an MLX adapter that records a scale for each module.

    Only Unsloth's MLX trainer records those. For any other adapter the result is empty.
    """
    scales = recorded.get("unsloth_mlx_lora_module_scales")
    if not scales:
        return {}
    if not isinstance(scales, dict) or not all(isinstance(scale, int | float) for scale in scales.values()):
        raise LlmctlError("unsloth_mlx_lora_module_scales in adapter_config.json needs numbers.", code="bad_config")
    ranks = keys.lora_ranks(tensors)
    default_scale = recorded["lora_parameters"]["scale"]
    alphas = {module: scales.get(module, default_scale) * rank for module, rank in ranks.items()}
    return {"rank_pattern": ranks, "alpha_pattern": alphas}


def _split_mlx_experts(module: str, part: str, stacked: Tensor) -> dict[str, Tensor]:
    """Returns one tensor for each expert under PEFT's keys. mlx-lm saves experts in one stack, and not transposed."""
    return {
        f"{keys.PREFIX}{mlx_expert(module, expert)}.{part}": stacked.at(expert) for expert in range(stacked.shape[0])
    }


def from_tinker(recorded: dict[str, Any], tensors: dict[str, Tensor]) -> Converted:
    """Returns the config and tensors with Tinker's name for the output head changed to lm_head.

    Tinker counts the head among "all-linear" and peft does not, so the targets are then listed by name. An adapter
    that does not have Tinker's head is returned as it is.
    """
    if not any(f".{_TINKER_HEAD}." in key for key in tensors):
        return recorded, tensors
    head = re.compile(rf"(?<=^{keys.PREFIX}).*\b{_TINKER_HEAD}")
    tensors = {head.sub("lm_head", key): tensor for key, tensor in tensors.items()}
    return recorded | {"target_modules": sorted(keys.lora_ranks(tensors))}, tensors


def from_minimind(saved: Mapping[str, Tensor]) -> Converted:
    """Returns PEFT's config and tensors for the state dict of a MiniMind LoRA, which has no config of its own.

    MiniMind's update is B @ A at scale 1, so alpha equals the rank. Files under checkpoints/ hold the frozen base too,
    and those tensors are left out.
    """
    loras = {re.sub(r"\.lora\.([AB])\.", r".lora_\1.", key): saved[key] for key in saved if ".lora." in key}
    if saved and not loras:
        raise LlmctlError("This file holds no LoRA: it is a full model.", "Run it with --model.", code="full_model")
    tensors = keys.normalise(loras)
    rank = max(keys.lora_ranks(tensors).values(), default=1) or 1
    return _lora_config(tensors, rank, rank), tensors


def without_initial(
    config: Mapping[str, Any], trained: Mapping[str, Tensor], initial: Mapping[str, Tensor]
) -> Converted | None:
    """Returns a PiSSA-like adapter as a plain LoRA of twice the rank, which needs no change to the base.

    Such methods take the initial adapter out of each weight, and train on W - scale * B0 @ A0. On the untouched W,
    the same model is the LoRA [B, -B0] @ [A; A0]. Returns None if `initial` does not match `trained`, or if the adapter
    has a LoRA on an embedding or on stacked experts.
    """
    tensors = dict(trained)
    for key, tensor in trained.items():
        if key.endswith(("lora_A.weight", "lora_B.weight")):
            if key not in initial or initial[key].shape != tensor.shape or len(tensor.shape) != 2:
                return None
            is_b = key.endswith("lora_B.weight")
            rows, columns = tensor.shape
            shape = (rows, 2 * columns) if is_b else (2 * rows, columns)
            tensors[key] = Tensor(shape, np.dtype(np.float32), partial(_join_with_initial, tensor, initial[key], is_b))
        elif "lora_embedding" in key or "experts" in key:
            return None
    # Alpha grows so that the scale stays the same at twice the rank. rsLoRA divides by the rank's square root.
    alpha_factor = 2**0.5 if config.get("use_rslora") else 2
    changed: dict[str, Any] = {"init_lora_weights": True}
    for field, pattern_field, factor in (("r", "rank_pattern", 2), ("lora_alpha", "alpha_pattern", alpha_factor)):
        patterns = config.get(pattern_field) or {}
        changed[field] = config[field] * factor
        changed[pattern_field] = {pattern: value * factor for pattern, value in patterns.items()}
    return dict(config) | changed, tensors


def _join_with_initial(trained: Tensor, initial: Tensor, is_b: bool) -> np.ndarray:
    """Reads a trained LoRA matrix and its initial value, and joins them along the rank: [B, -B0] or [A; A0]."""
    if is_b:
        return np.hstack([floats(trained), -floats(initial)])
    return np.vstack([floats(trained), floats(initial)])


def _lora_config(tensors: Mapping[str, Tensor], rank: int, alpha: float) -> dict[str, Any]:
    """Returns a PEFT config for a LoRA of this rank and alpha, which targets the modules that the tensors adapt."""
    targets = sorted(set(map(target_name, keys.lora_ranks(tensors))))
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha, "target_modules": targets}


def for_text_model(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> tuple[Converted, list[Problem]]:
    """Returns an adapter that was trained on a multimodal model, renamed for a base that is just its language model.

    Tensors of the image and audio towers are left out, with a warning. A text model's adapter is returned as it is.
    """
    is_multimodal = any("language_model." in key or TOWER_KEYS.search(key) for key in tensors)
    if not is_multimodal:
        return (config, dict(tensors)), []
    config, text_tensors, dropped = renamed(config, tensors, lambda module: module.replace("language_model.", ""))
    problems = []
    if dropped:
        message = f"The base reads only text, so {len(dropped)} image or audio tensors are left out: {some(dropped)}."
        problems.append(Problem("warning", "vision_dropped", message))
    return (config | {"auto_mapping": None}, text_tensors), problems


def renamed(
    config: Mapping[str, Any], tensors: Mapping[str, T], rename: Callable[[str], str], has_towers: bool = False
) -> tuple[dict[str, Any], dict[str, T], list[str]]:
    """Passes every module's name through `rename`, and returns the new config, the new tensors and the dropped keys.

    `has_towers` says whether the model that will take the adapter has image or audio towers. If it has none, the
    towers' tensors are dropped. The new config names each target in full, as patterns may not match the new names.
    """
    dropped = [] if has_towers else [key for key in tensors if TOWER_KEYS.search(key)]
    kept = {keys.split(key): tensor for key, tensor in tensors.items() if key not in dropped}
    adapted = keys.adapted_modules(config, tensors.keys() - set(dropped))

    new_config = keys.with_exact_targets(config, set(map(rename, adapted)))
    if config.get("peft_type") == "LORA":
        parameters = _adapted_parameters(config, {module for module, _ in kept})
        if parameters:
            new_config["target_parameters"] = [rename(name) for name in parameters]
        for field in ("rank_pattern", "alpha_pattern"):
            values = {rename(name): keys.patterned(name, config.get(field), None) for name in (*adapted, *parameters)}
            new_config[field] = {name: value for name, value in values.items() if value is not None}
    if saved_whole := config.get("modules_to_save"):
        new_config["modules_to_save"] = [
            rename(name) for name in saved_whole if has_towers or not TOWER_KEYS.search(f"{name}.")
        ]
    new_tensors = {f"{keys.PREFIX}{rename(module)}.{part}": tensor for (module, part), tensor in kept.items()}
    return new_config, new_tensors, dropped


def _adapted_parameters(config: Mapping[str, Any], modules: set[str]) -> list[str]:
    """Returns the full names of those weights of `modules` that the config's target_parameters names.

    A module's weight is "<module>.weight", except that stacked experts hold theirs under names such as "down_proj".
    """
    targets = config.get("target_parameters")
    if not isinstance(targets, list):
        return []
    weight_names = {target.rpartition(".")[2] for target in targets}
    candidates = {f"{module}.weight" for module in modules}
    candidates |= {f"{owner}.{weight}" for owner in map(stacked_experts, modules) if owner for weight in weight_names}
    return sorted(name for name in candidates if keys.is_listed(name, targets))
