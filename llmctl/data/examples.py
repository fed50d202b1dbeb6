"""What a row asks of the model, and the answer that it expects."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal

from llmctl.core.request import Message, Request
from llmctl.data.conversations import NO_ANSWER, Answer, bad_row
from llmctl.data.objects import Objects
from llmctl.prompts.messages import has_images

TEXT_ONLY = (
    'Rows with only "text" are sent whole and with no template, so an answer inside one reaches the prompt. '
    'If "text" is just the question, pass --prompt-field text.'
)
TEXT_PAIR = '"prompt" goes through the chat template. If TRL trained on these prompt/completion rows, pass --raw.'
WORD_ALIKE = 'Word them alike with --prompt-field, as in "Classify: {text}". If they are already, name their column.'
INCOMPLETE = "incomplete_prompts"  # The code of the error for rows whose prompts would not be those of training.

CaveatCode = Literal[
    "text_only",
    "text_pair",
    "not_sent",
    "wording_guessed",
    "no_image",
    "answer_to_avoid",
    "options_worded",
    "answer_is_index",
    "no_such_option",
    "box_format_guessed",
]


@dataclass(frozen=True)
class Caveat:
    """A warning about a kind of row, which the user should hear once."""

    code: CaveatCode
    text: str
    spoils_prompt: bool = False  # See Example.is_incomplete.


class ReadingVersion(IntEnum):
    """The ways in which releases have read rows. A batch must not mix the answers to two readings of its file.

    A change that makes another request of some rows adds a version, and marks those rows with `Example.read_since`.
    """

    FIRST = 0
    SECOND = 1  # Text-to-SQL, labelled text and "system_prompt" got their right prompts.
    THIRD = 2  # Data stopped being sampling; options, contexts, functions and cells of messages reached the prompt.
    FOURTH = 3  # ms-swift's grounding tags were filled.
    FIFTH = 4  # A bare "text" became a question, for a model that was trained with a template.


@dataclass(frozen=True)
class Keys:
    """Which of a row's fields became what, by their plain names."""

    prompt: tuple[str, ...] = ()
    reference: str | None = None
    settings: tuple[str, ...] = ()
    other: tuple[str, ...] = ()  # Keys that are used in some other way, such as "tools" and "rejected".
    unused: tuple[str, ...] = ()

    @property
    def used(self) -> set[str]:
        return {*self.prompt, *filter(None, [self.reference]), *self.settings, *self.other}


@dataclass(frozen=True)
class Grounding:
    """A row's objects, with its messages and its answer as they were before their tags were filled."""

    objects: Objects
    messages: list[Message]
    answer: Answer
    is_json: bool  # A box stands where JSON has a value.


@dataclass(frozen=True)
class Example:
    """What a row asks, and what it expects."""

    request: Request
    answer: Answer = NO_ANSWER
    later_turns: tuple[str, ...] = ()  # MT-bench: asked one by one, each after the answer to the last.
    model_hint: str | None = None  # A "model" field, which may name a hosted model and not one of ours.
    caveats: tuple[Caveat, ...] = ()
    keys: Keys = Keys()
    grounding: Grounding | None = None  # If it is set, send what `grounding.for_model` returns, and not this example.
    reading: ReadingVersion = ReadingVersion.FIRST  # The earliest version that made this request of the row.
    values: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # The row's, by their plain names.

    @property
    def reference(self) -> str | None:
        """The answer as text, with any calls as JSON."""
        return self.answer.shown

    @property
    def question(self) -> str | None:
        """The last message, if that is plain text."""
        content = self.request.messages[-1]["content"] if self.request.messages else None
        return content if isinstance(content, str) else None

    @property
    def is_incomplete(self) -> bool:
        """Whether no model should be judged by this prompt. `caveat` says why.

        It lacks a part of the row that it needs, or has its parts in a guessed wording, or may hold its own answer.
        """
        return any(caveat.spoils_prompt for caveat in self.caveats)

    @property
    def caveat(self) -> str | None:
        """The text of the most serious caveat, if there is any."""
        most_serious = max(self.caveats, key=lambda caveat: caveat.spoils_prompt, default=None)
        return most_serious.text if most_serious else None

    @property
    def is_text_only(self) -> bool:
        """Whether the row is one finished text, from which no answer has been split off."""
        return self.has_caveat("text_only")

    @property
    def is_text_pair(self) -> bool:
        """Whether the row is a prompt and a completion as plain text, which TRL joins with no template."""
        return self.has_caveat("text_pair")

    def has_caveat(self, code: CaveatCode) -> bool:
        return any(caveat.code == code for caveat in self.caveats)

    def with_caveat(self, caveat: Caveat | None) -> "Example":
        return replace(self, caveats=(*self.caveats, caveat)) if caveat else self

    def without_caveat(self, code: CaveatCode) -> "Example":
        return replace(self, caveats=tuple(caveat for caveat in self.caveats if caveat.code != code))

    def with_question(self, text: str) -> "Example":
        """Returns the example with this text in its last message. What follows an Alpaca instruction is its input."""
        *earlier, last = self.request.messages or []
        last = last | {"content": text}
        if "alpaca" in last:
            instruction = last["alpaca"]["instruction"]
            last["alpaca"] = {"instruction": instruction, "input": text.removeprefix(instruction).lstrip("\n")}
        return replace(self, request=replace(self.request, messages=[*earlier, last]))

    def using(
        self, *, prompt: Iterable[str] = (), settings: Iterable[str] = (), other: Iterable[str] = ()
    ) -> "Example":
        """Returns the example with more of the row's keys noted as used."""
        keys = self.keys
        keys = replace(
            keys, prompt=(*keys.prompt, *prompt), settings=(*keys.settings, *settings), other=(*keys.other, *other)
        )
        return self if keys == self.keys else replace(self, keys=keys)

    def read_since(self, reading: ReadingVersion) -> "Example":
        """Returns the example, with a note that versions before `reading` made another request of its row."""
        return replace(self, reading=max(self.reading, reading))

    def as_question(self) -> "Example":
        """Returns a text-only example with its text as the user's message. Any other example is returned as it is."""
        if not self.is_text_only:
            return self
        request = replace(self.request, prompt=None, messages=[{"role": "user", "content": self.request.prompt}])
        return replace(self, request=request).without_caveat("text_only").read_since(ReadingVersion.FIFTH)

    def as_raw(self) -> "Example":
        """Returns the example with its prompt as raw text, which gets no template.

        Raises RequestError if the prompt is anything more than one text message from the user.
        """
        messages = self.request.messages
        if messages is None:  # The user has now said that the text is meant to go whole.
            return replace(self, caveats=tuple(replace(caveat, spoils_prompt=False) for caveat in self.caveats))
        if len(messages) > 1 or messages[0]["role"] != "user" or self.later_turns or self.request.tools:
            raise bad_row("--raw needs a single prompt, and this row is a conversation.")
        if self.grounding:
            raise bad_row("--raw takes only text, and this row has boxes.")
        if has_images(messages):
            raise bad_row("--raw takes only text, and this row has an image.")
        request = replace(self.request, messages=None, prompt=messages[0]["content"])
        return replace(self, request=request).without_caveat("text_pair")
