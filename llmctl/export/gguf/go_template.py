"""A prompt format as Ollama's Go template, learnt from what llmctl writes between messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from llmctl.export.prompt import Prompting
from llmctl.prompts.answers.reasoning import THINK
from llmctl.request import Message

START, END = "start", "end"
Gaps = dict[tuple[str, str], str]  # The text between two roles.

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_LESSONS = ("u", "su", "uau", "uasu", "au", "sau")
# Chats in which the result is held to llmctl's own prompt, and what to call each.
_TRIALS = {
    "a single question": "u",
    "a system message": "su",
    "several turns": "uauau",
    "a system message in several turns": "suau",
}
_IF_THINKING_IS_OFF = "{{ if and $.IsThinkSet (not $.Think) }}"
_ESCAPES = {"\n": "\\n", "\t": "\\t", '"': '\\"', "\\": "\\\\"}


@dataclass(frozen=True)
class GoTemplate:
    source: str
    notes: list[str]  # What it cannot express.


def go_template(prompting: Prompting, added_start: str) -> GoTemplate:
    usual = _learn(prompting, None, added_start)
    unthinking = _learn(prompting, False, added_start) if prompting.thinks else usual
    return GoTemplate(_source(prompting, usual, unthinking), _shortfalls(prompting, usual, added_start))


def _chat(letters: str, around: str = "") -> list[Message]:
    return [{"role": _ROLES[letter], "content": f"{around}PROBE-{n}{around}"} for n, letter in enumerate(letters)]


def _kept(prompting: Prompting, chat: Sequence[Message]) -> list[Message]:
    return [message for message in chat if message["role"] != "system" or not prompting.spec.strip_system]


def _learn(prompting: Prompting, thinking: bool | None, added_start: str) -> Gaps:
    gaps: Gaps = {}
    for letters in _LESSONS:
        chat = _kept(prompting, _chat(letters))
        parts = re.split(r"(PROBE-\d)", prompting.text(chat, thinking).removeprefix(added_start))
        if parts[1::2] == [message["content"] for message in chat]:
            roles = [START, *(message["role"] for message in chat), END]
            gaps = dict(zip(pairwise(roles), parts[::2], strict=True)) | gaps
    return gaps


def _rendered(gaps: Gaps, chat: Sequence[Message]) -> str:
    """What the Go template writes."""
    roles, texts = [START, *(message["role"] for message in chat), END], [*(m["content"] for m in chat), ""]
    return "".join(gaps.get(pair, "") + text for pair, text in zip(pairwise(roles), texts, strict=True))


def _shortfalls(prompting: Prompting, gaps: Gaps, added_start: str) -> list[str]:
    def differs(chat: list[Message]) -> bool:
        ours = prompting.text(chat)
        return bool(ours) and ours != added_start + _rendered(gaps, _kept(prompting, chat))

    source, notes = prompting.spec.template or "", []
    if wrong := [name for name, letters in _TRIALS.items() if differs(_chat(letters))]:
        notes.append(f"write the trained prompt for {' or '.join(wrong)}")
    elif differs(_chat("uau", " ")):
        notes.append("trim the spaces around a message")
    if "strftime_now" in source:
        notes.append("keep the date current")
    if "tools" in source:
        notes.append("offer tools")
    return notes


def _source(prompting: Prompting, usual: Gaps, unthinking: Gaps) -> str:
    def gap(pair: tuple[str, str]) -> str:
        text, other = (_text(gaps.get(pair, "")) for gaps in (usual, unthinking))
        return text if text == other else _IF_THINKING_IS_OFF + other + "{{ else }}" + text + "{{ end }}"

    def case(pair: tuple[str, str], condition: str) -> str:
        return f"{{{{- if {condition} }}}}{gap(pair)}{{{{ end }}}}"

    between = [case(p, f'and (eq $was "{p[0]}") (eq .Role "{p[1]}")') for p in usual if p[1] != END]
    turn = [*between, "{{- .Content }}", "{{- $was = .Role }}"]
    if prompting.spec.strip_system:
        turn = ['{{- if ne .Role "system" }}', *turn, "{{- end }}"]
    if prompting.thinks is not False and THINK.closer in (prompting.spec.template or ""):
        turn += [
            "{{- /* Ollama learns the tags from this. Earlier answers lose their thought. */}}",
            f"{{{{- if false }}}}{THINK.opener}{{{{ .Thinking }}}}{THINK.closer}{{{{ end }}}}",
        ]
    endings = [case(pair, f'eq $was "{pair[0]}"') for pair in usual if pair[1] == END]
    return "\n".join([f'{{{{- $was := "{START}" }}}}', "{{- range .Messages }}", *turn, "{{- end }}", *endings])


def _text(text: str) -> str:
    """As a Go string, in which neither the template's braces nor the Modelfile's quotes mean anything."""
    escaped = (_ESCAPES.get(char) or (char if char.isprintable() else f"\\U{ord(char):08x}") for char in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
