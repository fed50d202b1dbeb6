"""Presents MiniMind's native checkpoints, which are bare state dicts, as stock transformers models."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llmctl.core.errors import LlmctlError, Problem
from llmctl.files.folders import read_json
from llmctl.files.tensors import Tensor, open_tensors

YARN = {  # MiniMind's own settings for YaRN.
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 2048,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "attention_factor": 1.0,  # Left out, transformers would derive a larger one.
}
_CLASSES = {  # The stock model_type and class, by (is MiniMind 3, has experts).
    (True, False): ("qwen3", "Qwen3ForCausalLM"),
    (True, True): ("qwen3_moe", "Qwen3MoeForCausalLM"),
    (False, False): ("llama", "LlamaForCausalLM"),
    (False, True): ("qwen2_moe", "Qwen2MoeForCausalLM"),
}
_FIRST_LAYER = "model.layers.0."
_SHARED_EXPERT = ".shared_experts.0."
_EMBEDDING = "model.embed_tokens.weight"
_STOCK_VOCAB_SIZE = 6400
_THINK_ID_IN_V3 = 25  # Only MiniMind 3's tokenizer has <think> at this id.


def open_checkpoint(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a MiniMind checkpoint, without the prefixes that DDP and torch.compile add.

    Raises LlmctlError for MiniMind's first format, and for a file that holds only a LoRA.
    """
    tensors = {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in open_tensors(path).items()}
    if any(re.search(r"tok_embeddings|\.wq\.|\.w1\.", key) for key in tensors):
        message = f"{path} is in MiniMind's format from before April 2025, whose positions are encoded differently."
        raise LlmctlError(message, "Use a checkpoint trained with MiniMind 2 or 3.", code="minimind_too_old")
    if tensors and all(".lora." in key for key in tensors):
        message = f"{path} is a MiniMind LoRA, not a whole model."
        raise LlmctlError(message, "Give it as --adapter, and its base as --model.", code="not_a_model")
    return tensors


def config_of(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns a transformers config for a MiniMind checkpoint.

    The tensors' shapes give most of it. The rest comes from a config.json beside the file, or else MiniMind's defaults.
    """
    config_file = path.parent / "config.json"
    try:
        return _infer_config(tensors, read_json(config_file) if config_file.is_file() else {})
    except KeyError as error:
        message = f"{path} is not a MiniMind checkpoint: it has no tensor {error}."
        raise LlmctlError(message, "For a Hugging Face model, name its folder.", code="not_a_model") from error
    except (ValueError, TypeError, ZeroDivisionError) as error:
        message = f"The tensors of {path} do not fit MiniMind's settings ({error})."
        raise LlmctlError(message, f"Put the right values in {config_file}.", code="bad_config") from error


def _infer_config(tensors: Mapping[str, Tensor], given: dict[str, Any]) -> dict[str, Any]:
    """Builds a config from a checkpoint's shapes, and from the `given` config.json or the defaults for the rest.

    Raises KeyError for a missing tensor, and ValueError for shapes that do not fit the settings.
    """

    def rows(module: str) -> int:
        return tensors[f"{_FIRST_LAYER}{module}.weight"].shape[0]

    vocab, hidden = tensors[_EMBEDDING].shape
    is_v3 = f"{_FIRST_LAYER}self_attn.q_norm.weight" in tensors
    has_experts = f"{_FIRST_LAYER}mlp.gate.weight" in tensors
    head_dim = rows("self_attn.q_norm") if is_v3 else hidden // given.get("num_attention_heads", 8)
    if head_dim <= 0 or rows("self_attn.q_proj") % head_dim or rows("self_attn.k_proj") % head_dim:
        raise ValueError("num_attention_heads does not divide the projections")
    mlp_width = rows("mlp.experts.0.gate_proj" if has_experts else "mlp.gate_proj")
    lm_head = tensors.get("lm_head.weight")
    theta = given.get("rope_theta") or (given.get("rope_parameters") or {}).get("rope_theta", 1e6)
    model_type, architecture = _CLASSES[is_v3, has_experts]
    config = {
        "model_type": model_type,
        "architectures": [architecture],
        "dtype": str(tensors[_EMBEDDING].dtype),
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp_width,
        "num_hidden_layers": 1 + max(int(n) for key in tensors for n in re.findall(r"^model\.layers\.(\d+)", key)),
        "num_attention_heads": rows("self_attn.q_proj") // head_dim,
        "num_key_value_heads": rows("self_attn.k_proj") // head_dim,
        "head_dim": head_dim,
        "tie_word_embeddings": lm_head is None or np.array_equal(lm_head.read(), tensors[_EMBEDDING].read()),
        "hidden_act": given.get("hidden_act", "silu"),
        "rms_norm_eps": float(given.get("rms_norm_eps", 1e-6 if is_v3 else 1e-5)),
        "max_position_embeddings": int(given.get("max_position_embeddings", 32768)),
        "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)},
        "bos_token_id": given.get("bos_token_id", 1),
        "eos_token_id": given.get("eos_token_id", 2),
        "pad_token_id": 0,
    }
    if has_experts:
        experts_per_token = int(given.get("num_experts_per_tok", 1 if is_v3 else 2))
        config |= {
            "num_experts": rows("mlp.gate"),
            "num_experts_per_tok": experts_per_token,
            "moe_intermediate_size": mlp_width,
        }
        config["norm_topk_prob"] = bool(given.get("norm_topk_prob", True)) and (is_v3 or experts_per_token > 1)
    if has_experts and not is_v3:
        config |= {"qkv_bias": False, "shared_expert_intermediate_size": rows("mlp.shared_experts.0.gate_proj")}
        if any(".shared_experts.1." in key for key in tensors):
            raise ValueError("only one shared expert is supported")
    return config


def stock_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a checkpoint's tensors as the stock transformers class takes them, without any LoRA.

    MiniMind adds its shared expert's output as it is, while Qwen2-MoE passes it through a sigmoid gate. A gate of zeros
    halves the output, so the expert's last projection is doubled to make up for it.
    """
    weights = {}
    for key, tensor in tensors.items():
        if key.endswith(f"{_SHARED_EXPERT}down_proj.weight"):
            gate_shape = (1, tensor.shape[0])
            weights[key.split(_SHARED_EXPERT)[0] + ".shared_expert_gate.weight"] = Tensor(
                gate_shape, tensor.dtype, partial(np.zeros, gate_shape, tensor.dtype)
            )
            tensor = Tensor(tensor.shape, tensor.dtype, partial(read_doubled, tensor))
        if ".lora." not in key:
            weights[key.replace(_SHARED_EXPERT, ".shared_expert.")] = tensor
    return weights


def read_doubled(tensor: Tensor) -> np.ndarray:
    """Reads a tensor and returns twice its values, in the same dtype."""
    values = tensor.read()
    return values + values


def find_tokenizer(checkpoint: Path) -> Path:
    """Returns the folder with a checkpoint's tokenizer: its own, or MiniMind's ../model.

    Raises LlmctlError if neither holds a tokenizer.json.
    """
    folder = checkpoint.absolute().parent
    for place in (folder, folder.parent / "model"):
        if (place / "tokenizer.json").is_file():
            return place
    message = f"There is no tokenizer.json beside {checkpoint} or in ../model."
    raise LlmctlError(message, "Name MiniMind's model folder with --tokenizer.", code="no_tokenizer")


def check_tokenizer(folder: Path, config: Mapping[str, Any]) -> list[Problem]:
    """Returns a warning if the tokenizer in `folder` is that of another MiniMind version than the model's config.

    The vocabularies of versions 2 and 3 have the same size and almost no id in common.
    """
    if config["vocab_size"] != _STOCK_VOCAB_SIZE or not (folder / "tokenizer.json").is_file():
        return []
    added = read_json(folder / "tokenizer.json").get("added_tokens") or []
    has_v3_token = any(token.get("content") == "<think>" and token.get("id") == _THINK_ID_IN_V3 for token in added)
    tokenizer_version = 3 if has_v3_token else 2
    model_version = 3 if config["model_type"].startswith("qwen3") else 2
    if model_version == tokenizer_version:
        return []
    message = (
        f"The checkpoint is MiniMind {model_version}, "
        f"but the tokenizer in {folder} looks like MiniMind {tokenizer_version}'s."
    )
    fix = "If the answers are nonsense, name the one that it was trained with: --tokenizer FOLDER."
    return [Problem("warning", "tokenizer_mismatch", message, fix)]


def refuse_found_tokenizer_of_another_version(checkpoint: Path, config: Mapping[str, Any]) -> None:
    """Raises LlmctlError if the tokenizer that lies near a checkpoint is another MiniMind version's.

    The answers would be nonsense. A tokenizer that the user names only gets a warning.
    """
    for problem in check_tokenizer(find_tokenizer(checkpoint), config):
        fix = "Name the one that it was trained with, even if it is this one: --tokenizer FOLDER."
        raise LlmctlError(problem.message, fix, code=problem.code)
