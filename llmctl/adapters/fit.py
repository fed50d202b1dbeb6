"""An adapter held against its base's config, before any of the base's weights are read."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from llmctl.adapters import convert, keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import rewriting_init
from llmctl.core.errors import Problem
from llmctl.core.wording import some
from llmctl.files.tensors import Tensor
from llmctl.models.architecture import Architecture
from llmctl.models.names import EMBEDDING, HEAD, stacked_experts, text_name
from llmctl.models.shape import Shape, shape_of

_RIGHT_BASE = "Name the base that it was trained on with --model."
_TABLES = ("embed_tokens", "lm_head", "wte")
_READ_HIDDEN = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")


def fit(adapter: Adapter, base_config: Mapping[str, Any] | None) -> tuple[Adapter, list[Problem]]:
    problems: list[Problem] = []
    shape = shape_of(base_config)
    if base_config and "text_config" not in base_config and "vision_config" not in base_config:
        (config, tensors), problems = convert.for_text_model(adapter.config, adapter.tensors)
        adapter = replace(adapter, config=config, tensors=tensors)
    if shape and shape.architecture and (unused := _unused(adapter, shape.architecture)):
        adapter = replace(adapter, tensors={key: value for key, value in adapter.tensors.items() if key not in unused})
        message = f"The model never reads the modules of {len(unused)} tensors, so they are left out: {some(unused)}."
        problems.append(Problem("note", "unused_tensor", message))
    if shape and adapter.tensors:
        if misfit := next(_misfits(adapter, shape), None):
            problems.append(
                Problem("error", "wrong_base", f"{adapter.name} does not fit this base: {misfit}.", _RIGHT_BASE)
            )
        elif unfilled := _unfilled(adapter, shape):
            message = f"{adapter.name} targets {some(unfilled)}, but has no tensors for them."
            problems.append(Problem("error", "missing_tensor", message, "Use the config saved with these weights."))
    return replace(adapter, rewrites_base=_rewrites_base(adapter, shape)), problems


def _misfits(adapter: Adapter, shape: Shape) -> Iterator[str]:
    width = adapter.config.get("token_dim")
    if width and width != shape.hidden and not adapter.config["peft_type"].startswith(("PREFIX", "CARTRIDGE")):
        # Those two are as wide as the keys, not the hidden state.
        yield f"it was trained at width {width}, and the base has {shape.hidden}"
    modules = _text_modules(adapter)
    layers = max((layer + 1 for layer in map(keys.layer_of, modules) if layer is not None), default=0)
    stops_short = any(keys.layer_of(module) == layers for module in _unfilled(adapter, shape))
    if layers and (layers > shape.layers or stops_short) and not adapter.config.get("layer_replication"):
        yield f"it was trained on {layers} layers, and the base has {shape.layers}"
    for module, parts in modules.items():
        if module.endswith(_TABLES):
            expected: tuple[int | None, ...] = (None, shape.hidden)  # The vocabulary may have been resized.
        elif stacked_experts(module):
            continue
        elif shape.architecture and "lora_A.weight" in parts:
            if f"{text_name(module)}.weight" not in shape.architecture.tensors:
                yield _lacks(text_name(module), shape.architecture)
            expected = shape.architecture.linears.get(text_name(module), (None, None))
        elif module.endswith(_READ_HIDDEN):
            expected = (None, shape.hidden)
        else:
            continue
        found = _weight_shape(parts)
        if found and not adapter.config.get("use_bdlora"):
            wanted = tuple(theirs or ours for ours, theirs in zip(found, expected, strict=True))
            if found != wanted:
                yield f"its {module} is {found[0]} x {found[1]}, and the base's is {wanted[0]} x {wanted[1]}"


def _weight_shape(parts: Mapping[str, Tensor]) -> tuple[int, ...] | None:
    """The [out, in] of the weight that these tensors belong to."""
    shapes = {part: tensor.shape for part, tensor in parts.items() if len(tensor.shape) == 2}
    if "lora_A.weight" in shapes and "lora_B.weight" in shapes:
        return shapes["lora_B.weight"][0], shapes["lora_A.weight"][1]
    if "lora_embedding_A" in shapes and "lora_embedding_B" in shapes:
        return shapes["lora_embedding_A"][1], shapes["lora_embedding_B"][0]
    return shapes.get("weight")


def _lacks(module: str, architecture: Architecture) -> str:
    if module.endswith(_READ_HIDDEN) and any(name.endswith(".qkv_proj") for name in architecture.linears):
        return f"this base fuses {module} with its neighbours, which Unsloth's copy of the model does not"
    return f"the base has no {module}"


def _text_modules(adapter: Adapter) -> dict[str, dict[str, Tensor]]:
    modules = keys.by_module(adapter.tensors)
    return {name: parts for name, parts in modules.items() if not convert.OTHER_SENSES.search(f"{name}.")}


def _unused(adapter: Adapter, architecture: Architecture) -> list[str]:
    """The keys for modules that some trainers' classes have, such as the layer that predicts several tokens."""
    modules = {key: text_name(keys.split(key)[0]) for key in adapter.tensors}
    return [key for key, module in modules.items() if module in architecture.unused or module.startswith("mtp.")]


def _unfilled(adapter: Adapter, shape: Shape) -> list[str]:
    saved = sorted(keys.lora_ranks(adapter.tensors).keys() & _text_modules(adapter).keys())
    if not saved or not shape.architecture or adapter.config.get("peft_type") != "LORA":
        return []
    # Targets are matched against the names of the class that was trained.
    prefix = next((module.partition("layers.")[0] for module in saved if "layers." in module), "model.")
    filled = set(map(text_name, saved)) | shape.architecture.bare_weights  # Only some peft versions target those.
    empty = [name for name in (*shape.architecture.linears, EMBEDDING, HEAD) if name not in filled]
    named = (name.replace("model.", prefix, 1) for name in empty)
    return [module for module in named if keys.is_targeted(module, adapter.config)]


def _rewrites_base(adapter: Adapter, shape: Shape | None) -> bool:
    config = adapter.config
    if rewriting_init(config) or config.get("layer_replication"):
        return True
    if config.get("peft_type") != "LORA" and not any(keys.split(key)[0].endswith(_TABLES) for key in adapter.tensors):
        return False
    # A tower that was trained whole is no part of this: each adapter gets its own copy of it.
    for module, parts in _text_modules(adapter).items():
        table = _weight_shape(parts) if module.endswith(_TABLES) else None
        if table and shape and table[0] != shape.vocab:
            return True
        # peft loads a plain tensor into the base, unless modules_to_save gave the adapter its own copy.
        if parts.keys() & {"weight", "bias", "base_layer.bias"} and not keys.is_saved_whole(module, config):
            is_tied_copy = config.get("ensure_weight_tying") and module.endswith(_TABLES)
            if not is_tied_copy:
                return True
    return False
