"""A prompt as a row of parts, such as a question or a call's name, with a gap of fixed text between each two.

`parts_of` is the Go template in Python: both go through a chat in the same way, and name its parts alike.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from llmctl.core.request import Json, Message
from llmctl.export.gguf.go.syntax import python_json
from llmctl.export.gguf.go.tool_styles import ToolStyle

START = "start"
END = "end"
LAST = "last "  # Before the kind of a part that belongs to the last question, or follows it.
PARALLEL = "parallel "  # Before the kind of a part of one call among several.
# What a template may take off the ends of a text. The first are those of Python's `strip`.
TRIMS = {"spaces": "".join(filter(str.isspace, map(chr, range(0x3001)))), "newlines": "\n"}

Pair = tuple[str, str]  # The kinds of two neighbours.
Gaps = dict[Pair, str]


@dataclass(frozen=True)
class ChatPart:
    """A piece of a prompt that comes from the chat. `kind` names it, as in "user" or "last thought"."""

    kind: str
    text: str


@dataclass(frozen=True, kw_only=True)
class ToolLayout:
    """Where a format puts tools, calls and their results."""

    style: ToolStyle
    place: Literal["start", "first turn", "last question"]  # The tools come just before it.
    lists_names: bool  # Their names follow them once more.
    arguments: Literal["json", "pairs", "python pairs"]  # The last writes True where JSON has true.
    call_fields: tuple[str, ...]  # Of "name", "arguments" and "id", in order.
    result_fields: tuple[str, ...]  # Of "result", "result name" and "result id", in order.
    quotes_results: bool  # A result is written as a JSON string.
    shows_remarks: bool  # What the assistant says beside its calls is written.
    one_call_a_turn: bool  # Parallel calls are written as one call and its result after another.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Which parts a format writes, and in what order."""

    system: Literal["in place", "last question", "dropped"] = "in place"
    thoughts: tuple[str, ...] = ()  # The ages of the answers whose thought is shown: LAST, and "" for earlier ones.
    trims: Mapping[str, str] = field(default_factory=dict)  # A key of TRIMS, by role or for "thought".
    tools: ToolLayout | None = None


def parts_of(layout: Layout, chat: Sequence[Message], tools: Sequence[Json]) -> Iterator[ChatPart]:
    """Yields the parts of a chat's prompt, in order."""
    last_question = max((index for index, message in enumerate(chat) if message["role"] == "user"), default=0)
    has_system = chat[0]["role"] == "system"
    tool_indices = {"start": 0, "first turn": int(has_system), "last question": last_question}
    system_index = {"in place": 0, "last question": last_question}.get(layout.system)
    waiting: list[Json] = []  # With one call to a turn, the calls that are yet to be written.
    for index, message in enumerate(chat):
        if layout.tools and index == tool_indices[layout.tools.place]:
            yield from _tool_parts(layout.tools, tools)
        if has_system and index == system_index:
            yield ChatPart("system", _trimmed(layout, "system", chat[0]["content"]))
        age = LAST if index >= last_question else ""
        if index > 0 or not has_system:
            yield from (ChatPart(age + part.kind, part.text) for part in _message_parts(layout, message, age))
        if layout.tools:
            calls = message.get("tool_calls", [])
            if layout.tools.one_call_a_turn:
                queue = waiting if message["role"] == "tool" else calls
                calls = queue[:1]
                waiting = queue[1:]
            prefix = age + (PARALLEL if len(calls) > 1 else "")
            yield from (
                ChatPart(prefix + part.kind, part.text) for call in calls for part in _call_parts(layout.tools, call)
            )


def _tool_parts(layout: ToolLayout, tools: Sequence[Json]) -> Iterator[ChatPart]:
    yield from (ChatPart("tool", layout.style.text(tool)) for tool in tools)
    if layout.lists_names:
        yield from (ChatPart("tool name", tool["function"]["name"]) for tool in tools)


def _message_parts(layout: Layout, message: Message, age: str) -> Iterator[ChatPart]:
    """Yields the parts of a message, but for its calls."""
    role = message["role"]
    content = _trimmed(layout, role, message["content"])
    if role == "assistant" and age in layout.thoughts and message.get("thinking"):
        yield ChatPart("thought", _trimmed(layout, "thought", message["thinking"]))
    if layout.tools and role == "tool":
        result = python_json(message["content"]) if layout.tools.quotes_results else content
        texts = {"result": result, "result name": message["name"], "result id": message["tool_call_id"]}
        yield from (ChatPart(name, texts[name]) for name in layout.tools.result_fields)
    elif layout.tools and "tool_calls" in message:
        if layout.tools.shows_remarks and message["content"]:
            yield ChatPart("remark", content)
    elif role != "system" or layout.system != "dropped":
        yield ChatPart("later system" if role == "system" else role, content)


def _call_parts(layout: ToolLayout, call: Json) -> Iterator[ChatPart]:
    arguments = call["function"]["arguments"]
    texts = {"name": call["function"]["name"], "arguments": python_json(arguments), "id": call["id"]}
    for name in layout.call_fields:
        if name != "arguments" or layout.arguments == "json":
            yield ChatPart(name, texts[name])
            continue
        for key, value in arguments.items():
            yield ChatPart("key", key)
            yield ChatPart("value", _argument_text(value, in_python=layout.arguments == "python pairs"))


def _argument_text(value: Any, *, in_python: bool) -> str:
    """Returns an argument's value as JSON, but a string with no quotes, and if `in_python`, Python's constants."""
    is_constant = value is None or isinstance(value, bool)
    return str(value) if isinstance(value, str) or (in_python and is_constant) else python_json(value)


def _trimmed(layout: Layout, role: str, text: str) -> str:
    return text.strip(TRIMS[layout.trims[role]]) if role in layout.trims else text


def pairs_of(parts: Sequence[ChatPart]) -> list[Pair]:
    """Returns the kinds on either side of each gap, from the start of a prompt to its end."""
    return list(pairwise([START, *(part.kind for part in parts), END]))


def joined(parts: Sequence[ChatPart], gaps: Gaps) -> str:
    """Returns the prompt that the Go template writes."""
    texts = [*(part.text for part in parts), ""]
    return "".join(gaps.get(pair, "") + text for pair, text in zip(pairs_of(parts), texts, strict=True))
