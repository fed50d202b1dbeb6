"""Run the adapter you just trained. These names are the public Python API, which docs/stability.md describes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmctl.engine.base import Engine as Engine
    from llmctl.engine.events import Finish as Finish
    from llmctl.engine.events import Generation as Generation
    from llmctl.engine.events import Reasoning as Reasoning
    from llmctl.engine.events import Text as Text
    from llmctl.engine.events import ToolCall as ToolCall
    from llmctl.engine.request import Request as Request
    from llmctl.engine.request import Sampling as Sampling
    from llmctl.engine.stream import Stream as Stream
    from llmctl.errors import GenerationError as GenerationError
    from llmctl.errors import LlmctlError as LlmctlError
    from llmctl.errors import RequestError as RequestError
    from llmctl.loader import open_engine as open_engine
    from llmctl.report import Reporter as Reporter
    from llmctl.settings import Settings as Settings

__version__ = "0.1.0"

# Imported on first use, since every command pays for what this file imports.
_HOMES = {
    "loader": ("open_engine",),
    "settings": ("Settings",),
    "report": ("Reporter",),
    "errors": ("LlmctlError", "RequestError", "GenerationError"),
    "engine.base": ("Engine",),
    "engine.request": ("Request", "Sampling"),
    "engine.stream": ("Stream",),
    "engine.events": ("Text", "Reasoning", "ToolCall", "Finish", "Generation"),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"llmctl.{module}"), name)
    raise AttributeError(f"module 'llmctl' has no attribute {name!r}")
