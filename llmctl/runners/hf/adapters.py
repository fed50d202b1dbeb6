"""Applies an adapter with peft to a shallow copy of the base: new modules over the same weights' memory.

peft changes the model that it is given, and puts only adapters of one kind on it. A copy for each adapter lets any
kinds share a base and leaves the base as it was. To remove an adapter, or undo a failed load, the copy is dropped.
"""

import copy
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import LlmctlError, summary
from llmctl.core.reporter import Reporter
from llmctl.core.wording import some
from llmctl.runners import memory
from llmctl.runners.config import RunnerConfig
from llmctl.runners.head import LinearHead
from llmctl.runners.hf import fitting

PEFT_NAME = "llmctl_adapter"  # Every adapter's name inside peft. It must occur in no module's name.
_UNPACKABLE = ("ADAPTION_PROMPT", "LILY", "SHADOW")  # Methods that look past the token at hand.


class LoraMatrices(NamedTuple):
    """One layer's LoRA, which adds `inputs @ down @ up` to the layer's output."""

    down: torch.Tensor  # lora_A, transposed.
    up: torch.Tensor  # lora_B, transposed and scaled.


@dataclass(frozen=True, eq=False)
class AdaptedModel:
    """All that is needed to run the base with one adapter, or with none."""

    model: Any  # A transformers model. It is the base itself for the bare base and for an adapter with `loras`.
    can_pack: bool  # Whether its sequences can share a forward pass.
    loras: dict[Any, LoraMatrices] = field(default_factory=dict)  # By module of the base.
    prompt: torch.Tensor | None = None  # Prompt tuning: [virtual tokens, hidden].
    prefix: Any = None  # Prefix tuning: a transformers cache of the virtual tokens.
    virtual_tokens: int = 0
    stepwise: bool = False  # It is right only as `generate` runs it: a whole prompt, then one token at a time.
    tower: Any = None  # The model that encodes images, if that is not `model`.
    head: LinearHead | None = None  # With one, passes give hidden states in place of logits.


def adapt(base: AdaptedModel, adapter: Adapter, runner_config: RunnerConfig, reporter: Reporter) -> AdaptedModel:
    """Returns the base with an adapter, and with the adapter's head if it has one."""
    adapted = _adapt_layers(base, adapter, runner_config, reporter)
    if not adapter.head:
        return adapted
    head = LinearHead(adapter)
    if head.weight.shape[1] != base.model.get_output_embeddings().in_features:
        raise _misfit(adapter, "Its head is of another width.")
    return replace(adapted, head=head)


def _adapt_layers(
    base: AdaptedModel, adapter: Adapter, runner_config: RunnerConfig, reporter: Reporter
) -> AdaptedModel:
    """Returns the base with an adapter. A plain LoRA is kept as matrices, so that it can share a pass with others."""
    tuned = apply_adapter(shallow_copy(base.model, adapter), adapter, runner_config, reporter)
    config = tuned.peft_config[PEFT_NAME]
    model = tuned.get_base_model()
    stepwise = config.peft_type in _UNPACKABLE
    can_pack = base.can_pack and not stepwise and not adapter.config.get("layer_replication")
    if config.is_prompt_learning:
        learned = tuned.get_prompt(1)
        if isinstance(learned, torch.Tensor):
            return AdaptedModel(model, can_pack, prompt=learned[0].to(model.dtype), virtual_tokens=learned.shape[1])
        return AdaptedModel(model, can_pack, prefix=learned, virtual_tokens=config.num_virtual_tokens)
    if can_pack and (loras := _plain_loras(base.model, model)):
        changes_tower = len(loras) < len(_tuned_layers(model))
        return AdaptedModel(base.model, can_pack, loras, tower=model if changes_tower else None)
    return AdaptedModel(model, can_pack, stepwise=stepwise)


def apply_adapter(model: Any, adapter: Adapter, runner_config: RunnerConfig, reporter: Reporter) -> Any:
    """Wraps `model`, which peft changes in place, in a PeftModel that holds every tensor of the adapter."""
    try:
        config, state = fitting.fit(model, adapter, runner_config, reporter)
        wrapper = peft.PeftModel if runner_config.base.is_classifier else peft.PeftModelForCausalLM
        tuned = wrapper(model, config, PEFT_NAME)
        _load_tensors(tuned, state, adapter)
    except LlmctlError:
        raise
    except Exception as error:
        if memory.is_out_of_memory(error):
            message = f"There is not enough memory left for the adapter {adapter.name}."
            raise LlmctlError(message, "Load fewer adapters.", code="out_of_memory") from error
        raise _misfit(adapter, f"peft says: {summary(error)}.") from error
    return tuned.eval().requires_grad_(False)


def _load_tensors(tuned: Any, state: dict[str, torch.Tensor], adapter: Adapter) -> None:
    """Loads the adapter's tensors into a PeftModel, and raises if one has no place or a place stays empty."""

    def before_loading(_module: Any, renamed_state: dict[str, torch.Tensor], *_: Any) -> None:
        places = dict(tuned.named_parameters(remove_duplicate=False))
        places |= dict(tuned.named_buffers(remove_duplicate=False))
        placed = {key: saved for key, saved in renamed_state.items() if key in places}
        _check_shapes(placed, places, adapter)
        _unshare_overwritten_weights(tuned, placed, places, adapter)

    try:
        with tuned.register_load_state_dict_pre_hook(before_loading):
            result = peft.set_peft_model_state_dict(tuned, state, PEFT_NAME)
    except KeyError as error:
        raise _misfit(adapter, f"It lacks {_display_key(error.args[0])}.") from error
    # This leaves out the keys that some methods share between layers or keep outside them.
    without_expected = peft.peft_model._filter_expected_adapter_keys
    config = tuned.peft_config[PEFT_NAME]
    faults = []
    if unplaced := without_expected(result.unexpected_keys, config):
        faults.append(f"No place for {some(map(_display_key, unplaced))}.")
    if unfilled := _unfilled(tuned, without_expected(result.missing_keys, config)):
        faults.append(f"It lacks {some(map(_display_key, unfilled))}.")
    if faults:
        raise _misfit(adapter, " ".join(faults))


def _unfilled(tuned: Any, missing: list[str]) -> list[str]:
    """Returns the `missing` keys that belong to the adapter and are not tied to a tensor that was loaded."""
    places = tuned.state_dict(keep_vars=True)
    filled = {places[key].data_ptr() for key in places.keys() - set(missing) if PEFT_NAME in key}
    method_prefix = PEFT_TYPE_TO_PREFIX_MAPPING.get(tuned.peft_type, "")
    of_adapter = [key for key in missing if PEFT_NAME in key and method_prefix in key]
    return [key for key in of_adapter if places[key].data_ptr() not in filled]


def _check_shapes(state: dict[str, torch.Tensor], places: dict[str, torch.Tensor], adapter: Adapter) -> None:
    wrong = [key for key, saved in state.items() if saved.shape != places[key].shape]
    if not wrong:
        return
    first, *others = wrong
    detail = f"{_display_key(first)} is {list(state[first].shape)} where the base needs {list(places[first].shape)}"
    if others:
        detail += f", and {len(others)} more tensors differ"
    raise _misfit(adapter, f"{detail}.")


def _unshare_overwritten_weights(
    tuned: Any, state: dict[str, torch.Tensor], places: dict[str, torch.Tensor], adapter: Adapter
) -> None:
    """Gives new memory to each weight that the adapter is about to overwrite, which the base would otherwise share."""
    seen = set()
    for key, saved in state.items():
        if PEFT_NAME in key:
            continue
        weight = places[key]
        if saved.is_floating_point() and not weight.is_floating_point():
            raise _misfit(adapter, f"It replaces {_display_key(key)}, which is quantised in the base.")
        value = saved.to(weight.device, weight.dtype)
        differs = not torch.equal(value, weight)
        if differs and id(weight) in seen:  # It is tied in the base, but was saved with two values.
            owner, _, name = key.rpartition(".")
            setattr(tuned.get_submodule(owner), name, torch.nn.Parameter(value, requires_grad=False))
        elif differs:
            weight.data = value
        seen.add(id(weight))


def _display_key(key: str) -> str:
    return str(key).removeprefix(keys.PREFIX).replace(f".{PEFT_NAME}", "")


def _misfit(adapter: Adapter, detail: str) -> LlmctlError:
    fix = "Check that the base is the one it was trained on (--model), and that its files are from one run."
    return LlmctlError(f"The adapter {adapter.name} does not fit the base. {detail}", fix, code="adapter_mismatch")


def shallow_copy(base: Any, adapter: Adapter) -> Any:
    """Returns a copy of the base's modules that shares the memory of every weight which peft will leave alone."""
    # deepcopy takes what is in its memo as already copied.
    memo: dict[int, Any] = {id(part): part for part in _library_state(base)}
    rewritten = _rewritten_suffixes(adapter)
    for name, tensor in itertools.chain(base.named_parameters(), base.named_buffers()):
        if type(tensor) is torch.nn.Parameter:
            data = tensor.data.clone() if name.endswith(rewritten) else tensor.data
            memo[id(tensor)] = torch.nn.Parameter(data, requires_grad=False)
        elif type(tensor) is torch.Tensor:
            memo[id(tensor)] = tensor.detach()
        else:  # One of bitsandbytes' own classes.
            memo[id(tensor)] = tensor
    return copy.deepcopy(base, memo)


def _rewritten_suffixes(adapter: Adapter) -> tuple[str, ...]:
    """Returns the ends of the names of those weights that an initialisation such as OLoRA's changes in place."""
    is_plain_initialisation = adapter.config.get("init_lora_weights", True) in (True, False)
    if is_plain_initialisation and not adapter.config.get("kasa_config"):
        return ()
    modules = (keys.split(key)[0] for key in adapter.tensors)
    return tuple(f"{module.rpartition('.')[2]}.weight" for module in modules)


def _library_state(base: Any) -> Iterator[Any]:
    """Yields the objects that bitsandbytes and accelerate keep beside the weights."""
    for module in base.modules():
        for name in ("quant_state", "state", "_hf_hook", "hf_quantizer"):
            yield vars(module).get(name)


def _tuned_layers(model: Any) -> dict[str, Any]:
    tuned_class = peft.tuners.tuners_utils.BaseTunerLayer
    return {name: module for name, module in model.named_modules() if isinstance(module, tuned_class)}


def _plain_loras(base: Any, model: Any) -> dict[Any, LoraMatrices] | None:
    """Returns the LoRA of each module of the base's decoder, as `model`, the base's adapted copy, has them.

    Returns None if the adapter does anything but add low-rank terms that every token of a pass gets.
    """
    base_modules = dict(base.named_modules())
    decoder_modules = set(base.get_decoder().modules())
    loras = {}
    for name, layer in _tuned_layers(model).items():
        module = base_modules.get(name)
        if module is None or not _is_plain_lora(layer):
            return None
        if module is base.get_output_embeddings() or ".experts." in name:  # These see only some of a pass's tokens.
            return None
        is_in_tower = module not in decoder_modules and hasattr(base.config, "vision_config")
        if not is_in_tower:
            down = layer.lora_A[PEFT_NAME].weight.data.T
            up = layer.lora_B[PEFT_NAME].weight.data.T * layer.scaling[PEFT_NAME]
            loras[module] = LoraMatrices(down, up)
    return loras if _shares_all_but_loras(base, model) else None


def _is_plain_lora(layer: Any) -> bool:
    kind = type(layer)
    is_linear_lora = kind.__module__.startswith("peft.tuners.lora.") and kind.__name__.startswith("Linear")
    return is_linear_lora and not layer.lora_variant and not layer.lora_bias[PEFT_NAME]


def _shares_all_but_loras(base: Any, model: Any) -> bool:
    """Returns whether every weight of `model`, apart from its LoRA matrices, is one of the base's."""
    base_weights = {(weight.data_ptr(), weight.shape) for weight in base.parameters()}
    lora_name = re.compile(rf"\.lora_[AB]\.{PEFT_NAME}\.")
    others = (weight for name, weight in model.named_parameters() if not lora_name.search(name))
    return all((weight.data_ptr(), weight.shape) in base_weights for weight in others)
