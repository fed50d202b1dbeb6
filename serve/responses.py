"""OpenAI's Responses API, without stored state."""

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi import APIRouter, Response

from llmctl.engine.stream import Stream
from llmctl.events import Event, Finish, Reasoning, Text, ToolCall
from llmctl.prompts.messages import text_of
from llmctl.request import Message, Request
from llmctl.serve.answer import Answer, Writer, frame
from llmctl.serve.errors import ApiError
from llmctl.serve.guards import Body
from llmctl.wire.fields import Json, objects, one_of, optional, refuse, required, text_part, texts, unsupported
from llmctl.wire.openai import format_schema, function_tool, model_name, read_sampling

router = APIRouter()
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")


@router.post("/v1/responses")
async def responses(body: Body) -> Response:
    return Answer([_request(body)], _ResponseWriter(body), optional(body, "stream", bool, default=False))


def _request(body: Json) -> Request:
    for key in ("previous_response_id", "conversation"):
        if body.get(key):
            raise unsupported(key, "Nothing is stored, so send the whole conversation in input.", subcode="stateless")
    refuse(body, "background", "prompt", "top_logprobs", "chat_template")
    effort = optional(optional(body, "reasoning", dict, default={}), "effort", str, at="reasoning")
    return Request(
        messages=_messages(body),
        model=model_name(body),
        sampling=read_sampling(body, "max_output_tokens"),
        tools=_tools(body) or None,
        tool_choice=_tool_choice(body),
        parallel_tool_calls=optional(body, "parallel_tool_calls", bool, default=True),
        thinking=None if effort is None else effort != "none",
        schema=format_schema(optional(body, "text", dict, default={}), "format", "text"),
    )


def _messages(body: Json) -> list[Message]:
    instructions, given = optional(body, "instructions", str), required(body, "input", str, list)
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for item, at in objects([{"role": "user", "content": given}] if isinstance(given, str) else given, "input"):
        kind = one_of(item, "type", _ITEMS, at) if item.get("type") else "message"
        if kind == "function_call_output":
            call_id = required(item, "call_id", str, at=at)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(item, "output", at)})
        elif kind == "function_call":
            call = ToolCall(*(required(item, key, str, at=at) for key in ("call_id", "name", "arguments")))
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
    """Reasoning, text and calls are separate items here, and one turn in a template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _content(item: Json, key: str, at: str) -> list[Json]:
    required(item, key, str, list, at=at)
    return [text_part(text) for text in texts(item, key, _TEXT_PARTS, at)]


def _tools(body: Json) -> list[Json]:
    """Other kinds of tool are left out, since agents such as Codex always offer some."""
    tools = []
    for tool, at in objects(optional(body, "tools", list, default=[]), "tools"):
        if required(tool, "type", str, at=at) == "function":
            required(tool, "name", str, at=at)
            function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
            tools.append(function_tool(**function))
    return tools


def _tool_choice(body: Json) -> str | Json | None:
    choice = optional(body, "tool_choice", str, dict)
    if not isinstance(choice, dict):
        return choice
    one_of(choice, "type", ["function"], "tool_choice")
    return function_tool(name=required(choice, "name", str, at="tool_choice"))


class _ResponseWriter(Writer):
    """Builds the response as it streams it, so the plain reply is the same one."""

    params: ClassVar = {"messages": "input", "schema": "text.format"}

    def __init__(self, body: Json) -> None:
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item: Json | None = None  # The one being written.
        echoed = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
        self._response: Json = {key: body.get(key) for key in echoed} | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": [tool for tool in body.get("tools") or [] if tool["type"] == "function"],
            "store": False,
            "usage": None,
        }

    def open(self, model: str, streams: Sequence[Stream]) -> str:
        self._response["model"] = model
        return self._event("created", response=self._response) + self._event("in_progress", response=self._response)

    def write(self, index: int, event: Event) -> str:
        if isinstance(event, Text):
            return self._append("message", event.text)
        if isinstance(event, Reasoning):
            return self._append("reasoning", event.text)
        if isinstance(event, ToolCall):
            return self._call(event)
        return self._finish(event) if isinstance(event, Finish) else ""

    def fail(self, error: ApiError, text: str) -> str:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": text}}
        return self._event("failed", response=self._response)

    def whole(self, model: str, streams: Sequence[Stream], events: Sequence[Sequence[Event]]) -> Json:
        self.open(model, streams)
        for event in events[0]:
            self.write(0, event)
        return self._response

    def _append(self, kind: str, text: str) -> str:
        frames = "" if self._item and self._item["type"] == kind else self._start_text(kind)
        part = self._output[-1]["content"][0]
        part["text"] += text
        return frames + self._part_event(f"{part['type']}.delta", delta=text, logprobs=[])

    def _start_text(self, kind: str) -> str:
        if kind == "reasoning":
            return self._start("rs", type=kind, summary=[], content=[{"type": "reasoning_text", "text": ""}])
        frames = self._start("msg", type=kind, role="assistant", content=[])
        part = {"type": "output_text", "text": "", "annotations": []}
        self._output[-1]["content"].append(part)
        return frames + self._part_event("content_part.added", part=part)

    def _call(self, call: ToolCall) -> str:
        frames = self._start("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        self._output[-1]["arguments"] = call.arguments
        frames += self._item_event("function_call_arguments.delta", delta=call.arguments)
        frames += self._item_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        return frames + self._end()

    def _start(self, prefix: str, **fields: Any) -> str:
        frames = self._end()
        self._item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._output.append(self._item)
        return frames + self._event("output_item.added", output_index=len(self._output) - 1, item=self._item)

    def _end(self, status: str = "completed") -> str:
        item, self._item, frames = self._item, None, ""
        if item is None:
            return frames
        for part in item.get("content", ()):
            frames += self._part_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            if item["type"] == "message":
                frames += self._part_event("content_part.done", part=part)
        item["status"] = status
        return frames + self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, finish: Finish) -> str:
        status, usage = "incomplete" if finish.reason == "length" else "completed", finish.usage
        frames = ("" if self._output else self._start_text("message")) + self._end(status)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "output_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
        }
        return frames + self._event(status, response=self._response)

    def _part_event(self, name: str, /, **fields: Any) -> str:
        return self._item_event(name, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> str:
        return self._event(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> str:
        kind = f"response.{name}"
        return frame({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)
