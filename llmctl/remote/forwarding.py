"""Makes a class a proxy, whose listed methods are answered by an object in another process."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

ADAPTER_CALLS = ("load_adapter", "unload_adapter")
# The methods of an Engine that may be called by name from another process.
ENGINE_CALLS = ("render", "tokenize", "detokenize", "tokenizer_info", "old_fingerprints", *ADAPTER_CALLS)


def forwards(names: Iterable[str]) -> Callable[[T], T]:
    """Decorates a class so that each named method that it inherits becomes `self._call(name, *arguments)`."""

    def decorate(proxy: T) -> T:
        for name in names:
            setattr(proxy, name, _forwarder(name, getattr(proxy, name)))
        return proxy

    return decorate


def _forwarder(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a method with the signature of `method` that forwards its arguments, all by position."""
    signature = inspect.signature(method)

    @wraps(method)
    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        proxy, *arguments = bound.args
        return proxy._call(name, *arguments)

    return forward
