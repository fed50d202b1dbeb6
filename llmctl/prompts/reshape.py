"""Reshapes a conversation for a template that cannot take it as it is. No function changes its input."""

import json
import re
from typing import Any

import xxhash

from llmctl.core.request import Message
from llmctl.prompts.messages import IMAGE

_SHORT_ID_CHARS = 9


def _joined(first: Message, second: Message, role: str) -> Message:
    return {"role": role, "content": "\n\n".join(filter(None, (first["content"], second["content"])))}


def alternating(messages: list[Message]) -> list[Message]:
    """Merges neighbouring messages of one role into one turn. Tools' results stay apart, and nothing joins a call."""
    merged: list[Message] = []
    for message in messages:
        role = message["role"]
        repeats_role = bool(merged) and merged[-1]["role"] == role
        if repeats_role and role != "tool" and "tool_calls" not in merged[-1]:
            merged[-1] = message | _joined(merged[-1], message, role)
        else:
            merged.append(message)
    return merged


def fold_system(messages: list[Message]) -> list[Message]:
    """Joins each system message to the user's or tool's turn next to it, or else makes it a user's turn."""
    folded: list[Message] = []
    for message in messages:
        previous_role = folded[-1]["role"] if folded else None
        if (previous_role, message["role"]) in (("system", "user"), ("user", "system")):
            folded[-1] = _joined(folded[-1], message, "user")
        elif message["role"] == "system" and previous_role in ("tool", "system"):
            folded[-1] = folded[-1] | _joined(folded[-1], message, folded[-1]["role"])
        else:
            folded.append(message)
    return [message | {"role": "user"} if message["role"] == "system" else message for message in folded]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Splits each turn of parallel calls into a turn for each call, which comes just before that call's result."""
    reshaped: list[Message] = []
    waiting: dict[str, Message] = {}  # By a call's id: its new turn, until its result comes.
    for message in messages:
        if message["role"] != "tool":  # The calls that still wait got no result.
            reshaped += waiting.values()
            waiting = {}
        calls = message.get("tool_calls", ())
        if len(calls) > 1:
            for call in calls:
                text = "" if waiting else message["content"]  # Only the first call keeps the text.
                waiting[call["id"]] = message | {"tool_calls": [call], "content": text}
            continue
        if message.get("tool_call_id") in waiting:
            reshaped.append(waiting.pop(message["tool_call_id"]))
        reshaped.append(message)
    return reshaped + list(waiting.values())


def styled(message: Message, style: str) -> Message:
    """Returns a message with short ids for its calls or its result, and with its calls' arguments in a style.

    Most templates want the style "object". DeepSeek's wants "text": arguments as JSON text, and no content beside them.
    """
    if message["role"] == "tool":
        return {"name": ""} | message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
    if "tool_calls" not in message:
        return message
    calls = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
    if style == "object":
        return message | {"tool_calls": calls}
    for call in calls:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call["function"] = call["function"] | {"arguments": arguments}
    return message | {"tool_calls": calls, "content": None}


def _short_id(call_id: str) -> str:
    """Returns an id of nine letters and digits for a call, since Mistral's templates take no other."""
    if len(call_id) == _SHORT_ID_CHARS and call_id.isascii() and call_id.isalnum():
        return call_id
    return xxhash.xxh3_64_hexdigest(ascii(call_id).encode())[:_SHORT_ID_CHARS]


def with_every_field(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool that has a description and parameters, which are empty if the tool had none."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def in_parts(message: Message) -> Message:
    """Returns a message with its content as a list of text and image parts, which a processor's template reads."""
    text = message.get("content")
    if not isinstance(text, str):
        return message
    pieces = [piece for piece in re.split(f"({IMAGE})", text) if piece] or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}
