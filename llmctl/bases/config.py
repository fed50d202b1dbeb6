"""Reads a base's config, stretches its context by RoPE scaling, and refuses models that llmctl cannot run."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.bases import minimind, mlx
from llmctl.bases.base import Base
from llmctl.bases.weights import weight_files
from llmctl.core.errors import LlmctlError, Problem, UsageError, as_problem
from llmctl.files.folders import read_json
from llmctl.files.tensors import open_tensors
from llmctl.models.families import FAMILIES, MULTIMODAL
from llmctl.models.rope import written_rope
from llmctl.models.shape import first_count, text_config
from llmctl.settings import Settings
from llmctl.system.libraries import transformers_has_model

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "max_sequence_length")
_DEFAULT_ROPE_FACTOR = 4.0
_LLAMA_ROPE_THETA = 1e4  # Older Llama configs leave theta out.


def with_config(base: Base, settings: Settings) -> tuple[Base, list[Problem]]:
    """Returns the base with its `config` filled in, and an error if llmctl cannot run it or its files are damaged.

    A base that has yet to be downloaded is returned as it is. A malformed --rope-scaling raises UsageError.
    """
    try:
        if base.checkpoint:
            config = _read_minimind_config(base.checkpoint, settings)
        elif base.folder:
            config = _read_folder_config(base.folder)
        else:
            return base, []
        base = replace(base, config=_with_rope_scaling(config, settings.rope_scaling, bool(base.checkpoint)))
        base = mlx.with_quantisation(base)
        _check_model_type(base, config, settings)
        local_files = [] if base.hub else weight_files(base)  # A hub's missing files will be downloaded.
        for file in local_files:
            if file.suffix == ".safetensors":
                open_tensors(file)  # This reads just the header, which shows a Git LFS pointer or a cut-off copy.
    except UsageError:
        raise
    except LlmctlError as error:
        return base, [as_problem(error)]
    return base, []


def _read_minimind_config(checkpoint: Path, settings: Settings) -> dict[str, Any]:
    """Returns the config of a MiniMind checkpoint. Raises LlmctlError if these settings would run it wrongly."""
    tensors = minimind.open_checkpoint(checkpoint)
    config = minimind.config_of(checkpoint, tensors)
    if any(".lora." in key for key in tensors) and not settings.adapters:
        message = f"{checkpoint.name} also holds a LoRA, which --model alone would leave out."
        raise LlmctlError(message, "Give the same file as --adapter too.", code="lora_left_out")
    if not settings.tokenizer:
        minimind.refuse_found_tokenizer_of_another_version(checkpoint, config)
    return config


def _read_folder_config(folder: Path) -> dict[str, Any]:
    """Returns the values of a model folder's config.json. Raises LlmctlError if the folder has none."""
    if not (folder / "config.json").exists():
        message = f"{folder} is not a model: it has no config.json."
        raise LlmctlError(message, "Name the folder that holds config.json and the weights.", code="not_a_model")
    return read_json(folder / "config.json")


def _check_model_type(base: Base, config: Mapping[str, Any], settings: Settings) -> None:
    """Raises LlmctlError for a model that can neither write nor classify, or that needs code which is not trusted."""
    family = config.get("model_type")
    if config.get("is_encoder_decoder") or (base.is_encoder and not base.has_head and not settings.adapters):
        message = f"{base.resolved} is a {family} model; llmctl runs causal language models, and encoders with a head."
        raise LlmctlError(message, code="not_causal")
    if not isinstance(family, str):
        raise LlmctlError(f"The config.json of {base.resolved} has no model_type.", code="bad_config")
    if config.get("auto_map") and not settings.trust_remote_code and not _is_known_family(family):
        message = f"{base.resolved} runs Python code of its own."
        raise LlmctlError(message, "If you trust it, add --trust-remote-code.", code="remote_code")


def _is_known_family(family: str) -> bool:
    """Returns whether llmctl or transformers implements this model_type, so that the model's own code is not needed."""
    return family in FAMILIES or family in MULTIMODAL or transformers_has_model(family)


def _with_rope_scaling(config: dict[str, Any], option: str | None, is_minimind: bool) -> dict[str, Any]:
    """Returns a config with its context stretched as the --rope-scaling `option` asks, such as "yarn" or "linear:2"."""
    if not option or option == "none":
        return config
    match = re.fullmatch(r"(yarn|linear|dynamic)(?::(\d{1,4}(?:\.\d+)?))?", option.lower())
    if not match or float(match[2] or 1) < 1:
        fix = "Give yarn, linear or dynamic, or a factor too: yarn:4."
        raise UsageError(f"--rope-scaling cannot be {option}.", fix)
    kind, given_factor = match.groups()

    text_settings = dict(text_config(config))
    rope, theta = rope_of(config)
    length = first_count(text_settings, "max_position_embeddings")
    if not has_plain_rope(config):
        message = "--rope-scaling needs plain rotary positions, which this model does not have."
        raise LlmctlError(message, "Leave the option out.", code="rope_scaling")

    scaling: dict[str, Any] = {"rope_type": kind, "factor": _DEFAULT_ROPE_FACTOR}
    if kind == "yarn":
        scaling |= minimind.YARN if is_minimind else {"original_max_position_embeddings": length}
    if given_factor:
        scaling["factor"] = float(given_factor)
    if kind != "dynamic":  # Dynamic scaling starts to stretch at max_position_embeddings, so that must stay.
        trained_length = scaling.get("original_max_position_embeddings", length)
        text_settings["max_position_embeddings"] = int(trained_length * scaling["factor"])
    return with_rope_parameters(config, text_settings, rope | {"rope_theta": theta} | scaling)


def has_plain_rope(config: Mapping[str, Any]) -> bool:
    """Returns whether a model has rotary positions that are not scaled already, which --rope-scaling needs."""
    rope, theta = rope_of(config)
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    return bool(theta and first_count(text_config(config), "max_position_embeddings")) and not is_scaled


def longest_context(config: Mapping[str, Any] | None) -> int | None:
    """Returns the most tokens that a model's config allows, counting RoPE scaling, or None if it does not say."""
    text_settings = text_config(config or {})
    length = first_count(text_settings, *_CONTEXT_NAMES)
    rope = written_rope(text_settings)
    kind = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
    if rope and kind in ("yarn", "dynamic"):
        trained_length = first_count(rope, "original_max_position_embeddings")
        if not trained_length and kind == "dynamic":
            trained_length = length
        length = max(length, int(trained_length * (rope.get("factor") or 1)))
    return length or None


def rope_of(config: Mapping[str, Any]) -> tuple[dict[str, Any], float | None]:
    """Returns the language model's RoPE parameters, under their old name or their new, and its theta if it has one."""
    text_settings = text_config(config)
    rope = written_rope(text_settings)
    newer = text_settings.get("rope_parameters") or {}  # It keeps the theta when a user adds rope_scaling beside it.
    default_theta = _LLAMA_ROPE_THETA if config.get("model_type") == "llama" else None
    return rope, rope.get("rope_theta") or newer.get("rope_theta") or text_settings.get("rope_theta") or default_theta


def with_rope_parameters(config: dict[str, Any], text: Mapping[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns `config` with `text` as the settings of its language model, whose RoPE is given these parameters.

    A multimodal config keeps those settings under text_config, and any other at its top.
    """
    changed = {name: value for name, value in text.items() if name != "rope_scaling"} | {"rope_parameters": parameters}
    return config | {"text_config": changed} if isinstance(config.get("text_config"), dict) else changed
