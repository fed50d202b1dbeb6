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
from llmctl.serve.host import ResolvedModel, TheHost
from llmctl.wire.extensions import read_extensions
from llmctl.wire.fields import (
    add_remarks,
    add_warning,
    left_out_tools_json,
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
from llmctl.wire.openai import function_tool, model_name, read_sampling, with_begun_answer
from llmctl.wire.thinking import read_thinking

router = APIRouter()
# Claude Code's first system line changes with every request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_TEXT_BLOCKS = ("text", "document", "search_result")
_CLIENT_TOOL_TYPES = (None, "custom")  # Anthropic's servers run the others, such as web search.
_BLOCKS_BY_ROLE = {
    "system": ("text",),
    "user": (*_TEXT_BLOCKS, "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


@router.post("/v1/messages")
async def messages(body: Body) -> Response:
    request = _read_request(body)
    return GenerationResponse([request], _MessageWriter(body), optional(body, "stream", bool, default=False))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: Body, host: TheHost) -> Json:
    request = _read_request(body)
    loaded = host.ready()
    model = loaded.resolve(request.model)
    prompt = await loaded.call(lambda engine: engine.render(replace(request, model=model.name, from_client=True)))
    return {"input_tokens": len(prompt.ids), **model.warning_json()}


def _read_request(body: Json) -> Request:
    refuse(body, "mcp_servers", "container")
    system_texts = [_BILLING_LINE.sub("", text) for text in texts(body, "system", ["text"])]
    system = [text for text in system_texts if text]
    turns: list[Message] = [{"role": "system", "content": system}] if system else []
    for message, at in objects(required(body, "messages", list), "messages"):
        turns += _read_message(message, at)
    if turns and turns[-1]["role"] == "assistant":  # In this protocol, that always asks for the answer to go on.
        turns = with_begun_answer(turns)
    choice = optional(body, "tool_choice", dict, default={"type": "auto"})
    stops = None if body.get("stop_sequences") is None else clean_stops(body["stop_sequences"], "stop_sequences")
    return Request(
        messages=turns,
        model=model_name(body),
        sampling=read_sampling(body | {"stop": stops}, "max_tokens"),
        tools=_tools(body) or None,
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not optional(choice, "disable_parallel_tool_use", bool, at="tool_choice"),
        **read_thinking(body),
        **read_extensions(body, _schema(body)),
    )


def _read_message(message: Json, at: str) -> list[Message]:
    """Returns one message as chat turns. Each tool's result is a turn of its own, ahead of the user's words."""
    role = one_of(message, "role", _BLOCKS_BY_ROLE, at)
    required(message, "content", str, list, at=at)
    content = []
    thoughts = []
    calls = []
    results = []
    for block, path in parts(message, "content", _BLOCKS_BY_ROLE[role], at):
        if block["type"] in (*_TEXT_BLOCKS, "image"):
            content.append(_content_part(block, path))
        elif block["type"] == "thinking":
            thoughts.append(required(block, "thinking", str, at=path))
        elif block["type"] == "tool_use":
            calls.append(_tool_call(block, path))
        elif block["type"] == "tool_result":
            results.append(_tool_result(block, path))
    if results and not content:
        return results
    return [*results, {"role": role, "content": content, "reasoning_content": text_of(thoughts), "tool_calls": calls}]


def _tool_call(block: Json, at: str) -> Json:
    call_id = required(block, "id", str, at=at)
    name = required(block, "name", str, at=at)
    arguments = required(block, "input", dict, at=at)
    return ToolCall(call_id, name, to_json(arguments)).to_json()


def _tool_result(block: Json, at: str) -> Message:
    call_id = required(block, "tool_use_id", str, at=at)
    output = [_content_part(part, path) for part, path in parts(block, "content", (*_TEXT_BLOCKS, "image"), at)]
    return {"role": "tool", "tool_call_id": call_id, "content": [part for part in output if part != text_part("")]}


def _content_part(block: Json, at: str) -> Json:
    """Returns a block of text or an image as a part of OpenAI's content."""
    if block["type"] != "image":
        return text_part(_text(block, at))
    source = required(block, "source", dict, at=at)
    if source.get("type") != "base64":
        raise not_data(f"{at}.source")
    return {"type": "image_url", "image_url": "data:;base64," + required(source, "data", str, at=f"{at}.source")}


def _text(block: Json, at: str) -> str:
    """Returns a block's text. A document's or a search result's starts with its title, and its context or source."""
    if block["type"] == "text":
        return required(block, "text", str, at=at)
    if optional(block, "citations", dict, at=at, default={}).get("enabled"):
        raise unsupported(f"{at}.citations")
    heading = optional(block, "title", str, at=at)
    if block["type"] == "search_result":
        lines = [required(block, "source", str, at=at), *texts(block, "content", ["text"], at)]
    else:
        source = required(block, "source", dict, at=at)
        path = f"{at}.source"
        is_plain = one_of(source, "type", ("text", "content"), path) == "text"
        body = [required(source, "data", str, at=path)] if is_plain else texts(source, "content", ["text"], path)
        lines = [optional(block, "context", str, at=at), *body]
    return "\n".join(filter(None, [heading, *lines]))


def _tools(body: Json) -> list[Json]:
    tools = []
    for tool, at in objects(optional(body, "tools", list, default=[]), "tools"):
        if tool.get("type") in _CLIENT_TOOL_TYPES:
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
    """Returns the JSON schema that the answer must fit, from `output_config` or else from the older `output_format`."""
    output_config = optional(body, "output_config", dict, default={})
    form = optional(output_config, "format", dict, at="output_config")
    if form is not None:
        return required(form, "schema", dict, at="output_config.format")
    form = optional(body, "output_format", dict)
    return None if form is None else required(form, "schema", dict, at="output_format")


class _MessageWriter(EventWriter):
    """Writes an answer as a message, whose content is a block for each run of thought or text and for each call."""

    param_names: ClassVar = Writer.param_names | {"schema": "output_config.format"}

    def __init__(self, body: Json) -> None:
        kinds = (tool.get("type") for tool in body.get("tools") or ())
        self._left_out_warning = left_out_tools_json(str(kind) for kind in kinds if kind not in _CLIENT_TOOL_TYPES)

    def begin(self, model: ResolvedModel, stream: Stream) -> Iterator[Json]:
        self._blocks: list[Json] = []
        self.reply = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.reply_name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(stream.prompt.ids), "output_tokens": 0},
            **self._left_out_warning,
        }
        add_warning(self.reply, model.warning)
        yield {"type": "message_start", "message": self.reply}

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Text):
            yield from self._add_text("text", event.text)
        elif isinstance(event, Reasoning):
            yield from self._add_text("thinking", event.text, signature="")
        elif isinstance(event, ToolCall):
            yield from self._start_block({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            self._blocks[-1]["input"] = json.loads(event.arguments)
            yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": event.arguments})
        elif isinstance(event, Finish):
            yield from self._finish(event)

    def fail(self, error: ApiError, text: str) -> str:
        return frame(anthropic_error(error, text), "error")

    def _add_text(self, kind: str, text: str, **extra_fields: str) -> Iterator[Json]:
        """Adds text to the last block if that is of this kind, and else to a new block that has the `extra_fields`."""
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._start_block({"type": kind, kind: "", **extra_fields})
        self._blocks[-1][kind] += text
        yield self._block_event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _start_block(self, block: Json) -> Iterator[Json]:
        if self._blocks:
            yield self._block_event("stop")
        self._blocks.append(block)
        yield self._block_event("start", content_block=block)

    def _finish(self, finish: Finish) -> Iterator[Json]:
        if not self._blocks:  # Clients read content[0].
            yield from self._start_block(text_part(""))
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
