"""An answer's events become a reply, and the events of its stream."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from llmctl.core.events import Event, Finish, Generation, Reasoning, Text, TokenScore, ToolCall
from llmctl.core.request import Json
from llmctl.wire.fields import add_remarks, left_out_json
from llmctl.wire.openai import chat_logprobs
from llmctl.wire.responses.tools import CUSTOM_INPUT, Tool, is_shown, read_tools


def whole_reply(body: Json, generations: Sequence[Generation]) -> Json:
    (answer,), builder = generations, ReplyBuilder(body)
    finish = answer.finish
    ends_turn = finish.reason != "length" and finish.stop_string is None
    scores = answer.scores[finish.usage.reasoning_tokens : len(answer.scores) - ends_turn]
    events: list[Event] = [Reasoning(answer.reasoning)] if answer.reasoning else []
    events += [*scores, Text(answer.text)] if answer.text else []
    for _ in itertools.chain(builder.begin(answer.model), *map(builder.add, [*events, *answer.tool_calls, finish])):
        pass
    return builder.reply


class ReplyBuilder:
    """Builds `reply` step by step, and yields the event that names each step."""

    def __init__(self, body: Json) -> None:
        self._tools = {tool.function["function"]["name"]: tool for tool in read_tools(body)}
        self._scores: list[TokenScore] = []  # They wait for their text.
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
            "tools": [tool for tool in body.get("tools") or [] if is_shown(tool)],
            "store": False,
            "usage": None,
        }
        self.reply |= left_out_json(tool["type"] for tool in body.get("tools") or [] if not is_shown(tool))

    def begin(self, model: str) -> Iterator[Json]:
        self.reply["model"] = model
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Text | Reasoning):
            yield from self._append("message" if isinstance(event, Text) else "reasoning", event.text)
        elif isinstance(event, TokenScore):
            self._scores.append(event)
        elif isinstance(event, ToolCall):
            yield from self._call(event)
        elif isinstance(event, Finish):
            yield from self._finish(event)

    def fail(self, text: str) -> Json:
        self.reply |= {"status": "failed", "error": {"code": "server_error", "message": text}}
        return self._event("failed", response=self.reply)

    def _append(self, kind: str, text: str) -> Iterator[Json]:
        if not self._item or self._item["type"] != kind:
            yield from self._start_text(kind)
        part = self._output[-1]["content"][0]
        part["text"] += text
        scores, self._scores = chat_logprobs(self._scores if kind == "message" else ())["content"], []
        if scores:
            part.setdefault("logprobs", []).extend(scores)
        yield self._part_event(f"{part['type']}.delta", delta=text, logprobs=scores)

    def _start_text(self, kind: str) -> Iterator[Json]:
        if kind == "reasoning":
            yield from self._start("rs", type=kind, summary=[], content=[{"type": "reasoning_text", "text": ""}])
            return
        yield from self._start("msg", type=kind, role="assistant", content=[])
        part = {"type": "output_text", "text": "", "annotations": []}
        self._output[-1]["content"].append(part)
        yield self._part_event("content_part.added", part=part)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        tool, self._scores = self._tools.get(call.name) or Tool(call.name, None, False, {}), []
        named = {"call_id": call.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        prefix, kind, key, text = "fc", "function_call", "arguments", call.arguments
        if tool.is_custom:
            given = json.loads(text).get(CUSTOM_INPUT)
            prefix, kind, key, text = "ctc", "custom_tool_call", "input", given if isinstance(given, str) else text
        yield from self._start(prefix, type=kind, **named, **{key: ""})
        self._output[-1][key] = text
        yield self._item_event(f"{kind}_{key}.delta", delta=text)
        yield self._item_event(f"{kind}_{key}.done", name=tool.name, **{key: text})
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
            yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", []))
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
        add_remarks(self.reply, finish)
        yield self._event(status, response=self.reply)

    def _part_event(self, name: str, /, **fields: Any) -> Json:
        return self._item_event(name, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
