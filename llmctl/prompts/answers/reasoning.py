"""Finds the reasoning between two markers at the start of an answer, as each family writes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from llmctl.core.events import Reasoning, Text
from llmctl.core.request import Message
from llmctl.prompts.answers.scan import Finder, Trimmer
from llmctl.prompts.messages import IMAGE

_PROMPT_END_CHARS = 64  # Enough for an opener and the whitespace after it.


@dataclass(frozen=True)
class ThoughtFormat:
    """The texts that a family writes before and after its reasoning."""

    opener: str
    closer: str
    markers: tuple[str, ...]  # The parts of those texts that a tokenizer may have as special tokens.


@dataclass(frozen=True)
class Lead:
    """What comes before the JSON or the calls in an answer that is held to a grammar."""

    thought: ThoughtFormat | None = None  # None leaves no room for a thought.
    is_open: bool = False  # The prompt began the thought.
    before_value: str = ""
    before_calls: str = ""


THINK = ThoughtFormat("<think>", "</think>", ("<think>", "</think>"))  # Qwen, DeepSeek, GLM and most others.
GEMMA = ThoughtFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))
MISTRAL = ThoughtFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))


def opens_reasoning(prompt: str, thought: ThoughtFormat = THINK) -> bool:
    """Returns whether a prompt ends with the opener of a thought."""
    return prompt[-_PROMPT_END_CHARS:].rstrip().endswith(thought.opener)


def open_thought(prompt: str, messages: Sequence[Message], formats: Iterable[ThoughtFormat]) -> ThoughtFormat | None:
    """Returns the format of the thought that a prompt ends inside, if any.

    An opener counts only in the assistant's last turn, and not in or before a user's words.
    """
    turn = _assistants_turn(prompt, messages)
    for form in formats:
        _, opener, thought = turn.rpartition(form.opener)
        if opens_reasoning(prompt, form) or (opener and form.closer not in thought):
            return form
    return None


def _assistants_turn(prompt: str, messages: Sequence[Message]) -> str:
    """Returns the part of a prompt after the last message that is not the assistant's.

    It is "" if the template rewrote that message, which then cannot be found.
    """
    prefilled = 0  # The length of the assistant's own texts at the prompt's end, which the search must skip.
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
    """The ReasoningParser for a thought between two markers. An opener counts only at the answer's start."""

    done = False

    def __init__(self, formats: Iterable[ThoughtFormat], opened: ThoughtFormat | None = None) -> None:
        """`opened` is the thought that the prompt ends inside."""
        self._formats = (opened,) if opened else tuple(formats)
        self.thinking = opened is not None
        self._head: str | None = ""  # The answer's start, while it may yet be an opener.
        self._closer_finder = Finder([opened.closer] if opened else [])
        self._thought_trimmer = Trimmer()
        self._after_thought = False

    def feed(self, text: str) -> list[Reasoning | Text]:
        if self._head is not None:
            text = self._head + text
            self._head = None
            start = text.lstrip()
            opened = next((form for form in self._formats if start.startswith(form.opener)), None)
            if opened:
                self.thinking = True
                self._closer_finder = Finder([opened.closer])
                text = start.removeprefix(opened.opener)
            elif any(form.opener.startswith(start) for form in self._formats):
                self._head = text
                return []
        return self._split(text)

    def close(self, ended: bool) -> list[Reasoning | Text]:
        events = self._split(self._head or "")
        if self.thinking:
            thought = self._thought_trimmer.feed(self._closer_finder.held)
            if thought:
                events.append(Reasoning(thought))
        return events

    def _split(self, text: str) -> list[Reasoning | Text]:
        """Returns text as reasoning up to the thought's closer, and as the answer after it, less the space between."""
        events: list[Reasoning | Text] = []
        if self.thinking:
            thought, closer, text = self._closer_finder.feed(text)
            thought = self._thought_trimmer.feed(thought)
            if thought:
                events.append(Reasoning(thought))
            self.thinking = closer is None
            self._after_thought = True
        if self._after_thought:
            text = text.lstrip()
            self._after_thought = not text
        if text:
            events.append(Text(text))
        return events
