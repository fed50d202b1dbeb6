"""A base's config: reading it, stretching its context, and refusing models that cannot write text."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmctl.bases import minimind, names
from llmctl.bases.base import Base
from llmctl.bases.weights import weight_files
from llmctl.core.errors import LlmctlError, Problem, UsageError, as_problem
from llmctl.files.folders import read_json
from llmctl.files.tensors import open_tensors
from llmctl.models.families import FAMILIES, MULTIMODAL
from llmctl.models.shape import first_count, text_config
from llmctl.settings import Settings
from llmctl.system.libraries import transformers_has_model

_ENCODERS = re.compile(r"(distil|al|modern|camem|xlm-)?(bert|roberta)|deberta.*|electra|mpnet")
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "max_sequence_length")


def with_config(base: Base, settings: Settings) -> tuple[Base, list[Problem]]:
    """Fill in `config` if the base is within reach, and check what is there."""
    try:
        _refuse_mlx(base, None)
        if base.checkpoint:
            tensors = minimind.open_checkpoint(base.checkpoint)
            config = minimind.config_of(base.checkpoint, tensors)
            if any(".lora." in key for key in tensors) and not settings.adapters:
                message = f"{base.checkpoint.name} also holds a LoRA, which --model alone would leave out."
                raise LlmctlError(message, "Give the same file as --adapter too.", code="lora_left_out")
            if not settings.tokenizer:
                minimind.refuse_found_tokenizer_of_another_version(base.checkpoint, config)
        elif base.folder:
            if not (base.folder / "config.json").exists():
                message = f"{base.folder} is not a model: it has no config.json."
                raise LlmctlError(
                    message, "Name the folder that holds config.json and the weights.", code="not_a_model"
                )
            config = read_json(base.folder / "config.json")
        else:
            return base, []
        base = replace(base, config=_stretched(config, settings.rope_scaling, native=bool(base.checkpoint)))
        _refuse_mlx(base, config)
        _check_kind(base, config, settings)
        for file in weight_files(base) if not base.hub else ():
            if file.suffix == ".safetensors":
                open_tensors(file)  # Just the header, which shows a pointer or a cut-off copy.
    except UsageError:
        raise
    except LlmctlError as error:
        return base, [as_problem(error)]
    return base, []


def float_original(base: Base) -> str | None:
    """For a model quantised by MLX, a guess at the one it was made from."""
    name = names.model_name(base.resolved or "")
    if not names.MLX_SUFFIX.search(name) or "mlx" not in (base.resolved or "").lower():
        return None
    plain = names.MLX_SUFFIX.sub("", name)
    return names.maker_id(plain) or f"mlx-community/{plain}"


def _refuse_mlx(base: Base, config: Mapping[str, Any] | None) -> None:
    original = float_original(base)
    if (original and base.hub) or (config and "group_size" in str(config.get("quantization"))):
        fix = "Name the unquantised model that it was made from" + (
            f", probably --model {original}." if original else "."
        )
        raise LlmctlError(f"{base.resolved} is quantised in MLX's own format.", fix, code="mlx_base")


def _check_kind(base: Base, config: Mapping[str, Any], settings: Settings) -> None:
    family = config.get("model_type")
    if config.get("is_encoder_decoder") or _ENCODERS.fullmatch(str(family)):
        message = f"{base.resolved} is a {family} model; llmctl runs only causal language models."
        raise LlmctlError(message, code="not_causal")
    if not isinstance(family, str):
        raise LlmctlError(f"The config.json of {base.resolved} has no model_type.", code="bad_config")
    if config.get("auto_map") and not settings.trust_remote_code and not _is_stock(family):
        message = f"{base.resolved} runs Python code of its own."
        raise LlmctlError(message, "If you trust it, add --trust-remote-code.", code="remote_code")


def _is_stock(family: str) -> bool:
    return family in FAMILIES or family in MULTIMODAL or transformers_has_model(family)


def _stretched(config: dict[str, Any], scaling: str | None, *, native: bool) -> dict[str, Any]:
    if not scaling or scaling == "none":
        return config
    match = re.fullmatch(r"(yarn|linear|dynamic)(?::(\d{1,4}(?:\.\d+)?))?", scaling.lower())
    if not match or float(match[2] or 1) < 1:
        raise UsageError(
            f"--rope-scaling cannot be {scaling}.", "Give yarn, linear or dynamic, or a factor too: yarn:4."
        )
    text = dict(text_config(config))
    rope, theta = rope_of(config)
    length = first_count(text, "max_position_embeddings")
    if not theta or not length or rope.get("rope_type", rope.get("type", "default")) != "default":
        message = "--rope-scaling needs plain rotary positions, which this model does not have."
        raise LlmctlError(message, "Leave the option out.", code="rope_scaling")
    stretch: dict[str, Any] = {"rope_type": match[1], "factor": 4.0}
    if match[1] == "yarn":
        stretch |= minimind.YARN if native else {"original_max_position_embeddings": length}
    stretch["factor"] = float(match[2] or stretch["factor"])
    if match[1] != "dynamic":  # That one starts to stretch at this length.
        text["max_position_embeddings"] = int(
            stretch.get("original_max_position_embeddings", length) * stretch["factor"]
        )
    return with_rope_parameters(config, text, rope | {"rope_theta": theta} | stretch)


def longest_context(config: Mapping[str, Any] | None) -> int | None:
    text = text_config(config or {})
    length = first_count(text, *_CONTEXT_NAMES)
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    kind = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
    if rope and kind in ("yarn", "dynamic"):
        trained = first_count(rope, "original_max_position_embeddings") or (length if kind == "dynamic" else 0)
        length = max(length, int(trained * (rope.get("factor") or 1)))
    return length or None


def rope_of(config: Mapping[str, Any]) -> tuple[dict[str, Any], float | None]:
    """The text half's RoPE parameters, under their old name or their new, and its theta."""
    text = text_config(config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    return rope, rope.get("rope_theta") or text.get("rope_theta") or (
        1e4 if config.get("model_type") == "llama" else None
    )


def with_rope_parameters(config: dict[str, Any], text: Mapping[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """`config` with this text half, whose RoPE has these parameters."""
    changed = {name: value for name, value in text.items() if name != "rope_scaling"} | {"rope_parameters": parameters}
    return config | {"text_config": changed} if isinstance(config.get("text_config"), dict) else changed
