"""Checks an adapter_config.json of any age, and makes it into a config that the installed peft accepts."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any

from llmctl.adapters import keys
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.wording import some
from llmctl.files.tensors import Tensor
from llmctl.system.libraries import lora_config_fields, peft_has_method

# These initialisations take the initial adapter out of the base's weights, and peft does so again at each load.
_REDONE_AT_LOAD = ("pissa", "olora", "loftq")
# These change the base's weights too, but by statistics of the training data that are not saved.
_NEEDS_TRAINING_DATA = ("corda", "astra", "lora_ga", "lora-ga")
_INIT_SETTINGS = ("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config")
_LORA_DEFAULTS = {"r": 8, "lora_alpha": 8}  # As in peft.
_NAMES = (str, list, type(None))  # A regex, or a list of modules.
_NUMBER_BY_PATTERN = (dict, type(None))  # A number for each regex.
_SETTING_TYPES: dict[str, tuple[type, ...]] = {
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "modules_to_save": (list, type(None)),
    "target_parameters": _NAMES,
    "rank_pattern": _NUMBER_BY_PATTERN,
    "alpha_pattern": _NUMBER_BY_PATTERN,
    "layers_to_transform": (int, list, type(None)),
    "use_rslora": (bool, type(None)),
    "use_dora": (bool, type(None)),
}


def format_of(recorded: Mapping[str, Any]) -> str:
    """Returns "peft" or "mlx": the library whose form an adapter has, going by its adapter_config.json.

    On a Mac, Unsloth saves mlx-lm's form, and adds a peft_type but no `r`. Raises LlmctlError for any other config.
    """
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
    """Returns a config for inference that the installed peft accepts, and the problems found in the recorded config.

    A LoRA's unknown settings are dropped, and its missing ones filled in. Raises LlmctlError for a method that peft
    lacks, or a value that cannot be right.
    """
    method = str(recorded["peft_type"])
    if not peft_has_method(method):
        message = f"The installed peft has no method {method!r}."
        raise LlmctlError(message, "Try `pip install -U peft`.", code="bad_config")
    is_lora = method == "LORA"
    known_fields = lora_config_fields() if is_lora else None  # For other methods, the runner asks peft itself.
    config = {name: value for name, value in recorded.items() if known_fields is None or name in known_fields}
    problems = _check_task(config)
    problems += unknown_settings(recorded, config)
    config |= {"task_type": "CAUSAL_LM", "inference_mode": True, "revision": None}
    _check_types(config)
    if is_lora:
        config = _LORA_DEFAULTS | config
        _check_ranks_and_alphas(config)
        problems += _complete_lora_config(config, tensors)
    return config, problems


def unknown_settings(recorded: Mapping[str, Any], known: Container[str]) -> list[Problem]:
    """Returns a warning that names the recorded settings which are switched on but not among the `known` ones."""
    if unknown := [name for name, value in recorded.items() if name not in known and value]:
        message = f"The installed peft does not know these settings, so they are ignored: {', '.join(unknown)}."
        return [Problem("warning", "unknown_settings", message, "If they matter, `pip install -U peft`.")]
    return []


def _check_types(config: Mapping[str, Any]) -> None:
    """Raises LlmctlError for a setting of the wrong type, or one that should hold regexes and does not."""
    for name, types in _SETTING_TYPES.items():
        value = config.get(name)
        if not isinstance(value, types):
            raise _bad_setting_error(config, name)
        module_names = value if isinstance(value, list) and name != "layers_to_transform" else []
        if not all(isinstance(module, str) for module in module_names):
            raise _bad_setting_error(config, name)
        try:
            if isinstance(value, str):
                re.compile(value)
            elif isinstance(value, dict):
                for pattern in value:
                    re.compile(pattern)
        except re.error as error:
            raise _bad_setting_error(config, name) from error


def _check_ranks_and_alphas(config: Mapping[str, Any]) -> None:
    """Raises LlmctlError unless each of a LoRA's ranks is a positive whole number, and each alpha a finite number."""

    def is_rank(value: Any) -> bool:
        return isinstance(value, int) and value >= 1

    def is_alpha(value: Any) -> bool:
        return isinstance(value, int | float) and math.isfinite(value)

    for field, pattern_field, is_valid in (("r", "rank_pattern", is_rank), ("lora_alpha", "alpha_pattern", is_alpha)):
        if not is_valid(config[field]):
            raise _bad_setting_error(config, field)
        patterns = config.get(pattern_field) or {}
        if not all(map(is_valid, patterns.values())):
            raise _bad_setting_error(config, pattern_field)


def _bad_setting_error(config: Mapping[str, Any], name: str) -> LlmctlError:
    """Returns the error for a setting of adapter_config.json whose value cannot be right."""
    message = f"{name} in adapter_config.json cannot be {config[name]!r:.60}."
    return LlmctlError(message, "Put back the value that training used.", code="bad_config")


def _check_task(config: Mapping[str, Any]) -> list[Problem]:
    """Returns a note if an adapter with no head records another task than causal language, as trainers often do."""
    task = config.get("task_type")
    if task in (None, "CAUSAL_LM"):
        return []
    return [Problem("note", "task_type", f"The task is recorded as {task}; the adapter is run as a causal model.")]


def _complete_lora_config(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> list[Problem]:
    """Changes a LoRA's config in place to say what its tensors show, and returns the problems found on the way."""
    problems = []
    if not config.get("use_dora") and any("lora_magnitude_vector" in key for key in tensors):
        config["use_dora"] = True
        problems.append(Problem("note", "dora_inferred", "The config does not say DoRA, but the tensors do."))
    if not config.get("target_modules") and not config.get("target_parameters"):
        config["target_modules"] = sorted(keys.lora_ranks(tensors))
    _target_inner_linears(config, tensors)
    if rewriting_init(config):
        problems += _check_rewriting_init(config)
    else:  # The saved tensors replace whatever this initialisation would compute, so peft is spared the work.
        config["init_lora_weights"] = True
        for name in _INIT_SETTINGS:
            config.pop(name, None)
    if unsaved := _unsaved_modules(config, tensors):
        message = f"modules_to_save lists {some(unsaved)}, but the weights hold no {unsaved[0]}.weight."
        problems.append(Problem("error", "missing_tensor", message, "Save the adapter again, or use a checkpoint."))
    return problems


def _check_rewriting_init(config: Mapping[str, Any]) -> list[Problem]:
    """Returns a problem if a LoRA's initialisation changed the base in a way that cannot be redone exactly."""
    init = str(config.get("init_lora_weights")).lower()
    fix = f"Put the adapter as saved before training in the run's {rewriting_init(config)}_init folder."
    if init.startswith(_NEEDS_TRAINING_DATA):
        message = f"This adapter fits a base that {init} rewrote from training data, which cannot be redone here."
        return [Problem("error", "needs_conversion", message, fix)]
    if init.startswith("pissa_niter"):
        message = f"{init} splits the base at random, so the base is rebuilt only approximately."
        return [Problem("warning", "approximate_base", message, fix)]
    return []


def _target_inner_linears(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Changes the config in place to target "<module>.linear", where it names "<module>" and the tensors do not.

    Gemma 4's towers wrap each linear layer. Unsloth adapts the inner layer, while its config names the wrapper. The
    wrapper's rank and alpha are carried over. Any other config is left alone.
    """
    adapted = keys.adapted_modules(config, tensors)
    untargeted = [module for module in adapted if not keys.is_targeted(module, config)]
    wrappers = {module: module.removesuffix(".linear") for module in untargeted}
    if not untargeted or not all(keys.is_targeted(wrapper, config) for wrapper in wrappers.values()):
        return
    config["target_modules"] = adapted
    for field in ("rank_pattern", "alpha_pattern"):
        values = {module: keys.patterned(wrapper, config.get(field), None) for module, wrapper in wrappers.items()}
        config[field] = {module: value for module, value in values.items() if value} | (config.get(field) or {})


def _unsaved_modules(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the embedding or head that modules_to_save lists, but for which the adapter has no tensors.

    peft skips names that the model lacks, so only these two, which every model with "model.layers" has, can be judged
    without the base. With ensure_weight_tying, one saved table stands for both.
    """
    modules = keys.by_module(tensors)
    if config.get("ensure_weight_tying") or not any(module.startswith("model.layers.") for module in modules):
        return []
    listed = [name for name in config.get("modules_to_save") or () if name.endswith(("lm_head", "embed_tokens"))]
    return [name for name in listed if not any(module.endswith(name) for module in modules)]


def rewriting_init(config: Mapping[str, Any]) -> str | None:
    """Returns the name of a LoRA's initialisation, such as "pissa", if it changes the base's weights, or else None."""
    init = str(config.get("init_lora_weights")).lower()
    return next((name for name in _REDONE_AT_LOAD + _NEEDS_TRAINING_DATA if init.startswith(name)), None)
