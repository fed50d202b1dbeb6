"""Turns Responses' kinds of tool into the plain functions that chat templates know."""

from dataclasses import dataclass

from llmctl.core.request import Json
from llmctl.wire.fields import objects, one_of, optional, required
from llmctl.wire.openai import function_tool

CUSTOM_INPUT = "input"  # A custom tool takes free text, which becomes this one argument.
_KINDS = ("function", "custom")


@dataclass(frozen=True)
class Tool:
    """A tool as the client names it, together with the function that stands for it."""

    name: str
    namespace: str | None
    is_custom: bool
    function: Json  # What the model is shown, in the shape of OpenAI's chat completions.


def flat_name(item: Json, at: str, namespace: str | None = None) -> str:
    """Returns the name under which the model knows a tool: its own name, after that of any namespace."""
    name = required(item, "name", str, at=at)
    namespace = namespace or optional(item, "namespace", str, at=at)
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def read_tools(body: Json) -> list[Tool]:
    """Returns the tools that the model is shown, with the members of each namespace in its place."""
    tools = []
    for tool, at in objects(optional(body, "tools", list, default=[]), "tools"):
        if required(tool, "type", str, at=at) == "namespace":
            namespace = required(tool, "name", str, at=at)
            description = optional(tool, "description", str, at=at)
            members = objects(required(tool, "tools", list, at=at), f"{at}.tools")
            tools += [_read_tool(member, path, namespace, description) for member, path in members]
        elif tool["type"] in _KINDS:
            tools.append(_read_tool(tool, at))
    return tools


def is_shown(tool: Json) -> bool:
    """Returns whether the model is shown a tool of this type.

    Only OpenAI's own servers run the other types. Agents such as Codex always offer some, so they are not refused.
    """
    return tool["type"] in (*_KINDS, "namespace")


def _read_tool(tool: Json, at: str, namespace: str | None = None, namespace_description: str | None = None) -> Tool:
    is_custom = one_of(tool, "type", _KINDS, at) == "custom"
    paragraphs = [namespace_description, optional(tool, "description", str, at=at)]
    parameters = tool.get("parameters")
    if is_custom:
        form = optional(tool, "format", dict, at=at, default={})
        if grammar := optional(form, "definition", str, at=f"{at}.format"):
            paragraphs.append(f"The {CUSTOM_INPUT} must follow this {form.get('syntax', 'lark')} grammar:\n{grammar}")
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}
    # An empty description stays empty, and an absent one stays absent, since templates print the difference.
    description = "\n\n".join(filter(None, paragraphs)) or tool.get("description")
    fields = {"name": flat_name(tool, at, namespace), "description": description, "parameters": parameters}
    function = function_tool(**{key: value for key, value in fields.items() if value is not None})
    return Tool(tool["name"], namespace, is_custom, function)


def tool_choice(body: Json, tools: list[Tool]) -> str | Json | None:
    """Returns a body's `tool_choice` in the shape of OpenAI's chat completions."""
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
