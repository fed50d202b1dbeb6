"""Checks an adapter against its base's config, before any of the base's weights are read."""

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
TOKEN_TABLES = ("embed_tokens", "lm_head", "wte")  # These modules have a row for each token of the vocabulary.
# These modules take the hidden state as their input.
_HIDDEN_STATE_READERS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")


def fit(adapter: Adapter, base_config: Mapping[str, Any] | None) -> tuple[Adapter, list[Problem]]:
    """Returns the adapter made ready for a base, with the problems that the base's config shows.

    Tensors that this base would never read are dropped, and `rewrites_base` is set. It is an error if the adapter was
    trained on a model of another shape, or lacks tensors for its targets. With no config, nothing is checked.
    """
    problems: list[Problem] = []
    shape = shape_of(base_config)
    is_text_only = base_config and "text_config" not in base_config and "vision_config" not in base_config
    if is_text_only:
        (config, tensors), problems = convert.for_text_model(adapter.config, adapter.tensors)
        adapter = replace(adapter, config=config, tensors=tensors)
    unused = _unused_keys(adapter, shape.architecture) if shape and shape.architecture else []
    if unused:
        adapter = replace(adapter, tensors={key: value for key, value in adapter.tensors.items() if key not in unused})
        message = f"The model never reads the modules of {len(unused)} tensors, so they are left out: {some(unused)}."
        problems.append(Problem("note", "unused_tensor", message))
    if shape and adapter.tensors:
        if mismatch := next(_mismatches(adapter, shape), None):
            message = f"{adapter.name} does not fit this base: {mismatch}."
            problems.append(Problem("error", "wrong_base", message, _RIGHT_BASE))
        elif empty_targets := _targets_without_tensors(adapter, shape):
            message = f"{adapter.name} targets {some(empty_targets)}, but has no tensors for them."
            problems.append(Problem("error", "missing_tensor", message, "Use the config saved with these weights."))
    return replace(adapter, rewrites_base=_rewrites_base(adapter, shape)), problems


def _mismatches(adapter: Adapter, shape: Shape) -> Iterator[str]:
    """Yields a clause for each sign that the adapter was trained on a model of another width, depth or module size."""
    width = adapter.config.get("token_dim")  # Only methods that learn virtual tokens record this.
    # The virtual tokens of prefix tuning and cartridges are as wide as the attention's keys, not the hidden state.
    if width and width != shape.hidden and not adapter.config["peft_type"].startswith(("PREFIX", "CARTRIDGE")):
        yield f"it was trained at width {width}, and the base has {shape.hidden}"

    modules = _text_modules(adapter)
    trained_layers = max((layer + 1 for layer in map(keys.layer_of, modules) if layer is not None), default=0)
    if trained_layers and not adapter.config.get("layer_replication"):
        # A deeper base shows as targets with no tensors in the layer just after the adapter's last.
        empty_targets = _targets_without_tensors(adapter, shape)
        is_base_deeper = any(keys.layer_of(module) == trained_layers for module in empty_targets)
        if trained_layers > shape.layers or is_base_deeper:
            yield f"it was trained on {trained_layers} layers, and the base has {shape.layers}"

    for module, parts in modules.items():
        yield from _module_mismatches(module, parts, adapter.config, shape)


def _module_mismatches(
    module: str, parts: Mapping[str, Tensor], config: Mapping[str, Any], shape: Shape
) -> Iterator[str]:
    """Yields a clause if the base lacks a module that the adapter has tensors for, or has it in another size."""
    known_shape: tuple[int | None, ...]  # The base's outputs and inputs. None stands for a size that is not checked.
    if module.endswith(TOKEN_TABLES):
        known_shape = (None, shape.hidden)  # The vocabulary may have been resized.
    elif stacked_experts(module):
        return
    elif shape.architecture and "lora_A.weight" in parts:
        if f"{text_name(module)}.weight" not in shape.architecture.tensors:
            yield _describe_missing_module(text_name(module), shape.architecture)
        known_shape = shape.architecture.linears.get(text_name(module), (None, None))
    elif module.endswith(_HIDDEN_STATE_READERS):
        known_shape = (None, shape.hidden)
    else:
        return
    trained = _weight_shape(parts)
    if not trained or config.get("use_bdlora"):  # BD-LoRA's block-diagonal matrices do not show the weight's shape.
        return
    in_base = tuple(known or size for size, known in zip(trained, known_shape, strict=True))
    if trained != in_base:
        yield f"its {module} is {trained[0]} x {trained[1]}, and the base's is {in_base[0]} x {in_base[1]}"


def _weight_shape(parts: Mapping[str, Tensor]) -> tuple[int, ...] | None:
    """Returns the shape of the weight that one module's tensors were trained for, or None if they do not show it.

    That is (outputs, inputs) for a linear layer, and (tokens, width) for an embedding.
    """
    shapes = {part: tensor.shape for part, tensor in parts.items() if len(tensor.shape) == 2}
    if "lora_A.weight" in shapes and "lora_B.weight" in shapes:
        return shapes["lora_B.weight"][0], shapes["lora_A.weight"][1]
    if "lora_embedding_A" in shapes and "lora_embedding_B" in shapes:
        return shapes["lora_embedding_A"][1], shapes["lora_embedding_B"][0]
    return shapes.get("weight")


def _describe_missing_module(module: str, architecture: Architecture) -> str:
    """Returns a clause saying that the base lacks a module, or that it has the module only fused with others."""
    if module.endswith(_HIDDEN_STATE_READERS) and any(name.endswith(".qkv_proj") for name in architecture.linears):
        return f"this base fuses {module} with its neighbours, which Unsloth's copy of the model does not"
    return f"the base has no {module}"


def _text_modules(adapter: Adapter) -> dict[str, dict[str, Tensor]]:
    """Returns the adapter's tensors grouped by module, leaving out the modules of image and audio towers."""
    modules = keys.by_module(adapter.tensors)
    return {name: parts for name, parts in modules.items() if not convert.TOWER_KEYS.search(f"{name}.")}


def _unused_keys(adapter: Adapter, architecture: Architecture) -> list[str]:
    """Returns the keys of the tensors for modules that the model never reads, such as multi-token prediction layers.

    Some trainers' model classes have these modules, so their adapters do too.
    """
    modules = {key: text_name(keys.split(key)[0]) for key in adapter.tensors}
    return [key for key, module in modules.items() if module in architecture.unused or module.startswith("mtp.")]


def _targets_without_tensors(adapter: Adapter, shape: Shape) -> list[str]:
    """Returns the base's modules that a LoRA's config targets, but for which the adapter has no tensors.

    The result is empty for other methods than LoRA, and for a base whose architecture llmctl does not know.
    """
    adapted = sorted(keys.lora_ranks(adapter.tensors).keys() & _text_modules(adapter).keys())
    if not adapted or not shape.architecture or adapter.config.get("peft_type") != "LORA":
        return []
    # Only some peft versions target bare weights, so an adapter need not have tensors for those.
    accounted_for = set(map(text_name, adapted)) | shape.architecture.bare_weights
    unadapted = [name for name in (*shape.architecture.linears, EMBEDDING, HEAD) if name not in accounted_for]
    # The config's targets use the names of the class that was trained, such as "model.language_model.layers...".
    trained_prefix = next((module.partition("layers.")[0] for module in adapted if "layers." in module), "model.")
    names_in_training = (name.replace("model.", trained_prefix, 1) for name in unadapted)
    return [module for module in names_in_training if keys.is_targeted(module, adapter.config)]


def _rewrites_base(adapter: Adapter, shape: Shape | None) -> bool:
    """Returns whether loading the adapter changes the base's own weights, so that no other adapter can share the base.

    It does if its initialisation is redone at load, if it repeats layers, if it resized the vocabulary, or if peft
    would load one of its tensors over the base's.
    """
    config = adapter.config
    if rewriting_init(config) or config.get("layer_replication"):
        return True
    has_token_table = any(keys.split(key)[0].endswith(TOKEN_TABLES) for key in adapter.tensors)
    if config.get("peft_type") != "LORA" and not has_token_table:
        return False
    # A tower that was trained whole does not count: each adapter gets its own copy of the tower.
    for module, parts in _text_modules(adapter).items():
        is_token_table = module.endswith(TOKEN_TABLES)
        table_shape = _weight_shape(parts) if is_token_table else None
        if table_shape and shape and table_shape[0] != shape.vocab:
            return True
        # peft loads a plain tensor into the base, unless the config gave the adapter its own copy of the module.
        has_plain_tensor = parts.keys() & {"weight", "bias", "base_layer.bias"}
        is_tied_copy = is_token_table and config.get("ensure_weight_tying")
        if has_plain_tensor and not keys.is_saved_whole(module, config) and not is_tied_copy:
            return True
    return False
