"""Compiles a format's pieces to a chat template, which transformers renders to the same text."""

import json
import re
from functools import lru_cache
from string import Formatter
from typing import Any

from llmctl.prompts.formats.pieces import FormatPieces

_USUAL_BOS = '(bos_token if add_bos_token else "")'
_USUAL_START = '(usual_start or "")'
CUT = "token_cut"  # A variable that stands at each of a format's cuts. Left undefined, it writes nothing.
# The Jinja expression for each slot of a piece.
_SLOTS = {
    "text": "text",
    "input": "message.alpaca.input",
    "bos": "bos_token",
    "eos": "eos_token",
    "usual_bos": _USUAL_BOS,
    "usual_start": _USUAL_START,
    "cut": CUT,
}
_IS_LAST_ANSWER = "loop.last and not add_generation_prompt"


@lru_cache(maxsize=128)
def compile_format(form: FormatPieces) -> str:
    """Returns the Jinja source of a format."""
    lines = _Compiler(form).template()
    return "\n".join(line if line.startswith("{") else "{%- " + line + " -%}" for line in lines if line)


def standalone(source: str, variables: dict[str, Any], defaults: dict[str, Any]) -> str:
    """Returns a template for other programs, with llmctl's own `variables` and these `defaults` written into it."""
    source = source.replace(_USUAL_BOS, "bos_token" if variables["add_bos_token"] else '""')
    source = source.replace(_USUAL_START, literal(variables["usual_start"]))
    source = source.replace(CUT, '""')
    preamble = ""
    for name, value in defaults.items():
        if name.isidentifier() and name in source:
            preamble += f"{{%- set {name} = {name} if {name} is defined else {literal(value)} %}}\n"
    return preamble + source


def literal(value: Any) -> str:
    """Returns a text, number or boolean as a Jinja literal."""
    return json.dumps(value, ensure_ascii=False)


def expression(piece: str) -> str:
    """Returns the Jinja expression that joins a piece's text and slots."""
    parts = []
    for text, slot, pattern, _ in Formatter().parse(piece):
        if text:
            parts.append(literal(text))
        if slot is not None:
            parts.append(f"strftime_now({literal(pattern or '')})" if slot == "date" else _SLOTS[slot])
    return " ~ ".join(parts) or '""'


def _if_else(condition: str, if_true: list[str], if_false: list[str]) -> list[str]:
    """Returns the lines of a Jinja `if`, without any branching that would make no difference."""
    if if_true == if_false:
        return if_true
    if not any(if_false):
        return [f"if {condition}", *if_true, "endif"]
    return [f"if {condition}", *if_true, "else", *if_false, "endif"]


def _set_text(fragment: str) -> list[str]:
    """Returns the lines that set `text` to what a Jinja fragment writes. The fragment may read the old `text`.

    The empty comment makes the line start with a brace, so that it is not taken for a statement.
    """
    return ["set new_text", "{#- -#}" + fragment.strip(), "endset", "set text = new_text"]


class _Compiler:
    """Writes one format's template, part by part.

    The methods return lines. A line that starts with a brace is Jinja as it stands, an empty line is dropped, and any
    other is a statement without its brackets. In the template, `text` holds the text of the turn that is being written.
    """

    def __init__(self, form: FormatPieces) -> None:
        self.form = form
        self.turn_cut = "{cut}" if form.cuts == "between turns" else ""
        self.trim_filter = " | trim" if form.strips else ""

    def template(self) -> list[str]:
        return [
            *self._variables(),
            *self._first_system(),
            "for message in turns",
            'set text = (message.content or "")' + self.trim_filter,
            'if message.role == "user"',
            *self._user_turn(),
            'elif message.role == "assistant"',
            *self._assistant_turn(),
            *self._later_system_branch(),
            *self._tool_branch(),
            "endif",
            "endfor",
            "if add_generation_prompt",
            *self._opener("turns[-1]"),
            *self._thinking_switch(),
            "endif",
        ]

    def _write(self, piece: str) -> str:
        """Returns the line that writes a piece."""
        if self.form.cuts != "nowhere":  # Trainers add these tokens by id, between texts, so a cut follows each.
            piece = re.sub(r"(?<!\{)(\{(?:bos|eos|usual_bos|usual_start)\})", r"\1{cut}", piece)
        return "{{- " + expression(piece) + " -}}" if piece else ""

    def _variables(self) -> list[str]:
        """Returns the lines that set the variables which the other parts read.

        `given` says whether the chat opens with a system message, `turns` are the messages after that, `thinks` is the
        thinking switch, and `seen` holds what must outlive one pass of a loop.
        """
        form = self.form
        lines = ['set given = messages[0].role == "system"', "set turns = messages[1:] if given else messages"]
        if form.think_on or form.think_off or form.thinking_system:
            default = "none" if form.thinks is None else literal(form.thinks)
            lines += [f"set thinks = enable_thinking if enable_thinking is defined else {default}"]
        lines += ["set seen = namespace(last_question=-1, results=[])"]
        if form.system_place == "last question":
            lines += ["for message in turns", 'if message.role == "user"', "set seen.last_question = loop.index0"]
            lines += ["endif", "endfor"]
        return lines

    def _first_system(self) -> list[str]:
        """Returns the lines that write the prompt's start and its system turn.

        A format that puts the system text into a question keeps that text in the variable `system` instead.
        """
        form = self.form
        lines = self._system_text()
        if form.start:
            lines += [self._write(form.start + self.turn_cut)]
        if form.system_place != "own turn":
            return [*lines, f'set system = ({expression(form.system)}) if text else ""']
        if form.always_system:
            return [*lines, self._write(form.system)]
        return lines + _if_else("text", [self._write(form.system)], [self._write(form.no_system)])

    def _system_text(self) -> list[str]:
        """Returns the lines that set `text` to the system prompt, with any tools and instruction to think."""
        form = self.form
        default = expression(form.default_system)
        if form.system_with_input is not None:
            has_input = "messages[0].alpaca and messages[0].alpaca.input"
            default = f"({expression(form.system_with_input)} if {has_input} else {default})"
        lines = [f"set text = messages[0].content{self.trim_filter} if given else {default}"]
        if form.offer and not form.offer_in_question:
            lines += ["if tools", *_set_text(form.offer), "endif"]
        if form.thinking_system:
            joined = f'{literal(form.thinking_system)} ~ ({literal(form.thinking_gap)} ~ text if text else "")'
            lines += ["if thinks", f"set text = {joined}", "endif"]
        return lines

    def _later_system_branch(self) -> list[str]:
        """Returns the loop's branch for a system message in the middle of a chat, if the format has system turns."""
        if self.form.system_place != "own turn":
            return []
        return ['elif message.role == "system"', self._write(self.turn_cut + self.form.system)]

    def _user_turn(self) -> list[str]:
        form = self.form
        lines = []
        if form.offer and form.offer_in_question:
            lines += ["if tools and loop.first", *_set_text(form.offer), "endif"]
        if form.system_place == "first question":
            lines += ["set text = system ~ text if loop.first else text"]
        elif form.system_place == "last question":
            lines += ["set text = system ~ text if loop.index0 == seen.last_question else text"]
        question = [self._write(self.turn_cut + form.user)]
        if form.user_with_input is None:
            return lines + question
        with_input = ["set text = message.alpaca.instruction", self._write(form.user_with_input)]
        return lines + _if_else("message.alpaca and message.alpaca.input", with_input, question)

    def _opener(self, previous: str) -> list[str]:
        """Returns the lines that open an assistant's turn. `previous` is the expression for the message before it."""
        opener = [self._write(self.form.opener)]
        if self.form.result_opener is None:
            return opener
        return _if_else(f'{previous} and {previous}.role == "tool"', [self._write(self.form.result_opener)], opener)

    def _thinking_switch(self) -> list[str]:
        """Returns the lines that end a prompt according to the thinking switch."""
        lines = []
        if self.form.think_on:
            lines += ["if thinks is true", self._write(self.turn_cut + self.form.think_on), "endif"]
        if self.form.think_off:
            lines += ["if thinks is false", self._write(self.turn_cut + self.form.think_off), "endif"]
        return lines

    def _assistant_turn(self) -> list[str]:
        form = self.form
        lines = [*self._opener("loop.previtem"), *self._thought()]
        last_answer = self._write_answer(form.last_answer or form.answer, is_last=True)
        answer = _if_else(_IS_LAST_ANSWER, [last_answer], [self._write_answer(form.answer)])
        if not form.offer:
            return lines + answer
        calls = [
            'set calls = message.tool_calls | map(attribute="function") | list',
            *_set_text(form.calls),
            self._write_answer(form.call_turn or form.answer),
        ]
        return lines + _if_else("message.tool_calls", calls, answer)

    def _write_answer(self, piece: str, is_last: bool = False) -> str:
        """Returns the line that writes an answer's piece, with the cuts that the trainer makes around an answer."""
        if self.form.cuts != "nowhere" and "{cut}" not in piece:
            piece = "{cut}" + piece
        if self.form.cuts == "around answers" and not is_last:
            piece = piece.replace("{text}", "{text}{cut}")
        return self._write(piece)

    def _thought(self) -> list[str]:
        """Returns the lines that keep or drop an answer's thought, and write what stands in for a missing thought."""
        form = self.form
        if form.thought is None:
            return []
        before, _, after = form.thought.partition("{text}")
        closer = literal(after.strip())
        if form.keeps_thoughts == "while thinking":
            is_preserved = "thinks is not false"
        else:
            is_preserved = f"preserve_thinking if preserve_thinking is defined else {literal(form.preserve_thinking)}"
        past_thought = [self._write(self.turn_cut + form.past_thought)] if form.past_thought else [""]
        if not form.past_thought_after_results:
            past_thought = ['if loop.previtem and loop.previtem.role == "user"', *past_thought, "endif"]
        empty_thought = [self._write(self.turn_cut + form.empty_thought)]
        return [
            f"if not ({_IS_LAST_ANSWER}) and not ({is_preserved})",
            f'set text = text.split({closer})[-1].lstrip("\\n") if {closer} in text else text',
            "elif message.reasoning_content",
            f"set text = {literal(before)} ~ message.reasoning_content ~ {literal(after)} ~ text",
            "endif",
            f"if {closer} not in text",
            *_if_else(_IS_LAST_ANSWER, empty_thought, past_thought),
            "endif",
        ]

    def _tool_branch(self) -> list[str]:
        """Returns the loop's branch for a tool's message. Results that follow each other are written as one turn."""
        form = self.form
        if not form.offer:
            return []
        return [
            'elif message.role == "tool"',
            "set seen.results = seen.results + [message]",
            'if loop.last or loop.nextitem.role != "tool"',
            "set results = seen.results",
            *_set_text(form.results),
            self._write(self.turn_cut + (form.result_turn or form.user)),
            "set seen.results = []",
            "endif",
        ]
