"""Ways to retell a conversation for a template that cannot take it as it is. None changes its input."""

import json
import re
from typing import Any

import xxhash

from llmctl.core.request import Message
from llmctl.prompts.messages import IMAGE


def _joined(first: Message, second: Message, role: str) -> Message:
    return {"role": role, "content": "\n\n".join(filter(None, (first["content"], second["content"])))}


def alternating(messages: list[Message]) -> list[Message]:
    """Neighbours of one role become one turn."""
    merged: list[Message] = []
    for message in messages:
        role = message["role"]
        if merged and merged[-1]["role"] == role != "tool" and "tool_calls" not in merged[-1]:
            merged[-1] = message | _joined(merged[-1], message, role)
        else:
            merged.append(message)
    return merged


def fold_system(messages: list[Message]) -> list[Message]:
    """Each system message joins the turn of the user or tool next to it, or becomes a user's turn."""
    folded: list[Message] = []
    for message in messages:
        before = folded[-1]["role"] if folded else None
        if (before, message["role"]) in (("system", "user"), ("user", "system")):
            folded[-1] = _joined(folded[-1], message, "user")
        elif message["role"] == "system" and before in ("tool", "system"):
            folded[-1] = folded[-1] | _joined(folded[-1], message, folded[-1]["role"])
        else:
            folded.append(message)
    return [message | {"role": "user"} if message["role"] == "system" else message for message in folded]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls, retold as one call and its result after another."""
    retold: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            retold += waiting.values()
            waiting = {}
        if len(calls := message.get("tool_calls", ())) > 1:
            for call in calls:
                waiting[call["id"]] = message | {"tool_calls": [call], "content": "" if waiting else message["content"]}
            continue
        if message.get("tool_call_id") in waiting:
            retold.append(waiting.pop(message["tool_call_id"]))
        retold.append(message)
    return retold + list(waiting.values())


def styled(message: Message, style: str) -> Message:
    """Most templates want arguments as an object; DeepSeek's wants JSON text, and no content beside it."""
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
    """Mistral's templates take nine letters and digits, and nothing else."""
    return (
        call_id if re.fullmatch(r"[A-Za-z0-9]{9}", call_id) else xxhash.xxh3_64_hexdigest(ascii(call_id).encode())[:9]
    )


def filled(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def in_parts(message: Message) -> Message:
    """With its content as the list that a processor's template reads."""
    if not isinstance(text := message.get("content"), str):
        return message
    pieces = [piece for piece in re.split(f"({IMAGE})", text) if piece] or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}
