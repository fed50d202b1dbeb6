"""Responses' kinds of tool, as the plain functions that chat templates know."""

from dataclasses import dataclass

from llmctl.core.request import Json
from llmctl.wire.fields import objects, one_of, optional, required
from llmctl.wire.openai import function_tool

CUSTOM_INPUT = "input"  # A custom tool takes free text, which becomes this one argument.
_KINDS = ("function", "custom")


@dataclass(frozen=True)
class Tool:
    name: str
    namespace: str | None
    is_custom: bool
    function: Json  # As the model is shown it.


def flat_name(item: Json, at: str, namespace: str | None = None) -> str:
    """What the model calls a tool."""
    name, namespace = required(item, "name", str, at=at), namespace or optional(item, "namespace", str, at=at)
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def read_tools(body: Json) -> list[Tool]:
    tools = []
    for tool, at in objects(optional(body, "tools", list, default=[]), "tools"):
        if required(tool, "type", str, at=at) == "namespace":
            name, about = required(tool, "name", str, at=at), optional(tool, "description", str, at=at)
            members = objects(required(tool, "tools", list, at=at), f"{at}.tools")
            tools += [_tool(member, place, name, about) for member, place in members]
        elif tool["type"] in _KINDS:
            tools.append(_tool(tool, at))
    return tools


def is_shown(tool: Json) -> bool:
    """The others are run by OpenAI's own servers. Agents such as Codex always offer some, so they are not refused."""
    return tool["type"] in (*_KINDS, "namespace")


def _tool(tool: Json, at: str, namespace: str | None = None, about: str | None = None) -> Tool:
    is_custom = one_of(tool, "type", _KINDS, at) == "custom"
    texts, parameters = [about, optional(tool, "description", str, at=at)], tool.get("parameters")
    if is_custom:
        form = optional(tool, "format", dict, at=at, default={})
        if grammar := optional(form, "definition", str, at=f"{at}.format"):
            texts.append(f"The {CUSTOM_INPUT} must follow this {form.get('syntax', 'lark')} grammar:\n{grammar}")
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}
    description = "\n\n".join(filter(None, texts)) or tool.get("description")
    fields = {"name": flat_name(tool, at, namespace), "description": description, "parameters": parameters}
    function = function_tool(**{key: value for key, value in fields.items() if value is not None})
    return Tool(tool["name"], namespace, is_custom, function)


def tool_choice(body: Json, tools: list[Tool]) -> str | Json | None:
    choice = optional(body, "tool_choice", str, dict)
    if not isinstance(choice, dict):
        return choice
    if one_of(choice, "type", (*_KINDS, "allowed_tools"), "tool_choice") in _KINDS:
        return function_tool(name=flat_name(choice, "tool_choice"))
    allowed = []
    for item, at in objects(required(choice, "tools", list, at="tool_choice"), "tool_choice.tools"):
        if required(item, "type", str, at=at) == "namespace":
            allowed += [tool.function for tool in tools if tool.namespace == required(item, "name", str, at=at)]
        elif is_shown(item):
            allowed.append(function_tool(name=flat_name(item, at)))
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": allowed}}
