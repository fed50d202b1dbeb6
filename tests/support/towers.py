"""Tiny models for each kind of vision tower, inputs for them, and transformers + peft's features as the reference."""

import copy

import numpy as np
import torch
import transformers
from transformers import AutoConfig

from llmctl.adapters.read import read_adapter
from llmctl.prompts.processor import PlacedImage
from llmctl.runners.tower.tower import Tower
from support.families import FAMILIES, randomise
from support.hf import plain_config
from support.tiny import SHAPE
from support.vision import AUTO, picture

# The sizes are no multiples of a tile or a block where a real tower's are not, as SigLIP's heads of 72 are not.
_QWEN = {"depth": 3, "hidden_size": 80, "intermediate_size": 100, "num_heads": 2, "out_hidden_size": 64}
_QWEN |= {"patch_size": 4}
_QWEN_PIXELS = ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 65536}})
_LAYERS = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 3}
_LAYERS |= {"patch_size": 4}
_GEMMA4 = _LAYERS | {"num_key_value_heads": 3, "head_dim": 32, "position_embedding_size": 64}
_GEMMA4_PIXELS = {"patch_size": 4, "max_soft_tokens": 70}
_UNIFIED = {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70}
# The unified processor needs torchvision. This gives patches of the same size, with their places.
_UNIFIED_PIXELS = _GEMMA4_PIXELS | {"patch_size": 12, "pooling_kernel_size": 1}
_SMOLVLM_PIXELS = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}

# By name: the model's type, its vision_config, more of its config, and its image processor with that one's settings.
TOWERS = {
    "qwen2.5-vl": ("qwen2_5_vl", _QWEN | {"window_size": 24, "fullatt_block_indexes": [1]}, {}, _QWEN_PIXELS),
    "qwen3-vl": ("qwen3_vl", _QWEN | {"deepstack_visual_indexes": [0, 2]}, {}, _QWEN_PIXELS),
    # This one is quantised. With AVX-512, bitsandbytes expands rows of 80 wrongly, though not those of 64 or 100.
    "qwen3.5": ("qwen3_5", _QWEN | {"hidden_size": 64, "num_position_embeddings": 64}, {}, _QWEN_PIXELS),
    "gemma3": (
        "gemma3",
        _LAYERS | {"image_size": 48},
        {"mm_tokens_per_image": 16},
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
    ),
    "gemma4 clipped": ("gemma4", _GEMMA4 | {"use_clipped_linears": True}, {}, ("Gemma4", _GEMMA4_PIXELS)),
    "gemma4 standardised": ("gemma4", _GEMMA4 | {"standardize": True}, {}, ("Gemma4", _GEMMA4_PIXELS)),
    "gemma4 unified": ("gemma4_unified", _UNIFIED, {}, ("Gemma4", _UNIFIED_PIXELS)),
    "idefics3": ("idefics3", _LAYERS | {"image_size": 48}, {"scale_factor": 3}, ("Idefics3", _SMOLVLM_PIXELS)),
    "smolvlm with small tiles": ("smolvlm", _LAYERS | {"image_size": 64}, {}, ("Idefics3", _SMOLVLM_PIXELS)),
    "mistral3": ("mistral3", _LAYERS | {"image_size": 128}, {}, ("Pixtral", {"patch_size": 8})),
}
_TEXT = {"qwen3_5": FAMILIES["qwen3.5"][1], "gemma4": FAMILIES["gemma4 large"][1], "idefics3": {"pad_token_id": 0}}
_TEXT |= {"gemma4_unified": _TEXT["gemma4"], "smolvlm": _TEXT["idefics3"]}


def make_tower_base(folder, name):
    torch.manual_seed(0)
    kind, vision, more, _ = copy.deepcopy(TOWERS[name])
    text = SHAPE | {"vocab_size": 64} | copy.deepcopy(_TEXT.get(kind, {}))
    model = randomise(
        AUTO.from_config(AutoConfig.for_model(kind, text_config=text, vision_config=vision, **more)), kind
    )
    for key, buffer in model.named_buffers():
        if key.endswith(("put_min", "put_max")):
            buffer.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
        elif key.endswith(("std_bias", "std_scale")):
            buffer.normal_()
    model.save_pretrained(folder)
    return folder


def inputs_for(name, seed=0, size=(88, 56)):
    """Returns the tensors that a model's image processor makes of a random picture."""
    processor, settings = TOWERS[name][3]
    process = getattr(transformers, f"{processor}ImageProcessorPil")(**settings)
    return dict(process([picture(seed, size)], return_tensors="pt"))


def placed(inputs, key="picture"):
    return PlacedImage(key=key, span=range(0), token=0, grid=None, inputs=lambda: inputs)


def open_tower(base, *adapters, in_torch=False, **precision):
    """Returns a Tower in which each adapter's key is its folder's name."""
    tower = Tower(plain_config(base, **precision), in_torch=in_torch)
    for folder in adapters:
        tower.add_adapter(folder.name, read_adapter(folder.name, folder).adapter)
    return tower


def finish(encoding):
    """Runs an encoding to its end, and returns its features as one array of [1 + deepstack layers, tokens, width]."""
    while True:
        try:
            next(encoding)
        except StopIteration as finished:
            arrays = (finished.value.embeddings, *finished.value.deepstack)
            return np.stack([torch.as_tensor(array).float().numpy() for array in arrays])


def reference_features(model, inputs):
    """Returns transformers' features of one image, in the shape that `finish` gives."""
    inner = (model.get_base_model() if hasattr(model, "peft_config") else model).model
    names = inputs.keys() & {"pixel_values", "image_grid_thw", "image_position_ids", "image_sizes"}
    with torch.no_grad():
        output = inner.get_image_features(**{name: inputs[name] for name in names}, return_dict=True)
    layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
    return np.stack([layer[0].float().numpy() for layer in layers])


def error(features, expected):
    """Returns the length of the difference, as a share of the expected features' length."""
    assert features.shape == expected.shape
    return np.linalg.norm(features - expected) / np.linalg.norm(expected)
