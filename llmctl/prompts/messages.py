"""Check a request's messages and tools, and put them in the one shape that templates expect."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

from llmctl.errors import RequestError
from llmctl.request import Message, Request

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Tools:
    """What the model is shown, and what it may or must call."""

    shown: list[dict[str, Any]]
    callable: dict[str, dict[str, Any]]  # Each name's JSON schema.
    required: bool = False
    parallel: bool = False


def read_messages(messages: Any) -> list[Message]:
    """Fresh messages with text content, known roles, arguments as objects, and a name on each tool result."""
    if not isinstance(messages, list) or not messages:
        _refuse("messages", "must be a list with at least one message")
    clean = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    pending: list[dict[str, Any]] = []
    for message in clean:
        if "tool_calls" in message:
            pending = list(message["tool_calls"])
        elif message["role"] == "tool" and pending:
            call = next((call for call in pending if call["id"] == message.get("tool_call_id")), pending[0])
            pending.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
    return clean


def read_tools(request: Request) -> Tools:
    if request.tools is not None and not isinstance(request.tools, list):
        _refuse("tools", "must be a list")
    shown = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools or [])]
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in shown}
    if len(schemas) < len(shown):
        _refuse("tools", "must each have a different name")
    choice = request.tool_choice
    if choice == "none":
        return Tools([], {})
    if shown and request.messages is None:
        _refuse("tools", "need messages: a raw prompt has no template to show them")
    if choice in (None, "auto"):
        return Tools(shown, schemas, parallel=request.parallel_tool_calls)
    if choice == "required":
        if not shown:
            _refuse("tool_choice", "needs tools")
        return Tools(shown, schemas, required=True, parallel=request.parallel_tool_calls)
    function = choice.get("function") if isinstance(choice, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        _refuse("tool_choice", 'must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}')
    if name not in schemas:
        _refuse("tool_choice", f"names {name!r:.80}, which is not among the tools")
    return Tools(shown, {name: schemas[name]}, required=True)


def _refuse(where: str, fault: str) -> NoReturn:
    raise RequestError(f"{where} {fault}.", param=where, code="invalid_value")


def _message(message: Any, where: str) -> Message:
    if not isinstance(message, dict):
        _refuse(where, "must be an object with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        _refuse(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {role!r:.40}")
    if message.get("content") is None and role not in ("assistant", "tool"):
        _refuse(f"{where}.content", "is missing")
    clean: Message = {"role": _ROLES[role], "content": _text(message.get("content"), f"{where}.content")}
    clean |= {key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
    if role == "user" and isinstance(message.get("alpaca"), dict):
        clean["alpaca"] = {key: str(message["alpaca"].get(key) or "") for key in ("instruction", "input")}
    if role == "assistant":
        thoughts = [message.get(key) for key in ("reasoning_content", "thinking", "reasoning")]
        if thought := next((text for text in thoughts if text and isinstance(text, str)), None):
            clean |= {"reasoning_content": thought, "thinking": thought}
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list):
                _refuse(f"{where}.tool_calls", "must be a list")
            clean["tool_calls"] = [_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return clean


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        _refuse(where, "must be text, or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, dict) and (kind := part.get("type", "text")) not in _TEXT_PARTS:
            _refuse(f"{where}[{index}]", f"is of type {kind!r:.40}, and only text is supported")
        texts.append(part.get("text") if isinstance(part, dict) else part)
        if not isinstance(texts[-1], str):
            _refuse(f"{where}[{index}]", "has no text")
    return "\n".join(map(str, texts))


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        _refuse(where, "must name a function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        _refuse(f"{where}.function.arguments", "must be a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or where), "type": "function", "function": function}


def _tool(tool: Any, where: str) -> dict[str, Any]:
    """The order of keys is kept, because templates print it."""
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        _refuse(where, 'must be an object of type "function"')
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        _refuse(f"{where}.function", "must be an object with a name")
    function = {key: value for key, value in function.items() if value is not None}
    for key, kind, noun in (("description", str, "text"), ("parameters", dict, "a JSON schema object")):
        if not isinstance(function.get(key, kind()), kind):
            _refuse(f"{where}.function.{key}", f"must be {noun}")
    return tool | {"function": function}
