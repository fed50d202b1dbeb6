"""An answer's confidence: the probability that the model writes exactly that answer, and then ends its turn.

It is the product of the probabilities of the answer's tokens. They are the model's own, before any temperature,
penalty or grammar. Reasoning counts as a part of the prompt, since many thoughts lead to the same answer.
"""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from llmctl.core.events import Confidence, Event, Text, TokenScore, ToolCall
from llmctl.data.answer_kinds import parsed

# A string, a punctuation mark, or a number or a word such as null.
_JSON_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*"|[{}\[\],:]|[^\s{}\[\],:"]+')
_JSON_START = re.compile(rb"[{\[]")


class AnswerTokens:
    """Collects the scores of the tokens that write an answer, leaving out those of its reasoning."""

    def __init__(self) -> None:
        self._tokens: list[TokenScore] = []
        self._texts: list[str] = []
        self._has_reasoning = False
        self._has_answer = False  # Text or a tool call has been written.

    def add_token(self, token: TokenScore, is_reasoning: bool) -> None:
        if not is_reasoning:
            self._tokens.append(token)
            return
        self._has_reasoning = True
        if not self._has_answer:
            self._tokens.clear()  # They began the marker that opens the reasoning.

    def add_events(self, events: Sequence[Event]) -> None:
        """Takes the events that the tokens have become."""
        self._texts += [event.text for event in events if isinstance(event, Text)]
        self._has_answer |= any(isinstance(event, Text | ToolCall) for event in events)

    def confidence(self) -> Confidence:
        """Returns the answer's confidence. It is 0 if nothing was written, or only reasoning."""
        if not self._tokens or (self._has_reasoning and not self._has_answer):
            return Confidence(0.0)
        return confidence_of("".join(self._texts), self._tokens)


def confidence_of(text: str, tokens: Sequence[TokenScore]) -> Confidence:
    """Returns the confidence of an answer's text. `tokens` are those that wrote it, with the one that ended it."""
    return Confidence(_probability(tokens), _field_confidences(text.strip(), tokens))


def _probability(tokens: Sequence[TokenScore]) -> float:
    return math.exp(math.fsum(token.logprob or 0 for token in tokens))


def _field_confidences(text: str, tokens: Sequence[TokenScore]) -> dict[str, float] | None:
    """Returns the probability of each value's tokens by the value's path, or None unless the answer is JSON."""
    if not isinstance(parsed(text, fenced=True), dict | list):
        return None
    answer = text.encode(errors="replace")
    offset = b"".join(token.piece for token in tokens).find(answer)
    if offset < 0:  # The text is not what the tokens spell, as when they hold half of a character.
        return None
    token_ends = list(accumulate(len(token.piece) for token in tokens))
    confidences = {}
    for span in _JsonSpans(answer).spans:
        first = bisect_right(token_ends, offset + span.start)
        last = bisect_left(token_ends, offset + span.end)
        confidences[span.path] = _probability(tokens[first : last + 1])
    return confidences or None


@dataclass
class _Span:
    """The bytes that decide a value of a JSON text."""

    path: str  # As in "items[0].price".
    start: int
    end: int = 0


class _JsonSpans:
    """Finds the span of every value inside a valid JSON object or list, in the order in which they begin.

    A span begins with the space before its value, since the token with that space may choose the value's type.
    A number's span includes the byte after it, since only that byte tells 12 from 123.
    """

    def __init__(self, text: bytes) -> None:
        opening = _JSON_START.search(text)
        self._lexemes = list(_JSON_LEXEME.finditer(text, opening.start() if opening else 0))
        self._position = 0
        self.spans: list[_Span] = []
        self._read_value("")

    def _take(self) -> bytes:
        self._position += 1
        return self._lexemes[self._position - 1][0]

    def _taken_end(self) -> int:
        return self._lexemes[self._position - 1].end()

    def _read_value(self, path: str) -> None:
        first = self._take()
        if first not in (b"{", b"["):
            return
        index = 0
        while self._lexemes[self._position][0] not in (b"}", b"]"):
            if index:
                self._take()  # The comma.
            self._read_member(self._read_key(path) if first == b"{" else f"{path}[{index}]")
            index += 1
        self._take()

    def _read_key(self, parent: str) -> str:
        """Reads a key and its colon, and returns the path of the key's value."""
        key: str = json.loads(self._take())
        self._take()
        return f"{parent}.{key}" if parent else key

    def _read_member(self, path: str) -> None:
        span = _Span(path, start=self._taken_end())
        self.spans.append(span)
        self._read_value(path)
        span.end = self._taken_end()
        is_number = self._lexemes[self._position - 1][0][-1:].isdigit()
        if is_number:
            span.end += 1
