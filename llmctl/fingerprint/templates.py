"""Tells built-in templates apart by what they render. These probes are hashed, so not a character may change."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from llmctl.prompts import formats, jinja
from llmctl.prompts.spec import PromptSpec

_TOOL_NAME = "probe_tool"
_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": True, "strftime_now": lambda pattern: pattern}
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": f" {role}\n"} for role in ("system", "user", "assistant"))
_ROW = _USER | {"alpaca": {"instruction": "Do.", "input": "This."}}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "A tool.", "parameters": {}}}
_CALL = _ANSWER | {"tool_calls": [{"type": "function", "function": {"name": _TOOL_NAME, "arguments": {"a": 1}}}]}
_PROBES: list[tuple[list[dict[str, Any]], dict[str, Any]]] = [
    ([_USER], {}),
    ([_USER], {"enable_thinking": True}),
    ([_USER], {"enable_thinking": False}),
    ([_ROW], {"add_bos_token": False}),
    ([_SYSTEM, _USER, _ANSWER, _USER], {}),
    ([_USER, _CALL, {"role": "tool", "content": "Done."}], {"tools": [_TOOL]}),
]


def probe(source: str, **variables: Any) -> list[str]:
    """The prompts of a few chats. The last has tools."""
    return [jinja.attempt(source, chat, _TOKENS | more | variables) for chat, more in _PROBES]


def built_in_source(spec: PromptSpec) -> str | None:
    """The built-in template that a spec is made of; None if it has a model's or a user's own."""
    source = formats.FORMATS[spec.template_name].template if spec.template_name in formats.FORMATS else None
    return source if source and source in (spec.template or "") else None


def as_released(spec: PromptSpec) -> str | None:
    """The template as 0.1.0 had it, if that gives the same prompts for chats without tools; else today's."""
    if not spec.template or not (today := built_in_source(spec)):
        return spec.template
    name, known = spec.template_name, _old_templates()
    old = spec.saved_twin or known.get(name) or known.get(name.rpartition(":")[2], today)
    if probe(today)[:-1] != probe(old)[:-1]:
        return spec.template
    is_wrapped = spec.template != today  # For a response prefix, which leaves out a last newline.
    return spec.template.replace(today, old.removesuffix("\n")) if is_wrapped else old


def shows_tools_as_released(spec: PromptSpec) -> bool:
    old = as_released(spec)
    return old == spec.template or probe(old or "")[-1] == probe(spec.template or "")[-1]


@cache
def _old_templates() -> dict[str, str]:
    by_names = json.loads(Path(__file__).with_name("v1_templates.json").read_bytes())
    return {name: source for names, source in by_names.items() for name in names.split()}
