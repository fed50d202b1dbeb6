"""What a format of tool calls consists of, and the steps of reading that formats share.

A reading function raises ValueError for text that is not a call of its format.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmctl.core.events import ToolCall
from llmctl.files.text import refuse_constant

Schemas = Mapping[str, dict[str, Any]]  # The parameters of each tool, by its name.
Parsed = tuple[list[ToolCall], int]  # The calls, and where they end.

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False, parse_constant=refuse_constant)  # Models put real newlines in strings.


@dataclass(frozen=True, kw_only=True)
class ArgumentSyntax:
    """How a call is written in a format whose arguments are not JSON. NAME and KEY stand for those names."""

    head: str
    key: str
    string: tuple[str, str]  # Around a value that is a string, which is not escaped.
    other: tuple[str, str]  # Around any other value, which is JSON.
    separator: str = ""
    tail: str
    sorted_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """How calls are written when they are forced: one of `heads`, the arguments as JSON, and `tail`."""

    before: str = ""
    heads: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    tail: str = "}"
    between: str | None = ""  # None if a turn holds only one call.
    after: str = ""
    native: ArgumentSyntax | None = None  # Takes the place of JSON for the tools whose schema it can enforce.

    def starts(self, name: str) -> list[str]:
        """Every way in which a call of this tool can begin an answer."""
        heads = [*self.heads, *([self.native.head] if self.native else [])]
        return [self.before + head.replace("NAME", name) for head in heads]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    sign: str  # A chat template that holds this text teaches the format.
    opener: str
    read: Callable[[str, int, Schemas], Parsed]  # Given the text, and where the opener ends.
    closer: str = ""
    markers: tuple[str, ...]  # Its parts that a tokenizer may have as special tokens.
    turn_end: str | None = None  # The token that ends a turn of calls, in place of the usual one.
    only_if_taught: bool = False  # To other models its opener is ordinary text.
    syntax: CallSyntax


def skip_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def json_at(text: str, start: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, skip_space(text, start))


def match_at(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if found := pattern.match(text, start):
        return found
    raise ValueError(f"no {pattern.pattern}")


def expect(text: str, start: int, tag: str) -> int:
    start = skip_space(text, start)
    if not text.startswith(tag, start):
        raise ValueError(f"no {tag}")
    return start + len(tag)


def text_until(text: str, start: int, tag: str) -> tuple[str, int]:
    """The text before a tag, and where the tag ends."""
    end = text.index(tag, start)
    return text[start:end], end + len(tag)


def read_json_calls(text: str, start: int, schemas: Schemas) -> Parsed:
    value, end = json_at(text, start)
    return calls_of(value), end


def read_named_call(head: re.Pattern[str], text: str, start: int, schemas: Schemas) -> Parsed:
    """A head whose first group is the tool's name, and then the arguments as JSON."""
    named = match_at(head, text, start)
    arguments, end = json_at(text, named.end())
    return [make_call(named[1], arguments)], end


def calls_of(value: Any) -> list[ToolCall]:
    """From an object with a name and arguments, or a list of such."""
    calls = []
    for item in value if isinstance(value, list) and value else [value]:
        if isinstance(item, dict) and isinstance(item.get("function"), dict):
            item = item["function"]
        if not isinstance(item, dict) or item.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError("not a call")
        calls.append(make_call(item.get("name"), item.get("arguments", item.get("parameters", {}))))
    return calls


def make_call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # Raises for an escaped half of a character.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(call_id, name, text)


def bare_value(text: str) -> Any:
    """The value that bare text spells in JSON, or as Python writes scalars; else the text."""
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
