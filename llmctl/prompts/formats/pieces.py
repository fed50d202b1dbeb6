"""The plain data that a prompt format is made of. The TOML tables beside this file have the same keys."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class FormatPieces:
    """The pieces of text from which a format writes a conversation, and the rules for joining them.

    A piece is written as for str.format, with the slots {text}, {bos}, {eos}, {usual_bos} (BOS, if the tokenizer starts
    plain text with one), {usual_start} (whatever it starts plain text with) and {date:%Y}.
    """

    start: str = ""
    system: str = "{text}"
    user: str = "{text}"
    opener: str = ""  # Begins an assistant's turn, and so ends the prompt.
    answer: str = "{text}{eos}"
    last_answer: str | None = None  # Replaces `answer` for a row's last answer, if that ends differently.
    stops: tuple[str, ...] = ()  # The markers that end an answer, beside the tokenizer's EOS.
    trim: bool = False  # Whitespace around an answer belongs to the format.
    strips: bool = False  # Whitespace around each message is dropped.
    # Where the trainer cuts a row before it tokenises each part, which changes the tokens at the cuts. An answer is
    # cut at its start, unless its piece has a {cut} elsewhere.
    cuts: Literal["nowhere", "around answers", "between turns"] = "nowhere"

    default_system: str = ""
    system_place: Literal["own turn", "first question", "last question"] = "own turn"
    always_system: bool = False  # The system turn is written even when empty.
    no_system: str = ""  # Written when there is no system turn.

    # These replace `user` and `default_system` for an Alpaca row that has an {input}. The instruction is the {text}.
    user_with_input: str | None = None
    system_with_input: str | None = None

    thinks: bool | None = None  # The thinking switch's default. With None, neither of the next two is written.
    think_on: str = ""  # Follows the opener in a prompt while thinking is on.
    think_off: str = ""  # Follows the opener in a prompt while thinking is off.
    thinking_system: str = ""  # Heads the system text while thinking is on.
    thinking_gap: str = ""  # Stands between `thinking_system` and the system text.
    thought: str | None = None  # How an answer's reasoning is written. Earlier answers lose their reasoning.
    empty_thought: str = ""  # Is written before a last answer that has no reasoning.
    past_thought: str = ""  # Is written before an earlier answer that has, or is left with, no reasoning.
    preserve_thinking: bool = False  # The default of the variable that lets earlier answers keep their reasoning.
    # With "while thinking", earlier answers keep their reasoning unless thinking is off, whatever preserve_thinking
    # says. That is for runs whose training scored every answer of a chat.
    keeps_thoughts: Literal["if preserved", "while thinking"] = "if preserved"
    past_thought_after_results: bool = True  # An answer that follows a tool's results gets a `past_thought` too.

    # The next three are Jinja fragments. Each writes a {text}, and may read the text that it replaces as `text`.
    offer: str | None = None  # Writes the system text, from `tools`. It is None if the format has no tools.
    calls: str = ""  # Writes an answer, from `calls`, each of which has a name and arguments.
    results: str = ""  # Writes what the tools returned, from the messages in `results`.
    offer_in_question: bool = False  # `offer` writes the first question, and not the system text.
    call_turn: str | None = None  # Replaces `answer` for a turn that calls tools.
    result_turn: str | None = None  # Replaces `user` for a turn of results.
    result_opener: str | None = None  # Replaces `opener` after a turn of results.


def escape(text: str) -> str:
    """Returns a piece that writes `text` as it stands, even if the text has braces."""
    return text.replace("{", "{{").replace("}", "}}")
