"""Anthropic's Messages API."""

import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from fastapi import APIRouter, Response

from llmctl.core.events import Event, Finish, Reasoning, Text, ToolCall
from llmctl.core.request import Json, Message, Request, clean_stops
from llmctl.engine.stream import Stream
from llmctl.files.images import not_data
from llmctl.prompts.messages import text_of
from llmctl.serve.errors import ApiError, anthropic_error
from llmctl.serve.generation import EventWriter, GenerationResponse, Writer, frame, to_json
from llmctl.serve.guards import Body
from llmctl.serve.host import Resolved, TheHost
from llmctl.wire.extensions import read_extensions
from llmctl.wire.fields import (
    add_remarks,
    add_warning,
    left_out_json,
    objects,
    one_of,
    optional,
    parts,
    refuse,
    required,
    text_part,
    texts,
    unsupported,
)
from llmctl.wire.openai import continued, function_tool, model_name, read_sampling
from llmctl.wire.thinking import read_thinking

router = APIRouter()
# Claude Code's first system line changes with every request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_TEXTS = ("text", "document", "search_result")
_OWN_TOOLS = (None, "custom")  # Anthropic's servers run the others, such as web search.
_BLOCKS = {
    "system": ("text",),
    "user": (*_TEXTS, "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


@router.post("/v1/messages")
async def messages(body: Body) -> Response:
    return GenerationResponse([_request(body)], _MessageWriter(body), optional(body, "stream", bool, default=False))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: Body, host: TheHost) -> Json:
    request = _request(body)
    loaded = host.ready()
    model = loaded.resolve(request.model)
    prompt = await loaded.call(lambda engine: engine.render(replace(request, model=model.name, from_client=True)))
    return {"input_tokens": len(prompt.ids), **model.warning_json()}


def _request(body: Json) -> Request:
    refuse(body, "mcp_servers", "container")
    system = list(filter(None, (_BILLING_LINE.sub("", text) for text in texts(body, "system", ["text"]))))
    turns: list[Message] = [{"role": "system", "content": system}] if system else []
    for message, at in objects(required(body, "messages", list), "messages"):
        turns += _turns(message, at)
    choice = optional(body, "tool_choice", dict, default={"type": "auto"})
    stops = None if body.get("stop_sequences") is None else clean_stops(body["stop_sequences"], "stop_sequences")
    return Request(
        messages=continued(turns) if turns and turns[-1]["role"] == "assistant" else turns,
        model=model_name(body),
        sampling=read_sampling(body | {"stop": stops}, "max_tokens"),
        tools=_tools(body) or None,
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not optional(choice, "disable_parallel_tool_use", bool, at="tool_choice"),
        **read_thinking(body),
        **read_extensions(body, _schema(body)),
    )


def _turns(message: Json, at: str) -> list[Message]:
    """Each tool result is a turn of its own, ahead of the user's words."""
    role = one_of(message, "role", _BLOCKS, at)
    required(message, "content", str, list, at=at)
    content, thoughts, calls, results = [], [], [], []
    for block, place in parts(message, "content", _BLOCKS[role], at):
        if block["type"] in (*_TEXTS, "image"):
            content.append(_part(block, place))
        elif block["type"] == "thinking":
            thoughts.append(required(block, "thinking", str, at=place))
        elif block["type"] == "tool_use":
            call_id, name = (required(block, key, str, at=place) for key in ("id", "name"))
            calls.append(ToolCall(call_id, name, to_json(required(block, "input", dict, at=place))).to_json())
        elif block["type"] == "tool_result":
            call_id = required(block, "tool_use_id", str, at=place)
            output = [_part(*each) for each in parts(block, "content", (*_TEXTS, "image"), place)]
            output = [part for part in output if part != text_part("")]
            results.append({"role": "tool", "tool_call_id": call_id, "content": output})
    turn = {"role": role, "content": content, "reasoning_content": text_of(thoughts), "tool_calls": calls}
    return results if results and not content else [*results, turn]


def _part(block: Json, at: str) -> Json:
    if block["type"] != "image":
        return text_part(_text(block, at))
    source = required(block, "source", dict, at=at)
    if source.get("type") != "base64":
        raise not_data(f"{at}.source")
    return {"type": "image_url", "image_url": "data:;base64," + required(source, "data", str, at=f"{at}.source")}


def _text(block: Json, at: str) -> str:
    """A document or a search result is its headings, and then its text."""
    if block["type"] == "text":
        return required(block, "text", str, at=at)
    if optional(block, "citations", dict, at=at, default={}).get("enabled"):
        raise unsupported(f"{at}.citations")
    heading = optional(block, "title", str, at=at)
    if block["type"] == "search_result":
        lines = [required(block, "source", str, at=at), *texts(block, "content", ["text"], at)]
    else:
        source, place = required(block, "source", dict, at=at), f"{at}.source"
        is_plain = one_of(source, "type", ("text", "content"), place) == "text"
        body = [required(source, "data", str, at=place)] if is_plain else texts(source, "content", ["text"], place)
        lines = [optional(block, "context", str, at=at), *body]
    return "\n".join(filter(None, [heading, *lines]))


def _tools(body: Json) -> list[Json]:
    tools = []
    for tool, at in objects(optional(body, "tools", list, default=[]), "tools"):
        if tool.get("type") in _OWN_TOOLS:
            name = required(tool, "name", str, at=at)
            description = optional(tool, "description", str, at=at, default="")
            schema = required(tool, "input_schema", dict, at=at)
            tools.append(function_tool(name=name, description=description, parameters=schema))
    return tools


def _tool_choice(choice: Json) -> str | Json | None:
    kind = one_of(choice, "type", ("auto", "any", "tool", "none"), "tool_choice")
    if kind == "tool":
        return function_tool(name=required(choice, "name", str, at="tool_choice"))
    return {"any": "required", "none": "none"}.get(kind)


def _schema(body: Json) -> Json | None:
    form = optional(optional(body, "output_config", dict, default={}), "format", dict, at="output_config")
    if form is not None:
        return required(form, "schema", dict, at="output_config.format")
    form = optional(body, "output_format", dict)
    return None if form is None else required(form, "schema", dict, at="output_format")


class _MessageWriter(EventWriter):
    params: ClassVar = Writer.params | {"schema": "output_config.format"}

    def __init__(self, body: Json) -> None:
        kinds = (tool.get("type") for tool in body.get("tools") or ())
        self._left_out = left_out_json(str(kind) for kind in kinds if kind not in _OWN_TOOLS)

    def begin(self, model: Resolved, stream: Stream) -> Iterator[Json]:
        self._blocks: list[Json] = []
        self.reply = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.shown,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(stream.prompt.ids), "output_tokens": 0},
            **self._left_out,
        }
        add_warning(self.reply, model.warning)
        yield {"type": "message_start", "message": self.reply}

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Text):
            yield from self._append("text", event.text)
        elif isinstance(event, Reasoning):
            yield from self._append("thinking", event.text, signature="")
        elif isinstance(event, ToolCall):
            yield from self._start({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            self._blocks[-1]["input"] = json.loads(event.arguments)
            yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": event.arguments})
        elif isinstance(event, Finish):
            yield from self._finish(event)

    def fail(self, error: ApiError, text: str) -> str:
        return frame(anthropic_error(error, text), "error")

    def _append(self, kind: str, text: str, **others: str) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._start({"type": kind, kind: "", **others})
        self._blocks[-1][kind] += text
        yield self._block_event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _start(self, block: Json) -> Iterator[Json]:
        if self._blocks:
            yield self._block_event("stop")
        self._blocks.append(block)
        yield self._block_event("start", content_block=block)

    def _finish(self, finish: Finish) -> Iterator[Json]:
        if not self._blocks:  # Clients read content[0].
            yield from self._start(text_part(""))
        stop = finish.stop_string if finish.reason == "stop" else None
        delta = {"stop_reason": "stop_sequence" if stop else _STOP_REASONS[finish.reason], "stop_sequence": stop}
        usage = {"input_tokens": finish.usage.prompt_tokens, "output_tokens": finish.usage.completion_tokens}
        self.reply |= delta | {"usage": usage}
        add_remarks(self.reply, finish)
        yield self._block_event("stop")
        yield {"type": "message_delta", "delta": delta, "usage": usage, **finish.remarks_json()}
        yield {"type": "message_stop"}

    def _block_event(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}
