"""Run the adapter you just trained. These names are the public Python API, which docs/python.md describes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmctl.api.compare import compare as compare
    from llmctl.api.export import export_gguf as export_gguf
    from llmctl.api.inspect_adapter import inspect_adapter as inspect_adapter
    from llmctl.api.load import load as load
    from llmctl.api.open import open_engine as open_engine
    from llmctl.core.errors import GenerationError as GenerationError
    from llmctl.core.errors import LlmctlError as LlmctlError
    from llmctl.core.errors import RequestError as RequestError
    from llmctl.core.events import Finish as Finish
    from llmctl.core.events import Generation as Generation
    from llmctl.core.events import Reasoning as Reasoning
    from llmctl.core.events import Text as Text
    from llmctl.core.events import ToolCall as ToolCall
    from llmctl.core.reporter import Reporter as Reporter
    from llmctl.core.request import Request as Request
    from llmctl.core.request import Sampling as Sampling
    from llmctl.engine.base import Engine as Engine
    from llmctl.engine.stream import Stream as Stream
    from llmctl.settings import Settings as Settings

__version__ = "0.2.0"

# Imported on first use, since every command pays for what this file imports.
_HOMES = {
    "api.load": ("load",),
    "api.compare": ("compare",),
    "api.export": ("export_gguf",),
    "api.inspect_adapter": ("inspect_adapter",),
    "api.open": ("open_engine",),
    "settings": ("Settings",),
    "core.reporter": ("Reporter",),
    "core.errors": ("LlmctlError", "RequestError", "GenerationError"),
    "engine.base": ("Engine",),
    "core.request": ("Request", "Sampling"),
    "engine.stream": ("Stream",),
    "core.events": ("Text", "Reasoning", "ToolCall", "Finish", "Generation"),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"llmctl.{module}"), name)
    raise AttributeError(f"module 'llmctl' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Lists the public names before they are imported, so that a notebook can complete them."""
    return sorted({*globals(), *__all__})
