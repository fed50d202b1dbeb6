"""Tool calls in the forms that models write them. Whatever is not a whole, valid call stays text."""

import ast
import json
import re
import secrets
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from llmctl.events import Event, Text, ToolCall
from llmctl.prompts.answers.scan import Finder, Trimmer
from llmctl.prompts.messages import Tools

OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>")
TAGS = (*OPENERS, "</tool_call>", "[CALL_ID]", "[ARGS]")

# How an answer that is one untagged call begins, less its whitespace: Llama 3 writes it bare, Qwen2.5-Coder fenced.
_BARE_STARTS = tuple(
    f'{fence}{bracket}{{"{key}"'
    for fence in ("", "```", "```json")
    for bracket in ("", "[")
    for key in ("name", "type", "arguments", "parameters")
)
_OPENER = re.compile("|".join(map(re.escape, OPENERS)))
_SPACE = re.compile(r"\s*")
_BARE_LEAD = re.compile(r"[\s;]*(```(?:json)?)?(?=(\[\s*[\w.]+\s*\()?)")
_MISTRAL_HEAD = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{))")
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

Parsed = tuple[list[ToolCall], int]  # The calls, and where they end.


@dataclass(frozen=True)
class CallForm:
    """How a forced call is written: `head` and `tail` go around each call's arguments."""

    before: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str = ""
    after: str = ""

    @classmethod
    def taught_by(cls, template: str) -> "CallForm":
        if "[ARGS]" in template:
            return cls(head="[TOOL_CALLS]NAME[ARGS]", tail="")
        for opener in ("[TOOL_CALLS]", "<|tool_call|>"):
            if opener in template:
                return cls(before=opener + "[", between=", ", after="]")
        if "<tool_call>" not in template and "ipython" in template:  # Llama 3's role for results.
            return cls(head='{"name": "NAME", "parameters": ', between="; ")
        return cls(head="<tool_call>\n" + cls.head, tail="}\n</tool_call>", between="\n")


class CallParser:
    """Streams text until something like a call begins. The rest is parsed once it is all there."""

    def __init__(self, tools: Tools, only: CallForm | None = None) -> None:
        """With `only`, the answer is either calls in that form or JSON, whose strings may hold anything."""
        self._schemas = tools.callable
        self._parallel = tools.parallel
        self._starts = (*_BARE_STARTS, *(f"[{name}(" for name in tools.callable))
        if only:
            self._starts = tuple("".join((only.before + only.head.replace("NAME", n)).split()) for n in tools.callable)
        self._head: str | None = ""  # The answer's start, while it may yet be a bare call.
        self._finder = Finder(() if only else OPENERS)
        self._space = Trimmer(left=False)
        self._rest = ""
        self.done = False  # Only one call is wanted, and it is whole.
        self.called = False

    def feed(self, text: str) -> list[Event]:
        ready = ""
        if self._head is not None:
            text, self._head = self._head + text, None
            squeezed = "".join(text.split())
            if squeezed.startswith(self._starts):
                self._rest, text = text, ""
            elif any(start.startswith(squeezed) for start in self._starts):
                self._head = text
                return []
        if self._rest:
            self._rest += text
        else:
            before, opener, after = self._finder.feed(text)
            ready, self._rest = self._space.feed(before), (opener or "") + after
        if self._rest and not self._parallel and not set(text or "}").isdisjoint("}]>`"):
            self.done = any(isinstance(part, ToolCall) for part in self._parts(ended=False))
        return [Text(ready)] if ready else []

    def close(self, ended: bool) -> list[Event]:
        """`ended`: the model finished its turn, and was not cut off."""
        parts = list(self._parts(ended))
        self.called = any(isinstance(part, ToolCall) for part in parts)
        if not self.called:
            text = (self._head or "") + self._space.held + self._finder.held + self._rest
            return [Text(text)] if text else []
        events: list[Event] = []
        gap = self._space.held
        for part in parts:
            if isinstance(part, ToolCall):
                events.append(part)
                if not self._parallel:
                    break
            elif part.strip():
                events.append(Text(gap + part.rstrip()))
                gap = ""
        return events

    def _parts(self, ended: bool) -> Iterator[str | ToolCall]:
        text, start = self._rest, 0
        if not text.startswith(OPENERS):
            while parsed := _attempt(self._bare, start):
                yield from parsed[0]
                start = parsed[1]
        for opener in _OPENER.finditer(text):
            if opener.start() >= start and (parsed := _attempt(self._tagged, opener, ended)):
                yield text[start : opener.start()]
                yield from parsed[0]
                start = parsed[1]
        yield text[start:]

    def _bare(self, start: int) -> Parsed:
        lead = _BARE_LEAD.match(self._rest, start)
        assert lead
        value, end = (_python_at if lead[2] else _json_at)(self._rest, lead.end())
        calls = _calls(value)
        if any(call.name not in self._schemas for call in calls):
            raise ValueError("ordinary JSON")
        return calls, _expect(self._rest, end, "```") if lead[1] else end

    def _tagged(self, opener: re.Match[str], ended: bool) -> Parsed:
        text, start = self._rest, opener.end()
        if opener[0] == "[TOOL_CALLS]" and (head := _MISTRAL_HEAD.match(text, start)):
            arguments, end = _json_at(text, head.end())
            return _calls({"name": head[1], "arguments": arguments}), end
        if function := _XML_FUNCTION.match(text, start):
            calls, end = [self._from_xml(function[1], function[2])], function.end()
        else:
            value, end = _json_at(text, start)
            calls = _calls(value)
        if opener[0] == "<tool_call>" and not (ended and not text[end:].strip()):
            end = _expect(text, end, "</tool_call>")
        return calls, end

    def _from_xml(self, name: str, body: str) -> ToolCall:
        """Qwen3-Coder's values are bare text, so the schema says which are not strings."""
        if _XML_PARAMETER.sub("", body).strip():
            raise ValueError("a broken parameter")
        properties = self._schemas.get(name, {}).get("properties")
        schemas = properties if isinstance(properties, dict) else {}
        arguments = {key: _cast(value, schemas.get(key)) for key, value in _XML_PARAMETER.findall(body)}
        return _calls({"name": name, "arguments": arguments})[0]


def _attempt(parse: Callable[..., Parsed], *args: Any) -> Parsed | None:
    try:
        return parse(*args)
    except (ValueError, TypeError, RecursionError):
        return None


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_no_constant)  # Models put real newlines in strings.


def _skip_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, _skip_space(text, start))


def _python_at(text: str, start: int) -> tuple[Any, int]:
    """Llama 3.2's [f(a=1), g()]. It is parsed, never run."""
    for close in re.compile(r"\)\s*\]").finditer(text, start):
        try:
            tree = ast.parse(text[start : close.end()], mode="eval").body
        except (SyntaxError, MemoryError):  # The bracket was inside a string.
            continue
        calls = []
        for call in tree.elts if isinstance(tree, ast.List) else [tree]:
            if not isinstance(call, ast.Call) or call.args or not all(word.arg for word in call.keywords):
                raise ValueError("not a call with named arguments")
            arguments = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
            calls.append({"name": ast.unparse(call.func), "arguments": arguments})
        return calls, close.end()
    raise ValueError("no end")


def _expect(text: str, start: int, tag: str) -> int:
    start = _skip_space(text, start)
    if not text.startswith(tag, start):
        raise ValueError(f"no {tag}")
    return start + len(tag)


def _calls(value: Any) -> list[ToolCall]:
    calls = []
    for item in value if isinstance(value, list) and value else [value]:
        if isinstance(item, dict) and isinstance(item.get("function"), dict):
            item = item["function"]
        if not isinstance(item, dict) or not isinstance(item.get("name"), str) or not item["name"]:
            raise ValueError("no name")
        arguments = item.get("arguments", item.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _DECODER.decode(arguments)
        if not isinstance(arguments, dict) or item.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError("not a call")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (item["name"] + text).encode()  # Raises for an escaped half of a character.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        calls.append(ToolCall(call_id, item["name"], text))
    return calls


def _cast(text: str, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return text
    options = [schema, *schema["anyOf"]] if isinstance(schema.get("anyOf"), list) else [schema]
    kinds = str([option.get("type") for option in options if isinstance(option, dict)])
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    try:  # The template writes scalars as Python does, and the model follows it.
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
