"""Reads a base that MLX quantised, as the floats that its codes stand for and under transformers' names.

MLX stores a weight as `scale * code + bias`, with a scale and a bias for each group of a row. A row's codes are one
stream of bits, lowest first, in words of 32. Of a multimodal model, only the language model is read, as in mlx-lm.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from llmctl.bases import names
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError
from llmctl.files.tensors import Tensor, floats
from llmctl.models.families import MULTIMODAL
from llmctl.models.names import mlx_expert, text_name

# The model types whose files are known. mlx-lm may change a model's tensors as it converts them.
_MODEL_TYPES = (
    *("llama", "mistral", "ministral3", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"),
    *("gemma2", "gemma3_text", "phi3", "smollm3", "lfm2"),
    *("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3"),
)
_TEXT_HALF = "language_model."
_OUTER_FIELDS = ("eos_token_id", "dtype", "torch_dtype")  # What a multimodal config says for its language model too.
# mlx-lm adds 1 to these norms of Qwen3.5, as it transposes the convolutions.
_SHIFTED_NORMS = ("layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight")
_BITS = (2, 3, 4, 5, 6, 8)
_CONFIG_KEYS = ("quantization", "quantization_config")  # mlx-lm writes the same settings under both.
_ROWS_AT_ONCE = 1024  # Keeps the temporaries small, whatever the matrix.


def with_quantisation(base: Base) -> Base:
    """Returns the base with any settings of MLX's moved from its config to `mlx_quantisation`.

    Raises LlmctlError if llmctl cannot read such weights.
    """
    config = base.config or {}
    settings = config.get("quantization")
    if not isinstance(settings, dict) or "group_size" not in settings:
        return base
    if config.get("model_type") not in _MODEL_TYPES:
        raise _refusal(base, f"llmctl does not read MLX's files of a {config.get('model_type')} model")
    for each in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if each.get("mode", "affine") != "affine":
            raise _refusal(base, f"llmctl reads MLX's affine mode, and not {each['mode']}")
        if (settings | each).get("bits") not in _BITS:
            raise _refusal(base, f"llmctl does not read codes of {each.get('bits')} bits")
    plain_config = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    if multimodal := MULTIMODAL.get(config["model_type"]):
        outer = {key: config[key] for key in _OUTER_FIELDS if config.get(key) is not None}
        plain_config = multimodal.text_config(plain_config) | outer
    if plain_config.get("enable_moe_block"):
        raise _refusal(base, "llmctl does not read MLX's files of Gemma 4's experts")
    return replace(base, config=plain_config, mlx_quantisation=settings)


def stock_weights(stored: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns MLX's tensors as transformers' own files have them, still unread."""
    tensors = {}
    has_shifted_norms = any(key.endswith(".conv1d.weight") and _has_taps_first(stored[key]) for key in stored)
    for key, tensor in stored.items():
        module, _, part = key.rpartition(".")
        if part in ("scales", "biases"):
            continue
        parts = [tensor]
        if part == "weight" and tensor.dtype == np.uint32:
            parts += [stored[name] for name in (f"{module}.scales", f"{module}.biases") if name in stored]
        own = settings.get(module)
        layout = {**settings, **own} if isinstance(own, dict) else settings
        if ".switch_mlp." in module:  # A stack of all the experts' weights.
            for expert in range(tensor.shape[0]):
                name = f"{mlx_expert(module, expert)}.{part}"
                tensors[name] = _as_floats(key, [stack.at(expert) for stack in parts], layout)
        elif module.endswith((".conv.conv", ".conv1d")) and _has_taps_first(tensor):
            tensors[key] = _with_taps_last(tensor)
        elif has_shifted_norms and key.endswith(_SHIFTED_NORMS):
            tensors[key] = _less_one(tensor)
        else:
            tensors[key] = _as_floats(key, parts, layout)
    text_half = {text_name(key): tensor for key, tensor in tensors.items() if key.startswith(_TEXT_HALF)}
    return text_half or tensors


def _less_one(weight: Tensor) -> Tensor:
    return Tensor(weight.shape, np.dtype(np.float32), lambda: floats(weight) - np.float32(1))


def _has_taps_first(weight: Tensor) -> bool:
    """Returns whether a convolution's weight is [channels, taps, 1], as MLX has it."""
    return weight.shape[2:] == (1,)


def _with_taps_last(weight: Tensor) -> Tensor:
    channels, taps, _ = weight.shape
    return Tensor((channels, 1, taps), weight.dtype, lambda: weight.read().reshape(channels, 1, taps))


def _as_floats(key: str, parts: list[Tensor], layout: Mapping[str, Any]) -> Tensor:
    """Returns a tensor in its scales' type, from its codes, scales and biases. One that has no codes stays as it is."""
    codes = parts[0]
    if codes.dtype != np.uint32:
        return codes
    bits = layout["bits"]
    if not _fit_together(parts, bits, layout["group_size"]):
        message = f"The base's {key} is not quantised as its config.json says."
        raise LlmctlError(message, "Copy or download the whole model again.", code="bad_config")
    shape = (codes.shape[0], codes.shape[1] * 32 // bits)

    def read_rows(start: int, stop: int) -> np.ndarray:
        arrays = [part.read_rows(start, stop) if part.read_rows else part.read()[start:stop] for part in parts]
        values = np.empty((len(arrays[0]), shape[1]), parts[1].dtype)
        for first in range(0, len(values), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            values[rows] = _dequantise(bits, *(array[rows] for array in arrays))
        return values

    return Tensor(shape, parts[1].dtype, lambda: read_rows(0, shape[0]), read_rows)


def _fit_together(parts: list[Tensor], bits: int, group_size: Any) -> bool:
    """Returns whether there are codes, scales and biases, with a scale and a bias for each group of codes."""
    if len(parts) != 3 or any(len(part.shape) != 2 for part in parts):
        return False
    codes, scales, biases = parts
    rows, groups = scales.shape
    is_sound = isinstance(group_size, int) and group_size % 32 == 0 and biases.shape == scales.shape
    return is_sound and codes.shape == (rows, groups * group_size * bits // 32)


def _dequantise(bits: int, words: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Returns some rows' values in fp32."""
    # Eight codes fill `bits` bytes, which are read as one number.
    octets = np.zeros((words.nbytes // bits, 8), np.uint8)
    octets[:, :bits] = np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits)
    shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
    codes = (octets.view("<u8") >> shifts).astype(np.uint8) & np.uint8(2**bits - 1)
    groups = codes.reshape(*scales.shape, -1) * scales.astype(np.float32)[..., None]
    return (groups + biases.astype(np.float32)[..., None]).reshape(len(words), -1)


def _refusal(base: Base, reason: str) -> LlmctlError:
    original = _float_original(base)
    suggestion = f", probably --model {original}" if original else ""
    fix = f"Name the unquantised model that it was made from{suggestion}."
    return LlmctlError(f"{base.resolved} is quantised by MLX, and {reason}.", fix, code="mlx_base")


def _float_original(base: Base) -> str | None:
    """Returns a guess at the id of the model that the base was made from, or None if its name does not show one."""
    name = names.model_name(base.resolved or "")
    if not names.MLX_SUFFIX.search(name) or "mlx" not in (base.resolved or "").lower():
        return None
    unquantised_name = names.MLX_SUFFIX.sub("", name)
    return names.maker_id(unquantised_name) or f"mlx-community/{unquantised_name}"
