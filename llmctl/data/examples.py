"""What a row asks of the model, and the answer that it expects."""

from dataclasses import dataclass, replace
from typing import Literal

from llmctl.data.conversations import NO_ANSWER, Answer, bad_row
from llmctl.prompts.messages import has_images
from llmctl.request import Request

TEXT_ONLY = (
    'Rows with only "text" are sent whole and with no template, so an answer inside one reaches the prompt. '
    'If "text" is just the question, pass --prompt-field text.'
)
TEXT_PAIR = '"prompt" goes through the chat template. If TRL trained on these prompt/completion rows, pass --raw.'


@dataclass(frozen=True)
class Caveat:
    """Something about a kind of row that the user should hear once."""

    code: Literal["text_only", "text_pair", "not_sent", "no_image", "answer_to_avoid"]
    text: str
    spoils_prompt: bool = False  # A part that the prompt needs is not sent, or the answer is inside it.


@dataclass(frozen=True)
class Keys:
    """Which of a row's fields became what."""

    prompt: tuple[str, ...] = ()
    reference: str | None = None
    unused: tuple[str, ...] = ()
    is_corrected: bool = False  # 0.1.0 made another prompt of the row, so its answers must not be added to.


@dataclass(frozen=True)
class Example:
    """What a row asks, and what it expects."""

    request: Request
    answer: Answer = NO_ANSWER
    later_turns: tuple[str, ...] = ()  # MT-bench: asked one by one, each after the answer to the last.
    model_hint: str | None = None  # A "model" field, which may name a hosted model and not one of ours.
    caveats: tuple[Caveat, ...] = ()
    keys: Keys = Keys()

    @property
    def reference(self) -> str | None:
        """The answer as text, with any calls as JSON."""
        return self.answer.shown

    @property
    def is_incomplete(self) -> bool:
        """Whether the prompt lacks a part of the row that it needs, or may hold its own answer. `caveat` says which."""
        return any(caveat.spoils_prompt for caveat in self.caveats)

    @property
    def caveat(self) -> str | None:
        """The sentence of the gravest caveat, if there is any."""
        gravest = max(self.caveats, key=lambda caveat: caveat.spoils_prompt, default=None)
        return gravest.text if gravest else None

    @property
    def is_text_only(self) -> bool:
        """Whether the row is one finished text, from which no answer can be split off."""
        return any(caveat.code == "text_only" for caveat in self.caveats)

    @property
    def is_text_pair(self) -> bool:
        """Whether the row is a prompt and a completion as plain text, which TRL joins with no template."""
        return any(caveat.code == "text_pair" for caveat in self.caveats)

    def with_caveat(self, caveat: Caveat | None) -> "Example":
        return replace(self, caveats=(*self.caveats, caveat)) if caveat else self

    def without_caveat(self, code: str) -> "Example":
        return replace(self, caveats=tuple(caveat for caveat in self.caveats if caveat.code != code))

    def as_raw(self) -> "Example":
        """With no template. Raises RequestError for anything more than one message from the user."""
        messages = self.request.messages
        if messages is None:  # The user has now said that the text is meant to go whole.
            return replace(self, caveats=tuple(replace(caveat, spoils_prompt=False) for caveat in self.caveats))
        if len(messages) > 1 or messages[0]["role"] != "user" or self.later_turns or self.request.tools:
            raise bad_row("--raw needs a single prompt, and this row is a conversation.")
        if has_images(messages):
            raise bad_row("--raw takes only text, and this row has an image.")
        request = replace(self.request, messages=None, prompt=messages[0]["content"])
        return replace(self, request=request).without_caveat("text_pair")
