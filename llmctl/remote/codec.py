"""Requests, events, settings and errors as one line of ASCII JSON. Only the types listed here are ever built."""

import json
from dataclasses import fields, replace
from typing import Any

from llmctl.core import errors, events
from llmctl.core.facts import Fact, Setup
from llmctl.core.request import Request, Sampling
from llmctl.engine import base
from llmctl.prompts.messages import has_images, with_image_urls
from llmctl.settings import Settings
from llmctl.settings.begun import Begun, Demands
from llmctl.settings.intent import LoadIntent, LoadSettings

_RECORDS = {
    kind.__name__: kind
    for kind in (
        *(Settings, Request, Sampling, base.AdapterInfo, base.ModelInfo, base.EngineInfo, base.EngineStats),
        *(events.Prompt, events.Text, events.Reasoning, events.ToolCall, events.TokenScore, events.PromptScores),
        *(events.Usage, events.Timing, events.Finish, Fact, Setup, Begun, Demands, LoadSettings, LoadIntent),
    )
}
_ERRORS = {  # Narrowest first.
    kind.__name__: kind
    for kind in (errors.EngineGone, errors.GenerationError, errors.RequestError, errors.UsageError, errors.LlmctlError)
}


def encode(value: Any) -> bytes:
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def decode(line: bytes) -> Any:
    """Raises ValueError for anything that `encode` did not write."""
    try:
        return json.loads(line, object_hook=_built)
    except (KeyError, TypeError, RecursionError, errors.RequestError) as error:
        raise ValueError("Not a message of llmctl's.") from error


def _tagged(value: Any) -> Any:
    """Every JSON object is a tag, a user's dict too, so that nothing in a prompt can pass for one."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _tagged(list(value))}
    if isinstance(value, dict):
        return {"dict": [[key, _tagged(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, errors.LlmctlError):
        name = next(name for name, kind in _ERRORS.items() if isinstance(value, kind))
        details = {key: item for key in ("code", "subcode", "values", "param") if (item := getattr(value, key, None))}
        return {name: _tagged([value.message, value.fix, details])}
    if isinstance(value, Request) and has_images(value.messages):
        value = replace(value, messages=with_image_urls(value.messages or []))
    kind = _RECORDS[type(value).__name__]
    return {kind.__name__: [[field.name, _tagged(getattr(value, field.name))] for field in fields(kind)]}


def _built(tagged: dict[str, Any]) -> Any:
    [(tag, content)] = tagged.items()
    if tag in _RECORDS:
        return _RECORDS[tag](**dict(content))
    if tag in _ERRORS:
        message, fix, details = content
        return _ERRORS[tag](message, fix, **details)
    return {"tuple": tuple, "dict": dict, "bytes": bytes.fromhex}[tag](content)  # type: ignore[operator]
