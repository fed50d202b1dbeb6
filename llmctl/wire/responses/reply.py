"""Turns an answer's events into a Responses reply, and into the events of that reply's stream."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from llmctl.core.events import Event, Finish, Generation, Reasoning, Text, TokenScore, ToolCall
from llmctl.core.request import Json
from llmctl.wire.fields import add_remarks, left_out_tools_json
from llmctl.wire.openai import chat_logprobs
from llmctl.wire.responses.tools import CUSTOM_INPUT, Tool, is_shown, read_tools


def whole_reply(body: Json, generations: Sequence[Generation]) -> Json:
    """Returns the reply to `body` for its one finished generation, by playing that back as events."""
    (answer,) = generations
    events: list[Event] = []
    if answer.reasoning:
        events.append(Reasoning(answer.reasoning))
    if answer.text:
        events += [*_scores_of_text(answer), Text(answer.text)]
    events += [*answer.tool_calls, answer.finish]
    builder = ReplyBuilder(body)
    for _ in itertools.chain(builder.begin(answer.model), *map(builder.add, events)):
        pass  # The builder works only as its stream is read, though nobody needs the stream here.
    return builder.reply


def _scores_of_text(answer: Generation) -> Sequence[TokenScore]:
    """Returns an answer's scores, without those of its reasoning and of the token that ended its turn."""
    finish = answer.finish
    scores = answer.scores[finish.usage.reasoning_tokens :]
    ended_its_turn = finish.reason != "length" and finish.stop_string is None
    return scores[:-1] if ended_its_turn else scores


class ReplyBuilder:
    """Builds `reply` step by step, and yields the event that names each step."""

    def __init__(self, body: Json) -> None:
        self._tools = {tool.function["function"]["name"]: tool for tool in read_tools(body)}
        self._scores: list[TokenScore] = []  # The scores that wait for their tokens' text.
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []
        self._open_item: Json | None = None  # The item of the output that is being written.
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
        self.reply |= left_out_tools_json(tool["type"] for tool in body.get("tools") or [] if not is_shown(tool))

    def begin(self, model: str) -> Iterator[Json]:
        self.reply["model"] = model
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Text | Reasoning):
            yield from self._add_text("message" if isinstance(event, Text) else "reasoning", event.text)
        elif isinstance(event, TokenScore):
            self._scores.append(event)
        elif isinstance(event, ToolCall):
            yield from self._add_call(event)
        elif isinstance(event, Finish):
            yield from self._finish(event)

    def fail(self, text: str) -> Json:
        """Marks the reply as failed with this message, and returns the event that says so."""
        self.reply |= {"status": "failed", "error": {"code": "server_error", "message": text}}
        return self._event("failed", response=self.reply)

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        """Adds text to the open item if that is of this kind, "message" or "reasoning", and else to a new item."""
        if not self._open_item or self._open_item["type"] != kind:
            yield from self._start_text(kind)
        part = self._output[-1]["content"][0]
        part["text"] += text
        scores = chat_logprobs(self._scores)["content"] if kind == "message" else []
        self._scores = []
        if scores:
            part.setdefault("logprobs", []).extend(scores)
        yield self._part_event(f"{part['type']}.delta", delta=text, logprobs=scores)

    def _start_text(self, kind: str) -> Iterator[Json]:
        if kind == "reasoning":
            yield from self._start_item("rs", type=kind, summary=[], content=[{"type": "reasoning_text", "text": ""}])
            return
        yield from self._start_item("msg", type=kind, role="assistant", content=[])
        part = {"type": "output_text", "text": "", "annotations": []}
        self._output[-1]["content"].append(part)
        yield self._part_event("content_part.added", part=part)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        self._scores = []  # A call has no place for its tokens' scores.
        tool = self._tools.get(call.name) or Tool(call.name, namespace=None, is_custom=False, function={})
        if tool.is_custom:
            free_text = json.loads(call.arguments).get(CUSTOM_INPUT)
            text = free_text if isinstance(free_text, str) else call.arguments
            yield from self._write_call(call, tool, text, id_prefix="ctc", kind="custom_tool_call", key="input")
        else:
            text = call.arguments
            yield from self._write_call(call, tool, text, id_prefix="fc", kind="function_call", key="arguments")

    def _write_call(
        self, call: ToolCall, tool: Tool, text: str, *, id_prefix: str, kind: str, key: str
    ) -> Iterator[Json]:
        """Writes a whole item for a call, with `text` under `key`."""
        names = {"call_id": call.id, "name": tool.name}
        if tool.namespace:
            names["namespace"] = tool.namespace
        yield from self._start_item(id_prefix, type=kind, **names, **{key: ""})
        self._output[-1][key] = text
        yield self._item_event(f"{kind}_{key}.delta", delta=text)
        yield self._item_event(f"{kind}_{key}.done", name=tool.name, **{key: text})
        yield from self._end_item()

    def _start_item(self, id_prefix: str, **fields: Any) -> Iterator[Json]:
        """Ends any open item of the output, and opens one with these fields."""
        yield from self._end_item()
        self._open_item = {"id": f"{id_prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._output.append(self._open_item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._open_item)

    def _end_item(self, status: str = "completed") -> Iterator[Json]:
        item = self._open_item
        self._open_item = None
        if item is None:
            return
        for part in item.get("content", ()):
            yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", []))
            if item["type"] == "message":
                yield self._part_event("content_part.done", part=part)
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, finish: Finish) -> Iterator[Json]:
        status = "incomplete" if finish.reason == "length" else "completed"
        usage = finish.usage
        if not self._output:
            yield from self._start_text("message")
        yield from self._end_item(status)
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
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}
