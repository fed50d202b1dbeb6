"""Turns a text that a script fills in for each row, such as "### Question: {}...", into a chat template."""

import json
import re
from dataclasses import dataclass, replace
from enum import Enum

from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import UNKNOWN, Column, Token, Value

Parts = tuple[Value, ...]

_SYSTEM_COLUMN = re.compile(r"system(_prompt|_message)?", re.I)
_INPUT_COLUMN = re.compile(r"inputs?|(sql_)?context|schema|passage|document|article", re.I)
_ANSWER_COLUMN = re.compile(r"(.*_)?(cot|reasoning|thinking|thought|rationale|answer|response|output|solution)s?", re.I)
_SYSTEM_HEADERS = {  # With what ends the system turn.
    "<|im_start|>system\n": r"<\|im_end\|>\n?",
    "<|im_start|>system<|im_sep|>": r"<\|im_end\|>",
    "<|start_header_id|>system<|end_header_id|>\n\n": r"<\|eot_id\|>",
}
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[/?[A-Z_]+\])")


class Slot(Enum):
    """A place for a part of a message, by the Jinja that fills it."""

    QUESTION = "question"
    INPUT = "input"


_TOKENS = {
    Token.BOS: '(bos_token or "")',
    Token.EOS: "eos_token",
    Token.PAD: "(pad_token or eos_token)",
    Token.USUAL_BOS: '(bos_token if add_bos_token else "")',
    Token.CUT: "token_cut",
}


@dataclass(frozen=True)
class Format:
    """A row's text, in the pieces of a conversation."""

    start: Parts
    system_turn: tuple[Parts, Parts] | None  # What comes before and after a system prompt, if it has a place for one.
    question: Parts  # With its slots, and all up to the answer.
    before_answer: str
    after_answer: Parts


@dataclass(frozen=True)
class Filling:
    """A format, and what a script filled it with."""

    format: Format
    system: Value  # A constant, a Column, or None.
    question: Column
    input: Column | None
    answer: Value  # UNKNOWN unless it is just one column.


def filling_of(parts: Parts, answer: Parts | None = None) -> Filling | None:
    """Returns the format of a row's text, or None if it is not certain where the question and the answer are.

    `answer` is given where the script keeps it apart from the prompt, which is then all of `parts`.
    """
    start, parts = _split_start(_without_padding(parts))
    system_turn, system, parts = _split_system(parts)
    if answer is None:
        parts, answer = _split_answer(parts)
    slots = [part for part in parts if not isinstance(part, str | Token)]
    if not answer or not all(isinstance(slot, Column) and not slot.is_changed for slot in slots):
        return None
    question, extra = _question_and_input(list(dict.fromkeys(slots)))
    if question is None or any(isinstance(part, Token) and part not in _TOKENS for part in (*parts, *answer)):
        return None
    places = {question: Slot.QUESTION, extra: Slot.INPUT}
    parts, before_answer = _split_last_space(tuple(places.get(part, part) for part in parts))
    filled = [index for index, part in enumerate(answer) if not isinstance(part, str | Token)]
    if not filled:
        return None
    lead = answer[: filled[0]]
    if len(filled) == 1 and all(isinstance(part, str) and part.isspace() for part in lead):
        before_answer += "".join(lead)
        value = answer[filled[0]]
    else:
        value = UNKNOWN
    after_answer = tuple(part for part in answer[filled[-1] + 1 :] if part is not Token.CUT)
    return Filling(Format(start, system_turn, parts, before_answer, after_answer), system, question, extra, value)


def _without_padding(parts: Parts) -> Parts:
    return parts[: parts.index(Token.PADDING)] if Token.PADDING in parts else parts


def _split_start(parts: Parts) -> tuple[Parts, Parts]:
    """Takes off the BOS tokens, which a conversation has only once."""
    start: list[Value] = []
    rest = list(parts)
    while rest and rest[0] in (Token.USUAL_BOS, Token.BOS, Token.CUT):
        start.append(rest.pop(0))
    if rest and isinstance(bos := texts.starts_with_bos(rest[0]), str):
        start.append(bos)
        rest[0] = rest[0].removeprefix(bos)
    return tuple(part for part in start if part is not Token.CUT), tuple(part for part in rest if part != "")


def _split_system(parts: Parts) -> tuple[tuple[Parts, Parts] | None, Value, Parts]:
    """Takes off the system turn, if the text starts with a well-known one or with a column of system prompts."""
    first = parts[0] if parts and isinstance(parts[0], str) else ""
    header = next((header for header in _SYSTEM_HEADERS if first.startswith(header)), None)
    if header and (end := re.search(_SYSTEM_HEADERS[header], first)):
        return ((header,), (end[0],)), first[len(header) : end.start()], (first[end.end() :], *parts[1:])
    column, *rest = parts[1 if first else 0 :] or [None]
    if not isinstance(column, Column) or column.is_changed or not rest:
        return None, None, parts
    after = rest[0] if isinstance(rest[0], str) else ""
    if first == header and (end := re.match(_SYSTEM_HEADERS[first], after)):
        return ((first,), (end[0],)), column, (after[end.end() :], *rest[1:])
    return (((first,), ()), column, tuple(rest)) if _SYSTEM_COLUMN.fullmatch(column.label) else (None, None, parts)


def _split_answer(parts: Parts) -> tuple[Parts, Parts]:
    """The answer starts at the last slot, or at an earlier one that is named as a thought or an answer is."""
    slots = [index for index, part in enumerate(parts) if not isinstance(part, str | Token)]
    named = [index for index in slots[1:] if _ANSWER_COLUMN.fullmatch(getattr(parts[index], "label", ""))]
    if not named and (len(slots) < 2 or not isinstance(parts[slots[-1]], Column)):
        return parts, ()
    start = named[0] if named else slots[-1]
    return parts[:start], parts[start:]


def _question_and_input(columns: list[Column]) -> tuple[Column | None, Column | None]:
    if len(columns) == 1:
        return columns[0], None
    inputs = [column for column in columns if _INPUT_COLUMN.fullmatch(column.label)]
    if len(columns) != 2 or not inputs:
        return None, None
    extra = next((column for column in inputs if not column.label.lower().startswith("input")), inputs[-1])
    return next(column for column in columns if column != extra), extra


def _split_last_space(prompt: Parts) -> tuple[Parts, str]:
    """Tokenizers join a space to the word after it, so a prompt that ended in that space would end as no row did."""
    last = prompt[-1]
    if isinstance(last, str) and last.endswith(" "):
        return (*prompt[:-1], last[:-1]), " "
    return prompt, ""


def ends_with_marker(form: Format) -> bool:
    return any(isinstance(part, Token) or _TAG.match(part) for part in form.after_answer)


def is_plain_pair(form: Format) -> bool:
    """Whether the answer just follows the question, as in the built-in format "completion"."""
    return form == Format((Token.USUAL_BOS,), None, (Slot.QUESTION,), "", (Token.EOS,))


def differ_only_in_question(one: Format, other: Format) -> bool:
    return replace(one, question=()) == replace(other, question=())


def jinja_of(form: Format, without_input: Format) -> str:
    """Returns a chat template. `without_input` is the format of rows whose input is empty, which may be the same."""
    before_system, after_system = form.system_turn or ((), ("\n\n",))
    is_always_written = form.system_turn is not None and not after_system
    lines = [
        _write(form.start),
        '{%- set system = messages[0].content if messages[0].role == "system" else none -%}',
        "" if is_always_written else "{%- if system is not none -%}",
        _write(before_system) + '{{- system or "" -}}' + _write(after_system),
        "" if is_always_written else "{%- endif -%}",
        "{%- for message in messages -%}",
        '{%- if message.role == "user" -%}',
        *_question_lines(form, without_input),
        '{%- elif message.role == "assistant" -%}',
        _write((form.before_answer,)) + '{{- message.content or "" -}}' + _write(form.after_answer),
        "" if _TAG.match(str(form.question[0])) else '{{- "" if loop.last else "\\n\\n" -}}',
        "{%- endif -%}",
        "{%- endfor -%}",
    ]
    return "\n".join(filter(None, lines))


def _question_lines(form: Format, without_input: Format) -> list[str]:
    plain = ["{%- set question = message.content -%}", _write(_without(Slot.INPUT, without_input.question))]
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


def _without(slot: Slot, parts: Parts) -> Parts:
    return tuple(part for part in parts if part is not slot)


def _write(parts: Parts) -> str:
    """Returns Jinja that writes these parts. The script's text goes in as string literals, so it stays text."""
    terms = [_term(part) for part in parts if part != ""]
    return "{{- " + " ~ ".join(terms) + " -}}" if terms else ""


def _term(part: Value) -> str:
    if isinstance(part, str):
        return json.dumps(part, ensure_ascii=False)
    return part.value if isinstance(part, Slot) else _TOKENS[part]
