"""Adapters of mlx-lm, Tinker and MiniMind in PEFT's form, and adapters moved between multimodal and text classes."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from llmctl.adapters import keys
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.wording import some
from llmctl.files.tensors import Tensor
from llmctl.models.names import stacked_experts

T = TypeVar("T")
Converted = tuple[dict[str, Any], dict[str, Tensor]]

_MLX_LINEAR = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_MLX_EMBEDDING = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}
# Modules that Unsloth may train whole on a Mac. MLX stores others, such as norms and convolutions, in its own way.
_MLX_WHOLE = re.compile(r"(?P<module>(.+\.)?(embed_tokens|lm_head))(\.embedding|\.linear)?\.(?P<part>weight|bias)")
_TINKER_HEAD = "unembed_tokens"
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
AUDIO = re.compile(r"(^|\.)(audio_\w+|embed_audio)\.")
_SIGHT = r"vis(ion|ual)\w*|(multi_modal|mm)_projector|connector|embed_vision"
OTHER_SENSES = re.compile(rf"(^|\.)({_SIGHT})\.|{AUDIO.pattern}")


def from_mlx(recorded: Mapping[str, Any], saved: Mapping[str, Tensor]) -> Converted:
    """mlx-lm stores both matrices transposed, and applies `scale` whatever alpha says."""
    if recorded.get("fine_tune_type") == "full":
        message = "This MLX run trained all the weights, so it is not an adapter."
        raise LlmctlError(message, "Make a model of it with mlx_lm.fuse, and give that as --model.", code="mlx_full")
    tensors: dict[str, Tensor] = {}
    for key, tensor in saved.items():
        module, _, part = key.rpartition(".")
        parts = _MLX_EMBEDDING if module.endswith(("embed_tokens", "wte")) else _MLX_LINEAR
        if whole := _MLX_WHOLE.fullmatch(key):
            is_adapted = f"{whole['module']}.lora_a" in saved
            owner = f"{whole['module']}.base_layer" if is_adapted else whole["module"]
            tensors[f"{keys.PREFIX}{owner}.{whole['part']}"] = tensor
        elif part not in parts:
            raise LlmctlError(f"llmctl cannot apply the mlx-lm tensor {key}.", code="unknown_tensor")
        elif len(tensor.shape) == 3:
            tensors |= _mlx_experts(module, parts[part], tensor)
        else:
            tensors[f"{keys.PREFIX}{module}.{parts[part]}"] = tensor.transposed()
    lora = recorded["lora_parameters"]
    rank, scale = (lora.get("rank"), lora.get("scale")) if isinstance(lora, dict) else (None, None)
    if not isinstance(rank, int) or not isinstance(scale, int | float):
        raise LlmctlError("lora_parameters in adapter_config.json needs a rank and a scale.", code="bad_config")
    dora = recorded.get("fine_tune_type") == "dora" or bool(recorded.get("use_dora"))
    return _lora_config(tensors, rank, scale * rank) | {"use_dora": dora} | _mlx_patterns(recorded, tensors), tensors


def _mlx_patterns(recorded: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns each module's rank and alpha, if they differ. Only Unsloth's adapters may."""
    scales = recorded.get("unsloth_mlx_lora_module_scales")
    if not scales:
        return {}
    if not isinstance(scales, dict) or not all(isinstance(scale, int | float) for scale in scales.values()):
        raise LlmctlError("unsloth_mlx_lora_module_scales in adapter_config.json needs numbers.", code="bad_config")
    ranks = keys.lora_ranks(tensors)
    usual = recorded["lora_parameters"]["scale"]
    alphas = {module: scales.get(module, usual) * rank for module, rank in ranks.items()}
    return {"rank_pattern": ranks, "alpha_pattern": alphas}


def _mlx_experts(module: str, part: str, stacked: Tensor) -> dict[str, Tensor]:
    """Experts come stacked and not transposed. peft takes one tensor for each."""
    block, _, projection = module.rpartition(".switch_mlp.")
    name = _MIXTRAL.get(projection, projection) if block.endswith("block_sparse_moe") else projection
    return {f"{keys.PREFIX}{block}.experts.{n}.{name}.{part}": stacked.at(n) for n in range(stacked.shape[0])}


def from_tinker(recorded: dict[str, Any], tensors: dict[str, Tensor]) -> Converted:
    """Tinker has its own name for the head, and counts it among "all-linear". Other adapters are left as they are."""
    if not any(f".{_TINKER_HEAD}." in key for key in tensors):
        return recorded, tensors
    moved = {re.sub(rf"(?<=^{keys.PREFIX}).*\b{_TINKER_HEAD}", "lm_head", key): t for key, t in tensors.items()}
    return recorded | {"target_modules": sorted(keys.lora_ranks(moved))}, moved


def from_minimind(saved: Mapping[str, Tensor]) -> Converted:
    """The update is B @ A at scale 1. Files under checkpoints/ hold the frozen base too."""
    loras = {re.sub(r"\.lora\.([AB])\.", r".lora_\1.", key): saved[key] for key in saved if ".lora." in key}
    if saved and not loras:
        raise LlmctlError("This file holds no LoRA: it is a full model.", "Run it with --model.", code="full_model")
    tensors = keys.normalise(loras)
    rank = max(keys.lora_ranks(tensors).values(), default=1) or 1
    return _lora_config(tensors, rank, rank), tensors


def without_initial(
    config: Mapping[str, Any], trained: Mapping[str, Tensor], initial: Mapping[str, Tensor]
) -> Converted | None:
    """PiSSA and its kin train on W - s*B0@A0. On the untouched W that is the LoRA [B, -B0] @ [A; A0]."""
    tensors = dict(trained)
    for key, tensor in trained.items():
        if key.endswith(("lora_A.weight", "lora_B.weight")):
            if key not in initial or initial[key].shape != tensor.shape or len(tensor.shape) != 2:
                return None
            axis = int(key.endswith("lora_B.weight"))
            shape = tuple(size * 2 if n == axis else size for n, size in enumerate(tensor.shape))
            tensors[key] = Tensor(shape, np.dtype(np.float32), partial(_joined, tensor, initial[key], axis))
        elif "lora_embedding" in key or "experts" in key:
            return None
    growth = 2**0.5 if config.get("use_rslora") else 2  # Of alpha, to keep the scale at twice the rank.
    changed: dict[str, Any] = {"init_lora_weights": True}
    for field, patterns, factor in (("r", "rank_pattern", 2), ("lora_alpha", "alpha_pattern", growth)):
        changed[field] = config[field] * factor
        changed[patterns] = {pattern: value * factor for pattern, value in (config.get(patterns) or {}).items()}
    return dict(config) | changed, tensors


def _joined(trained: Tensor, initial: Tensor, axis: int) -> np.ndarray:
    first, second = (tensor.read().astype(np.float32) for tensor in (trained, initial))
    return np.concatenate([first, -second if axis else second], axis)


def _lora_config(tensors: Mapping[str, Tensor], rank: int, alpha: float) -> dict[str, Any]:
    # peft maps a projection of the experts to their fused weights, if it is named without the expert's number.
    modules = keys.lora_ranks(tensors)
    targets = sorted({re.sub(r"\w+\.experts\.\d+\.", "mlp.experts.", module) for module in modules})
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha, "target_modules": targets}


def for_text_model(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> tuple[Converted, list[Problem]]:
    """Move an adapter trained on a multimodal class to a base that is just its language model."""
    if not any("language_model." in key or OTHER_SENSES.search(key) for key in tensors):
        return (config, dict(tensors)), []
    config, moved, dropped = renamed(config, tensors, lambda module: module.replace("language_model.", ""))
    message = f"The base reads only text, so {len(dropped)} image or audio tensors are left out: {some(dropped)}."
    problems = [Problem("warning", "vision_dropped", message)] if dropped else []
    return (config | {"auto_mapping": None}, moved), problems


def renamed(
    config: Mapping[str, Any], tensors: Mapping[str, T], rename: Callable[[str], str], has_towers: bool = False
) -> tuple[dict[str, Any], dict[str, T], list[str]]:
    """Rename the modules in a config and its tensors. Also returns the towers' keys that were left out."""
    dropped = [key for key in tensors if not has_towers and OTHER_SENSES.search(key)]
    kept = {keys.split(key): tensor for key, tensor in tensors.items() if key not in dropped}
    changed: dict[str, Any] = dict.fromkeys(
        config.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"}
    )
    adapted = keys.adapted_modules(config, tensors.keys() - set(dropped))
    changed["target_modules"] = sorted(set(map(rename, adapted)))
    if config.get("peft_type") == "LORA":
        parameters = _adapted_parameters(config, {module for module, _ in kept})
        if parameters:
            changed["target_parameters"] = [rename(name) for name in parameters]
        for field in ("rank_pattern", "alpha_pattern"):
            values = {rename(name): keys.patterned(name, config.get(field), None) for name in (*adapted, *parameters)}
            changed[field] = {name: value for name, value in values.items() if value is not None}
    if saved := config.get("modules_to_save"):
        changed["modules_to_save"] = [
            rename(name) for name in saved if has_towers or not OTHER_SENSES.search(f"{name}.")
        ]
    moved = {f"{keys.PREFIX}{rename(module)}.{part}": tensor for (module, part), tensor in kept.items()}
    return dict(config) | changed, moved, dropped


def _adapted_parameters(config: Mapping[str, Any], modules: set[str]) -> list[str]:
    """Returns the whole name of each weight of these modules that target_parameters names."""
    targets = config.get("target_parameters")
    if not isinstance(targets, list):
        return []
    weights = {target.rpartition(".")[2] for target in targets}
    names = {f"{module}.weight" for module in modules}
    names |= {f"{owner}.{weight}" for owner in map(stacked_experts, modules) if owner for weight in weights}
    return sorted(name for name in names if keys.is_listed(name, targets))
