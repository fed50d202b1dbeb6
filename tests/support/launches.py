"""Counts what a card would be asked to do."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = {"cpu", "tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal", "unique"}
_FREE = {"empty", "empty_like", "new_empty", "lift_fresh", "_unsafe_view", "_pin_memory", "is_pinned"}


class Launches:
    """`calls` has each operation that computes, with the size of the largest tensor that it makes."""

    def __init__(self):
        self.calls, self.waits = [], 0
        self._modes = _Waits(self), _Calls(self)

    def __enter__(self):
        for mode in self._modes:
            mode.__enter__()
        return self

    def __exit__(self, *error):
        for mode in reversed(self._modes):
            mode.__exit__(*error)


class _Waits(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self._counts.waits += getattr(func, "__name__", "") in _READS
        return func(*args, **kwargs or {})


class _Calls(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        made = [x.numel() for x in tree_leaves(result) if torch.is_tensor(x) and id(x.untyped_storage()) not in given]
        if name not in _FREE and (made or func._schema.is_mutable):
            self._counts.calls.append((name, max(made, default=0)))
        return result
