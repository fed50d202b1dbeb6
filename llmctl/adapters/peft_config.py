"""adapter_config.json of any age, made into one that the installed peft accepts."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any

from llmctl.adapters import keys
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.wording import some
from llmctl.files.tensors import Tensor
from llmctl.system.libraries import lora_config_fields, peft_has_method

_REDONE_AT_LOAD = ("pissa", "olora", "loftq")  # peft takes the initial adapter out of the base again.
_NEEDS_TRAINING_DATA = ("corda", "astra", "lora_ga", "lora-ga")  # Likewise, but from statistics that are not saved.
_INIT_SETTINGS = ("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config")
_CLASSIFIERS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_NAMES, _NUMBERS = (str, list, type(None)), (dict, type(None))
_TYPES: dict[str, tuple[type, ...]] = {
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "modules_to_save": (list, type(None)),
    "target_parameters": _NAMES,
    "rank_pattern": _NUMBERS,
    "alpha_pattern": _NUMBERS,
    "layers_to_transform": (int, list, type(None)),
    "use_rslora": (bool, type(None)),
    "use_dora": (bool, type(None)),
}


def format_of(recorded: Mapping[str, Any]) -> str:
    """Returns whose form the tensors have. On a Mac, Unsloth saves mlx-lm's, and adds a peft_type but no `r`."""
    is_mlx = "lora_parameters" in recorded or recorded.get("fine_tune_type") == "full"
    if "peft_type" in recorded and ("r" in recorded or not is_mlx):
        return "peft"
    if is_mlx:
        return "mlx"
    if "model_name" in recorded or "model_class" in recorded:
        message = "This adapter is of the AdapterHub `adapters` library, not PEFT."
        raise LlmctlError(message, "Run it with that library.", code="other_library")
    raise LlmctlError("adapter_config.json has no peft_type.", "Use the one that the trainer saved.", code="bad_config")


def clean_config(recorded: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], list[Problem]]:
    kind = str(recorded["peft_type"])
    if not peft_has_method(kind):
        raise LlmctlError(
            f"The installed peft has no method {kind!r}.", "Try `pip install -U peft`.", code="bad_config"
        )
    known = lora_config_fields() if kind == "LORA" else None  # Otherwise the runner asks peft itself.
    config = {name: value for name, value in recorded.items() if known is None or name in known}
    problems = _check_task(config, tensors)
    problems += unknown_settings(recorded, config)
    config |= {"task_type": "CAUSAL_LM", "inference_mode": True, "revision": None}
    if kind == "LORA":
        config = {"r": 8, "lora_alpha": 8} | config
    _check_values(config)
    if kind == "LORA":
        problems += _settle_lora(config, tensors)
    return config, problems


def unknown_settings(recorded: Mapping[str, Any], known: Container[str]) -> list[Problem]:
    if unknown := [name for name, value in recorded.items() if name not in known and value]:
        message = f"The installed peft does not know these settings, so they are ignored: {', '.join(unknown)}."
        return [Problem("warning", "unknown_settings", message, "If they matter, `pip install -U peft`.")]
    return []


def _check_values(config: Mapping[str, Any]) -> None:
    def refuse(name: str) -> LlmctlError:
        message = f"{name} in adapter_config.json cannot be {config[name]!r:.60}."
        return LlmctlError(message, "Put back the value that training used.", code="bad_config")

    for name, types in _TYPES.items():
        if not isinstance(value := config.get(name), types):
            raise refuse(name)
        names = value if isinstance(value, list) and name != "layers_to_transform" else []
        if not all(isinstance(item, str) for item in names):
            raise refuse(name)
        try:
            for pattern in [value] if isinstance(value, str) else value if isinstance(value, dict) else ():
                re.compile(pattern)
        except re.error as error:
            raise refuse(name) from error
    if config["peft_type"] == "LORA":
        for name, pattern in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
            for field, value in [(name, config[name]), *((pattern, v) for v in (config.get(pattern) or {}).values())]:
                is_number = isinstance(value, int | float) and math.isfinite(value)
                if not is_number or (name == "r" and (not isinstance(value, int) or value < 1)):
                    raise refuse(field)


def _check_task(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Problem]:
    """Trainers often record the wrong task, so a saved head counts for more than the label."""
    task = config.get("task_type")
    has_head = any(re.search(r"(^|\.)(score|classifier|qa_outputs)\.", key) for key in tensors)
    if has_head or (task in _CLASSIFIERS and not tensors):
        message = "This adapter is a classifier: it scores text and cannot write any."
        return [
            Problem("error", "classifier", message, "Use it through peft's AutoPeftModelForSequenceClassification.")
        ]
    if task in (None, "CAUSAL_LM"):
        return []
    return [Problem("note", "task_type", f"The task is recorded as {task}; the adapter is run as a causal model.")]


def _settle_lora(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> list[Problem]:
    """Fill in what the tensors show, and drop initialisation that the saved values replace."""
    problems = []
    if not config.get("use_dora") and any("lora_magnitude_vector" in key for key in tensors):
        config["use_dora"] = True
        problems.append(Problem("note", "dora_inferred", "The config does not say DoRA, but the tensors do."))
    if not config.get("target_modules") and not config.get("target_parameters"):
        config["target_modules"] = sorted(keys.lora_ranks(tensors))
    _target_inner_linears(config, tensors)
    init = str(config.get("init_lora_weights")).lower()
    convert = f"Put the adapter as saved before training in the run's {rewriting_init(config)}_init folder."
    if init.startswith(_NEEDS_TRAINING_DATA):
        message = f"This adapter fits a base that {init} rewrote from training data, which cannot be redone here."
        problems.append(Problem("error", "needs_conversion", message, convert))
    elif init.startswith("pissa_niter"):
        message = f"{init} splits the base at random, so the base is rebuilt only approximately."
        problems.append(Problem("warning", "approximate_base", message, convert))
    elif not init.startswith(_REDONE_AT_LOAD):
        config["init_lora_weights"] = True
        for name in _INIT_SETTINGS:
            config.pop(name, None)
    if lost := _unsaved_modules(config, tensors):
        message = f"modules_to_save lists {some(lost)}, but the weights hold no {lost[0]}.weight."
        problems.append(Problem("error", "missing_tensor", message, "Save the adapter again, or use a checkpoint."))
    return problems


def _target_inner_linears(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Gemma 4's towers wrap each linear layer. Unsloth adapts the inner one, while its config names the wrapper."""
    adapted = keys.adapted_modules(config, tensors)
    missed = [module for module in adapted if not keys.is_targeted(module, config)]
    wrappers = {module: module.removesuffix(".linear") for module in missed}
    if not missed or not all(keys.is_targeted(wrapper, config) for wrapper in wrappers.values()):
        return
    config["target_modules"] = adapted
    for field in ("rank_pattern", "alpha_pattern"):
        values = {module: keys.patterned(wrapper, config.get(field), None) for module, wrapper in wrappers.items()}
        config[field] = {module: value for module, value in values.items() if value} | (config.get(field) or {})


def _unsaved_modules(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[str]:
    """peft skips names that the model lacks, so only those that every such model has can be judged here."""
    modules = keys.by_module(tensors)
    if config.get("ensure_weight_tying") or not any(module.startswith("model.layers.") for module in modules):
        return []
    listed = [name for name in config.get("modules_to_save") or () if name.endswith(("lm_head", "embed_tokens"))]
    return [name for name in listed if not any(module.endswith(name) for module in modules)]


def rewriting_init(config: Mapping[str, Any]) -> str | None:
    """The initialisation, such as "pissa", that changes the base's weights whenever the adapter is loaded."""
    init = str(config.get("init_lora_weights")).lower()
    return next((name for name in _REDONE_AT_LOAD + _NEEDS_TRAINING_DATA if init.startswith(name)), None)
