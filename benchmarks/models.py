"""Random-weight models with rank-16 LoRAs on every linear layer. Building them needs no network and little memory."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from llmctl.models.architecture import Architecture
from llmctl.models.families import read_architecture

RANK = 16
ADAPTERS = 4
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QWEN = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "eos_token_id": 2,
}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "3b": _QWEN | dict(zip(_SIZES.split(), (151936, 2048, 11008, 36, 16, 2), strict=True)),  # Qwen2.5-3B
    "tiny": _QWEN | dict(zip(_SIZES.split(), (1024, 256, 512, 2, 4, 2), strict=True)),  # For trying a benchmark out.
}
_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Model:
    base: Path
    adapters: list[Path]

    @property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.base / "config.json").read_text(encoding="utf-8")))


def build(shape: str, folder: Path) -> Model:
    """A model of one of SHAPES, or "smol" for the real SmolLM2-135M. What `folder` already holds is reused."""
    folder = folder.absolute() / shape
    if shape == "smol":
        from huggingface_hub import snapshot_download

        base = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    elif not ((base := folder / "base") / "config.json").exists():
        _write_base(base, SHAPES[shape])
    model = Model(base, [folder / f"lora{n}" for n in range(ADAPTERS)])
    for seed, adapter in enumerate(model.adapters):
        if not (adapter / "adapter_config.json").exists():
            _write_adapter(adapter, model, seed)
    return model


def _write_base(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random, index = np.random.default_rng(0), {}
    pool = (0.02 * random.standard_normal((1 << 24) + 1, np.float32)).astype(ml_dtypes.bfloat16)
    for number, shapes in enumerate(_shards(read_architecture(config))):
        tensors = {
            key: np.ones(shape, pool.dtype)
            if key.endswith("norm.weight")
            else np.resize(np.roll(pool, random.integers(len(pool))), shape)
            for key, shape in shapes.items()
        }
        save_file(tensors, folder / f"model-{number:05}.safetensors", {"format": "pt"})
        index |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": index})
    _write_tokenizer(folder, config["vocab_size"])
    _write_json(folder / "config.json", config)


def _shards(architecture: Architecture) -> Iterator[dict[str, tuple[int, ...]]]:
    for _, keys in itertools.groupby(architecture.tensors, key=lambda key: key.split(".")[:3]):
        yield {key: architecture.tensors[key] for key in keys}


def _write_tokenizer(folder: Path, size: int) -> None:
    """A byte-level BPE of the real one's size, so that loading and detokenising cost what they would."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = [*"etaoinshrdlucmfwypvbgkqjxz", "Ġ"]
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(letters, repeat=length))
    merged = list(itertools.islice(words, size - len(_SPECIALS) - len(alphabet)))
    vocabulary = {piece: number for number, piece in enumerate([*_SPECIALS, *alphabet, *merged])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    _write_json(folder / "tokenizer_config.json", {"eos_token": _SPECIALS[2], "chat_template": _CHATML})


def _write_adapter(folder: Path, model: Model, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random, tensors, targets = np.random.default_rng(seed), {}, set()
    for projection in read_architecture(model.config).projections:
        for module, rows in projection.modules.items():
            down = random.standard_normal((RANK, projection.columns), np.float32) / math.sqrt(3 * projection.columns)
            tensors[f"base_model.model.{module}.lora_A.weight"] = down
            tensors[f"base_model.model.{module}.lora_B.weight"] = random.standard_normal((rows, RANK), np.float32) / 200
            targets.add(module.rpartition(".")[2])
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 2 * RANK}
    config |= {"target_modules": sorted(targets), "base_model_name_or_path": str(model.base)}
    _write_json(folder / "adapter_config.json", config)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value), encoding="utf-8")
