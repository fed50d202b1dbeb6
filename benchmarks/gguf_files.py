"""A model's shape as GGUF files for llama.cpp. The weights are random, since speed does not depend on their values."""

import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from models import EMBEDDING, LAYER_EMBEDDING, RANK, Model, initial_weights, random_weights
from safetensors.numpy import load_file

Type = gguf.GGMLQuantizationType
_SCALE_AT = {Type.Q4_0: 0, Type.Q8_0: 0, Type.Q6_K: 208}  # Where a block keeps its fp16 scale.
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
}
_ROPE_FACTORS = "rope_freqs.weight"


def build(model: Model, quant: str, folder: Path) -> tuple[Path, Path]:
    """The base, in Q4_0 or for "none" in bf16, and the LoRA in fp16. What `folder` already holds is reused."""
    base, lora = folder / f"{'bf16' if quant == 'none' else 'q4_0'}.gguf", folder / "lora.gguf"
    partial = folder / "partial.gguf"
    if not base.exists():
        _write_base(partial, model, quant)
        partial.replace(base)
    if not lora.exists():
        _write_lora(partial, model)
        partial.replace(lora)
    return base, lora


def _start(path: Path, config: dict[str, Any]) -> tuple[gguf.GGUFWriter, gguf.TensorNameMap]:
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    return gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture]), names


def _write_base(path: Path, model: Model, quant: str) -> None:
    writer, names = _start(path, model.config)
    _add_sizes(writer, model)
    _add_vocabulary(writer, model)
    shapes = {key: tuple(size for size in shape if size > 1) or (1,) for key, shape in model.tensors.items()}
    if "global_head_dim" in model.config:
        shapes[_ROPE_FACTORS] = (model.config["global_head_dim"] // 2,)
    types = {key: _type(key, shape, quant) for key, shape in shapes.items()}
    for key, shape in shapes.items():
        name = names.get_name(_spelled_for_gguf(key), (".weight", ".bias")) or key
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, types[key]))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, types[key])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for seed, (key, shape) in enumerate(shapes.items()):
        writer.write_tensor_data(_values(key, shape, types[key], seed))
    writer.close()


def _spelled_for_gguf(key: str) -> str:
    return key.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")


def _type(key: str, shape: tuple[int, ...], quant: str) -> Type:
    """What llama-quantize picks, but for the per-layer embeddings: they are only looked up, so small ones save disk."""
    if len(shape) == 1 or "conv1d" in key:
        return Type.F32
    if key == LAYER_EMBEDDING:
        return Type.Q4_0
    if quant == "none" or "per_layer_model_projection" in key:
        return Type.BF16
    if key == EMBEDDING:
        return Type.Q8_0 if shape[1] % 256 else Type.Q6_K
    return Type.Q4_0


def _values(key: str, shape: tuple[int, ...], kind: Type, seed: int) -> np.ndarray:
    if key == _ROPE_FACTORS:
        return np.ones(shape, np.float32)
    if kind == Type.F32:
        values = initial_weights(key, shape, seed).astype(np.float32)
        return -np.exp(values) if key.endswith("A_log") else values
    if kind == Type.BF16:
        return random_weights(shape, seed).view(np.uint16)
    size, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (8191, size_bytes), np.uint8)
    scale = np.float16([0.004 if kind == Type.Q4_0 else 2e-5])
    blocks[:, _SCALE_AT[kind] : _SCALE_AT[kind] + 2] = scale.view(np.uint8)
    return np.resize(blocks, math.prod(shape) // size * size_bytes)


def _add_sizes(writer: gguf.GGUFWriter, model: Model) -> None:
    config = model.config
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length([rows for name, (rows, _) in model.linears.items() if name.endswith("up_proj")])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "qwen3_5_text":
        _add_qwen3_5(writer, config)
    if config["model_type"] == "gemma4_text":
        _add_gemma4(writer, config)


def _add_qwen3_5(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope = config["rope_parameters"]
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _add_gemma4(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config["global_head_dim"])
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(config["head_dim"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    writer.add_shared_kv_layers(config["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])


def _add_vocabulary(writer: gguf.GGUFWriter, model: Model) -> None:
    bpe = json.loads((model.base / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]])


def _write_lora(path: Path, model: Model) -> None:
    writer, names = _start(path, model.config)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 2 * RANK)
    for key, values in load_file(model.adapters[0] / "adapter_model.safetensors").items():
        module, part, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        writer.add_tensor(f"{names.get_name(module)}.weight.{part.lower()}", values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
