"""What is left of a request once Ollama has parsed it, which is all that its template can write.

Ollama keeps a tool's usual keys and not their order, and sorts the keys of objects. So the template puts the required
parameters first, in the order of `required`, which is nearly always the order in which they were declared.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from llmctl.core.request import Json, Message, Request
from llmctl.prompts import reshape

_PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def as_received(request: Request) -> Request:
    """Returns the request for which llmctl makes the prompt that the Go template makes for this one."""
    tools = [_parsed_tool(tool["function"]) for tool in request.tools or ()]
    messages = [_parsed_message(message, tools) for message in reshape.alternating(request.messages or [])]
    return replace(request, messages=messages, tools=tools or None)


def _parsed_tool(given: Json) -> Json:
    function = {key: given[key] for key in ("name", "description") if given.get(key)}
    parameters = given.get("parameters") or {}
    if parameters.get("type"):
        properties = parameters.get("properties") or {}
        kept = {"type": parameters["type"]}
        if parameters.get("$defs"):
            kept["$defs"] = _as_go_writes(parameters["$defs"])
        names = _required_first(properties, parameters.get("required") or ())
        kept["properties"] = {name: _parsed_property(properties[name]) for name in names}
        if parameters.get("required") is not None:
            kept["required"] = parameters["required"]
        function["parameters"] = kept
    return {"type": "function", "function": function}


def _parsed_property(given: Json) -> Json:
    kept = {key: _as_go_writes(given[key]) for key in _PROPERTY_KEYS if given.get(key)}
    if "anyOf" in kept:
        kept["anyOf"] = [_parsed_property(option) for option in given["anyOf"]]
    if "properties" in kept:
        kept["properties"] = {name: _parsed_property(inner) for name, inner in given["properties"].items()}
    return kept


def _parsed_message(message: Message, tools: Sequence[Json]) -> Message:
    if "tool_calls" not in message:
        return message
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    calls = []
    for call in message["tool_calls"]:
        name = call["function"]["name"]
        given = _as_go_writes(call["function"]["arguments"])
        keys = _required_first(given, schemas.get(name, {}).get("required", ()))
        calls.append(call | {"function": {"name": name, "arguments": {key: given[key] for key in keys}}})
    return message | {"tool_calls": calls}


def _required_first(values: Json, required: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*(name for name in required if name in values), *sorted(values)]))


def _as_go_writes(value: Any) -> Any:
    """Returns a JSON value as Go writes it back: with sorted keys, and no point in a whole number."""
    if isinstance(value, dict):
        return {key: _as_go_writes(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_as_go_writes(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
