"""Turns a Format into a chat template, which transformers renders to the same text."""

import json
import re
from functools import lru_cache
from string import Formatter
from typing import Any

from llmctl.prompts.formats.pieces import FormatPieces

_USUAL_BOS = '(bos_token if add_bos_token else "")'
_USUAL_START = '(usual_start or "")'
CUT = "token_cut"  # A variable that stands at each of a format's cuts. Left undefined, it writes nothing.
_SLOTS = {
    "text": "text",
    "input": "message.alpaca.input",
    "bos": "bos_token",
    "eos": "eos_token",
    "usual_bos": _USUAL_BOS,
    "usual_start": _USUAL_START,
    "cut": CUT,
}
_LAST = "loop.last and not add_generation_prompt"


@lru_cache(maxsize=128)
def compile_format(form: FormatPieces) -> str:
    lines = _Compiler(form).template()
    return "\n".join(line if line.startswith("{") else f"{{%- {line} -%}}" for line in lines if line)


def standalone(source: str, variables: dict[str, Any], defaults: dict[str, Any]) -> str:
    """A template for other programs, which give it neither llmctl's own `variables` nor these `defaults`."""
    source = source.replace(_USUAL_BOS, "bos_token" if variables["add_bos_token"] else '""')
    source = source.replace(_USUAL_START, literal(variables["usual_start"])).replace(CUT, '""')
    used = {name: value for name, value in defaults.items() if name.isidentifier() and name in source}
    lines = [
        f"{{%- set {name} = {name} if {name} is defined else {literal(value)} %}}\n" for name, value in used.items()
    ]
    return "".join(lines) + source


def literal(value: Any) -> str:
    """A text, number or switch as Jinja writes it."""
    return json.dumps(value, ensure_ascii=False)


def expression(piece: str) -> str:
    """A piece as a Jinja expression."""
    parts = []
    for text, slot, pattern, _ in Formatter().parse(piece):
        if text:
            parts.append(literal(text))
        if slot is not None:
            parts.append(f"strftime_now({literal(pattern or '')})" if slot == "date" else _SLOTS[slot])
    return " ~ ".join(parts) or '""'


def _either(condition: str, yes: list[str], no: list[str]) -> list[str]:
    if yes == no:
        return yes
    return [f"if {condition}", *yes, *(["else", *no] if any(no) else []), "endif"]


def _set_text(fragment: str) -> list[str]:
    return ["set new_text", "{#- -#}" + fragment.strip(), "endset", "set text = new_text"]


class _Compiler:
    """Each method returns lines: a statement without its brackets, or Jinja as it stands."""

    def __init__(self, form: FormatPieces) -> None:
        self.form = form
        self.turn_cut = "{cut}" if form.cuts == "between turns" else ""

    def template(self) -> list[str]:
        turns = [
            'set text = (message.content or "")' + (" | trim" if self.form.strips else ""),
            'if message.role == "user"',
            *self._question(),
            'elif message.role == "assistant"',
            *self._answer(),
            *self._later_system(),
            *self._results(),
            "endif",
        ]
        ending = ["if add_generation_prompt", *self._opener("turns[-1]"), *self._switch(), "endif"]
        return [*self._state(), *self._system(), "for message in turns", *turns, "endfor", *ending]

    def _write(self, piece: str) -> str:
        if self.form.cuts != "nowhere":  # Trainers add these tokens by id, between texts.
            piece = re.sub(r"(?<!\{)(\{(?:bos|eos|usual_bos|usual_start)\})", r"\1{cut}", piece)
        return "{{- " + expression(piece) + " -}}" if piece else ""

    def _state(self) -> list[str]:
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

    def _system(self) -> list[str]:
        form, default = self.form, expression(self.form.default_system)
        if form.system_with_input is not None:
            has_input = "messages[0].alpaca and messages[0].alpaca.input"
            default = f"({expression(form.system_with_input)} if {has_input} else {default})"
        lines = [f"set text = messages[0].content{' | trim' if form.strips else ''} if given else {default}"]
        if form.offer and not form.offer_in_question:
            lines += ["if tools", *_set_text(form.offer), "endif"]
        if form.thinking_system:
            joined = f'{literal(form.thinking_system)} ~ ({literal(form.thinking_gap)} ~ text if text else "")'
            lines += ["if thinks", f"set text = {joined}", "endif"]
        lines += [self._write(form.start + self.turn_cut if form.start else "")]
        if form.system_place != "own turn":
            return [*lines, f'set system = ({expression(form.system)}) if text else ""']
        system = [self._write(form.system)]
        return lines + (system if form.always_system else _either("text", system, [self._write(form.no_system)]))

    def _later_system(self) -> list[str]:
        if self.form.system_place != "own turn":
            return []
        return ['elif message.role == "system"', self._write(self.turn_cut + self.form.system)]

    def _question(self) -> list[str]:
        form, lines = self.form, []
        if form.offer and form.offer_in_question:
            lines += ["if tools and loop.first", *_set_text(form.offer), "endif"]
        if form.system_place != "own turn":
            here = "loop.first" if form.system_place == "first question" else "loop.index0 == seen.last_question"
            lines += [f"set text = system ~ text if {here} else text"]
        question = [self._write(self.turn_cut + form.user)]
        if form.user_with_input is None:
            return lines + question
        with_input = ["set text = message.alpaca.instruction", self._write(form.user_with_input)]
        return lines + _either("message.alpaca and message.alpaca.input", with_input, question)

    def _opener(self, before: str) -> list[str]:
        opener = [self._write(self.form.opener)]
        if self.form.result_opener is None:
            return opener
        return _either(f'{before} and {before}.role == "tool"', [self._write(self.form.result_opener)], opener)

    def _switch(self) -> list[str]:
        on, off = self._write(self.turn_cut + self.form.think_on), self._write(self.turn_cut + self.form.think_off)
        lines = ["if thinks is true", on, "endif"] if self.form.think_on else []
        return lines + (["if thinks is false", off, "endif"] if self.form.think_off else [])

    def _answer(self) -> list[str]:
        form = self.form
        answer = _either(_LAST, [self._turn(form.last_answer or form.answer, last=True)], [self._turn(form.answer)])
        lines = [*self._opener("loop.previtem"), *self._thought()]
        if not form.offer:
            return lines + answer
        calls = ['set calls = message.tool_calls | map(attribute="function") | list', *_set_text(form.calls)]
        return lines + _either("message.tool_calls", [*calls, self._turn(form.call_turn or form.answer)], answer)

    def _turn(self, piece: str, last: bool = False) -> str:
        if self.form.cuts != "nowhere" and "{cut}" not in piece:
            piece = "{cut}" + piece
        if self.form.cuts == "around answers" and not last:
            piece = piece.replace("{text}", "{text}{cut}")
        return self._write(piece)

    def _thought(self) -> list[str]:
        """Leaves an answer's thought in `text` or takes it out, and writes what stands in for a missing one."""
        form = self.form
        if form.thought is None:
            return []
        before, _, after = form.thought.partition("{text}")
        end = literal(after.strip())
        preserved = f"preserve_thinking if preserve_thinking is defined else {literal(form.preserve_thinking)}"
        if form.keeps_thoughts == "while thinking":
            preserved = "thinks is not false"
        past = [self._write(self.turn_cut + form.past_thought if form.past_thought else "")]
        if not form.past_thought_after_results:
            past = ['if loop.previtem and loop.previtem.role == "user"', *past, "endif"]
        empty = [self._write(self.turn_cut + form.empty_thought)]
        return [
            f"if not ({_LAST}) and not ({preserved})",
            f'set text = text.split({end})[-1].lstrip("\\n") if {end} in text else text',
            "elif message.reasoning_content",
            f"set text = {literal(before)} ~ message.reasoning_content ~ {literal(after)} ~ text",
            "endif",
            f"if {end} not in text",
            *_either(_LAST, empty, past),
            "endif",
        ]

    def _results(self) -> list[str]:
        form = self.form
        if not form.offer:
            return []
        turn = self._write(self.turn_cut + (form.result_turn or form.user))
        return [
            'elif message.role == "tool"',
            "set seen.results = seen.results + [message]",
            'if loop.last or loop.nextitem.role != "tool"',
            *["set results = seen.results", *_set_text(form.results), turn, "set seen.results = []"],
            "endif",
        ]
