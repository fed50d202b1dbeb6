"""Scores texts with a transformers model in fp32 arithmetic, whatever type its weights have."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_NARROW = (torch.bfloat16, torch.float16)


class _InFloat32(TorchDispatchMode):
    """Widens each 16-bit weight as an operation reads it.

    16-bit activations would move the scores further than a merge does, and a whole copy in fp32 may not fit.
    """

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:  # type: ignore[attr-defined]
            return func(*args, **(kwargs or {}))
        if func is torch.ops.aten.embedding.default:  # Only the rows that are read.
            return _widened(func(*args, **(kwargs or {})))
        return func(*tree_map(_widened, args), **tree_map(_widened, kwargs or {}))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _NARROW:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


@contextmanager
def _with_wide_experts(model: Any) -> Iterator[None]:
    """Holds each stack of experts that has a LoRA in fp32 while it runs: peft's sum must have the stack's own type."""
    narrow: dict[Any, torch.Tensor] = {}

    def widen(wrapper: Any, *_: Any) -> None:
        narrow[wrapper] = wrapper.get_param().data
        wrapper.get_param().data = narrow[wrapper].float()

    def restore(wrapper: Any, *_: Any) -> None:
        wrapper.get_param().data = narrow.pop(wrapper)

    with ExitStack() as hooks:
        for wrapper in (module for module in model.modules() if isinstance(module, ParamWrapper)):
            hooks.enter_context(wrapper.register_forward_pre_hook(widen))
            hooks.enter_context(wrapper.register_forward_hook(restore))
        yield


@torch.no_grad()
def last_logprobs(model: Any, ids: list[int], count: int) -> torch.Tensor:
    """Returns [count, vocabulary]: the distribution of the next token after each of the last `count` of `ids`."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    options = {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(inner.forward).parameters else {}
    with _with_wide_experts(model), _InFloat32():
        logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False, **options).logits
    return logits[0, -count:].float().cpu().log_softmax(-1)


def divergence(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Returns KL(first ‖ second) for each row of log-probabilities, in nats."""
    first = first.double().log_softmax(-1)
    second = second.double().log_softmax(-1)
    terms = torch.where(first.isneginf(), 0, first.exp() * (first - second))  # A model may rule tokens out.
    return terms.sum(-1).clamp(min=0)
