"""Turns a text that a script fills in for each row, such as "### Question: {}...", into a chat template."""

import json
import re
from dataclasses import dataclass, replace
from enum import Enum

from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import UNKNOWN, Column, SpecialToken, Value

Parts = tuple[Value, ...]  # A text in pieces. Each is a constant string, a SpecialToken, or a hole that a row fills.

_SYSTEM_COLUMN = re.compile(r"system(_prompt|_message)?", re.I)
_INPUT_COLUMN = re.compile(r"inputs?|(sql_)?context|schema|passage|document|article", re.I)
_ANSWER_COLUMN = re.compile(r"(.*_)?(cot|reasoning|thinking|thought|rationale|answer|response|output|solution)s?", re.I)
_SYSTEM_HEADERS = {  # The starts of well-known system turns, each with the pattern of its end.
    "<|im_start|>system\n": r"<\|im_end\|>\n?",
    "<|im_start|>system<|im_sep|>": r"<\|im_end\|>",
    "<|start_header_id|>system<|end_header_id|>\n\n": r"<\|eot_id\|>",
}
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[/?[A-Z_]+\])")


class Slot(Enum):
    """A place in a format for a part of the user's message. Its value is the Jinja variable that fills it."""

    QUESTION = "question"
    INPUT = "input"


_TOKENS = {  # The Jinja that writes each special token.
    SpecialToken.BOS: '(bos_token or "")',
    SpecialToken.EOS: "eos_token",
    SpecialToken.PAD: "(pad_token or eos_token)",
    SpecialToken.USUAL_BOS: '(bos_token if add_bos_token else "")',
    SpecialToken.CUT: "token_cut",
}


@dataclass(frozen=True)
class TextFormat:
    """The text that a script writes around a row's columns, cut into the pieces of a conversation."""

    start: Parts  # The BOS tokens, which a conversation has only once.
    system_turn: tuple[Parts, Parts] | None  # What comes before and after a system prompt, if it has a place for one.
    question: Parts  # The user's turn with its Slots, and all that follows it up to the answer.
    before_answer: str
    after_answer: Parts


@dataclass(frozen=True)
class FilledFormat:
    """A format, and what a script filled it with."""

    format: TextFormat
    system: Value  # A constant, a Column, or None.
    question: Column
    input: Column | None
    answer: Value  # UNKNOWN unless it is just one column.


@dataclass(frozen=True)
class _SystemTurn:
    """The system turn at the start of a row's text, and the text that is left without it."""

    rest: Parts
    frame: tuple[Parts, Parts] | None = None  # As TextFormat.system_turn. None if the text has no system turn.
    content: Value = None  # A constant or a Column.


def format_of(parts: Parts, answer: Parts | None = None) -> FilledFormat | None:
    """Return the format of a row's text, or None if it is not certain where the question and the answer are.

    `answer` is given where the script keeps it apart from the prompt, which is then all of `parts`.
    """
    start, parts = _split_start(_without_padding(parts))
    system = _split_system(parts)
    prompt = system.rest
    if answer is None:
        prompt, answer = _split_answer(prompt)
    columns = [prompt[index] for index in _holes(prompt)]
    answer_holes = _holes(answer)
    if not answer_holes or not all(isinstance(column, Column) and not column.is_changed for column in columns):
        return None
    question, input_column = _question_and_input(list(dict.fromkeys(columns)))
    has_unwritable_token = any(isinstance(part, SpecialToken) and part not in _TOKENS for part in (*prompt, *answer))
    if question is None or has_unwritable_token:
        return None

    slots = {question: Slot.QUESTION, input_column: Slot.INPUT}
    user_turn, before_answer = _split_last_space(tuple(slots.get(part, part) for part in prompt))
    lead_in = answer[: answer_holes[0]]
    answer_value = UNKNOWN
    if len(answer_holes) == 1 and all(isinstance(part, str) and part.isspace() for part in lead_in):
        before_answer += "".join(lead_in)
        answer_value = answer[answer_holes[0]]
    after_answer = tuple(part for part in answer[answer_holes[-1] + 1 :] if part is not SpecialToken.CUT)
    text_format = TextFormat(start, system.frame, user_turn, before_answer, after_answer)
    return FilledFormat(text_format, system.content, question, input_column, answer_value)


def _holes(parts: Parts) -> list[int]:
    """Return the indexes of the parts that differ from row to row: all but constant strings and special tokens."""
    return [index for index, part in enumerate(parts) if not isinstance(part, str | SpecialToken)]


def _without_padding(parts: Parts) -> Parts:
    """Return a text's parts up to its padding, if it has any."""
    return parts[: parts.index(SpecialToken.PADDING)] if SpecialToken.PADDING in parts else parts


def _split_start(parts: Parts) -> tuple[Parts, Parts]:
    """Split a text into the BOS tokens at its start, which a conversation has only once, and the rest."""
    start: list[Value] = []
    rest = list(parts)
    while rest and rest[0] in (SpecialToken.USUAL_BOS, SpecialToken.BOS, SpecialToken.CUT):
        start.append(rest.pop(0))
    if rest and isinstance(bos := texts.starts_with_bos(rest[0]), str):
        start.append(bos)
        rest[0] = rest[0].removeprefix(bos)
    return tuple(part for part in start if part is not SpecialToken.CUT), tuple(part for part in rest if part != "")


def _split_system(parts: Parts) -> _SystemTurn:
    """Split off the system turn, if the text starts with a well-known one or with a column of system prompts."""
    opening = parts[0] if parts and isinstance(parts[0], str) else ""
    header = next((header for header in _SYSTEM_HEADERS if opening.startswith(header)), None)
    if header and (end := re.search(_SYSTEM_HEADERS[header], opening)):  # The whole turn is constant.
        return _SystemTurn(
            rest=(opening[end.end() :], *parts[1:]),
            frame=((header,), (end[0],)),
            content=opening[len(header) : end.start()],
        )
    after_opening = parts[1:] if opening else parts
    if len(after_opening) < 2:
        return _SystemTurn(parts)
    column, *rest = after_opening
    if not isinstance(column, Column) or column.is_changed:
        return _SystemTurn(parts)
    after_column = rest[0] if isinstance(rest[0], str) else ""
    if opening == header and (end := re.match(_SYSTEM_HEADERS[opening], after_column)):  # A column fills the turn.
        return _SystemTurn((after_column[end.end() :], *rest[1:]), frame=((opening,), (end[0],)), content=column)
    if _SYSTEM_COLUMN.fullmatch(column.label):
        return _SystemTurn(tuple(rest), frame=((opening,), ()), content=column)
    return _SystemTurn(parts)


def _split_answer(parts: Parts) -> tuple[Parts, Parts]:
    """Split a row's text into the prompt and the answer, which is empty if it cannot be found.

    The answer starts at the first later column with a name such as "reasoning" or "output", or else at the last one.
    """
    later_holes = _holes(parts)[1:]  # The first is a part of the question.
    named = [index for index in later_holes if _ANSWER_COLUMN.fullmatch(getattr(parts[index], "label", ""))]
    if named:
        start = named[0]
    elif later_holes and isinstance(parts[later_holes[-1]], Column):
        start = later_holes[-1]
    else:
        start = len(parts)
    return parts[:start], parts[start:]


def _question_and_input(columns: list[Column]) -> tuple[Column | None, Column | None]:
    """Return which of a prompt's columns is the question, and which is its input. Both are None if that is unclear.

    Of two columns, the input is the one with a name such as "context". Beside that, "input" is the question.
    """
    if len(columns) == 1:
        return columns[0], None
    candidates = [column for column in columns if _INPUT_COLUMN.fullmatch(column.label)]
    if len(columns) != 2 or not candidates:
        return None, None
    contexts = [column for column in candidates if not column.label.lower().startswith("input")]
    input_column = contexts[0] if contexts else candidates[-1]
    question = next(column for column in columns if column != input_column)
    return question, input_column


def _split_last_space(prompt: Parts) -> tuple[Parts, str]:
    """Split a prompt into all but its final space, and that space, which is "" if there is none.

    Tokenizers join a space to the word after it, so a prompt that ended in one would end as no training row did.
    """
    last = prompt[-1]
    if isinstance(last, str) and last.endswith(" "):
        return (*prompt[:-1], last[:-1]), " "
    return prompt, ""


def ends_with_marker(form: TextFormat) -> bool:
    """Return whether a format marks the end of the answer, with a special token or a tag such as "</s>"."""
    return any(isinstance(part, SpecialToken) or _TAG.match(part) for part in form.after_answer)


def is_plain_pair(form: TextFormat) -> bool:
    """Return whether the answer just follows the question, as in the built-in format "completion"."""
    return form == TextFormat((SpecialToken.USUAL_BOS,), None, (Slot.QUESTION,), "", (SpecialToken.EOS,))


def differ_only_in_question(one: TextFormat, other: TextFormat) -> bool:
    """Return whether two formats are the same apart from the user's turn."""
    return replace(one, question=()) == replace(other, question=())


def jinja_of(form: TextFormat, without_input: TextFormat) -> str:
    """Return a chat template that writes a conversation in a format.

    `without_input` is the format of rows whose input is empty, which may be the same.
    """
    lines = [
        _write(form.start),
        *_system_lines(form),
        "{%- for message in messages -%}",
        '{%- if message.role == "user" -%}',
        *_question_lines(form, without_input),
        '{%- elif message.role == "assistant" -%}',
        *_answer_lines(form),
        "{%- endif -%}",
        "{%- endfor -%}",
    ]
    return "\n".join(filter(None, lines))


def _system_lines(form: TextFormat) -> list[str]:
    """Return the Jinja that writes the system prompt. In a format with no place for one, it is a first paragraph."""
    before, after = form.system_turn or ((), ("\n\n",))
    find_system = '{%- set system = messages[0].content if messages[0].role == "system" else none -%}'
    write_system = _write(before) + '{{- system or "" -}}' + _write(after)
    if not after:  # What closes the turn is written with the question, so what opens it must always be written too.
        return [find_system, write_system]
    return [find_system, "{%- if system is not none -%}", write_system, "{%- endif -%}"]


def _answer_lines(form: TextFormat) -> list[str]:
    """Return the Jinja that writes an assistant's message. A blank line follows it unless a tag opens the next turn."""
    lines = [_write((form.before_answer,)) + '{{- message.content or "" -}}' + _write(form.after_answer)]
    if not _TAG.match(str(form.question[0])):
        lines.append('{{- "" if loop.last else "\\n\\n" -}}')
    return lines


def _question_lines(form: TextFormat, without_input: TextFormat) -> list[str]:
    """Return the Jinja that writes a user's message, with its instruction and input apart if the format has both."""
    question_alone = tuple(part for part in without_input.question if part is not Slot.INPUT)
    plain = ["{%- set question = message.content -%}", _write(question_alone)]
    if Slot.INPUT not in form.question:
        return plain
    return [
        "{%- if message.alpaca and message.alpaca.input -%}",
        "{%- set question = message.alpaca.instruction -%}",
        "{%- set input = message.alpaca.input -%}",
        _write(form.question),
        "{%- else -%}",
        *plain,
        "{%- endif -%}",
    ]


def _write(parts: Parts) -> str:
    """Return Jinja that writes these parts. The script's text goes in as string literals, so it stays text."""
    terms = [_term(part) for part in parts if part != ""]
    return "{{- " + " ~ ".join(terms) + " -}}" if terms else ""


def _term(part: Value) -> str:
    """Return the Jinja expression for one part of a format: a string, a Slot or a special token."""
    if isinstance(part, str):
        return json.dumps(part, ensure_ascii=False)
    return part.value if isinstance(part, Slot) else _TOKENS[part]
