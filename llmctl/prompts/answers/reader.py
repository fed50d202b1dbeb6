"""One answer's tokens to events: bytes, then characters, then stops, then reasoning, then tool calls."""

import codecs
from collections.abc import Collection
from typing import TYPE_CHECKING

from llmctl.events import Event, Reasoning, Text
from llmctl.prompts.answers.calls import CallParser
from llmctl.prompts.answers.scan import Finder, Trimmer

if TYPE_CHECKING:
    from llmctl.prompts.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"


def opens_reasoning(prompt: str) -> bool:
    return prompt[-64:].rstrip().endswith(THINK)


class AnswerParser:
    """Splits a chat answer. Reasoning counts only at its start: a <think> later on is ordinary text."""

    def __init__(self, opened: bool, calls: CallParser | None = None) -> None:
        self.calls = calls
        self.thinking = opened
        self._head: str | None = ""  # The answer's start, while it may yet be <think>.
        self._end = Finder([END_THINK])
        self._thought = Trimmer()
        self._after_thought = False

    def feed(self, text: str) -> list[Event]:
        if self._head is not None:
            text, self._head = self._head + text, None
            if text.lstrip().startswith(THINK):
                self.thinking, text = True, text.lstrip().removeprefix(THINK)
            elif THINK.startswith(text.lstrip()):
                self._head = text
                return []
        return self._route(text)

    def close(self, ended: bool) -> list[Event]:
        events = self._route(self._head or "")
        if self.thinking and (thought := self._thought.feed(self._end.held)):
            events.append(Reasoning(thought))
        return events + (self.calls.close(ended) if self.calls else [])

    def _route(self, text: str) -> list[Event]:
        events: list[Event] = []
        if self.thinking:
            thought, end, text = self._end.feed(text)
            events += [Reasoning(thought)] if (thought := self._thought.feed(thought)) else []
            self.thinking, self._after_thought = end is None, True
        if self._after_thought:
            text = text.lstrip()
            self._after_thought = not text
        if text:
            events += self.calls.feed(text) if self.calls else [Text(text)]
        return events


class Reader:
    """Push each token until `finished` or the limit, then close. Work per token does not grow with the text."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        *,
        stop_ids: Collection[int] = (),
        markers: Collection[str] = (),  # End-of-turn markers that are plain text.
        stops: Collection[str] = (),  # The request's own.
        hidden: Collection[int] = (),  # Special tokens that write nothing.
        trim: bool = False,
        drop_space: bool = False,  # The first token's space is not part of the answer.
        parser: AnswerParser | None = None,
    ) -> None:
        self._piece = tokenizer.piece
        self._stop_ids, self._stops, self._hidden = stop_ids, stops, hidden
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._finder = Finder([*stops, *markers])
        self._trim = trim
        self._space = Trimmer(left=trim) if trim or markers else None
        self._drop_space = drop_space
        self._parser = parser
        self._cut = self._closed = False
        self.finished = False
        self.stop_string: str | None = None
        self.reasoning_tokens = 0

    @property
    def called_tools(self) -> bool:
        """Known once closed."""
        return bool(self._parser and self._parser.calls and self._parser.calls.called)

    def push(self, token: int) -> list[Event]:
        if self.finished or token in self._stop_ids:
            self.finished = True
            return []
        piece = b"" if token in self._hidden else self._piece(token)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._until_stop(self._characters.decode(piece))
        if self._parser is None:
            return [Text(text)] if text else []
        was_thinking = self._parser.thinking
        events = self._parser.feed(text)
        self.reasoning_tokens += was_thinking or self._parser.thinking
        if self._parser.calls and self._parser.calls.done:
            self.finished = True
        return events

    def close(self) -> list[Event]:
        """Whatever was held back."""
        if self._closed:
            return []
        self._closed = True
        text = "" if self._cut else self._until_stop(self._characters.decode(b"", final=True))
        held = self._finder.held
        text += self._space.feed(held) if self._space else held
        ended_by_marker = self._cut and self.stop_string is None
        if self._space and not self._trim and not ended_by_marker:
            text += self._space.held
        if self._parser is None:
            return [Text(text)] if text else []
        return self._parser.feed(text) + self._parser.close(self.finished)

    def _until_stop(self, text: str) -> str:
        text, found, _ = self._finder.feed(text)
        if found is not None:
            self.finished = self._cut = True
            self.stop_string = found if found in self._stops else None
        return self._space.feed(text) if self._space else text
