"""gpt-oss's harmony format, where an answer is a series of messages and each one's header says what it is.

<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>
"""

import re

from llmctl.core.events import Reasoning, Text
from llmctl.prompts.answers.calls.harmony import HEADS
from llmctl.prompts.answers.reasoning import Lead, ThoughtFormat
from llmctl.prompts.answers.scan import Finder, Trimmer

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
TURN_ENDS = ("<|return|>", "<|call|>")
FINAL = f"{CHANNEL}final{MESSAGE}"
NEXT_MESSAGE = f"{END}{START}assistant"
ANALYSIS = ThoughtFormat(f"{CHANNEL}analysis{MESSAGE}", NEXT_MESSAGE, (START, CHANNEL, CONSTRAIN, MESSAGE, END))

_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=")
_LONGEST_HEADER = 200  # Characters.
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def open_header(prompt: str) -> str:
    """As much of a header as the prompt has written for the assistant's last message, <|message|> included."""
    _, start, message = prompt.rpartition(f"{START}assistant")
    return "".join(message.partition(MESSAGE)[:2]) if start and END not in message else ""


def lead(header: str, may_think: bool) -> Lead:
    """How an answer that is held to a grammar gets from the prompt's open header to its JSON or its call."""
    if ChannelParser(header).thinking:
        return Lead(ANALYSIS, is_open=True, before_value=FINAL)
    if header.endswith(MESSAGE):
        return Lead(before_calls=NEXT_MESSAGE)
    return Lead(ANALYSIS if may_think else None, before_value=FINAL)


class ChannelParser:
    """A message on the analysis channel is reasoning. One to a tool keeps a header, by which CallParser finds it."""

    def __init__(self, header: str = "", constrained: bool = False) -> None:
        """`header` is the prompt's open one. A `constrained` answer is JSON, whose strings may hold the markers."""
        self._constrained = constrained
        self._header: str | None = ""  # None inside a message's body.
        self._end = Finder([END] if constrained else [END, START, CHANNEL])  # The model may leave <|end|> out.
        self._kind: type[Reasoning | Text] = Text
        self._written: set[type] = set()  # The kinds of the messages so far.
        self._is_final = self._has_body = False
        self._thought = Trimmer()
        self.done = False
        self.feed(header)

    @property
    def thinking(self) -> bool:
        return self._header is None and self._kind is Reasoning

    def feed(self, text: str) -> list[Reasoning | Text]:
        events: list[Reasoning | Text] = []
        while text and not self.done:
            if self._header is not None:
                shown, text = self._read_header(self._header + text)
                events += self._write(shown)
                continue
            body, marker, text = self._end.feed(text)
            events += self._write(body)
            if marker and self._constrained and self._kind is Text and self._has_body:
                events += self._write(marker)
            elif marker:
                self.done = marker == END and self._is_final and self._has_body
                self._header, text = "", text if marker == END else marker + text
        return events

    def close(self, ended: bool) -> list[Reasoning | Text]:
        if self._header is None:
            return self._write(self._end.held)
        rest = self._header.lstrip().removeprefix(f"{START}assistant")
        was_cut_off = not ended and self._header.lstrip().startswith(_HEADER_STARTS) and len(rest) < _LONGEST_HEADER
        if was_cut_off or not rest:
            return []
        self._begin_body(FINAL)
        return self._write(rest)

    def _read_header(self, text: str) -> tuple[str, str]:
        """What is shown of the header, and the text that follows it. Both are empty until it is whole."""
        start = text.lstrip()
        header, marker, body = start.partition(MESSAGE)
        if marker and start.startswith(_HEADER_STARTS):
            return self._begin_body(header), body
        if any(start.startswith(first) or first.startswith(start) for first in _HEADER_STARTS):
            self._header = text
            return "", ""
        return self._begin_body(FINAL), text  # An adapter may have learnt to write no header.

    def _begin_body(self, header: str) -> str:
        """Returns what is shown of the header."""
        channel, recipient = _CHANNEL_NAME.search(header), _RECIPIENT.search(header)
        name = channel[1] if channel else "final"
        self._kind = Reasoning if name == "analysis" and not recipient else Text
        self._is_final = name == "final" and not recipient
        self._header, self._has_body, self._thought = None, False, Trimmer()
        if recipient and recipient[1].startswith("functions."):
            return HEADS[0].replace("NAME", recipient[1].removeprefix("functions."))
        return header.removeprefix(f"{START}assistant") + MESSAGE if recipient else ""

    def _write(self, text: str) -> list[Reasoning | Text]:
        if self._kind is Reasoning:
            text = self._thought.feed(text)
        if not text:
            return []
        gap = "\n" if self._kind in self._written and not self._has_body else ""
        self._has_body = True
        self._written.add(self._kind)
        return [self._kind(gap + text)]
