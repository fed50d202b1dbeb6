"""Fits an adapter and a loaded base to each other: the names of modules, and the size of the vocabulary."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import peft
import torch

from llmctl.adapters import convert, experts, keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import unknown_settings
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.files.tensors import Tensor
from llmctl.models.names import stacked_experts, tower_name
from llmctl.runners.config import RunnerConfig
from llmctl.runners.hf.model import read_tensors
from llmctl.runners.vocabulary import rows_for_tokenizer

State = dict[str, torch.Tensor]

# PEFT methods that need something at each call which a request does not have, and what that is.
_UNSUPPORTED = {
    "POLY": "a task id for each prompt",
    "MULTITASK_PROMPT_TUNING": "a task id for each prompt",
    "XLORA": "its expert adapters",
}
# The tensors of an embedding or a head that have an entry for each token, and the axis of those entries.
_TOKEN_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_embedding_A": 1,
    "lora_B.weight": 0,
}
# What stands before the language model's own modules, in a text class and in old and new multimodal ones.
_DECODER_PREFIX = re.compile(r"^((model\.)?language_model\.(model\.)?|model\.)")
_LAYER_NUMBER = re.compile(r"\.\d+(?:\.|$)")


def fit(model: Any, adapter: Adapter, runner_config: RunnerConfig, reporter: Reporter) -> tuple[Any, State]:
    """Returns the config and the tensors to give peft, and resizes `model`'s vocabulary to the adapter's."""
    _refuse_unsupported(adapter)
    fields: dict[str, Any] = copy.deepcopy(adapter.config) | {"inference_mode": True, "task_type": "CAUSAL_LM"}
    if fields.get("prompt_tuning_init"):
        fields["prompt_tuning_init"] = "RANDOM"  # The saved rows replace it, and "TEXT" would fetch a tokenizer.
    tensors = adapter.tensors
    if _is_for_another_class(model, tensors):
        fields, tensors = _renamed_for(model, fields, tensors)
    if fields["peft_type"] == "LORA" and any(map(stacked_experts, keys.by_module(tensors))):
        # peft would take a target such as gate_proj for an expert of transformers 4, and double the stack's rank.
        fields["target_modules"] = keys.adapted_modules(fields, tensors)
        tensors = experts.in_todays_orientation(fields, tensors, partial(_shape_of_expert, model))
    elif fields["peft_type"] == "LORA" and _needs_stacking(model, tensors):
        fields, tensors = experts.ready_to_stack(fields, tensors)
    state = read_tensors(tensors)
    rows = _saved_vocab_size(model, state) or rows_for_tokenizer(vocab_size(model), adapter, runner_config)
    _resize_vocabulary(model, rows)
    known = {field.name for field in dataclasses.fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[fields["peft_type"]])}
    for problem in unknown_settings(fields, known):
        reporter.warn(str(problem))
    return peft.get_peft_config({name: value for name, value in fields.items() if name in known}), state


def vocab_size(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def _refuse_unsupported(adapter: Adapter) -> None:
    method = adapter.config["peft_type"]
    needs = _UNSUPPORTED.get(method)
    if adapter.config.get("alora_invocation_tokens"):
        needs = "its invocation tokens found"
    if needs:
        message = f"The adapter {adapter.name} ({method}) needs {needs}, which llmctl does not do."
        raise LlmctlError(message, "Run it with peft itself.", code="unsupported_method")


def _needs_stacking(model: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Returns whether the tensors are for single experts, and the model holds its experts in stacks."""
    return experts.names_single_experts(tensors) and not experts.names_single_experts(dict(model.named_modules()))


def _shape_of_expert(model: Any, stack: experts.Stack) -> tuple[int, ...] | None:
    """Returns the outputs and inputs of one expert in a stack, as peft reads them."""
    module = dict(model.named_modules()).get(stack.module)
    if (weight := getattr(module, stack.weight, None)) is None:
        return None
    shape = tuple(weight.shape[1:])
    return shape[::-1] if getattr(module, "is_transposed", False) else shape


def _is_for_another_class(model: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Returns whether the tensors name modules as another class of the same multimodal model does.

    Such a model can be loaded whole or as its text half, and earlier transformers named its modules otherwise.
    """
    names = dict(model.named_modules())
    if not any("language_model" in name for name in (*names, *tensors)):
        return False
    roots = {_LAYER_NUMBER.split(keys.split(key)[0])[0] for key in tensors if key.startswith(keys.PREFIX)}
    return not roots <= names.keys()


def _renamed_for(model: Any, fields: dict[str, Any], tensors: Mapping[str, Tensor]) -> convert.Converted:
    """Returns the config and tensors with `model`'s names. A text half gets none of the towers' tensors."""
    names = {module: name for name, module in model.named_modules()}
    decoder = names[model.get_decoder()]
    head = names[model.get_output_embeddings()]
    towers = {tower_name(name): name for name in names.values() if convert.TOWER_KEYS.search(f"{name}.")}

    def rename(module: str) -> str:
        if convert.TOWER_KEYS.search(f"{module}."):
            return towers.get(tower_name(module), module)
        return head if module.endswith("lm_head") else _DECODER_PREFIX.sub(f"{decoder}.", module)

    return convert.renamed(fields, tensors, rename, has_towers=bool(towers))[:2]


def _saved_vocab_size(model: Any, state: State) -> int | None:
    """Returns the size of vocabulary that the adapter's tensors for the embedding or the head show, if it has any."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for name in (name for name, module in model.named_modules() if module in tables):
        for part, axis in _TOKEN_AXES.items():
            if (saved := state.get(f"{keys.PREFIX}{name}.{part}")) is not None:
                return saved.shape[axis]
    return None


def _resize_vocabulary(model: Any, rows: int) -> None:
    """Resizes the embedding and the head. New rows get the mean of the others, so that every load is the same."""
    before = vocab_size(model)
    if rows == before:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[before:] = table.weight.data[:before].mean(0)
