"""Reasoning between two markers at the start of an answer, as each family writes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from llmctl.core.events import Reasoning, Text
from llmctl.core.request import Message
from llmctl.prompts.answers.scan import Finder, Trimmer
from llmctl.prompts.messages import IMAGE


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str
    markers: tuple[str, ...]  # Their parts that a tokenizer may have as special tokens.


@dataclass(frozen=True)
class Lead:
    """What comes before the JSON or the calls in an answer that is held to a grammar."""

    thought: ThoughtFormat | None = None  # None leaves no room for one.
    is_open: bool = False  # The prompt began the thought.
    before_value: str = ""
    before_calls: str = ""


THINK = ThoughtFormat("<think>", "</think>", ("<think>", "</think>"))  # Qwen, DeepSeek, GLM and most others.
GEMMA = ThoughtFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))
MISTRAL = ThoughtFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))


def opens_reasoning(prompt: str, thought: ThoughtFormat = THINK) -> bool:
    return prompt[-64:].rstrip().endswith(thought.opener)


def open_thought(prompt: str, messages: Sequence[Message], formats: Iterable[ThoughtFormat]) -> ThoughtFormat | None:
    """The thought that a prompt ends inside. An opener that is a user's words, or comes before them, opens none."""
    turn = _assistants_turn(prompt, messages)
    for form in formats:
        _, opener, thought = turn.rpartition(form.opener)
        if opens_reasoning(prompt, form) or (opener and form.closer not in thought):
            return form
    return None


def _assistants_turn(prompt: str, messages: Sequence[Message]) -> str:
    """What follows the last message of anyone else; nothing, if the template rewrote that message."""
    prefilled = 0
    for message in reversed(messages):
        text = message["content"].rpartition(IMAGE)[2].strip()
        if message["role"] != "assistant":
            start = prompt.rfind(text, 0, len(prompt) - prefilled)
            return prompt[start + len(text) :] if start >= 0 else ""
        prefilled += len(text) + len(message.get("reasoning_content", "").strip())
    return ""


class ReasoningParser(Protocol):
    """Splits an answer into reasoning and text. The result does not depend on where the pieces were cut."""

    done: bool  # The answer has ended, though no end-of-turn token came.

    @property
    def thinking(self) -> bool: ...

    def feed(self, text: str) -> list[Reasoning | Text]: ...

    def close(self, ended: bool) -> list[Reasoning | Text]: ...


class ThoughtParser:
    """Reasoning counts only at the answer's start: an opener later on is ordinary text."""

    done = False

    def __init__(self, formats: Iterable[ThoughtFormat], opened: ThoughtFormat | None = None) -> None:
        """`opened` is the thought that the prompt ends inside."""
        self._formats = (opened,) if opened else tuple(formats)
        self.thinking = opened is not None
        self._head: str | None = ""  # The answer's start, while it may yet be an opener.
        self._end = Finder([opened.closer] if opened else [])
        self._thought = Trimmer()
        self._after_thought = False

    def feed(self, text: str) -> list[Reasoning | Text]:
        if self._head is not None:
            text, self._head = self._head + text, None
            start = text.lstrip()
            if form := next((form for form in self._formats if start.startswith(form.opener)), None):
                self.thinking, self._end, text = True, Finder([form.closer]), start.removeprefix(form.opener)
            elif any(form.opener.startswith(start) for form in self._formats):
                self._head = text
                return []
        return self._route(text)

    def close(self, ended: bool) -> list[Reasoning | Text]:
        events = self._route(self._head or "")
        if self.thinking and (thought := self._thought.feed(self._end.held)):
            events.append(Reasoning(thought))
        return events

    def _route(self, text: str) -> list[Reasoning | Text]:
        events: list[Reasoning | Text] = []
        if self.thinking:
            thought, end, text = self._end.feed(text)
            events += [Reasoning(thought)] if (thought := self._thought.feed(thought)) else []
            self.thinking, self._after_thought = end is None, True
        if self._after_thought:
            text = text.lstrip()
            self._after_thought = not text
        return [*events, Text(text)] if text else events
