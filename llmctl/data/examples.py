"""What a row asks of the model, and the answer that it expects."""

from dataclasses import dataclass, replace

from llmctl.data.conversations import NO_ANSWER, Answer, bad_row
from llmctl.prompts.messages import has_images
from llmctl.request import Request

TEXT_ONLY = (
    'Rows with only "text" are sent whole and with no template, so an answer inside one reaches the prompt. '
    'If "text" is just the question, pass --prompt-field text.'
)
TEXT_PAIR = '"prompt" goes through the chat template. If TRL trained on these prompt/completion rows, pass --raw.'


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
    caveat: str | None = None  # Something about this kind of row that the user should hear once.
    keys: Keys = Keys()

    @property
    def reference(self) -> str | None:
        """The answer as text, with any calls as JSON."""
        return self.answer.shown

    def as_raw(self) -> "Example":
        """With no template. Raises RequestError for anything more than one message from the user."""
        messages = self.request.messages
        if messages is None:
            return self
        if len(messages) > 1 or messages[0]["role"] != "user" or self.later_turns or self.request.tools:
            raise bad_row("--raw needs a single prompt, and this row is a conversation.")
        if has_images(messages):
            raise bad_row("--raw takes only text, and this row has an image.")
        request = replace(self.request, messages=None, prompt=messages[0]["content"])
        return replace(self, request=request, caveat=None if self.caveat == TEXT_PAIR else self.caveat)
