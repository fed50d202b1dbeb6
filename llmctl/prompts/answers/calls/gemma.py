"""Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>. Keys are bare, and strings are not escaped."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmctl.core.events import ToolCall
from llmctl.prompts.answers.calls.arguments import argument_types, cast
from llmctl.prompts.answers.calls.base import (
    ArgumentSyntax,
    CallFormat,
    CallSyntax,
    Parsed,
    Schemas,
    expect,
    json_at,
    make_call,
    match_at,
    skip_space,
    text_until,
)

_QUOTE = '<|"|>'
_HEAD = re.compile(r"\s*call:([^\s{<]+)\s*(?=\{)")
_BARE_KEY = re.compile(r"[^:,{}<]+")
_BARE_VALUE = re.compile(r"[^,{}\[\]<]+")


def _read(text: str, start: int, schemas: Schemas) -> Parsed:
    head = match_at(_HEAD, text, start)
    arguments, end = _object_at(text, head.end(), schemas.get(head[1], {}))
    return [make_call(head[1], arguments)], end


def _object_at(text: str, start: int, schema: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Returns the object that opens at `start`, and the index after it. `schema` gives the types of its values."""

    def member_at(start: int) -> tuple[Any, int]:
        if text.startswith((_QUOTE, '"'), start):
            key, end = _value_at(text, start, set())
        else:
            bare = match_at(_BARE_KEY, text, start)
            key = bare[0].rstrip()
            end = bare.end()
        value, end = _value_at(text, expect(text, end, ":"), argument_types(schema, key))
        return (key, value), end

    members, end = _items_at(text, start, "}", member_at)
    return dict(members), end


def _value_at(text: str, start: int, types: set[str]) -> tuple[Any, int]:
    """Returns the value that comes next in a text, and the index after it. `types` are those that its tool allows."""
    start = skip_space(text, start)
    if text.startswith(_QUOTE, start):
        string, end = text_until(text, start + len(_QUOTE), _QUOTE)
        if types and "string" not in types:  # The model has quoted a number, for example.
            return cast(string, types), end
        return string, end
    if text.startswith('"', start):
        return json_at(text, start)
    if text.startswith("{", start):
        return _object_at(text, start, {})
    if text.startswith("[", start):
        return _items_at(text, start, "]", lambda start: _value_at(text, start, set()))
    bare = match_at(_BARE_VALUE, text, start)
    return cast(bare[0].rstrip(), types | {"null"}), bare.end()


def _items_at(text: str, start: int, closer: str, item_at: Callable[[int], tuple[Any, int]]) -> tuple[list[Any], int]:
    """Returns the items between the bracket at `start` and its closer, and the index after the closer."""
    items: list[Any] = []
    end = skip_space(text, start + 1)
    while not text.startswith(closer, end):
        if items:
            end = skip_space(text, expect(text, end, ","))
        item, end = item_at(end)
        items.append(item)
        end = skip_space(text, end)
    return items, end + 1


_NATIVE = ArgumentSyntax(
    head="<|tool_call>call:NAME{",
    key="KEY:",
    string=(_QUOTE, _QUOTE),
    other=("", ""),
    separator=",",
    tail="}<tool_call|>",
    sorted_keys=True,
)
FORMAT = CallFormat(
    sign="<|tool_call>",
    opener="<|tool_call>",
    read=_read,
    closer="<tool_call|>",
    markers=("<|tool_call>", "<tool_call|>", _QUOTE),
    turn_end="<|tool_response>",
    syntax=CallSyntax(heads=("<|tool_call>call:NAME",), tail="<tool_call|>", native=_NATIVE),
)


def _read_wrapped(text: str, start: int, schemas: Schemas) -> Parsed:
    calls: list[ToolCall] = []
    while text.startswith(FORMAT.opener, start):
        more, end = _read(text, start + len(FORMAT.opener), schemas)
        calls += more
        start = expect(text, end, FORMAT.closer)
    if not calls:
        raise ValueError("no call")
    return calls, start


# LLaMA-Factory puts a turn's calls in one more pair of tags.
WRAPPED = replace(FORMAT, opener="<|tool>", read=_read_wrapped, closer="<tool|>", markers=("<|tool>", "<tool|>"))
