"""Conversations as trainers store them, turned into OpenAI's messages."""

import json
from dataclasses import dataclass
from typing import Any

from llmctl.data.records import checked, parse_json
from llmctl.errors import RequestError
from llmctl.events import ToolCall
from llmctl.prompts import messages as normaliser
from llmctl.request import Message

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant"}
_ROLES |= {"observation": "tool", "tool_response": "tool", "function": "tool"} | normaliser.ROLES
_CALLS = ("function_call", "tool_call")
_KEPT = ("name", "tool_calls", "tool_call_id", *normaliser.REASONING_KEYS)


@dataclass(frozen=True)
class Answer:
    text: str | None = None
    calls: tuple[dict[str, Any], ...] = ()  # Each has a "name" and "arguments".

    @property
    def shown(self) -> str | None:
        if not self.calls:
            return self.text
        return "\n".join(filter(None, [self.text, *(json.dumps(call, ensure_ascii=False) for call in self.calls)]))


NO_ANSWER = Answer()


def bad_row(message: str, fix: str | None = None) -> RequestError:
    return RequestError(message, fix, code="invalid_row")


def structured(value: Any, name: str) -> Any:
    """Tables, and many data sets, keep lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        record = checked(0, {name: parse_json(value)})
    except ValueError:
        raise bad_row(f'"{name}" is not valid JSON.') from None
    if record.fault:
        raise bad_row(record.fault)
    return record.fields[name]


def text_of(content: Any, name: str) -> str:
    """Text from a message's content, or from a number."""
    if isinstance(content, int | float):
        return json.dumps(content)
    try:
        return normaliser.text_of(content, name)
    except RequestError as error:
        raise bad_row(error.message) from None


def content_of(content: Any, name: str) -> Any:
    """Text; or, with an image among them, the parts as they are."""
    return content if isinstance(content, list) and any(map(normaliser.is_image, content)) else text_of(content, name)


def messages_of(turns: Any, name: str) -> list[Message]:
    """From OpenAI messages or ShareGPT turns."""
    turns = structured(turns, name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise bad_row(f'"{name}" must be a list of messages, each with a "role" and a "content".')
    return [_message(turn, name) for turn in turns]


def history_of(pairs: Any) -> list[Message]:
    pairs = structured(pairs, "history")
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
        return [{"role": role, "content": text_of(text, "history")} for role, text in turns]
    return messages_of(pairs, "history")


def tools_of(tools: Any) -> list[dict[str, Any]] | None:
    """LLaMA-Factory and others keep bare functions."""
    tools = structured(tools, "tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise bad_row('"tools" must be a list of functions.')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def split_answer(messages: list[Message]) -> tuple[list[Message], Answer]:
    """The messages before the closing assistant turns, and their answer. ms-swift gives each call a turn."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    try:
        closing = normaliser.read_messages(messages[end:]) if messages[end:] else []
    except RequestError as error:
        raise bad_row(f"In the closing turn, {error.message}") from None
    calls = tuple(call["function"] for message in closing for call in message.get("tool_calls", ()))
    return messages[:end], Answer("\n".join(filter(None, (message["content"] for message in closing))) or None, calls)


def _message(turn: dict[str, Any], name: str) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    content = turn.get("content", turn.get("value"))
    if role in _CALLS:
        calls = structured(content, role)
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "content": "", "tool_calls": [_call(*each) for each in enumerate(calls)]}
    if role not in _ROLES:
        raise bad_row(f'"{name}" has a message with the role {role!r:.40}.', "Use system, user, assistant or tool.")
    message = {"role": _ROLES[role], "content": content_of(content, "content")}
    message |= {key: turn[key] for key in _KEPT if turn.get(key)}
    if "tool_calls" in message:
        message["tool_calls"] = structured(message["tool_calls"], "tool_calls")
    return message


def _call(index: int, call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise bad_row('A function_call turn must hold JSON with a "name" and "arguments".')
    arguments = call.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(f"call{index:05}", call["name"], text).to_json()
