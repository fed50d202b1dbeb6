"""What a prompt format is made of. The tables beside this file have the same keys."""

from dataclasses import dataclass
from typing import Literal

from llmctl.prompts.formats.compiler import compile_format


@dataclass(frozen=True, kw_only=True)
class Format:
    """The pieces of a conversation.

    A piece is written as for str.format, with the slots {text}, {bos}, {eos}, {usual_bos} (BOS, if the tokenizer starts
    plain text with one), {usual_start} (whatever it starts plain text with) and {date:%Y}.
    """

    start: str = ""
    system: str = "{text}"
    user: str = "{text}"
    opener: str = ""  # Begins an assistant's turn, and so ends the prompt.
    answer: str = "{text}{eos}"
    last_answer: str | None = None  # If a row's last answer ends differently.
    stops: tuple[str, ...] = ()  # Beside the tokenizer's EOS.
    trim: bool = False  # Whitespace around an answer belongs to the format.
    strips: bool = False  # Whitespace around each message is dropped.
    # Where the trainer cuts a row before it tokenises each part, which changes the tokens at the cuts. {cut} in an
    # answer moves the cut that starts it.
    cuts: Literal["nowhere", "around answers", "between turns"] = "nowhere"

    default_system: str = ""
    system_place: Literal["own turn", "first question", "last question"] = "own turn"
    always_system: bool = False  # The system turn is written even when empty.
    no_system: str = ""  # Written when there is no system turn.

    # For an Alpaca row that has an {input} beside its instruction, which is then the {text}.
    user_with_input: str | None = None
    system_with_input: str | None = None

    thinks: bool | None = None  # For a request that does not say. With None, neither of the next two is written.
    think_on: str = ""  # What follows the opener in a prompt.
    think_off: str = ""
    thinking_system: str = ""  # Heads the system text while thinking is on,
    thinking_gap: str = ""  # with this between the two.
    thought: str | None = None  # How an answer's reasoning is written. Earlier answers lose theirs.
    empty_thought: str = ""  # Was trained before an answer that has none.
    past_thought: str = ""  # Is left of an earlier answer's.
    preserve_thinking: bool = False  # Earlier answers keep theirs after all.
    # Where training scored every answer of a chat, they keep theirs whatever preserve_thinking says.
    keeps_thoughts: Literal["if preserved", "while thinking"] = "if preserved"
    past_thought_after_results: bool = True  # An answer that follows a tool's results gets a `past_thought` too.

    # Three Jinja fragments. Each writes a {text}, and may read the one that it replaces as `text`.
    offer: str | None = None  # The system text, from `tools`. None if the format has no tools.
    calls: str = ""  # An answer, from `calls`, each with its name and arguments.
    results: str = ""  # What comes back, from the messages in `results`.
    offer_in_question: bool = False  # `offer` writes the first question instead.
    call_turn: str | None = None  # In place of `answer`.
    result_turn: str | None = None  # In place of `user`.
    result_opener: str | None = None  # In place of `opener`, after results.

    @property
    def template(self) -> str:
        """Raises KeyError or ValueError for a piece with a bad slot."""
        return compile_format(self)


def escape(text: str) -> str:
    """Text as a piece without slots."""
    return text.replace("{", "{{").replace("}", "}}")
