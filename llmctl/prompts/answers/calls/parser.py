"""Finds the tool calls in an answer's text as it streams."""

import re
from collections.abc import Iterator
from contextlib import suppress

from llmctl.core.events import Event, Text, ToolCall
from llmctl.prompts.answers.calls import FORMATS, llama
from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, Parsed, expect
from llmctl.prompts.answers.scan import Finder, Trimmer
from llmctl.prompts.messages import Tools

_NOT_A_CALL = (ValueError, TypeError, RecursionError)


class CallParser:
    """Streams text until something like a call begins. The rest is parsed once it is all there."""

    def __init__(self, tools: Tools, only: CallSyntax | None = None, taught: CallFormat | None = None) -> None:
        """With `only`, the answer is either calls in that syntax or JSON, whose strings may hold anything."""
        self._formats = [form for form in FORMATS if form is taught or not form.only_if_taught]
        self._openers = tuple(dict.fromkeys(form.opener for form in self._formats))
        self._schemas, self._barred = tools.callable, tools.barred
        self._parallel = tools.parallel
        self._starts = llama.untagged_starts(tools.callable)
        if only:
            self._starts = tuple(_squeezed(start) for name in tools.callable for start in only.starts(name))
        self._head: str | None = ""  # The answer's start, while it may yet be one of those.
        self._finder = Finder(() if only else self._openers)
        self._space = Trimmer(left=False)
        self._rest = ""
        self.done = False  # Only one call is wanted, and it is whole.
        self.called = False

    def feed(self, text: str) -> list[Event]:
        ready = ""
        if self._head is not None:
            text, self._head = self._head + text, None
            squeezed = _squeezed(text)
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
        if not text.startswith(self._openers):
            while parsed := self._untagged(start):
                yield from parsed[0]
                start = parsed[1]
        for opener in re.finditer("|".join(map(re.escape, self._openers)), text):
            if opener.start() >= start and (parsed := self._tagged(opener, ended)):
                yield text[start : opener.start()]
                yield from parsed[0]
                start = parsed[1]
        yield text[start:]

    def _untagged(self, start: int) -> Parsed | None:
        with suppress(*_NOT_A_CALL):
            return llama.read_untagged(self._rest, start, self._schemas)
        return None

    def _tagged(self, opener: re.Match[str], ended: bool) -> Parsed | None:
        for form in (form for form in self._formats if form.opener == opener[0]):
            with suppress(*_NOT_A_CALL):
                calls, end = form.read(self._rest, opener.end(), self._schemas)
                if any(call.name in self._barred for call in calls):
                    return None
                after = self._rest[end:].lstrip()
                is_closed = after.startswith(form.opener) or (ended and not after)  # Some models leave out closers.
                return calls, expect(self._rest, end, form.closer) if form.closer and not is_closed else end
        return None


def _squeezed(text: str) -> str:
    return "".join(text.split())
