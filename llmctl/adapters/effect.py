"""Whether an adapter can change its model at all, and if not, why.

A sound adapter is cleared by its first module, so the base's weights are read only for one that is in doubt.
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

Parts = Mapping[str, Tensor]
BaseWeight = Callable[[str], Tensor | None]  # By name; None if it is out of reach.

# A module's update is a product of these, so one that is zero cancels it.
_FACTORS = (
    r"(?:lora|lora_embedding|delora|gralora|hira|lily|peanut)_[BA]|lora_E|hada_w\d_[ab]|lokr_w\d(?:_[ab])?"
    r"|p?vera_lambda_[bd]|randlora_(?:lambda|gamma)|(?:fourierft|waveft)_spectrum|oft_R|miss_block|c3a_kernel"
    r"|shira_weight|paca_delta|supertuning_values|beft_bias|adaption_gate"
)
# These leave a module as it is while each has its value.
_NEUTRAL = {"ia3_l": 1, "boft_R": 0, "boft_s": 1, "road_theta": 0, "road_alpha": 1}
_UPDATE_KEY = re.compile(rf"(.+)\.({_FACTORS}|{'|'.join(_NEUTRAL)})(?:\.weight)?")
_SUPPORTING = re.compile(r"\.(?:(?:p?vera|randlora)_[AB]|\w+_indices|delora_(?:lambda|w_norm)|adaption_prompt)$|router")
_SCALES = ("lora_alpha", "alpha", "randlora_alpha", "paca_alpha", "scaling")  # As each method names it.
_NEVER_RUN = re.compile(r"(^|\.)(mtp|cross_attn)\.")  # Drafting layers, and attention to an image.
_COPY = re.compile(r"(.+?)(?:\.base_layer|\.ln_tuning_layers)?\.(weight|bias)")
_TOKEN_ROWS = re.compile(r"(.+?)(?:\.token_adapter)?\.trainable_tokens_delta")
_ROUNDING = 1e-5


@dataclass(frozen=True)
class _Reason:
    text: str
    code: str = "untrained"
    fix: str = "It looks untrained: use a later checkpoint, and check that the learning rate was not 0."


def check_effect(adapter: Adapter, base_weight: BaseWeight, reads_images: bool = False) -> list[Problem]:
    config = adapter.config
    if config.get("layer_replication"):
        return []  # It adds layers, whatever its tensors hold.
    updates, others = _sorted_out(adapter.tensors)
    reasons: list[_Reason] = []
    for module, parts in updates.items():
        if rewriting_init(config):
            reason = _why_as_split(module, parts, config, base_weight)
        else:
            reason = _why_nil(module, parts, config)
        if not (reason := _why_not_run(module, reads_images) or reason):
            return []
        reasons.append(reason)
    subject = adapter.name
    for key, tensor in others.items():
        if not (reason := _why_not_run(key, reads_images) or _why_unchanged(key, tensor, config, base_weight)):
            subject, reasons = f"Apart from tensors such as {key}, {adapter.name}", reasons[: len(updates)]
            break
        reasons.append(reason)
    if not reasons:
        return []
    causes = "; ".join(dict.fromkeys(reason.text for reason in reasons))
    return [Problem("warning", reasons[0].code, f"{subject} cannot change the model: {causes}.", reasons[0].fix)]


def _sorted_out(tensors: Parts) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """The factors of each module's update, and the tensors that act by themselves."""
    updates: dict[str, dict[str, Tensor]] = {}
    others = {}
    for key, tensor in tensors.items():
        name = key.removeprefix(keys.PREFIX)
        if _SUPPORTING.search(name):
            continue
        if found := _UPDATE_KEY.fullmatch(name):
            updates.setdefault(found[1], {})[found[2]] = tensor
        else:
            others[name] = tensor
    return updates, others


def _why_not_run(name: str, reads_images: bool) -> _Reason | None:
    found = (convert.AUDIO if reads_images else convert.OTHER_SENSES).search(f"{name}.") or _NEVER_RUN.search(
        f"{name}."
    )
    fix = "Train with target_modules that name the language model's layers."
    return _Reason(f"it adapts {found[0].strip('.')}, which text never runs", "no_effect", fix) if found else None


def _why_nil(module: str, parts: Parts, config: Mapping[str, Any]) -> _Reason | None:
    if setting := _zero_scale(module, config):
        return _Reason(
            f"its {setting} is 0", "no_effect", "Put back the value that training used, or train with another."
        )
    values = {part: floats(parts[part]) for part in sorted(parts, reverse=True)}
    if neutral := {part: _NEUTRAL[part] for part in values if part in _NEUTRAL}:
        untouched = all((values[part] == value).all() for part, value in neutral.items())
        said = " and ".join(f"{part} is {value}" for part, value in neutral.items())
        return _Reason(f"{said} throughout, as before training") if untouched else None
    if zero := next((part for part in values if not values[part].any()), None):
        return _Reason(f"{zero} is zero")
    if values.keys() == {"lora_A", "lora_B"} and _cancel(values["lora_B"], values["lora_A"]):
        return _Reason("the product of lora_B and lora_A is zero")
    return None


def _why_as_split(module: str, parts: Parts, config: Mapping[str, Any], base_weight: BaseWeight) -> _Reason | None:
    """PiSSA and OLoRA start as a part of the base's weight, and take that part out of the base."""
    init, weight = rewriting_init(config), base_weight(f"{module}.weight")
    if init not in ("pissa", "olora") or not weight or parts.keys() != {"lora_A", "lora_B"}:
        return None
    a, b = floats(parts["lora_A"]), floats(parts["lora_B"])
    if weight.shape != (len(b), a.shape[-1]):
        return None
    scale = keys.lora_scale(config, module) if init == "pissa" else 1
    part = b.T @ floats(weight)  # At the start, what is left of the weight has nothing along B's columns.
    untouched = np.linalg.norm(part - scale * (b.T @ b) @ a) <= _ROUNDING * np.linalg.norm(part)
    return _Reason(f"its matrices are still as {init} took them from the base") if part.any() and untouched else None


def _zero_scale(module: str, config: Mapping[str, Any]) -> str | None:
    """The setting that scales this module's update by 0, if one does."""
    if (own := keys.patterned(module, config.get("alpha_pattern"), None)) is not None:
        return "alpha_pattern" if own == 0 else None
    return next((name for name in _SCALES if config.get(name) == 0), None)


def _cancel(b: np.ndarray, a: np.ndarray) -> bool:
    """As in a PiSSA adapter that was converted before it had been trained."""
    if a.ndim != 2 or b.ndim != 2 or b.shape[1] != a.shape[0]:
        return False
    inner = a @ np.random.default_rng(0).standard_normal(a.shape[1])
    return bool(np.linalg.norm(b @ inner) <= _ROUNDING**2 * np.linalg.norm(np.abs(b) @ np.abs(inner)))


def _why_unchanged(key: str, tensor: Tensor, config: Mapping[str, Any], base_weight: BaseWeight) -> _Reason | None:
    """None for a tensor that has an effect, or of which that is not known."""
    module, part = keys.split(key)
    if part == "lora_B.bias":
        return _why_nil(module, {part: tensor}, config)
    if part == "lora_magnitude_vector":
        weight = base_weight(f"{module}.weight")
        same = weight and _close(tensor, np.linalg.norm(floats(weight), axis=-1))
        return _Reason("DoRA's magnitudes are the base's own") if same else None
    if found := _TOKEN_ROWS.fullmatch(key):
        weight, ids = base_weight(f"{found[1]}.weight"), _trainable_ids(found[1], config)
        same = weight and max(ids, default=0) < weight.shape[0] and _equal(tensor, weight.read()[ids])
        return _Reason("its trainable tokens equal the base's") if same else None
    if (found := _COPY.fullmatch(key)) and (weight := base_weight(f"{found[1]}.{found[2]}")):
        same = weight.shape == tensor.shape and _equal(tensor, weight.read())
        return _Reason("the modules that it saves equal the base's") if same else None
    return None


def _trainable_ids(module: str, config: Mapping[str, Any]) -> list[int]:
    ids = config.get("trainable_token_indices") or config.get("token_indices") or []
    return next((own for name, own in ids.items() if module.endswith(name)), []) if isinstance(ids, dict) else ids


def _equal(saved: Tensor, original: np.ndarray) -> bool:
    """Training may have run in a narrower type than the base is stored in."""
    return np.array_equal(saved.read(), original.astype(np.float32).astype(saved.dtype))


def _close(saved: Tensor, original: np.ndarray) -> bool:
    if saved.size != original.size:
        return False
    return _equal(saved, original) or np.allclose(floats(saved).ravel(), original.ravel(), rtol=_ROUNDING, atol=0)
