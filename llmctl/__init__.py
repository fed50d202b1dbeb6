"""Run the adapter you just trained. These names are the public Python API, which docs/stability.md describes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmctl.engine.base import Engine as Engine
    from llmctl.engine.stream import Stream as Stream
    from llmctl.errors import GenerationError as GenerationError
    from llmctl.errors import LlmctlError as LlmctlError
    from llmctl.errors import RequestError as RequestError
    from llmctl.events import Finish as Finish
    from llmctl.events import Generation as Generation
    from llmctl.events import Reasoning as Reasoning
    from llmctl.events import Text as Text
    from llmctl.events import ToolCall as ToolCall
    from llmctl.open import open_engine as open_engine
    from llmctl.reporter import Reporter as Reporter
    from llmctl.request import Request as Request
    from llmctl.request import Sampling as Sampling
    from llmctl.settings import Settings as Settings

__version__ = "0.2.0"

# Imported on first use, since every command pays for what this file imports.
_HOMES = {
    "open": ("open_engine",),
    "settings": ("Settings",),
    "reporter": ("Reporter",),
    "errors": ("LlmctlError", "RequestError", "GenerationError"),
    "engine.base": ("Engine",),
    "request": ("Request", "Sampling"),
    "engine.stream": ("Stream",),
    "events": ("Text", "Reasoning", "ToolCall", "Finish", "Generation"),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"llmctl.{module}"), name)
    raise AttributeError(f"module 'llmctl' has no attribute {name!r}")
