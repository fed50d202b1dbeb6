"""One answer's tokens to events: bytes, then characters, then stops, then reasoning, then tool calls."""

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

_NAMED_TOKENS = 3  # In a warning.


class AnswerParser:
    """Splits a chat answer into reasoning and text, and looks for calls in the text."""

    def __init__(self, reasoning: ReasoningParser, calls: CallParser | None = None) -> None:
        self.reasoning, self.calls = reasoning, calls

    def feed(self, text: str) -> list[Event]:
        return self._with_calls(self.reasoning.feed(text))

    def close(self, ended: bool) -> list[Event]:
        """`ended`: the model finished its turn, and was not cut off."""
        return self._with_calls(self.reasoning.close(ended)) + (self.calls.close(ended) if self.calls else [])

    def _with_calls(self, parts: list[Reasoning | Text]) -> list[Event]:
        events: list[Event] = []
        for part in parts:
            events += self.calls.feed(part.text) if self.calls and isinstance(part, Text) else [part]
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
        goes_on: bool = False,  # The prompt holds the answer's start, so only its end is trimmed.
        drop_space: bool = False,  # The first token's space is not part of the answer.
        parser: AnswerParser | None = None,
        ignore_eos: bool = False,
    ) -> None:
        self._piece = tokenizer.piece
        self.stop_ids, self._stops, self._hidden = stop_ids, stops, hidden
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._finder = Finder([*stops, *markers])
        self._trim = trim
        self._space = Trimmer(left=trim and not goes_on) if trim or markers else None
        self._drop_space = drop_space
        self._parser = parser
        self._ignore_eos = ignore_eos
        self._unshown: dict[int, None] = {}  # The tokens that wrote nothing, in order.
        self._has_answer = False
        self._cut = self._closed = False
        self.finished = False
        self.stop_string: str | None = None
        self.reasoning_tokens = 0

    @property
    def called_tools(self) -> bool:
        """Known once closed."""
        return bool(self._parser and self._parser.calls and self._parser.calls.called)

    def push(self, token: int) -> list[Event]:
        if self.finished or token in self.stop_ids:
            self.finished = True
            return []
        piece = b"" if token in self._hidden else self._piece(token)
        if not piece:
            self._unshown[token] = None
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._until_stop(self._characters.decode(piece))
        if self._parser is None:
            return self._noting([Text(text)] if text else [])
        reasoning, calls = self._parser.reasoning, self._parser.calls
        was_thinking = reasoning.thinking
        events = self._parser.feed(text)
        self.reasoning_tokens += was_thinking or reasoning.thinking
        if (reasoning.done and not self._ignore_eos) or (calls and calls.done):
            self.finished = True
        return self._noting(events)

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
            return self._noting([Text(text)] if text else [])
        return self._noting(self._parser.feed(text) + self._parser.close(self.finished))

    def warning(self, cut_off: bool) -> str | None:
        """Known once closed: what was hidden, if that left the answer empty or may be why it never ended."""
        if not self._unshown or (self._has_answer and not cut_off) or self._ignore_eos:
            return None
        pieces = {token: self._piece(token).decode(errors="replace") for token in islice(self._unshown, _NAMED_TOKENS)}
        names = ", ".join(piece or f"id {token} (which has no text)" for token, piece in pieces.items())
        if cut_off and (self._has_answer or self.reasoning_tokens):
            fix = "If the answer should have ended there, check --template and --tokenizer, or name it in --stop."
            return f"The answer was cut off, after running on past the hidden token {names}. {fix}"
        fix = "Check --template and --tokenizer"
        if any(pieces.values()):
            fix += "; a request with skip_special_tokens false shows them"
        return f"The answer is empty, as it has only hidden tokens: {names}. {fix}."

    def _noting(self, events: list[Event]) -> list[Event]:
        self._has_answer = self._has_answer or any(map(_is_answer, events))
        return events

    def _until_stop(self, text: str) -> str:
        text, found, _ = self._finder.feed(text)
        if found is not None:
            self.finished = self._cut = True
            self.stop_string = found if found in self._stops else None
        return self._space.feed(text) if self._space else text


def _is_answer(event: Event) -> bool:
    return not event.text.isspace() if isinstance(event, Text) else not isinstance(event, Reasoning)
