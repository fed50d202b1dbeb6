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
Parsed = tuple[list[ToolCall], int]  # The calls, and the index in the text at which they end.

_CALL_ID_CHARS = 9  # Mistral's templates take no other length.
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
    """How calls are written when a grammar forces them.

    A call is one of `heads`, the arguments as JSON, and `tail`. `before`, `between` and `after` frame a turn's calls.
    """

    before: str = ""
    heads: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    tail: str = "}"
    between: str | None = ""  # None if a turn holds only one call.
    after: str = ""
    native: ArgumentSyntax | None = None  # Takes the place of JSON for the tools whose schema it can enforce.

    def starts(self, name: str) -> list[str]:
        """Returns every way in which a call of this tool can begin an answer."""
        heads = list(self.heads)
        if self.native:
            heads.append(self.native.head)
        return [self.before + head.replace("NAME", name) for head in heads]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """One family's way of writing tool calls: how to recognise it, read it, and force it."""

    sign: str  # A chat template that holds this text teaches the format.
    opener: str
    read: Callable[[str, int, Schemas], Parsed]  # Takes the text, the index after the opener, and the tools.
    closer: str = ""
    markers: tuple[str, ...]  # Its parts that a tokenizer may have as special tokens.
    turn_end: str | None = None  # The token that ends a turn of calls, in place of the usual one.
    only_if_taught: bool = False  # To other models its opener is ordinary text.
    syntax: CallSyntax


def skip_space(text: str, start: int) -> int:
    """Returns the index of the first character from `start` on that is not whitespace."""
    space = _SPACE.match(text, start)
    return space.end() if space else start


def json_at(text: str, start: int) -> tuple[Any, int]:
    """Returns the JSON value that comes next in a text, and the index after it."""
    return _DECODER.raw_decode(text, skip_space(text, start))


def match_at(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if match := pattern.match(text, start):
        return match
    raise ValueError(f"no {pattern.pattern}")


def expect(text: str, start: int, tag: str) -> int:
    """Returns the index after a tag, which must come next in the text but for whitespace."""
    start = skip_space(text, start)
    if not text.startswith(tag, start):
        raise ValueError(f"no {tag}")
    return start + len(tag)


def text_until(text: str, start: int, tag: str) -> tuple[str, int]:
    """Returns the text before a tag, and the index after the tag."""
    end = text.index(tag, start)
    return text[start:end], end + len(tag)


def read_json_calls(text: str, start: int, schemas: Schemas) -> Parsed:
    value, end = json_at(text, start)
    return calls_of(value), end


def read_named_call(head: re.Pattern[str], text: str, start: int, schemas: Schemas) -> Parsed:
    """Reads a call that is a `head`, whose first group is the tool's name, and then the arguments as JSON."""
    named = match_at(head, text, start)
    arguments, end = json_at(text, named.end())
    return [make_call(named[1], arguments)], end


def calls_of(value: Any) -> list[ToolCall]:
    """Returns the calls in a JSON value, which is an object with a name and arguments, or a list of such objects."""
    calls = []
    items = value if isinstance(value, list) and value else [value]  # An empty list is not a call.
    for item in items:
        if isinstance(item, dict) and isinstance(item.get("function"), dict):
            item = item["function"]
        if not isinstance(item, dict) or item.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError("not a call")
        calls.append(make_call(item.get("name"), item.get("arguments", item.get("parameters", {}))))
    return calls


def make_call(name: Any, arguments: Any) -> ToolCall:
    """Returns a ToolCall with a new id. The arguments may be an object or its JSON text."""
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # Raises for an escaped half of a character.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_CHARS))
    return ToolCall(call_id, name, text)


def bare_value(text: str) -> Any:
    """Returns the value that bare text spells in JSON, or as Python's True, False or None; otherwise the text."""
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
