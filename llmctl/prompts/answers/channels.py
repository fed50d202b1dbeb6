"""gpt-oss's harmony format, where an answer is a series of messages and each one's header says what it is.

<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>
"""

import re

from llmctl.core.events import Reasoning, Text
from llmctl.prompts.answers.calls.harmony import HEADS
from llmctl.prompts.answers.reasoning import Lead, ThoughtFormat
from llmctl.prompts.answers.scan import Finder, Trimmer

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
TURN_ENDS = ("<|return|>", "<|call|>")
FINAL = f"{CHANNEL}final{MESSAGE}"
NEXT_MESSAGE = f"{END}{START}assistant"
ANALYSIS = ThoughtFormat(f"{CHANNEL}analysis{MESSAGE}", NEXT_MESSAGE, (START, CHANNEL, CONSTRAIN, MESSAGE, END))

_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=")
_LONGEST_HEADER_CHARS = 200
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def open_header(prompt: str) -> str:
    """Returns as much of a header as a prompt has written for the assistant's open message, with any <|message|>."""
    _, start, message = prompt.rpartition(f"{START}assistant")
    if not start or END in message:
        return ""
    header, marker, _ = message.partition(MESSAGE)
    return header + marker


def lead(header: str, may_think: bool) -> Lead:
    """Returns what a grammar has an answer write between the prompt's open header and its JSON or its call."""
    if ChannelParser(header).thinking:
        return Lead(ANALYSIS, is_open=True, before_value=FINAL)
    if header.endswith(MESSAGE):
        return Lead(before_calls=NEXT_MESSAGE)
    return Lead(ANALYSIS if may_think else None, before_value=FINAL)


class ChannelParser:
    """The ReasoningParser for harmony, in which a message on the analysis channel is reasoning.

    A message to a tool is passed on as text with a header, by which CallParser finds it.
    """

    def __init__(self, header: str = "", constrained: bool = False) -> None:
        """`header` is the prompt's open header. A `constrained` answer is JSON, whose strings may hold the markers."""
        self._constrained = constrained
        self._header: str | None = ""  # The header so far; None inside a message's body.
        self._end_finder = Finder([END] if constrained else [END, START, CHANNEL])  # The model may leave END out.
        self._kinds_written: set[type] = set()
        self.done = False
        # These describe the current message.
        self._kind: type[Reasoning | Text] = Text
        self._is_final = False
        self._has_body = False
        self._thought_trimmer = Trimmer()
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
            body, marker, text = self._end_finder.feed(text)
            events += self._write(body)
            is_inside_json = self._constrained and self._kind is Text and self._has_body
            if marker and is_inside_json:
                events += self._write(marker)
            elif marker == END:
                self.done = self._is_final and self._has_body
                self._header = ""
            elif marker:  # The next header has begun.
                self._header = ""
                text = marker + text
        return events

    def close(self, ended: bool) -> list[Reasoning | Text]:
        if self._header is None:
            return self._write(self._end_finder.held)
        header = self._header.lstrip()
        rest = header.removeprefix(f"{START}assistant")
        is_cut_off_header = not ended and header.startswith(_HEADER_STARTS) and len(rest) < _LONGEST_HEADER_CHARS
        if is_cut_off_header or not rest:
            return []
        self._begin_body(FINAL)  # What looked like a header never became one, so it is the answer.
        return self._write(rest)

    def _read_header(self, text: str) -> tuple[str, str]:
        """Returns what is shown of a header, and the text after it. Both are empty until the header is whole."""
        start = text.lstrip()
        header, marker, body = start.partition(MESSAGE)
        if marker and start.startswith(_HEADER_STARTS):
            return self._begin_body(header), body
        may_be_header = any(start.startswith(first) or first.startswith(start) for first in _HEADER_STARTS)
        if may_be_header:
            self._header = text
            return "", ""
        return self._begin_body(FINAL), text  # An adapter may have learnt to write no header.

    def _begin_body(self, header: str) -> str:
        """Starts a message with this header, and returns what is shown of it: nothing, unless it has a recipient."""
        channel_match = _CHANNEL_NAME.search(header)
        channel = channel_match[1] if channel_match else "final"
        recipient = _RECIPIENT.search(header)
        self._kind = Reasoning if channel == "analysis" and not recipient else Text
        self._is_final = channel == "final" and not recipient
        self._header = None
        self._has_body = False
        self._thought_trimmer = Trimmer()
        if not recipient:
            return ""
        if recipient[1].startswith("functions."):
            return HEADS[0].replace("NAME", recipient[1].removeprefix("functions."))
        return header.removeprefix(f"{START}assistant") + MESSAGE

    def _write(self, text: str) -> list[Reasoning | Text]:
        """Returns the event for some of the current message. A newline parts it from an earlier message of its kind."""
        if self._kind is Reasoning:
            text = self._thought_trimmer.feed(text)
        if not text:
            return []
        gap = "\n" if self._kind in self._kinds_written and not self._has_body else ""
        self._has_body = True
        self._kinds_written.add(self._kind)
        return [self._kind(gap + text)]
