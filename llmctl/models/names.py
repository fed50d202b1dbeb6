"""The names of a language model's modules, which a multimodal class puts under `language_model`."""

import re

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
LAYERS = "model.layers"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # A config's `layer_types`.

_LANGUAGE_MODEL = re.compile(r"^(model\.)?(language_model\.)+(model\.)?")


def text_name(name: str) -> str:
    """A module's or a tensor's name as the text-only class has it."""
    return _LANGUAGE_MODEL.sub("model.", name).replace(f"model.{HEAD}", HEAD)


def multimodal_names(name: str) -> tuple[str, str]:
    """A text-only name as multimodal classes have it, and as they had it before transformers 4.52."""
    return name.replace("model.", "model.language_model.", 1), f"language_model.{name}"


def stacked_experts(name: str) -> str | None:
    """The experts' module that an adapter's module stands for, if it is one of peft's wrappers around it."""
    bare = name.removesuffix(".base_layer")
    return bare if bare.endswith(".experts") else None
