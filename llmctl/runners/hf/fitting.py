"""Fits an adapter and a loaded base to each other: the names of modules, and the size of the vocabulary."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import peft
import torch

from llmctl.errors import LlmctlError
from llmctl.plan import Adapter
from llmctl.report import Reporter

PREFIX = "base_model.model."
State = dict[str, torch.Tensor]

_ADAPTED = re.compile(r"(.+?)\.(?:lora_|ia3_)")
# These choose or steer the adapter for each call, from inputs that a request does not have.
_STEERED = {"POLY": "task ids", "MULTITASK_PROMPT_TUNING": "task ids", "XLORA": "its expert adapters"}


def fit(model: Any, adapter: Adapter, state: State, reporter: Reporter, tokens: int) -> tuple[Any, State]:
    """The config and tensors to give peft. Resizes `model`'s vocabulary to the adapter's."""
    fields = copy.deepcopy(adapter.config) | {"inference_mode": True, "task_type": "CAUSAL_LM"}
    if needs := _STEERED.get(fields["peft_type"]):
        message = f"{adapter.name} is a {fields['peft_type']} adapter, which needs {needs}; llmctl cannot give those."
        raise LlmctlError(message, code="unsupported_method")
    if fields.get("prompt_tuning_init"):
        fields["prompt_tuning_init"] = "RANDOM"  # The saved rows replace it, and "TEXT" would fetch a tokenizer.
    _resize(model, _saved_rows(model, state) or max(tokens, vocabulary(model)))
    return peft.get_peft_config(fields), state


def adapted_modules(keys: Iterable[str]) -> set[str]:
    return {match[1] for key in keys if (match := _ADAPTED.match(key.removeprefix(PREFIX)))}


def vocabulary(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def _saved_rows(model: Any, state: State) -> int | None:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for name in (name for name, module in model.named_modules() if module in tables):
        for suffix, axis in (
            ("weight", 0),
            ("base_layer.weight", 0),
            ("token_adapter.base_layer.weight", 0),
            ("lora_embedding_A", 1),
            ("lora_B.weight", 0),
        ):
            if (saved := state.get(f"{PREFIX}{name}.{suffix}")) is not None:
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
