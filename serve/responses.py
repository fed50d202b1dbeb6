"""OpenAI's Responses API, without stored state."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from fastapi import APIRouter, Response

from llmctl.engine.stream import Stream
from llmctl.events import Event, Finish, Reasoning, Text, ToolCall
from llmctl.prompts.messages import text_of
from llmctl.request import Message, Request
from llmctl.serve.errors import ApiError
from llmctl.serve.generation import EventWriter, GenerationResponse, frame
from llmctl.serve.guards import Body
from llmctl.wire.fields import Json, objects, one_of, optional, refuse, required, text_part, texts, unsupported
from llmctl.wire.openai import format_schema, function_tool, model_name, read_sampling

router = APIRouter()
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")


@router.post("/v1/responses")
async def responses(body: Body) -> Response:
    return GenerationResponse([_request(body)], _ResponseWriter(body), optional(body, "stream", bool, default=False))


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


class _ResponseWriter(EventWriter):
    params: ClassVar = {"messages": "input", "schema": "text.format"}

    def __init__(self, body: Json) -> None:
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item: Json | None = None  # The one being written.
        echoed = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
        self.reply = {key: body.get(key) for key in echoed} | {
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

    def begin(self, model: str, stream: Stream) -> Iterator[Json]:
        self.reply["model"] = model
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Text | Reasoning):
            yield from self._append("message" if isinstance(event, Text) else "reasoning", event.text)
        elif isinstance(event, ToolCall):
            yield from self._call(event)
        elif isinstance(event, Finish):
            yield from self._finish(event)

    def fail(self, error: ApiError, text: str) -> str:
        self.reply |= {"status": "failed", "error": {"code": "server_error", "message": text}}
        return frame(self._event("failed", response=self.reply), "response.failed")

    def _append(self, kind: str, text: str) -> Iterator[Json]:
        if not self._item or self._item["type"] != kind:
            yield from self._start_text(kind)
        part = self._output[-1]["content"][0]
        part["text"] += text
        yield self._part_event(f"{part['type']}.delta", delta=text, logprobs=[])

    def _start_text(self, kind: str) -> Iterator[Json]:
        if kind == "reasoning":
            yield from self._start("rs", type=kind, summary=[], content=[{"type": "reasoning_text", "text": ""}])
            return
        yield from self._start("msg", type=kind, role="assistant", content=[])
        part = {"type": "output_text", "text": "", "annotations": []}
        self._output[-1]["content"].append(part)
        yield self._part_event("content_part.added", part=part)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._start("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        self._output[-1]["arguments"] = call.arguments
        yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        yield self._item_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield from self._end()

    def _start(self, prefix: str, **fields: Any) -> Iterator[Json]:
        yield from self._end()
        self._item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._output.append(self._item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._item)

    def _end(self, status: str = "completed") -> Iterator[Json]:
        item, self._item = self._item, None
        if item is None:
            return
        for part in item.get("content", ()):
            yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            if item["type"] == "message":
                yield self._part_event("content_part.done", part=part)
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, finish: Finish) -> Iterator[Json]:
        status, usage = "incomplete" if finish.reason == "length" else "completed", finish.usage
        if not self._output:
            yield from self._start_text("message")
        yield from self._end(status)
        self.reply |= {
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
        yield self._event(status, response=self.reply)

    def _part_event(self, name: str, /, **fields: Any) -> Json:
        return self._item_event(name, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
