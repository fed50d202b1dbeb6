"""Carries requests, events, settings and errors as lines of ASCII JSON. Only the types listed here are ever built.

The standard library's JSON is used because it keeps -inf, which a log-probability may be, and half of a surrogate
pair, which a prompt may hold.
"""

import json
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from llmctl.core import errors, events
from llmctl.core.facts import Fact, Setup
from llmctl.core.request import Request, Sampling
from llmctl.core.training import Head, HeadInput, Resize
from llmctl.engine import base
from llmctl.prompts.boxes import BoxStyle
from llmctl.prompts.messages import has_images, with_image_urls
from llmctl.prompts.resizing import QwenSizing
from llmctl.settings import Settings
from llmctl.settings.begun import Begun, Demands
from llmctl.settings.intent import LoadIntent, LoadSettings

_RECORD_TYPES = (
    *(Settings, LoadSettings, LoadIntent, Begun, Demands),
    *(Request, Sampling),
    *(base.AdapterInfo, base.ModelInfo, base.EngineInfo, base.EngineStats, base.OldFingerprints, Fact, Setup),
    *(BoxStyle, Resize, QwenSizing, Head, HeadInput),
    *(events.Prompt, events.Text, events.Reasoning, events.ToolCall, events.TokenScore, events.PromptScores),
    *(events.Usage, events.Timing, events.Confidence, events.Finish),
)
# Narrowest first: an error travels as the first of these that it is an instance of.
_ERROR_TYPES = (errors.EngineGone, errors.GenerationError, errors.RequestError, errors.UsageError, errors.LlmctlError)
_ERROR_DETAILS = ("code", "subcode", "values", "param")

# What each tag builds.
_RECORDS = {record_type.__name__: record_type for record_type in _RECORD_TYPES}
_ERRORS = {error_type.__name__: error_type for error_type in _ERROR_TYPES}
_BUILT_INS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "dict": dict, "bytes": bytes.fromhex}


def encode(value: Any) -> bytes:
    """Returns a value as one line of ASCII JSON, without the newline."""
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def decode(line: bytes) -> Any:
    """Returns the value that `encode` wrote. Raises ValueError for any other line."""
    try:
        return json.loads(line, object_hook=_build)
    except (KeyError, TypeError, RecursionError, errors.RequestError) as error:
        raise ValueError("Not a message of llmctl's.") from error


def _tagged(value: Any) -> Any:
    """Returns plain JSON in which every object is a tag: {type's name: content}.

    A user's dict becomes a tag around a list of pairs too, so that nothing in a prompt can pass for a tag.
    """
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
        tag = next(tag for tag, error_type in _ERRORS.items() if isinstance(value, error_type))
        details = {name: getattr(value, name) for name in _ERROR_DETAILS if getattr(value, name, None)}
        return {tag: _tagged([value.message, value.fix, details])}
    if isinstance(value, Request) and has_images(value.messages):  # The other side cannot open this machine's files.
        value = replace(value, messages=with_image_urls(value.messages or []))
    tag = type(value).__name__
    return {tag: [[field.name, _tagged(getattr(value, field.name))] for field in fields(_RECORDS[tag])]}


def _build(tagged: dict[str, Any]) -> Any:
    """Builds the value of one tag, whose content has been built already. An unlisted tag raises KeyError."""
    [(tag, content)] = tagged.items()
    if tag in _RECORDS:
        return _RECORDS[tag](**dict(content))
    if tag in _ERRORS:
        message, fix, details = content
        return _ERRORS[tag](message, fix, **details)
    return _BUILT_INS[tag](content)
