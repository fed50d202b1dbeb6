"""Tells built-in templates apart by what they render. The sample chats are hashed, so not a character may change."""

from typing import Any

from llmctl.prompts import formats, jinja
from llmctl.prompts.spec import PromptSpec

_TOOL_NAME = "probe_tool"
_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": True, "strftime_now": lambda pattern: pattern}
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": f" {role}\n"} for role in ("system", "user", "assistant"))
_ROW = _USER | {"alpaca": {"instruction": "Do.", "input": "This."}}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "A tool.", "parameters": {}}}
_CALL = _ANSWER | {"tool_calls": [{"type": "function", "function": {"name": _TOOL_NAME, "arguments": {"a": 1}}}]}
_SAMPLE_CHATS: list[tuple[list[dict[str, Any]], dict[str, Any]]] = [
    ([_USER], {}),
    ([_USER], {"enable_thinking": True}),
    ([_USER], {"enable_thinking": False}),
    ([_ROW], {"add_bos_token": False}),
    ([_SYSTEM, _USER, _ANSWER, _USER], {}),
    ([_USER, _CALL, {"role": "tool", "content": "Done."}], {"tools": [_TOOL]}),
]


def sample_prompts(source: str, **variables: Any) -> list[str]:
    """Returns the prompts that a template writes for a few sample chats. Only the last chat has tools."""
    return [jinja.attempt(source, chat, _TOKENS | more | variables) for chat, more in _SAMPLE_CHATS]


def built_in_source(spec: PromptSpec) -> str | None:
    """Returns the built-in template that a spec's template is made from, or None if it is a model's or a user's own."""
    source = formats.FORMATS[spec.template_name].template if spec.template_name in formats.FORMATS else None
    return source if source and source in (spec.template or "") else None
