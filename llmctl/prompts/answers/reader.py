"""Turns one answer's tokens into events, in steps: bytes, characters, stops, reasoning, and then tool calls."""

import codecs
from collections.abc import Collection
from itertools import islice
from typing import TYPE_CHECKING

from llmctl.core.events import Event, Reasoning, Text
from llmctl.prompts.answers.calls.parser import CallParser
from llmctl.prompts.answers.reasoning import ReasoningParser
from llmctl.prompts.answers.scan import Finder, Trimmer

if TYPE_CHECKING:
    from llmctl.prompts.tokenizer import Tokenizer

_NAMED_TOKENS = 3  # The most hidden tokens that a warning names.


class AnswerParser:
    """Splits a chat answer into reasoning and text, and looks for calls in the text."""

    def __init__(self, reasoning: ReasoningParser, calls: CallParser | None = None) -> None:
        self.reasoning = reasoning
        self.calls = calls

    def feed(self, text: str) -> list[Event]:
        return self._with_calls(self.reasoning.feed(text))

    def close(self, ended: bool) -> list[Event]:
        """Returns the events that were held back. `ended` means that the model ended its turn, and was not cut off."""
        events = self._with_calls(self.reasoning.close(ended))
        if self.calls:
            events += self.calls.close(ended)
        return events

    def _with_calls(self, parts: list[Reasoning | Text]) -> list[Event]:
        events: list[Event] = []
        for part in parts:
            if self.calls and isinstance(part, Text):
                events += self.calls.feed(part.text)
            else:
                events.append(part)
        return events


class Reader:
    """Reads one answer. Push each token until `finished` or the length limit, and then call `close`.

    The work for each token does not grow with the text.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        *,
        stop_ids: Collection[int] = (),
        markers: Collection[str] = (),  # End-of-turn markers that are plain text.
        stops: Collection[str] = (),  # The request's stop strings.
        hidden: Collection[int] = (),  # Special tokens that write nothing.
        trim: bool = False,  # Whitespace around the answer is dropped.
        continues_answer: bool = False,  # The prompt holds the answer's start, so only its end is trimmed.
        drop_space: bool = False,  # The first token's space is not part of the answer.
        parser: AnswerParser | None = None,
        ignore_eos: bool = False,
    ) -> None:
        self._piece = tokenizer.piece
        self.stop_ids = stop_ids
        self._stops = stops
        self._hidden = hidden
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._finder = Finder([*stops, *markers])
        self._trim = trim
        # Even without `trim`, whitespace is held back in case a marker follows it, since it then belongs to the marker.
        self._trimmer = Trimmer(left=trim and not continues_answer) if trim or markers else None
        self._drop_space = drop_space
        self._parser = parser
        self._ignore_eos = ignore_eos
        self._silent_tokens: dict[int, None] = {}  # The tokens that wrote nothing, in order.
        self._has_answer = False  # Something other than reasoning and whitespace has been written.
        self._found_stop_text = False  # A stop string or a marker has been found.
        self._closed = False
        self.finished = False
        self.stop_string: str | None = None
        self.reasoning_tokens = 0

    @property
    def called_tools(self) -> bool:
        """Whether the answer holds a tool call. This is known only after `close`."""
        return bool(self._parser and self._parser.calls and self._parser.calls.called)

    def push(self, token: int) -> list[Event]:
        """Takes the answer's next token, and returns the events that it completes."""
        if self.finished or token in self.stop_ids:
            self.finished = True
            return []
        piece = b"" if token in self._hidden else self._piece(token)
        if not piece:
            self._silent_tokens[token] = None
        if self._drop_space and piece:
            piece = piece.removeprefix(b" ")
            self._drop_space = False
        text = self._until_stop(self._utf8_decoder.decode(piece))
        if self._parser is None:
            return self._note_answer([Text(text)] if text else [])
        reasoning = self._parser.reasoning
        calls = self._parser.calls
        was_thinking = reasoning.thinking
        events = self._parser.feed(text)
        if was_thinking or reasoning.thinking:
            self.reasoning_tokens += 1
        if (reasoning.done and not self._ignore_eos) or (calls and calls.done):
            self.finished = True
        return self._note_answer(events)

    def close(self) -> list[Event]:
        """Ends the answer, and returns the events that were held back."""
        if self._closed:
            return []
        self._closed = True
        text = "" if self._found_stop_text else self._until_stop(self._utf8_decoder.decode(b"", final=True))
        held = self._finder.held
        text += self._trimmer.feed(held) if self._trimmer else held
        ended_by_marker = self._found_stop_text and self.stop_string is None
        if self._trimmer and not self._trim and not ended_by_marker:
            text += self._trimmer.held
        if self._parser is None:
            return self._note_answer([Text(text)] if text else [])
        return self._note_answer(self._parser.feed(text) + self._parser.close(self.finished))

    def warning(self, cut_off: bool) -> str | None:
        """Returns a warning, after `close`, if hidden tokens left the answer empty or may be why it never ended."""
        if not self._silent_tokens or (self._has_answer and not cut_off) or self._ignore_eos:
            return None
        first_tokens = islice(self._silent_tokens, _NAMED_TOKENS)
        pieces = {token: self._piece(token).decode(errors="replace") for token in first_tokens}
        names = ", ".join(piece or f"id {token} (which has no text)" for token, piece in pieces.items())
        if cut_off and (self._has_answer or self.reasoning_tokens):
            fix = "If the answer should have ended there, check --template and --tokenizer, or name it in --stop."
            return f"The answer was cut off, after running on past the hidden token {names}. {fix}"
        fix = "Check --template and --tokenizer"
        if any(pieces.values()):
            fix += "; a request with skip_special_tokens false shows them"
        return f"The answer is empty, as it has only hidden tokens: {names}. {fix}."

    def _note_answer(self, events: list[Event]) -> list[Event]:
        """Notes whether the events hold any of the answer, and returns them."""
        self._has_answer = self._has_answer or any(map(_is_answer, events))
        return events

    def _until_stop(self, text: str) -> str:
        """Returns the text that is safe to pass on, and finishes the answer at any stop string or marker."""
        text, stop, _ = self._finder.feed(text)
        if stop is not None:
            self.finished = True
            self._found_stop_text = True
            self.stop_string = stop if stop in self._stops else None
        return self._trimmer.feed(text) if self._trimmer else text


def _is_answer(event: Event) -> bool:
    if isinstance(event, Text):
        return not event.text.isspace()
    return not isinstance(event, Reasoning)
