"""Turns the body of a Responses request into a Request."""

import json

from llmctl.core.events import ToolCall
from llmctl.core.request import Json, Message, Request
from llmctl.files.images import not_data
from llmctl.prompts.messages import text_of
from llmctl.wire.extensions import read_extensions
from llmctl.wire.fields import objects, one_of, optional, parts, refuse, required, text_part, unsupported
from llmctl.wire.forms import format_schema
from llmctl.wire.openai import model_name, read_sampling, top_logprobs
from llmctl.wire.responses.tools import CUSTOM_INPUT, flat_name, read_tools, tool_choice
from llmctl.wire.thinking import read_thinking

_ITEM_TYPES = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text", "refusal")
_LOGPROBS = "message.output_text.logprobs"


def read_request(body: Json) -> Request:
    for key in ("previous_response_id", "conversation"):
        if body.get(key):
            raise unsupported(key, "Nothing is stored, so send the whole conversation in input.", subcode="stateless")
    refuse(body, "background", "prompt")
    tools = read_tools(body)
    top = top_logprobs(body)
    wants_scores = top or _LOGPROBS in optional(body, "include", list, default=[])
    return Request(
        messages=_messages(body),
        model=model_name(body),
        sampling=read_sampling(body, "max_output_tokens"),
        tools=[tool.function for tool in tools] or None,
        tool_choice=tool_choice(body, tools),
        parallel_tool_calls=optional(body, "parallel_tool_calls", bool, default=True),
        logprobs=top if wants_scores else None,
        **read_thinking(body),
        **read_extensions(body, format_schema(optional(body, "text", dict, default={}), "format", "text")),
    )


def _messages(body: Json) -> list[Message]:
    """Returns a body's `instructions` and the items of its `input` as chat messages."""
    instructions = optional(body, "instructions", str)
    items = required(body, "input", str, list)
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for item, at in objects(items, "input"):
        kind = one_of(item, "type", _ITEM_TYPES, at) if item.get("type") else "message"
        if kind.endswith("_call_output"):
            call_id = required(item, "call_id", str, at=at)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(item, "output", at)})
        elif kind.endswith("_call"):
            call = ToolCall(required(item, "call_id", str, at=at), flat_name(item, at), _arguments(item, at))
            _assistant_turn(messages).setdefault("tool_calls", []).append(call.to_json())
        elif kind == "reasoning":
            if item.get("content"):
                _assistant_turn(messages)["reasoning_content"] = text_of(_content(item, "content", at))
        elif one_of(item, "role", ("user", "assistant", "system", "developer"), at) == "assistant":
            _assistant_turn(messages)["content"] += text_of(_content(item, "content", at))
        else:
            messages.append({"role": item["role"], "content": _content(item, "content", at)})
    return messages


def _assistant_turn(messages: list[Message]) -> Message:
    """Returns the last message if it is the assistant's, and otherwise adds an empty one.

    Reasoning, text and calls are separate items in this protocol, and one turn in a template.
    """
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _content(item: Json, key: str, at: str) -> list[Json]:
    required(item, key, str, list, at=at)
    return [_part(part, path) for part, path in parts(item, key, (*_TEXT_PARTS, "input_image"), at)]


def _part(part: Json, at: str) -> Json:
    if part["type"] == "input_image":
        if not str(part.get("image_url")).lower().startswith("data:"):
            raise not_data(f"{at}.image_url")
        return part
    key = "refusal" if part["type"] == "refusal" else "text"
    return text_part(required(part, key, str, at=at))


def _arguments(call: Json, at: str) -> str:
    """Returns a call's arguments as JSON text. A custom tool's free text becomes its one argument."""
    if call["type"] == "function_call":
        return required(call, "arguments", str, at=at)
    return json.dumps({CUSTOM_INPUT: required(call, "input", str, at=at)}, ensure_ascii=False)
