"""The names of a language model's modules, which a multimodal class puts under `language_model`.

SmolVLM puts them under `text_model`.
"""

import re

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
LAYERS = "model.layers"
# The values of a config's `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
CONVOLUTION = "conv"
# The names that Mixtral's files, and transformers 4, give an expert's modules.
MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

_LANGUAGE_MODEL = re.compile(r"^(model\.)?(language_model\.|text_model\.)+(model\.)?")


def text_name(name: str) -> str:
    """Returns a module's or a tensor's name as the text-only class has it."""
    name = _LANGUAGE_MODEL.sub("model.", name).replace(f"model.{HEAD}", HEAD)
    if ".block_sparse_moe." not in name:
        return name
    for todays, older in MIXTRAL_PROJECTIONS.items():
        name = re.sub(rf"\.{older}\b", f".{todays}", name)
    return name.replace(".block_sparse_moe.", ".mlp.")


def multimodal_names(name: str) -> tuple[str, ...]:
    """Returns a text-only name as multimodal classes have it, and as they had it before transformers 4.52."""
    todays = (name.replace("model.", f"model.{holder}.", 1) for holder in ("language_model", "text_model"))
    return *todays, f"language_model.{name}"


def tower_name(name: str) -> str:
    """Returns the name of a tower's module or tensor without the parts that have come and gone between releases.

    Qwen's `visual` becomes `vision_tower`, as it is in MLX. Gemma 4's unified embedder has other names in its files
    than in its class.
    """
    bare = re.sub(r"^(model\.|language_model\.)+", "", name)
    bare = re.sub(r"^visual\b", "vision_tower", bare)
    bare = re.sub(r"^vision_embedder\b", "embed_vision", bare)
    return re.sub(r"\.(vision_model|multimodal_embedder)\.", ".", bare)


def mlx_expert(stack: str, expert: int) -> str:
    """Returns the module of one expert in an MLX stack, as transformers' files name it."""
    block, _, projection = stack.rpartition(".switch_mlp.")
    if block.endswith("block_sparse_moe"):
        projection = MIXTRAL_PROJECTIONS.get(projection, projection)
    return f"{block}.experts.{expert}.{projection}"


def target_name(module: str) -> str:
    """Returns the target by which peft finds a module. Without an expert's number, it finds the experts' stack."""
    return re.sub(r"\w+\.experts\.\d+\.", "mlp.experts.", module)


def stacked_experts(name: str) -> str | None:
    """Returns the name of the experts' module that an adapter's module is or wraps; None for any other module."""
    bare = name.removesuffix(".base_layer")
    return bare if bare.endswith(".experts") else None
