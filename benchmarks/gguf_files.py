"""A model's shape as GGUF files for llama.cpp. The weights are random, since speed does not depend on their values."""

import json
import math
from pathlib import Path

import gguf
import numpy as np
from models import EMBEDDING, LAYER_EMBEDDING, RANK, Model, initial_weights, random_weights
from safetensors.numpy import load_file

from llmctl.export.gguf import kinds
from llmctl.export.gguf.file import add_metadata
from llmctl.export.gguf.layout import Place, lay_out
from llmctl.models.families import read_architecture

Type = gguf.GGMLQuantizationType
_SCALE_AT = {Type.Q4_0: 0, Type.Q8_0: 0, Type.Q6_K: 208}  # Where a block keeps its fp16 scale.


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


def _start(path: Path, model: Model) -> tuple[gguf.GGUFWriter, kinds.Described, dict[str, Place]]:
    """With each tensor's place, by its name in transformers."""
    architecture = read_architecture(model.config)
    described = kinds.describe(kinds.KINDS[model.config["model_type"]], architecture, architecture.context)
    places = {place.keys[0]: place for place in lay_out(described.kind, architecture)}
    return gguf.GGUFWriter(path, described.kind.name), described, places


def _write_base(path: Path, model: Model, quant: str) -> None:
    writer, described, places = _start(path, model)
    add_metadata(writer, {f"{described.kind.name}.{key}": value for key, value in described.metadata.items()})
    _add_vocabulary(writer, model)
    types = {key: _type(key, place.shape, quant) for key, place in places.items()}
    for name, values in described.extra.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for key, place in places.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(place.shape, types[key]))
        writer.add_tensor_info(place.name, place.shape, np.dtype(np.float32), size, types[key])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in described.extra.values():
        writer.write_tensor_data(values)
    for seed, (key, place) in enumerate(places.items()):
        writer.write_tensor_data(_values(key, place.shape, types[key], seed))
    writer.close()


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


def _add_vocabulary(writer: gguf.GGUFWriter, model: Model) -> None:
    bpe = json.loads((model.base / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]])


def _write_lora(path: Path, model: Model) -> None:
    writer, _, places = _start(path, model)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 2 * RANK)
    for key, values in load_file(model.adapters[0] / "adapter_model.safetensors").items():
        module, part, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        writer.add_tensor(f"{places[f'{module}.weight'].name}.{part.lower()}", values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
