"""Loads a model again in a wider type when its activations overflow fp16. It works over either runner."""

from collections.abc import Callable, Sequence
from typing import Any

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import LlmctlError, summary
from llmctl.core.precision import Dtype
from llmctl.core.reporter import Reporter
from llmctl.runners import sampler
from llmctl.runners.base import Outcome, Runner, RunnerReloaded, Work


class WideningRunner:
    """Wraps a Runner in fp16, and replaces it by one in a wider type at the first logits that are not finite.

    It forwards every attribute that it does not define to the current runner. It cannot inherit from Runner, whose
    defaults would hide those.
    """

    def __init__(self, open_runner: Callable[[Dtype], Runner], wider: Dtype, reporter: Reporter) -> None:
        self._open_runner = open_runner
        self._wider = wider
        self._reporter = reporter
        self._adapters: dict[str, Adapter] = {}
        self._may_widen = True
        self._failure: str | None = None  # Why there is no runner any more, if no type could be loaded again.
        self.dtype: Dtype = "fp16"  # That of the current runner.
        self._runner = open_runner(self.dtype)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._runner, name)
        if callable(value):
            self._check_loaded()
        return value

    def step(self, works: Sequence[Work]) -> list[Outcome]:
        """Runs a step as `Runner.step` does, or raises RunnerReloaded if it overflowed."""
        self._check_loaded()
        outcomes = self._runner.step(works)
        if not (self._may_widen and any(map(_has_overflowed, outcomes)) and self._can_read_adapters()):
            return outcomes
        self._widen()
        raise RunnerReloaded

    def add_adapter(self, key: str, adapter: Adapter) -> None:
        self._check_loaded()
        self._runner.add_adapter(key, adapter)
        self._adapters[key] = adapter

    def remove_adapter(self, key: str) -> None:
        self._adapters.pop(key, None)
        if not self._failure:
            self._runner.remove_adapter(key)

    def free(self, seq: int) -> None:
        if not self._failure:
            self._runner.free(seq)

    def close(self) -> None:
        self._runner.close()

    def _check_loaded(self) -> None:
        if self._failure:
            message = f"The model overflowed fp16, and could not be loaded again: {self._failure}"
            raise LlmctlError(message, f"Start llmctl again with --dtype {self._wider}.", code="not_finite")

    def _can_read_adapters(self) -> bool:
        """Returns whether all adapters could be added to a new runner. A trainer may have deleted a checkpoint."""
        for adapter in self._adapters.values():
            try:
                for tensor in adapter.tensors.values():
                    tensor.read()
            except LlmctlError as error:
                cause = f"{adapter.name} could not be loaded again. {error.message}"
                self._reporter.warn(f"The model overflowed fp16, and stays in it, since {cause}")
                return False
        return True

    def _widen(self) -> None:
        """Replaces the runner by a wider one. If that cannot be loaded, fp16 comes back for the other requests."""
        self._may_widen = False
        wider = self._wider
        self._reporter.warn(
            f"The model overflowed fp16, so it is loaded again in {wider}. "
            f"In a new run, --dtype {wider} avoids this second load."
        )
        self._runner.close()  # First, since the device may have no room for both.
        if obstacle := self._reload(wider):
            self._reporter.warn(f"It stays in fp16, and requests that overflow will fail. In {wider}: {obstacle}")
            self._failure = self._reload("fp16")

    def _reload(self, dtype: Dtype) -> str | None:
        """Opens a runner with all the adapters. A failure is returned as text, since a traceback would hold weights."""
        try:
            self._runner = self._open_runner(dtype)
            self.dtype = dtype
            for key, adapter in self._adapters.items():
                self._runner.add_adapter(key, adapter)
        except Exception as error:
            self._runner.close()
            return str(error) if isinstance(error, LlmctlError) else summary(error)
        return None


def _has_overflowed(outcome: Outcome) -> bool:
    if outcome.error in (sampler.NOT_FINITE, sampler.NOT_FINITE_WITHOUT_BF16):
        return True
    return any(not logits.is_finite for logits in outcome.after_drafted)
