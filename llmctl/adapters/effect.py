"""Finds out whether an adapter can change its model at all, and if not, why.

The first module of a sound adapter shows that it can, so the base's weights are read only for an adapter in doubt.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmctl.adapters import convert, keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import rewriting_init
from llmctl.core.errors import Problem
from llmctl.files.tensors import Tensor, floats

Parts = Mapping[str, Tensor]  # One module's tensors, by short names such as "lora_A".
BaseWeight = Callable[[str], Tensor | None]  # Looks up a weight of the base by name. Gives None if it is out of reach.

# A module's update is a product of these, so one that is zero cancels it.
_FACTORS = (
    r"(?:lora|lora_embedding|delora|gralora|hira|lily|peanut)_[BA]|lora_E|hada_w\d_[ab]|lokr_w\d(?:_[ab])?"
    r"|p?vera_lambda_[bd]|randlora_(?:lambda|gamma)|(?:fourierft|waveft)_spectrum|oft_R|miss_block|c3a_kernel"
    r"|shira_weight|paca_delta|supertuning_values|beft_bias|adaption_gate"
)
# These tensors leave a module as it is for as long as each is filled with its starting value, which is given here.
_STARTING_VALUES = {"ia3_l": 1, "boft_R": 0, "boft_s": 1, "road_theta": 0, "road_alpha": 1}
_UPDATE_KEY = re.compile(rf"(.+)\.({_FACTORS}|{'|'.join(_STARTING_VALUES)})(?:\.weight)?")
# These tensors, such as frozen projections and indices, have no effect without one of the above.
_SUPPORTING = re.compile(r"\.(?:(?:p?vera|randlora)_[AB]|\w+_indices|delora_(?:lambda|w_norm)|adaption_prompt)$|router")
_SCALES = ("lora_alpha", "alpha", "randlora_alpha", "paca_alpha", "scaling")  # Each method's name for its scale.
_NEVER_RUN = re.compile(r"(^|\.)(mtp|cross_attn)\.")  # Multi-token prediction, and attention to an image.
_SAVED_WHOLE = re.compile(r"(.+?)(?:\.base_layer|\.ln_tuning_layers)?\.(weight|bias)")
_TOKEN_ROWS = re.compile(r"(.+?)(?:\.token_adapter)?\.trainable_tokens_delta")
_RELATIVE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class _Reason:
    """Why a part of an adapter has no effect: a clause for the warning, with the warning's code and fix."""

    text: str
    code: str = "untrained"
    fix: str = "It looks untrained: use a later checkpoint, and check that the learning rate was not 0."


def check_effect(adapter: Adapter, base_weight: BaseWeight, reads_images: bool = False) -> list[Problem]:
    """Returns a warning if the adapter cannot change the model's output, and nothing if it can or might.

    There is a warning too if no module's update has an effect, and only tensors such as a saved head do.
    """
    config = adapter.config
    if config.get("layer_replication"):
        return []  # The adapter adds layers, whatever its tensors hold.
    if adapter.strength == 0:
        return []  # The user asked for no effect.
    updates, standalone = _group_tensors(adapter.tensors)

    update_reasons = []
    for module, parts in updates.items():
        reason = _why_never_run(module, reads_images) or _why_update_is_idle(module, parts, config, base_weight)
        if not reason:
            return []
        update_reasons.append(reason)

    standalone_reasons = []
    for key, tensor in standalone.items():
        reason = _why_never_run(key, reads_images) or _why_tensor_is_idle(key, tensor, config, base_weight)
        if not reason:
            return _no_effect_warning(f"Apart from tensors such as {key}, {adapter.name}", update_reasons)
        standalone_reasons.append(reason)
    return _no_effect_warning(adapter.name, update_reasons + standalone_reasons)


def _no_effect_warning(subject: str, reasons: list[_Reason]) -> list[Problem]:
    """Returns one warning that lists each distinct reason, or nothing if there are no reasons."""
    if not reasons:
        return []
    causes = "; ".join(dict.fromkeys(reason.text for reason in reasons))
    return [Problem("warning", reasons[0].code, f"{subject} cannot change the model: {causes}.", reasons[0].fix)]


def _group_tensors(tensors: Mapping[str, Tensor]) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Returns the factors of each module's update by module, and the tensors that act alone, such as a saved head."""
    updates: dict[str, dict[str, Tensor]] = {}
    standalone = {}
    for key, tensor in tensors.items():
        name = key.removeprefix(keys.PREFIX)
        if _SUPPORTING.search(name):
            continue
        if match := _UPDATE_KEY.fullmatch(name):
            module, part = match.groups()
            updates.setdefault(module, {})[part] = tensor
        else:
            standalone[name] = tensor
    return updates, standalone


def _why_never_run(name: str, reads_images: bool) -> _Reason | None:
    """Returns a reason if this module or tensor lies in a part of the model that llmctl never runs, or else None."""
    unused_towers = convert.AUDIO if reads_images else convert.TOWER_KEYS
    match = unused_towers.search(f"{name}.") or _NEVER_RUN.search(f"{name}.")
    if not match:
        return None
    fix = "Train with target_modules that name the language model's layers."
    return _Reason(f"it adapts {match[0].strip('.')}, which text never runs", "no_effect", fix)


def _why_update_is_idle(
    module: str, parts: Parts, config: Mapping[str, Any], base_weight: BaseWeight
) -> _Reason | None:
    """Returns why the adapter's update leaves this module as it is in the base, or None if it may change it."""
    if rewriting_init(config):
        return _why_still_initial(module, parts, config, base_weight)
    return _why_update_is_zero(module, parts, config)


def _why_update_is_zero(module: str, parts: Parts, config: Mapping[str, Any]) -> _Reason | None:
    """Returns why a module's update is zero: its scale, its starting values or its factors. None if it is not zero."""
    if setting := _setting_with_zero_scale(module, config):
        fix = "Put back the value that training used, or train with another."
        return _Reason(f"its {setting} is 0", "no_effect", fix)
    # In reverse order lora_B, which starts at zero, is named before lora_A.
    values = {part: floats(parts[part]) for part in sorted(parts, reverse=True)}
    starting_values = {part: _STARTING_VALUES[part] for part in values if part in _STARTING_VALUES}
    if starting_values:
        if any((values[part] != start).any() for part, start in starting_values.items()):
            return None
        clauses = " and ".join(f"{part} is {start}" for part, start in starting_values.items())
        return _Reason(f"{clauses} throughout, as before training")
    for part, factor in values.items():
        if not factor.any():
            return _Reason(f"{part} is zero")
    if values.keys() == {"lora_A", "lora_B"} and _is_product_zero(values["lora_B"], values["lora_A"]):
        return _Reason("the product of lora_B and lora_A is zero")
    return None


def _why_still_initial(module: str, parts: Parts, config: Mapping[str, Any], base_weight: BaseWeight) -> _Reason | None:
    """Returns a reason if a PiSSA or OLoRA module still has its initial matrices. None if it may have been trained.

    These methods start as a part of the base's weight, and take that part out of the base. What is left of the weight
    has nothing along B's columns, so before training B.T @ W equals B.T @ (scale * B @ A).
    """
    init = rewriting_init(config)
    weight = base_weight(f"{module}.weight")
    if init not in ("pissa", "olora") or not weight or parts.keys() != {"lora_A", "lora_B"}:
        return None
    a = floats(parts["lora_A"])
    b = floats(parts["lora_B"])
    if weight.shape != (len(b), a.shape[-1]):
        return None
    scale = keys.lora_scale(config, module) if init == "pissa" else 1
    weight_along_b = b.T @ floats(weight)
    difference = np.linalg.norm(weight_along_b - scale * (b.T @ b) @ a)
    if weight_along_b.any() and difference <= _RELATIVE_TOLERANCE * np.linalg.norm(weight_along_b):
        return _Reason(f"its matrices are still as {init} took them from the base")
    return None


def _setting_with_zero_scale(module: str, config: Mapping[str, Any]) -> str | None:
    """Returns the name of the setting that scales this module's update by 0, or None if there is no such setting."""
    module_alpha = keys.patterned(module, config.get("alpha_pattern"), None)
    if module_alpha is not None:
        return "alpha_pattern" if module_alpha == 0 else None
    return next((name for name in _SCALES if config.get(name) == 0), None)


def _is_product_zero(b: np.ndarray, a: np.ndarray) -> bool:
    """Returns whether B @ A is zero but for rounding, as in a PiSSA adapter that was converted before any training.

    The product is tried on one random vector, which is far quicker than working it out.
    """
    if a.ndim != 2 or b.ndim != 2 or b.shape[1] != a.shape[0]:
        return False
    after_a = a @ np.random.default_rng(0).standard_normal(a.shape[1])
    size_if_nothing_cancelled = np.linalg.norm(np.abs(b) @ np.abs(after_a))
    return bool(np.linalg.norm(b @ after_a) <= _RELATIVE_TOLERANCE**2 * size_if_nothing_cancelled)


def _why_tensor_is_idle(key: str, tensor: Tensor, config: Mapping[str, Any], base_weight: BaseWeight) -> _Reason | None:
    """Returns why a tensor that acts alone leaves the model as it is. None if it has an effect, or that is unknown.

    Such a tensor is a LoRA's bias, DoRA's magnitudes, the rows of trainable tokens, or a module that was saved whole.
    """
    module, part = keys.split(key)
    if part == "lora_B.bias":
        return _why_update_is_zero(module, {part: tensor}, config)
    if part == "lora_magnitude_vector":
        weight = base_weight(f"{module}.weight")
        if weight and _is_close(tensor, np.linalg.norm(floats(weight), axis=-1)):
            return _Reason("DoRA's magnitudes are the base's own")
    elif match := _TOKEN_ROWS.fullmatch(key):
        weight = base_weight(f"{match[1]}.weight")
        token_ids = _trainable_token_ids(match[1], config)
        if weight and max(token_ids, default=0) < weight.shape[0] and _is_equal(tensor, weight.read()[token_ids]):
            return _Reason("its trainable tokens equal the base's")
    elif match := _SAVED_WHOLE.fullmatch(key):
        weight = base_weight(f"{match[1]}.{match[2]}")
        if weight and weight.shape == tensor.shape and _is_equal(tensor, weight.read()):
            return _Reason("the modules that it saves equal the base's")
    return None


def _trainable_token_ids(module: str, config: Mapping[str, Any]) -> list[int]:
    """Returns the ids of the tokens whose rows in this module were trained. The config may list them by module."""
    token_ids = config.get("trainable_token_indices") or config.get("token_indices") or []
    if isinstance(token_ids, dict):
        return next((ids for name, ids in token_ids.items() if module.endswith(name)), [])
    return token_ids


def _is_equal(saved: Tensor, original: np.ndarray) -> bool:
    """Returns whether a saved tensor equals the base's values cast to its dtype, which training may have narrowed."""
    return np.array_equal(saved.read(), original.astype(np.float32).astype(saved.dtype))


def _is_close(saved: Tensor, original: np.ndarray) -> bool:
    """Returns whether a saved tensor equals values that were computed from the base, but for rounding."""
    if saved.size != original.size:
        return False
    return _is_equal(saved, original) or np.allclose(
        floats(saved).ravel(), original.ravel(), rtol=_RELATIVE_TOLERANCE, atol=0
    )
