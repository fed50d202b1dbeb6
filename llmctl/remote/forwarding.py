"""What the engines that are in another process have in common."""

from abc import abstractmethod
from typing import Any

from llmctl.core.events import Prompt
from llmctl.core.request import Request
from llmctl.engine.base import Engine

CALLS = ("render", "tokenize", "detokenize", "tokenizer_info", "load_adapter", "unload_adapter")


class ForwardingEngine(Engine):
    """Passes each of CALLS on, by name, to an engine elsewhere."""

    @abstractmethod
    def _call(self, name: str, *args: Any) -> Any: ...

    def render(self, request: Request) -> Prompt:
        return self._call("render", request)

    def tokenize(self, text: str, model: str | None = None, special_tokens: bool = True) -> list[int]:
        return self._call("tokenize", text, model, special_tokens)

    def detokenize(self, ids: list[int], model: str | None = None) -> str:
        return self._call("detokenize", ids, model)

    def tokenizer_info(self, model: str | None = None) -> dict[str, str | None]:
        return self._call("tokenizer_info", model)

    def load_adapter(self, name: str, path: str) -> list[str]:
        return self._call("load_adapter", name, path)

    def unload_adapter(self, name: str) -> None:
        self._call("unload_adapter", name)
