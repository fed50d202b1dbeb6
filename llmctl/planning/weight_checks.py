"""Finds the faults that only the base's weights can show. It reads their headers and a few dozen rows."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.effect import check_effect
from llmctl.bases.base import Base
from llmctl.bases.untrained import tokens_with_same_row
from llmctl.bases.weights import open_weights, weight_files
from llmctl.core.errors import LlmctlError, Problem, has_errors
from llmctl.core.request import BASE
from llmctl.core.wording import counted
from llmctl.files.tensors import Tensor
from llmctl.plan import Plan
from llmctl.prompts.files import added_token_id
from llmctl.prompts.spec import PromptSpec

_WEIGHT_PROBLEM_CODES = ("untrained", "no_effect", "untrained_turn_end")
_HEADS = ("lm_head", "embed_out", "output_layer")
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings")
_TRAIN_THE_HEAD = "To mend it, train on the instruct model, or with lm_head and embed_tokens in modules_to_save."


def with_weight_checks(plan: Plan) -> Plan:
    """Returns the plan with the problems that the base's weights show, in place of those from an earlier call.

    It finds adapters that change nothing, and an end-of-turn token that was never trained. The model cannot tell such a
    token from other untrained ones, so they all become stop tokens. Call it again once the weights are downloaded.
    """
    if has_errors(plan.problems):
        return plan
    base_weights = _BaseWeights(plan.base)
    found = []
    with suppress(LlmctlError, OSError):  # A file that cannot be read is for the load to report.
        for adapter in plan.adapters:
            model = plan.models[adapter.name]
            if adapter.head:  # It has an effect whatever its LoRA holds.
                continue
            effect_problems = check_effect(adapter, base_weights.get, bool(model.prompt.images))
            plan = plan.with_model(adapter.name, problems=(*model.problems, *effect_problems))
            found += effect_problems
        for name in [adapter.name for adapter in plan.adapters] or [BASE]:
            model = plan.models[name]
            spec = model.prompt
            if lookalike_ids := _tokens_like_turn_end(spec, base_weights.frozen_head(model.adapter)):
                stop_ids = tuple(dict.fromkeys([*spec.stop_ids, *lookalike_ids]))
                plan = plan.with_model(name, prompt=replace(spec, stop_ids=stop_ids))
                found.append(_untrained_turn_end_warning(spec.stop_tokens[0], len(lookalike_ids)))
    other_problems = [problem for problem in plan.problems if problem.code not in _WEIGHT_PROBLEM_CODES]
    return replace(plan, problems=tuple(dict.fromkeys([*found, *other_problems])))


def _tokens_like_turn_end(spec: PromptSpec, head: Tensor | None) -> list[int]:
    """Returns the ids that the output head cannot tell from the end-of-turn token. A trained token has none."""
    if head is None or len(head.shape) != 2 or spec.head or not spec.tokenizer or not spec.stop_tokens:
        return []
    token = added_token_id(spec.tokenizer, spec.stop_tokens[0])
    return [] if token is None else tokens_with_same_row(token, head)


def _untrained_turn_end_warning(token: str, lookalike_count: int) -> Problem:
    """Returns the warning that the head cannot tell an end-of-turn token from this many others."""
    message = (
        f"The end-of-turn token {token} is untrained: the model's head cannot tell it from "
        f"{counted(lookalike_count, 'other token')}. llmctl stops at any of them, but answers may still run on."
    )
    return Problem("warning", "untrained_turn_end", message, _TRAIN_THE_HEAD)


class _BaseWeights:
    """Looks up a base's tensors. It finds none unless they are on disk as safetensors, which need no torch."""

    def __init__(self, base: Base) -> None:
        self._base = base

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """The base's tensors, by their names without a model prefix. Their values are read only on use."""
        with suppress(LlmctlError):
            if all(file.suffix == ".safetensors" for file in weight_files(self._base)):
                return {_without_model_prefix(name): tensor for name, tensor in open_weights(self._base).items()}
        return {}

    def get(self, name: str) -> Tensor | None:
        """Returns the base's tensor of this name, or None. A tied head has none of its own, and gives the embedding."""
        tensor = self._tensors.get(_without_model_prefix(name))
        return tensor or (self._find_weight(_EMBEDDINGS) if name.endswith("lm_head.weight") else None)

    def frozen_head(self, adapter: Adapter | None) -> Tensor | None:
        """Returns the output head that the model runs with, or None if the adapter trained it.

        That is the base's head, or the untrained copy that an adapter saved when the vocabulary was resized.
        """
        head = self._find_weight(_HEADS)
        is_tied = head is None or bool((self._base.config or {}).get("tie_word_embeddings"))
        if adapter and (module := _module_of_head(adapter, is_tied)):
            parts = keys.by_module(adapter.tensors)[module]
            is_frozen = parts.keys() <= {"weight", "bias"} and not _is_saved_to_train(module, adapter, is_tied)
            return parts.get("weight") if is_frozen else None
        return head or self._find_weight(_EMBEDDINGS)

    def _find_weight(self, names: tuple[str, ...]) -> Tensor | None:
        """Returns the weight of the first module whose name ends with one of these, or None."""
        ends = tuple(f"{name}.weight" for name in names)
        return next((tensor for name, tensor in self._tensors.items() if name.endswith(ends)), None)


def _module_of_head(adapter: Adapter, is_tied: bool) -> str | None:
    """Returns the name of the adapter's module that changes the output head, or None if there is none.

    That is the head itself or, if the base ties the two, the embedding. But peft unties an embedding that it saves
    whole or gives a LoRA, unless `ensure_weight_tying` is set.
    """
    modules = keys.by_module(adapter.tensors)
    head = next((name for name in modules if name.endswith(_HEADS)), None)
    if head:
        return head
    embedding = next((name for name in modules if name.endswith(_EMBEDDINGS)), None)
    if not is_tied or not embedding:
        return None
    is_untied = keys.is_saved_whole(embedding, adapter.config) or "lora_embedding_A" in modules[embedding]
    return embedding if adapter.config.get("ensure_weight_tying") or not is_untied else None


def _is_saved_to_train(module: str, adapter: Adapter, is_tied: bool) -> bool:
    """Returns whether a module was saved because it was trained, itself or through a tied one, and not just resized."""
    with_embedding = is_tied and adapter.config.get("ensure_weight_tying") and adapter.config.get("modules_to_save")
    return bool(with_embedding) or keys.is_saved_whole(module, adapter.config)


def _without_model_prefix(name: str) -> str:
    """Returns a tensor's name without any leading "model." and "language_model.".

    Multimodal classes nest the language model differently from their files, so names are compared without these.
    """
    return re.sub(r"^(model\.|language_model\.)+", "", name)
