"""MiniMind's native checkpoints, which are bare state dicts, as stock transformers models."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llmctl.core.errors import LlmctlError, Problem
from llmctl.files.folders import read_json
from llmctl.files.tensors import Tensor, open_tensors

YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 2048,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "attention_factor": 1.0,  # Left out, transformers would derive a larger one.
}
_CLASSES = {  # By (is v3, has experts).
    (True, False): ("qwen3", "Qwen3ForCausalLM"),
    (True, True): ("qwen3_moe", "Qwen3MoeForCausalLM"),
    (False, False): ("llama", "LlamaForCausalLM"),
    (False, True): ("qwen2_moe", "Qwen2MoeForCausalLM"),
}
_LAYER = "model.layers.0."
_SHARED = ".shared_experts.0."
_EMBEDDING = "model.embed_tokens.weight"


def open_checkpoint(path: Path) -> dict[str, Tensor]:
    tensors = {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in open_tensors(path).items()}
    if any(re.search(r"tok_embeddings|\.wq\.|\.w1\.", key) for key in tensors):
        message = f"{path} is in MiniMind's format from before April 2025, whose positions are encoded differently."
        raise LlmctlError(message, "Use a checkpoint trained with MiniMind 2 or 3.", code="minimind_too_old")
    if tensors and all(".lora." in key for key in tensors):
        message = f"{path} is a MiniMind LoRA, not a whole model."
        raise LlmctlError(message, "Give it as --adapter, and its base as --model.", code="not_a_model")
    return tensors


def config_of(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the tensors show; for the rest, a config.json beside the file, else MiniMind's defaults."""
    beside = path.parent / "config.json"
    try:
        return _config(tensors, read_json(beside) if beside.is_file() else {})
    except KeyError as error:
        message = f"{path} is not a MiniMind checkpoint: it has no tensor {error}."
        raise LlmctlError(message, "For a Hugging Face model, name its folder.", code="not_a_model") from error
    except (ValueError, TypeError, ZeroDivisionError) as error:
        message = f"The tensors of {path} do not fit MiniMind's settings ({error})."
        raise LlmctlError(message, f"Put the right values in {beside}.", code="bad_config") from error


def _config(tensors: Mapping[str, Tensor], given: dict[str, Any]) -> dict[str, Any]:
    def rows(module: str) -> int:
        return tensors[f"{_LAYER}{module}.weight"].shape[0]

    vocab, hidden = tensors[_EMBEDDING].shape
    v3, moe = f"{_LAYER}self_attn.q_norm.weight" in tensors, f"{_LAYER}mlp.gate.weight" in tensors
    head = rows("self_attn.q_norm") if v3 else hidden // given.get("num_attention_heads", 8)
    if head <= 0 or rows("self_attn.q_proj") % head or rows("self_attn.k_proj") % head:
        raise ValueError("num_attention_heads does not divide the projections")
    width = rows("mlp.experts.0.gate_proj" if moe else "mlp.gate_proj")
    output = tensors.get("lm_head.weight")
    theta = given.get("rope_theta") or (given.get("rope_parameters") or {}).get("rope_theta", 1e6)
    model_type, architecture = _CLASSES[v3, moe]
    config = {
        "model_type": model_type,
        "architectures": [architecture],
        "dtype": str(tensors[_EMBEDDING].dtype),
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": 1 + max(int(n) for key in tensors for n in re.findall(r"^model\.layers\.(\d+)", key)),
        "num_attention_heads": rows("self_attn.q_proj") // head,
        "num_key_value_heads": rows("self_attn.k_proj") // head,
        "head_dim": head,
        "tie_word_embeddings": output is None or np.array_equal(output.read(), tensors[_EMBEDDING].read()),
        "hidden_act": given.get("hidden_act", "silu"),
        "rms_norm_eps": float(given.get("rms_norm_eps", 1e-6 if v3 else 1e-5)),
        "max_position_embeddings": int(given.get("max_position_embeddings", 32768)),
        "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)},
        "bos_token_id": given.get("bos_token_id", 1),
        "eos_token_id": given.get("eos_token_id", 2),
        "pad_token_id": 0,
    }
    if moe:
        chosen = int(given.get("num_experts_per_tok", 1 if v3 else 2))
        config |= {"num_experts": rows("mlp.gate"), "num_experts_per_tok": chosen, "moe_intermediate_size": width}
        config["norm_topk_prob"] = bool(given.get("norm_topk_prob", True)) and (v3 or chosen > 1)
    if moe and not v3:
        config |= {"qkv_bias": False, "shared_expert_intermediate_size": rows("mlp.shared_experts.0.gate_proj")}
        if any(".shared_experts.1." in key for key in tensors):
            raise ValueError("only one shared expert is supported")
    return config


def stock_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """MiniMind adds its shared expert as it is. Qwen2-MoE gates it: a zero gate halves it, so double it first."""
    weights = {}
    for key, tensor in tensors.items():
        if key.endswith(f"{_SHARED}down_proj.weight"):
            gate = (1, tensor.shape[0])
            weights[key.split(_SHARED)[0] + ".shared_expert_gate.weight"] = Tensor(
                gate, tensor.dtype, partial(np.zeros, gate, tensor.dtype)
            )
            tensor = Tensor(tensor.shape, tensor.dtype, partial(doubled, tensor))
        if ".lora." not in key:
            weights[key.replace(_SHARED, ".shared_expert.")] = tensor
    return weights


def doubled(tensor: Tensor) -> np.ndarray:
    values = tensor.read()
    return values + values


def find_tokenizer(checkpoint: Path) -> Path:
    folder = checkpoint.absolute().parent
    for place in (folder, folder.parent / "model"):
        if (place / "tokenizer.json").is_file():
            return place
    message = f"There is no tokenizer.json beside {checkpoint} or in ../model."
    raise LlmctlError(message, "Name MiniMind's model folder with --tokenizer.", code="no_tokenizer")


def check_tokenizer(folder: Path, config: Mapping[str, Any]) -> list[Problem]:
    """The vocabularies of versions 2 and 3 have the same size and almost no id in common."""
    if config["vocab_size"] != 6400 or not (folder / "tokenizer.json").is_file():
        return []
    added = read_json(folder / "tokenizer.json").get("added_tokens") or []
    theirs = 3 if any(token.get("content") == "<think>" and token.get("id") == 25 for token in added) else 2
    ours = 3 if config["model_type"].startswith("qwen3") else 2
    if ours == theirs:
        return []
    message = f"The checkpoint is MiniMind {ours}, but the tokenizer in {folder} looks like MiniMind {theirs}'s."
    fix = "If the answers are nonsense, name the one that it was trained with: --tokenizer FOLDER."
    return [Problem("warning", "tokenizer_mismatch", message, fix)]


def refuse_found_tokenizer_of_another_version(checkpoint: Path, config: Mapping[str, Any]) -> None:
    """Raises where the answers would be nonsense. A tokenizer that the user names only gets the warning."""
    for problem in check_tokenizer(find_tokenizer(checkpoint), config):
        fix = "Name the one that it was trained with, even if it is this one: --tokenizer FOLDER."
        raise LlmctlError(problem.message, fix, code=problem.code)
