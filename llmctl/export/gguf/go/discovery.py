"""Finds a format's layout and gaps, by having llmctl write prompts for chats whose every text is a marker."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Literal

from llmctl.core.request import Json, Message
from llmctl.export.gguf.go.parts import LAST, Gaps, Layout, ToolLayout, joined, pairs_of, parts_of
from llmctl.export.gguf.go.syntax import python_json
from llmctl.export.gguf.go.tool_styles import STYLES
from llmctl.export.prompt import ExportPrompting
from llmctl.prompts import template

# A chat is spelt with a word for each turn. An assistant's word lists what its turn holds, and "bare" is a call
# with no arguments. Unless it says "ignored", each call gets a result, in a turn that needs no word.
_PLAIN_SAMPLES = (
    "user",
    "user answer",
    "user answer user answer user answer",
    "user answer user answer user",
    "answer user",
    "answer user answer user",
    "user system",
    "user system user",
    "user answer system user",
    "user answer system user answer user",
    "user thought+answer user thought+answer user",
)
_MARKER = re.compile(r"PROBE\d{4}")
_ROLES = ("system", "user")


@dataclass(frozen=True)
class Mode:
    """What, besides the messages, changes the gaps."""

    has_tools: bool = False
    is_thinking_off: bool = False


USUAL = Mode()


def chat_of(spelling: str) -> list[Message]:
    """Returns the chat that is spelt so, with a marker for every text."""
    markers = (f"PROBE{number:04}" for number in count())  # Nine letters and digits, as Mistral's ids must be.
    return [message for word in spelling.split() for message in _messages_of(word, markers)]


def _messages_of(word: str, markers: Iterator[str]) -> list[Message]:
    """Returns the message that one word of a spelling stands for, followed by the results of its calls."""
    if word in _ROLES:
        return [{"role": word, "content": next(markers)}]
    holds = word.split("+")
    message: Message = {"role": "assistant", "content": next(markers) if "answer" in holds else ""}
    if "thought" in holds:
        message["thinking"] = next(markers)
    results = []
    for kind in (kind for kind in holds if kind in ("call", "bare")):
        name = next(markers)
        arguments = {next(markers): next(markers) for _ in range(2 if kind == "call" else 0)}
        call = {"id": next(markers), "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
        results.append({"role": "tool", "content": next(markers), "name": name, "tool_call_id": call["id"]})
    return [message] if "ignored" in holds else [message, *results]


def _sample_tool(name: str) -> Json:
    """Returns a tool with all that the styles spell out, in the order that Ollama keeps."""
    properties = {
        "city": {"type": "string", "description": '城市, as "name": <text>'},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
        "unit": {"type": "string", "description": "Of heat.", "enum": ["C", "F"]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "description": 'A "tool".', "parameters": parameters}}


TOOLS = [_sample_tool("PROBE9001"), _sample_tool("PROBE9002")]


def _call_samples() -> Iterator[str]:
    """Yields chats in which every kind of calling turn has every kind of neighbour."""
    calls = ("call", "bare", "call+bare+call", "bare+bare")
    for thought, answer, call in product(("", "thought+"), ("", "answer+"), calls):
        turn = thought + answer + call
        yield f"user {turn} {turn} thought+answer user {turn} {turn}"
    yield from ("user call answer user call answer", "user call user call user", "user call system user")
    yield from (f"user {call}+ignored user {call}+ignored user" for call in calls)


@contextmanager
def _unlogged() -> Iterator[None]:
    """Keeps a template from warning the user of what it leaves out of a chat that is only a sample."""
    was_disabled = template.logger.disabled
    template.logger.disabled = True
    try:
        yield
    finally:
        template.logger.disabled = was_disabled


class FormatInspector:
    """Has llmctl render sample chats, and reads a prompt format's layout and gaps from the results.

    `added_start` is what Ollama puts before every prompt by itself.
    """

    def __init__(self, prompting: ExportPrompting, added_start: str) -> None:

        self._prompting = prompting
        self._added_start = added_start

    def text(self, chat: Sequence[Message], mode: Mode = USUAL) -> str:
        """Returns what the template must write for a chat, or "" if llmctl refuses the chat."""
        messages = list(chat)
        if messages[-1]["role"] == "assistant":  # Ollama has the model go on with it.
            messages[-1] = messages[-1] | {"prefix": True}
        thinking = False if mode.is_thinking_off else None
        with _unlogged():
            text = self._prompting.text(messages, thinking, TOOLS if mode.has_tools else None)
        return text.removeprefix(self._added_start)

    def is_right(self, layout: Layout, gaps: Gaps, chat: Sequence[Message], mode: Mode) -> bool:
        """Returns whether the template writes llmctl's prompt for a chat, if llmctl takes it."""
        parts = list(parts_of(layout, chat, TOOLS if mode.has_tools else []))
        return self.text(chat, mode) in ("", joined(parts, gaps))

    def gaps(self, layout: Layout, mode: Mode) -> Gaps:
        """Returns the text between each two kinds of part. The first sample chat that shows a gap decides it."""
        samples = [f"{start} {sample}" for sample in _PLAIN_SAMPLES for start in ("", "system")]
        if layout.tools:
            samples += _call_samples()
        gaps: Gaps = {}
        for sample in samples:
            gaps = self._gaps_in(layout, chat_of(sample), mode) | gaps
        return gaps

    def _gaps_in(self, layout: Layout, chat: list[Message], mode: Mode) -> Gaps:
        """Returns the gaps in one chat's prompt, or none if the prompt has other parts than the layout says."""
        parts = list(parts_of(layout, chat, TOOLS if mode.has_tools else []))
        rest = self.text(chat, mode)
        texts = []
        for part in parts:
            gap, found, rest = rest.partition(part.text)
            if not found:
                return {}
            texts.append(gap)
        texts.append(rest)
        if any(map(_MARKER.search, texts)):
            return {}
        return dict(zip(pairs_of(parts), texts, strict=True))

    def plain_layout(self) -> Layout:
        """Returns the layout of chats without tools."""
        chat = chat_of("system user thought+answer user")
        text = self.text(chat)
        system: Literal["in place", "last question", "dropped"] = "in place"
        if self._prompting.spec.strip_system:
            system = "dropped"
        elif text.find(chat[0]["content"]) > text.find(chat[1]["content"]):
            system = "last question"
        trims = self._trims(chat, {"system": (0, "content"), "user": (3, "content"), "assistant": (2, "content")})
        if chat[2]["thinking"] not in text:
            return Layout(system=system, trims=trims)
        return Layout(system=system, thoughts=("",), trims=trims | self._trims(chat, {"thought": (2, "thinking")}))

    def _trims(self, chat: list[Message], places: dict[str, tuple[int, str]]) -> dict[str, str]:
        """Returns what is taken off the ends of the texts at these places: a message's index and a key of it."""

        def is_lost(padding: str, index: int, key: str) -> bool:
            padded = chat[index] | {key: padding + chat[index][key] + padding}
            return self.text([*chat[:index], padded, *chat[index + 1 :]]) == self.text(chat)

        return {
            name: "spaces" if is_lost(" ", *place) else "newlines"
            for name, place in places.items()
            if is_lost("\n", *place)
        }

    def with_tools(self, plain: Layout) -> Layout | None:
        """Returns the layout of all chats, or None if the format describes tools in a way that is not known."""
        chat = chat_of("system user answer user")
        offer = self.text(chat, Mode(has_tools=True))
        style = next((style for style in STYLES if style.text(TOOLS[0]) in offer), None)
        calling = chat_of("user thought+call")
        text = self.text(calling)
        if not style or not text:
            return None
        before, _, after = offer.partition(style.text(TOOLS[0]))
        call = calling[1]["tool_calls"][0]
        first_key = next(iter(call["function"]["arguments"]))
        in_call = {"name": call["function"]["name"], "arguments": first_key, "id": call["id"]}
        in_result = {"result": calling[2]["content"], "result name": in_call["name"], "result id": call["id"]}
        call_fields = _in_order(text, in_call)
        if not call_fields:
            return None
        after_call = text.partition(in_call[call_fields[-1]])[2]

        tools = ToolLayout(
            style=style,
            place=_place_of_tools(chat, before),
            lists_names=TOOLS[0]["function"]["name"] in after,
            arguments=self._argument_style(),
            call_fields=call_fields,
            result_fields=_in_order(after_call, in_result),
            quotes_results=self._quotes_results(calling),
            shows_remarks=self._shows_remarks(),
            one_call_a_turn=self._has_one_call_a_turn(),
        )
        layout = replace(plain, tools=tools, trims={**plain.trims, **self._trims(calling, {"tool": (2, "content")})})
        if calling[1]["thinking"] not in text:
            return layout
        trims = {**layout.trims, **self._trims(calling, {"thought": (1, "thinking")})}
        return replace(layout, thoughts=(*layout.thoughts, LAST), trims=trims)

    def _quotes_results(self, calling: list[Message]) -> bool:
        """Returns whether a result is written as a JSON string. `calling` is a question, a call and its result."""
        question, call, result = calling
        return r"\"quoted\"" in self.text([question, call, result | {"content": 'a "quoted" word'}])

    def _shows_remarks(self) -> bool:
        """Returns whether the prompt keeps what the assistant says beside a call."""
        chat = chat_of("user answer+call")
        return chat[1]["content"] in self.text(chat)

    def _has_one_call_a_turn(self) -> bool:
        """Returns whether the first of two parallel calls gets its result before the second call is written."""
        chat = chat_of("user call+call")
        markers = {"first result": chat[2]["content"], "second call": chat[1]["tool_calls"][1]["function"]["name"]}
        return _in_order(self.text(chat), markers) == ("first result", "second call")

    def _argument_style(self) -> Literal["json", "pairs", "python pairs"]:
        chat = chat_of("user call")
        function = chat[1]["tool_calls"][0]["function"]
        function["arguments"] = {"PROBE9003": True}
        text = self.text(chat)
        if python_json(function["arguments"]) in text:
            return "json"
        return "python pairs" if "True" in text.partition("PROBE9003")[2] else "pairs"


def _place_of_tools(chat: list[Message], text_before: str) -> Literal["start", "first turn", "last question"]:
    """Tells where the tools stand, by which of a chat's system message and first question come before them."""
    if chat[1]["content"] in text_before:
        return "last question"
    return "first turn" if chat[0]["content"] in text_before else "start"


def _in_order(text: str, markers: dict[str, str]) -> tuple[str, ...]:
    """Returns the names of those markers that a text holds, in its order."""
    present = [name for name, marker in markers.items() if marker in text]
    return tuple(sorted(present, key=lambda name: text.index(markers[name])))
