"""The faults that only the base's weights can show. A sound plan costs the files' headers and a few dozen rows."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.effect import check_effect
from llmctl.bases.base import Base
from llmctl.bases.untrained import twins_of
from llmctl.bases.weights import open_weights, weight_files
from llmctl.core.errors import LlmctlError, Problem, has_errors
from llmctl.core.request import BASE
from llmctl.files.tensors import Tensor
from llmctl.plan import Plan
from llmctl.prompts.files import added_token_id
from llmctl.prompts.spec import PromptSpec

_CODES = ("untrained", "no_effect", "untrained_turn_end")
_HEADS = ("lm_head", "embed_out", "output_layer")
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings")
_TRAIN_THE_HEAD = "To mend it, train on the instruct model, or with lm_head and embed_tokens in modules_to_save."


def check_weights(plan: Plan) -> Plan:
    """The plan with those faults, and with the stops that make up for one. Run it again once weights are fetched."""
    if has_errors(plan.problems):
        return plan
    base = _BaseWeights(plan.base)
    found = []
    with suppress(LlmctlError, OSError):  # A file that cannot be read is for the load to report.
        for adapter in plan.adapters:
            model = plan.models[adapter.name]
            own = check_effect(adapter, base.get, bool(model.prompt.images))
            plan = plan.with_model(adapter.name, problems=(*model.problems, *own))
            found += own
        for owner in plan.adapters or [None]:
            name = owner.name if owner else BASE
            spec = plan.models[name].prompt
            if twins := _turn_end_twins(spec, base.frozen_head(owner)):
                stop_ids = tuple(dict.fromkeys([*spec.stop_ids, *twins]))
                plan = plan.with_model(name, prompt=replace(spec, stop_ids=stop_ids))
                found.append(_untrained_turn_end(spec.stop_tokens[0], len(twins)))
    problems = [*found, *(problem for problem in plan.problems if problem.code not in _CODES)]
    return replace(plan, problems=tuple(dict.fromkeys(problems)))


def _turn_end_twins(spec: PromptSpec, head: Tensor | None) -> list[int]:
    if head is None or len(head.shape) != 2 or not spec.tokenizer or not spec.stop_tokens:
        return []
    token = added_token_id(spec.tokenizer, spec.stop_tokens[0])
    return [] if token is None else twins_of(token, head)


def _untrained_turn_end(token: str, twins: int) -> Problem:
    message = (
        f"The end-of-turn token {token} is untrained: the model's head cannot tell it from {twins:,} other "
        f"token{'s' if twins > 1 else ''}. llmctl stops at any of them, but answers may still run on."
    )
    return Problem("warning", "untrained_turn_end", message, _TRAIN_THE_HEAD)


class _BaseWeights:
    """A base's tensors, if they can be had without torch and without a download."""

    def __init__(self, base: Base) -> None:
        self._base = base

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        with suppress(LlmctlError):
            if all(file.suffix == ".safetensors" for file in weight_files(self._base)):
                return {_plain_name(name): tensor for name, tensor in open_weights(self._base).items()}
        return {}

    def get(self, name: str) -> Tensor | None:
        tensor = self._tensors.get(_plain_name(name))
        return tensor or (self._table(_EMBEDDINGS) if name.endswith("lm_head.weight") else None)

    def frozen_head(self, adapter: Adapter | None) -> Tensor | None:
        """The base's head, or the copy that an adapter saved on resizing it. None if the adapter trained it."""
        own = self._table(_HEADS)
        tied = own is None or bool((self._base.config or {}).get("tie_word_embeddings"))
        if adapter and (module := _module_of_head(adapter, tied)):
            parts = keys.by_module(adapter.tensors)[module]
            is_frozen = parts.keys() <= {"weight", "bias"} and not _is_saved_to_train(module, adapter, tied)
            return parts.get("weight") if is_frozen else None
        return own or self._table(_EMBEDDINGS)

    def _table(self, names: tuple[str, ...]) -> Tensor | None:
        ends = tuple(f"{name}.weight" for name in names)
        return next((tensor for name, tensor in self._tensors.items() if name.endswith(ends)), None)


def _module_of_head(adapter: Adapter, tied: bool) -> str | None:
    """The adapter's module whose tensors reach the head. Only some of a tied embedding's do."""
    modules = keys.by_module(adapter.tensors)
    head, embedding = (next((name for name in modules if name.endswith(ends)), None) for ends in (_HEADS, _EMBEDDINGS))
    if head or not (tied and embedding):
        return head
    is_separate = keys.is_saved_whole(embedding, adapter.config) or "lora_embedding_A" in modules[embedding]
    return embedding if adapter.config.get("ensure_weight_tying") or not is_separate else None


def _is_saved_to_train(module: str, adapter: Adapter, tied: bool) -> bool:
    with_embedding = tied and adapter.config.get("ensure_weight_tying") and adapter.config.get("modules_to_save")
    return bool(with_embedding) or keys.is_saved_whole(module, adapter.config)


def _plain_name(name: str) -> str:
    """Multimodal classes nest the language model differently from their files."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)
