"""Applies an adapter with peft to a twin of the base: the same modules over the same weights' memory.

peft changes the model that it is given, and puts only adapters of one kind on it. A twin for each lets any kinds
share a base, keeps the base itself as it was, and makes removing an adapter, or a failed load, a matter of forgetting.
"""

import copy
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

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
from llmctl.runners.hf import fitting

SLOT = "llmctl_adapter"  # The adapter's name inside peft; no part of a module's name.
_UNPACKABLE = ("ADAPTION_PROMPT", "LILY", "SHADOW")  # Methods that look past the token at hand.


@dataclass(frozen=True, eq=False)
class AdaptedModel:
    """The base, as one adapter makes it."""

    model: Any  # A transformers model; the base itself for the bare base and for `loras`.
    packs: bool  # Whether its sequences can share a forward pass.
    loras: dict[Any, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # Module: A^T, scale * B^T.
    prompt: torch.Tensor | None = None  # Prompt tuning: [virtual tokens, hidden].
    prefix: Any = None  # Prefix tuning: a transformers cache of the virtual tokens.
    virtual_tokens: int = 0
    stepwise: bool = False  # Right only as `generate` runs it: a whole prompt, then one token at a time.
    tower: Any = None  # The model that encodes images, if that is not `model`.


def adapt(base: AdaptedModel, adapter: Adapter, runner_config: RunnerConfig, reporter: Reporter) -> AdaptedModel:
    """Apply an adapter. A plain LoRA comes back as matrices for the base, so that it can share a pass with others."""
    tuned = apply_adapter(_twin(base.model, adapter), adapter, runner_config, reporter)
    config, model = tuned.peft_config[SLOT], tuned.get_base_model()
    stepwise = config.peft_type in _UNPACKABLE
    packs = base.packs and not stepwise and not adapter.config.get("layer_replication")
    if config.is_prompt_learning:
        start = tuned.get_prompt(1)
        if isinstance(start, torch.Tensor):
            return AdaptedModel(model, packs, prompt=start[0].to(model.dtype), virtual_tokens=start.shape[1])
        return AdaptedModel(model, packs, prefix=start, virtual_tokens=config.num_virtual_tokens)
    if packs and (loras := _plain_loras(base.model, model)):
        changes_tower = len(loras) < len(_tuned_layers(model))
        return AdaptedModel(base.model, packs, loras, tower=model if changes_tower else None)
    return AdaptedModel(model, packs, stepwise=stepwise)


def apply_adapter(model: Any, adapter: Adapter, runner_config: RunnerConfig, reporter: Reporter) -> Any:
    """Change `model` into a PeftModel that holds every tensor."""
    try:
        config, state = fitting.fit(model, adapter, runner_config, reporter)
        tuned = peft.PeftModelForCausalLM(model, config, SLOT)
        _fill(tuned, state, adapter)
    except LlmctlError:
        raise
    except Exception as error:
        if memory.is_out_of_memory(error):
            message = f"There is not enough memory left for the adapter {adapter.name}."
            raise LlmctlError(message, "Load fewer adapters.", code="out_of_memory") from error
        raise _misfit(adapter, f"peft says: {summary(error)}.") from error
    return tuned.eval().requires_grad_(False)


def _fill(tuned: Any, state: dict[str, torch.Tensor], adapter: Adapter) -> None:
    def prepare(_module: Any, renamed: dict[str, torch.Tensor], *_: Any) -> None:
        _make_room(tuned, renamed, adapter)

    try:
        with tuned.register_load_state_dict_pre_hook(prepare):
            result = peft.set_peft_model_state_dict(tuned, state, SLOT)
    except KeyError as error:
        raise _misfit(adapter, f"It lacks {_short(error.args[0])}.") from error
    # peft's own list of the keys that some methods share between layers or keep outside them.
    counted = peft.peft_model._filter_expected_adapter_keys
    config = tuned.peft_config[SLOT]
    stray = counted(result.unexpected_keys, config)
    empty = _unfilled(tuned, counted(result.missing_keys, config))
    faults = [f"No place for {some(map(_short, stray))}."] if stray else []
    faults += [f"It lacks {some(map(_short, empty))}."] if empty else []
    if faults:
        raise _misfit(adapter, " ".join(faults))


def _unfilled(tuned: Any, missing: list[str]) -> list[str]:
    """The adapter's own tensors among `missing`, but for those tied to one that was filled."""
    slots = tuned.state_dict(keep_vars=True)
    filled = {slots[key].data_ptr() for key in slots.keys() - set(missing) if SLOT in key}
    mark = PEFT_TYPE_TO_PREFIX_MAPPING.get(tuned.peft_type, "")
    return [key for key in missing if SLOT in key and mark in key and slots[key].data_ptr() not in filled]


def _make_room(tuned: Any, state: dict[str, torch.Tensor], adapter: Adapter) -> None:
    """Check shapes, and give new memory to each weight of the base that the adapter is about to overwrite."""
    slots = dict(tuned.named_parameters(remove_duplicate=False)) | dict(tuned.named_buffers(remove_duplicate=False))
    pairs = {key: (saved, slots[key]) for key, saved in state.items() if key in slots}
    if wrong := [key for key, (saved, slot) in pairs.items() if saved.shape != slot.shape]:
        saved, slot = pairs[wrong[0]]
        detail = f"{_short(wrong[0])} is {list(saved.shape)} where the base needs {list(slot.shape)}"
        raise _misfit(adapter, detail + (f", and {len(wrong) - 1} more tensors differ." if wrong[1:] else "."))
    claimed = set()
    for key, (saved, slot) in pairs.items():
        if SLOT in key:
            continue
        if saved.is_floating_point() and not slot.is_floating_point():
            raise _misfit(adapter, f"It replaces {_short(key)}, which is quantised in the base.")
        value = saved.to(slot.device, slot.dtype)
        if not torch.equal(value, slot) and id(slot) in claimed:  # Tied in the base, but saved with two values.
            owner, _, name = key.rpartition(".")
            setattr(tuned.get_submodule(owner), name, torch.nn.Parameter(value, requires_grad=False))
        elif not torch.equal(value, slot):
            slot.data = value
        claimed.add(id(slot))


def _short(key: str) -> str:
    return str(key).removeprefix(keys.PREFIX).replace(f".{SLOT}", "")


def _misfit(adapter: Adapter, detail: str) -> LlmctlError:
    fix = "Check that the base is the one it was trained on (--model), and that its files are from one run."
    return LlmctlError(f"The adapter {adapter.name} does not fit the base. {detail}", fix, code="adapter_mismatch")


def _twin(base: Any, adapter: Adapter) -> Any:
    # deepcopy takes what is in its memo as already copied.
    memo: dict[int, Any] = {id(part): part for part in _shared_parts(base)}
    # Some initialisations, such as OLoRA's, change the targeted weights in place.
    rewrites = adapter.config.get("init_lora_weights", True) not in (True, False) or adapter.config.get("kasa_config")
    targets = tuple(f"{keys.split(key)[0].rpartition('.')[2]}.weight" for key in adapter.tensors if rewrites)
    for name, tensor in itertools.chain(base.named_parameters(), base.named_buffers()):
        if type(tensor) is torch.nn.Parameter:
            data = tensor.data.clone() if name.endswith(targets) else tensor.data
            memo[id(tensor)] = torch.nn.Parameter(data, requires_grad=False)
        else:
            memo[id(tensor)] = tensor.detach() if type(tensor) is torch.Tensor else tensor
    return copy.deepcopy(base, memo)


def _shared_parts(base: Any) -> Iterator[Any]:
    """What bitsandbytes and accelerate keep beside the weights."""
    for module in base.modules():
        yield from (vars(module).get(name) for name in ("quant_state", "state", "_hf_hook", "hf_quantizer"))


def _tuned_layers(model: Any) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if isinstance(x, peft.tuners.tuners_utils.BaseTunerLayer)}


def _plain_loras(base: Any, model: Any) -> dict[Any, tuple[torch.Tensor, torch.Tensor]] | None:
    """The decoder's. None if the adapter does anything but add low-rank terms that every token of a pass gets."""
    originals, decoder, loras = dict(base.named_modules()), set(base.get_decoder().modules()), {}
    for name, layer in _tuned_layers(model).items():
        is_plain = type(layer).__module__.startswith("peft.tuners.lora.") and type(layer).__name__.startswith("Linear")
        if not is_plain or layer.lora_variant or layer.lora_bias[SLOT] or name not in originals:
            return None
        if originals[name] is base.get_output_embeddings() or ".experts." in name:
            return None
        if originals[name] not in decoder and hasattr(base.config, "vision_config"):
            continue
        down, up = layer.lora_A[SLOT].weight.data, layer.lora_B[SLOT].weight.data
        loras[originals[name]] = (down.T, up.T * layer.scaling[SLOT])
    weights = {(weight.data_ptr(), weight.shape) for weight in base.parameters()}
    others = (weight for name, weight in model.named_parameters() if not re.search(rf"\.lora_[AB]\.{SLOT}\.", name))
    return loras if all((weight.data_ptr(), weight.shape) in weights for weight in others) else None
