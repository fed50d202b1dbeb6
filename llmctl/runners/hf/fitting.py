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
from llmctl.models.names import stacked_experts
from llmctl.runners.config import RunnerConfig
from llmctl.runners.hf.model import read_tensors
from llmctl.runners.vocabulary import rows_for_tokenizer

State = dict[str, torch.Tensor]

# These need something at each call that a request does not have.
_UNSUPPORTED = {
    "POLY": "a task id for each prompt",
    "MULTITASK_PROMPT_TUNING": "a task id for each prompt",
    "XLORA": "its expert adapters",
}
# The tensors of an embedding or a head that have a row for each token, and on which axis.
_BY_TOKEN = {"weight": 0, "base_layer.weight": 0, "token_adapter.base_layer.weight": 0}
_BY_TOKEN |= {"lora_embedding_A": 1, "lora_B.weight": 0}
# What stands before the language model's own modules, in a text class and in old and new multimodal ones.
_DECODER = re.compile(r"^((model\.)?language_model\.(model\.)?|model\.)")


def fit(model: Any, adapter: Adapter, runner_config: RunnerConfig, reporter: Reporter) -> tuple[Any, State]:
    """The config and tensors to give peft. Resizes `model`'s vocabulary to the adapter's."""
    fields: dict[str, Any] = copy.deepcopy(adapter.config) | {"inference_mode": True, "task_type": "CAUSAL_LM"}
    needs = "its invocation tokens found" if fields.get("alora_invocation_tokens") else None
    if needs := needs or _UNSUPPORTED.get(fields["peft_type"]):
        message = f"The adapter {adapter.name} ({fields['peft_type']}) needs {needs}, which llmctl does not do."
        raise LlmctlError(message, "Run it with peft itself.", code="unsupported_method")
    if fields.get("prompt_tuning_init"):
        fields["prompt_tuning_init"] = "RANDOM"  # The saved rows replace it, and "TEXT" would fetch a tokenizer.
    tensors = adapter.tensors
    if _is_for_another_class(model, tensors):
        fields, tensors = _move(model, fields, tensors)
    if fields["peft_type"] == "LORA" and any(map(stacked_experts, keys.by_module(tensors))):
        # peft would take a target such as gate_proj for an expert of transformers 4, and double the stack's rank.
        fields["target_modules"] = keys.adapted_modules(fields, tensors)
        tensors = experts.in_todays_orientation(fields, tensors, partial(_shape_of_expert, model))
    state = read_tensors(tensors)
    _resize(model, _saved_rows(model, state) or rows_for_tokenizer(vocabulary(model), adapter, runner_config))
    known = {field.name for field in dataclasses.fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[fields["peft_type"]])}
    for problem in unknown_settings(fields, known):
        reporter.warn(str(problem))
    return peft.get_peft_config({name: value for name, value in fields.items() if name in known}), state


def vocabulary(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def _shape_of_expert(model: Any, stack: experts.Stack) -> tuple[int, ...] | None:
    """Returns the outputs and inputs of one expert in a stack, as peft reads them."""
    module = dict(model.named_modules()).get(stack.module)
    if (weight := getattr(module, stack.weight, None)) is None:
        return None
    shape = tuple(weight.shape[1:])
    return shape[::-1] if getattr(module, "is_transposed", False) else shape


def _is_for_another_class(model: Any, tensors: Mapping[str, Tensor]) -> bool:
    """A multimodal model can be loaded whole or as its text half, and its modules were once named otherwise."""
    names = dict(model.named_modules())
    if not any("language_model" in name for name in (*names, *tensors)):
        return False
    roots = {re.split(r"\.\d+(?:\.|$)", keys.split(key)[0])[0] for key in tensors if key.startswith(keys.PREFIX)}
    return not roots <= names.keys()


def _move(model: Any, fields: dict[str, Any], tensors: Mapping[str, Tensor]) -> convert.Converted:
    """Rename the tensors for this class. A text half gets none of the towers', which no text reaches."""
    names = {module: name for name, module in model.named_modules()}
    decoder, head = names[model.get_decoder()], names[model.get_output_embeddings()]
    towers = {_in_tower(name): name for name in names.values() if convert.OTHER_SENSES.search(f"{name}.")}

    def rename(module: str) -> str:
        if convert.OTHER_SENSES.search(f"{module}."):
            return towers.get(_in_tower(module), module)
        return head if module.endswith("lm_head") else _DECODER.sub(f"{decoder}.", module)

    return convert.renamed(fields, tensors, rename, has_towers=bool(towers))[:2]


def _in_tower(module: str) -> str:
    """Without the parts of its name that have come and gone. Qwen's `visual` is `vision_tower` in MLX."""
    return re.sub(r"^visual\b", "vision_tower", module.removeprefix("model.")).replace(".vision_model.", ".")


def _saved_rows(model: Any, state: State) -> int | None:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for name in (name for name, module in model.named_modules() if module in tables):
        for part, axis in _BY_TOKEN.items():
            if (saved := state.get(f"{keys.PREFIX}{name}.{part}")) is not None:
                return saved.shape[axis]
    return None


def _resize(model: Any, rows: int) -> None:
    """New rows that no saved tensor fills get the mean of the others, so that every load gives the same model."""
    before = vocabulary(model)
    if rows == before:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[before:] = table.weight.data[:before].mean(0)
