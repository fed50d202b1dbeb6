"""Random-weight models with rank-16 LoRAs on every linear layer. Building them needs no network and little memory."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RANK = 16
ADAPTERS = 4
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = {
    "smol": SMOL,
    "smol360": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
EMBEDDING, LAYER_EMBEDDING = "model.embed_tokens.weight", "model.embed_tokens_per_layer.weight"

# The text halves of published configs, with our own special tokens.
_COMMON = {"tie_word_embeddings": True, "dtype": "bfloat16", "rms_norm_eps": 1e-6, "eos_token_id": 2}
_QWEN2 = _COMMON | {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "hidden_act": "silu",
}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def _sizes(*sizes: int) -> dict[str, Any]:
    return dict(zip(_SIZES.split(), sizes, strict=True))


_QWEN3_5 = _COMMON | {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    **_sizes(248320, 1024, 3584, 24, 8, 2),
    "head_dim": 256,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_GEMMA4 = _COMMON | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    **_sizes(262144, 1536, 6144, 35, 8, 1),
    "head_dim": 256,
    "global_head_dim": 512,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "sliding_window": 512,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_TINY_RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
_TINY_RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "max_position_embeddings": 32768}
_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_IMAGE_SPECIALS = {  # They follow _SPECIALS in the vocabulary of a model with a tower.
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def _with_tower(text: dict[str, Any], *, depth: int, width: int) -> dict[str, Any]:
    """Returns the config of a whole Qwen3.5 model, with this language model and a tower whose heads are 64 wide."""
    tower = {
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_heads": width // 64,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 2304,
        "patch_size": 16,
    }
    config = _COMMON | {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    config |= {f"{name}_id": number for number, name in enumerate(_IMAGE_SPECIALS, len(_SPECIALS))}
    return config | {"text_config": text, "vision_config": tower}


SHAPES: dict[str, dict[str, Any]] = {
    "3b": _QWEN2 | _sizes(151936, 2048, 11008, 36, 16, 2),  # Qwen2.5-3B
    "qwen3.5": _QWEN3_5,  # Qwen3.5-0.8B
    "gemma4": _GEMMA4,  # Gemma 4 E2B
    "tiny": _QWEN2 | _sizes(1024, 256, 512, 2, 4, 2),  # For trying a benchmark out.
    "tiny-recurrent": _QWEN3_5 | _sizes(1024, 256, 512, 2, 2, 1) | _TINY_RECURRENT,
    "qwen3.5-images": _with_tower(_QWEN3_5, depth=12, width=768),
    "tiny-images": _with_tower(_QWEN3_5 | _sizes(1024, 256, 512, 2, 2, 1) | _TINY_RECURRENT, depth=1, width=128),
}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CHATML_WITH_IMAGES = _CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}",
)


@dataclass(frozen=True)
class Model:
    base: Path
    adapters: list[Path]

    @property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.base / "config.json").read_text(encoding="utf-8")))

    @cached_property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        with safe_open(self.base / "model.safetensors", "numpy") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}

    @property
    def linears(self) -> dict[str, tuple[int, ...]]:
        """Each linear module's rows and columns. The head is not among them, since it is the embedding."""
        matrices = {key: shape for key, shape in self.tensors.items() if key not in (EMBEDDING, LAYER_EMBEDDING)}
        return {key.removesuffix(".weight"): shape for key, shape in matrices.items() if len(shape) == 2}

    @property
    def adapted(self) -> dict[str, tuple[int, ...]]:
        """Those inside the layers, a tower's too: llama.cpp applies no LoRA to Gemma's one other."""
        return {module: shape for module, shape in self.linears.items() if re.search(r"\.(layers|blocks)\.", module)}


def build(shape: str, folder: Path) -> Model:
    """A model of one of SHAPES, or a real one of PUBLISHED. What `folder` already holds is reused."""
    folder = folder.absolute() / shape
    if shape in PUBLISHED:
        from huggingface_hub import snapshot_download

        base = Path(snapshot_download(PUBLISHED[shape], allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    elif not ((base := folder / "base") / "config.json").exists():
        _write_base(base, SHAPES[shape])
    model = Model(base, [folder / f"lora{n}" for n in range(ADAPTERS)])
    for seed, adapter in enumerate(model.adapters):
        if not (adapter / "adapter_config.json").exists():
            _write_adapter(adapter, model, seed)
    return model


def random_weights(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """bf16, from a run of values that repeats, which is far quicker than drawing them all."""
    values = 0.02 * np.random.default_rng(seed).standard_normal(min(math.prod(shape), (1 << 18) + 3), np.float32)
    return np.resize(values.astype(ml_dtypes.bfloat16), shape)


def initial_weights(key: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if key.endswith("k_norm.weight"):  # Gemma 4 does not scale its scores, and leaves that to this.
        return np.full(shape, shape[0] ** -0.5, ml_dtypes.bfloat16)
    is_factor = key.endswith(("norm.weight", "norm1.weight", "norm2.weight", "layer_scalar"))
    return np.ones(shape, ml_dtypes.bfloat16) if is_factor else random_weights(shape, seed)


def _write_base(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder / "model.safetensors", _tensor_shapes(config))
    has_tower = "vision_config" in config
    _write_tokenizer(folder, config.get("text_config", config)["vocab_size"], has_tower)
    if has_tower:
        _write_json(folder / "preprocessor_config.json", _QWEN_PROCESSOR)
    _write_json(folder / "config.json", config)


def _tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """As transformers has them, and so owing nothing to llmctl's idea of the model."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    return {key: tuple(value.shape) for key, value in model.state_dict().items() if key != "lm_head.weight"}


def _write_weights(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """A tensor at a time. The 4.7 GB of per-layer embeddings, which are only looked up, are zeros that take no disk."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    ends = list(itertools.accumulate((2 * math.prod(shape) for shape in shapes.values()), initial=0))
    for (key, shape), offsets in zip(shapes.items(), itertools.pairwise(ends), strict=True):
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for seed, (key, shape) in enumerate(shapes.items()):
            if key != LAYER_EMBEDDING:
                file.seek(start + ends[seed])
                file.write(initial_weights(key, shape, seed).view(np.uint16).data)
        file.truncate(start + ends[-1])


def _write_tokenizer(folder: Path, size: int, has_tower: bool) -> None:
    """A byte-level BPE of the real one's size, so that loading and detokenising cost what they would."""
    image_specials = _IMAGE_SPECIALS if has_tower else {}
    specials = [*_SPECIALS, *image_specials.values()]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = [*"etaoinshrdlucmfwypvbgkqjxz", "Ġ"]
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(letters, repeat=length))
    merged = list(itertools.islice(words, size - len(specials) - len(alphabet)))
    vocabulary = {piece: number for number, piece in enumerate([*specials, *alphabet, *merged])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"eos_token": _SPECIALS[2], "chat_template": _CHATML_WITH_IMAGES if has_tower else _CHATML}
    _write_json(folder / "tokenizer_config.json", settings | image_specials)


def _write_adapter(folder: Path, model: Model, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random, tensors, targets = np.random.default_rng(seed), {}, set()
    for module, (rows, columns) in model.adapted.items():
        down = random.standard_normal((RANK, columns), np.float32) / math.sqrt(3 * columns)
        tensors[f"base_model.model.{module}.lora_A.weight"] = down
        tensors[f"base_model.model.{module}.lora_B.weight"] = random.standard_normal((rows, RANK), np.float32) / 200
        # The last parts of a tower's names also name its projector's modules, which have no LoRA.
        targets.add(module if "vision_config" in model.config else module.rpartition(".")[2])
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 2 * RANK}
    config |= {"target_modules": sorted(targets), "base_model_name_or_path": str(model.base)}
    _write_json(folder / "adapter_config.json", config)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value), encoding="utf-8")
