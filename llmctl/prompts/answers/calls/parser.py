"""Finds the tool calls in an answer's text as it streams."""

import re
from collections.abc import Iterator
from contextlib import suppress

from llmctl.core.events import Event, Text, ToolCall
from llmctl.prompts.answers.calls import FORMATS, llama
from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, Parsed, expect
from llmctl.prompts.answers.scan import Finder, Trimmer
from llmctl.prompts.messages import Tools

_NOT_A_CALL = (ValueError, TypeError, RecursionError)  # What reading may raise for text that is not a call.
_CALL_ENDINGS = "}]>`"  # Every format ends a call with one of these characters.


class CallParser:
    """Streams text until something like a call begins. The rest is parsed once it is all there."""

    def __init__(self, tools: Tools, only: CallSyntax | None = None, taught: CallFormat | None = None) -> None:
        """`taught` is the format that the chat template shows.

        `only` is the syntax that a grammar forces. The answer is then either calls in that syntax or JSON, whose
        strings may hold anything, so no opener is looked for inside it.
        """
        self._formats = [form for form in FORMATS if form is taught or not form.only_if_taught]
        self._openers = tuple(dict.fromkeys(form.opener for form in self._formats))
        self._schemas = tools.callable
        self._barred = tools.barred
        self._parallel = tools.parallel
        # An answer that begins in one of these ways may be calls from its first character.
        if only:
            self._starts = tuple(_without_whitespace(start) for name in tools.callable for start in only.starts(name))
        else:
            self._starts = llama.untagged_starts(tools.callable)
        self._head: str | None = ""  # The answer's start, while it may yet become one of `_starts`.
        self._finder = Finder(() if only else self._openers)
        self._trimmer = Trimmer(left=False)
        self._call_text = ""  # Everything from the first sign of a call on.
        self.done = False  # Only one call is wanted, and it is whole.
        self.called = False

    def feed(self, text: str) -> list[Event]:
        """Takes the answer's next text, and returns whatever is now known to come before any call."""
        if self._head is not None:
            text = self._head + text
            self._head = None
            head = _without_whitespace(text)
            if head.startswith(self._starts):
                self._call_text = text
                text = ""
            elif any(start.startswith(head) for start in self._starts):
                self._head = text
                return []
        ready = ""
        if self._call_text:
            self._call_text += text
        else:
            before, opener, after = self._finder.feed(text)
            ready = self._trimmer.feed(before)
            self._call_text = (opener or "") + after
        if self._call_text and not self._parallel and _may_end_call(text):
            self.done = any(isinstance(part, ToolCall) for part in self._parts(ended=False))
        return [Text(ready)] if ready else []

    def close(self, ended: bool) -> list[Event]:
        """Returns the calls, and the text that was held back. `ended` means that the model was not cut off."""
        parts = list(self._parts(ended))
        self.called = any(isinstance(part, ToolCall) for part in parts)
        if not self.called:
            text = (self._head or "") + self._trimmer.held + self._finder.held + self._call_text
            return [Text(text)] if text else []
        events: list[Event] = []
        gap = self._trimmer.held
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
        """Yields the calls in the held text, and the texts between them, in order."""
        text = self._call_text
        position = 0
        if not text.startswith(self._openers):
            while parsed := self._read_untagged(position):
                calls, position = parsed
                yield from calls
        for opener in re.finditer("|".join(map(re.escape, self._openers)), text):
            if opener.start() < position:  # This opener is inside a call that has been read.
                continue
            if parsed := self._read_tagged(opener, ended):
                yield text[position : opener.start()]
                calls, position = parsed
                yield from calls
        yield text[position:]

    def _read_untagged(self, start: int) -> Parsed | None:
        with suppress(*_NOT_A_CALL):
            return llama.read_untagged(self._call_text, start, self._schemas)
        return None

    def _read_tagged(self, opener: re.Match[str], ended: bool) -> Parsed | None:
        """Returns the calls after an opener, in the first format that fits; None if none fits, or a call is barred."""
        for form in self._formats:
            if form.opener != opener[0]:
                continue
            with suppress(*_NOT_A_CALL):
                calls, end = form.read(self._call_text, opener.end(), self._schemas)
                if any(call.name in self._barred for call in calls):
                    return None
                # Some models leave out the closer before another call, or at the end of their turn.
                after = self._call_text[end:].lstrip()
                may_lack_closer = after.startswith(form.opener) or (ended and not after)
                if form.closer and not may_lack_closer:
                    end = expect(self._call_text, end, form.closer)
                return calls, end
        return None


def _may_end_call(new_text: str) -> bool:
    """Returns whether the held text is worth parsing again. The new text is empty if the head has just been held."""
    return not new_text or any(character in new_text for character in _CALL_ENDINGS)


def _without_whitespace(text: str) -> str:
    return "".join(text.split())
