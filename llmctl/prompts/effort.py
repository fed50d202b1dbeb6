"""Fits a request's reasoning effort to the levels that a chat template knows."""

from typing import Any

from llmctl.prompts import jinja

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_GPT_OSS_MARKER = "<|channel|>"
_GPT_OSS_LEVELS = ("low", "medium", "high")  # Its template prints any word, but the model has learnt only these.


def nearest_effort(asked: str, source: str, variables: dict[str, Any]) -> str:
    """Returns the level nearest to `asked` that a template accepts. A level of the model's own is left as it is."""
    if asked not in _LEVELS or "reasoning_effort" not in source:
        return asked
    known_levels = _GPT_OSS_LEVELS if _GPT_OSS_MARKER in source else _LEVELS
    candidates = [level for level in known_levels if level != "none" or asked == "none"]
    candidates.sort(key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(asked)))
    for level in candidates:
        if jinja.attempt(source, [jinja.USER], variables | {"reasoning_effort": level}):
            return level
    return asked
