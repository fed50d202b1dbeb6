"""Writes a layout and its gaps as a Go template, which goes through a chat just as `parts.parts_of` does."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from llmctl.export.gguf.go import syntax
from llmctl.export.gguf.go.discovery import Mode
from llmctl.export.gguf.go.parts import END, LAST, PARALLEL, START, TRIMS, Gaps, Layout, ToolLayout
from llmctl.export.gguf.go.syntax import string, strings
from llmctl.prompts.answers.reasoning import THINK

_NOTHING = "slice $.Messages 0 0"  # An empty list.
_GAP = 'template "gap" (print $mode $was ">" $kind)'
_PLACES = {"start": "0", "first turn": "$firstTurn", "last question": "$lastQuestion"}


def write(layout: Layout, gaps: Mapping[Mode, Gaps], *, call_tag: str, has_thinking_tags: bool) -> str:
    """Returns the template's source. `call_tag` opens a call in an answer; without one, a brace does."""
    code = [*_hints(call_tag, has_thinking_tags=has_thinking_tags), *_chat_code(layout), _define_gap(gaps)]
    if layout.tools:
        code += [layout.tools.style.code, syntax.define_json("json", None)]
    used = [name for name in TRIMS if any(f'template "trim {name}"' in block for block in code)]
    return syntax.source(code + [syntax.define_trim(f"trim {name}", TRIMS[name]) for name in used])


def _hints(call_tag: str, *, has_thinking_tags: bool) -> Iterator[str]:
    """Yields code that writes nothing: Ollama reads it to learn how to parse an answer.

    It looks for the fields `.Thinking` and `.ToolCalls`, so the other code reaches them through `$message`.
    """
    if not has_thinking_tags and not call_tag:
        return
    yield "range .Messages"
    if has_thinking_tags:
        yield "{{- if false }}" + THINK.opener + "{{ .Thinking }}" + THINK.closer + "{{ end }}"
    if call_tag:
        yield "{{- if and false .ToolCalls }}" + call_tag + "{{ end }}"
    yield "end"


def _part(kind: str, output: str) -> str:
    """Returns code that writes a gap and then a part. `kind` is a Go expression."""
    return f"$kind = {kind}\n{_GAP}\n{output}\n$was = $kind"


def _trimmed_text(layout: Layout, role: str, value: str) -> str:
    """Returns code that writes a Go value, trimmed as the layout trims this role's texts."""
    return f'template "trim {layout.trims[role]}" {value}' if role in layout.trims else value


def _chat_code(layout: Layout) -> Iterator[str]:
    """Yields the template's main code: a loop over the messages.

    `$was` is the kind of the last part written. `$mode` has two letters: T with tools, and N with thinking off.
    """
    yield f"""
        $was := {string(START)}
        $kind := ""
        $mode := "--"
        if and .IsThinkSet (not .Think)
            $mode = "-N"
        end
        $firstTurn := 0
        $lastQuestion := 0
        range $index, $message := .Messages
            if eq .Role "user"
                $lastQuestion = $index
            else if and (eq .Role "system") (eq $index 0)
                $firstTurn = 1
            end
        end
    """
    if layout.tools:
        yield f"""
            if .Tools
                $mode = print "T" (slice $mode 1)
            end
            $waiting := {_NOTHING}
            $unanswered := {_NOTHING}
        """
    yield "range $index, $message := .Messages"
    if layout.tools:
        yield from _tools_code(layout.tools)
    if layout.system != "dropped":
        yield f"""
            if and $firstTurn (eq $index {"0" if layout.system == "in place" else "$lastQuestion"})
                {_part('"system"', _trimmed_text(layout, "system", "(index $.Messages 0).Content"))}
            end
        """
    yield f"""
        $age := ""
        if ge $index $lastQuestion
            $age = {string(LAST)}
        end
    """
    yield from _message_code(layout)
    if layout.tools:
        yield from _calls_code(layout.tools)
    yield "end"
    yield f"$kind = {string(END)}\n{_GAP}"


def _tools_code(layout: ToolLayout) -> Iterator[str]:
    """Yields code that describes the tools, when the loop reaches their place."""
    yield f"if eq $index {_PLACES[layout.place]}"
    yield from ("range $.Tools", _part('"tool"', 'template "tool" .'), "end")
    if layout.lists_names:
        yield from ("range $.Tools", _part('"tool name"', ".Function.Name"), "end")
    yield "end"


def _message_code(layout: Layout) -> Iterator[str]:
    """Yields code that writes the parts of a message, but for its calls."""

    def part(kind: str, output: str) -> str:
        return _part(f"print $age {string(kind)}", output)

    if layout.thoughts:
        yield f'if and (eq .Role "assistant") $message.Thinking (eq $age {strings(layout.thoughts)})'
        yield part("thought", _trimmed_text(layout, "thought", "$message.Thinking"))
        yield "end"
    yield 'if eq .Role "user"'
    yield part("user", _trimmed_text(layout, "user", ".Content"))
    if layout.system != "dropped":
        yield 'else if and (eq .Role "system") $index'
        yield part("later system", _trimmed_text(layout, "system", ".Content"))
    if layout.tools:
        result = (
            'template "json" (json .Content)'
            if layout.tools.quotes_results
            else _trimmed_text(layout, "tool", ".Content")
        )
        outputs = {"result": result, "result name": "or .ToolName $called", "result id": ".ToolCallID"}
        yield 'else if eq .Role "tool"'
        yield """
            $called := ""
            with $unanswered
                $called = (index . 0).Function.Name
                $unanswered = slice . 1
            end
        """
        yield from (part(name, outputs[name]) for name in layout.tools.result_fields)
        yield "else if $message.ToolCalls"
        yield "$unanswered = $message.ToolCalls"
        if layout.tools.shows_remarks:
            yield from ("if .Content", part("remark", _trimmed_text(layout, "assistant", ".Content")), "end")
    yield 'else if eq .Role "assistant"'
    yield part("assistant", _trimmed_text(layout, "assistant", ".Content"))
    yield "end"


def _calls_code(layout: ToolLayout) -> Iterator[str]:
    """Yields code that writes a message's tool calls."""
    yield "$calls := $message.ToolCalls"
    if layout.one_call_a_turn:
        yield """
            if eq .Role "tool"
                $calls = $waiting
            end
            $waiting = $calls
            if $calls
                $waiting = slice $calls 1
                $calls = slice $calls 0 1
            end
        """
    yield f"""
        $prefix := $age
        if gt (len $calls) 1
            $prefix = print $age {string(PARALLEL)}
        end
        range $call := $calls
            $required := {_NOTHING}
            range $.Tools
                if eq .Function.Name $call.Function.Name
                    $required = .Function.Parameters.Required
                end
            end
    """
    outputs = {"name": "$call.Function.Name", "id": "$call.ID"}
    for name in layout.call_fields:
        yield _arguments_code(layout) if name == "arguments" else _call_part(name, outputs[name])
    yield "end"


def _call_part(kind: str, output: str) -> str:
    return _part(f"print $prefix {string(kind)}", output)


def _arguments_code(layout: ToolLayout) -> str:
    arguments = "$call.Function.Arguments"
    if layout.arguments == "json":
        return syntax.json_object(arguments, "$required") + _call_part("arguments", 'template "json" $object')
    constants = (True, False, None) if layout.arguments == "python pairs" else ()
    in_python = "\n".join(f'else if eq $json "{syntax.python_json(constant)}"\n"{constant}"' for constant in constants)
    value = rf"""
        $json := json $value
        if eq (slice $json 0 1) "\""
            $value
        {in_python}
        else
            template "json" $json
        end
    """
    return syntax.required_first(arguments, "$required", _call_part("key", "$key") + "\n" + _call_part("value", value))


def _define_gap(gaps: Mapping[Mode, Gaps]) -> str:
    """Defines the subtemplate that writes a gap. It gets two letters for the mode, and the two kinds."""
    modes = [("T" if mode.has_tools else "-") + ("N" if mode.is_thinking_off else "-") for mode in gaps]
    # The pairs that have the same text in each mode share a branch.
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for pair in dict.fromkeys(pair for mode_gaps in gaps.values() for pair in mode_gaps):
        alike[tuple(mode_gaps.get(pair, "") for mode_gaps in gaps.values())].append(">".join(pair))
    code = ['define "gap"', "$mode := slice . 0 2", "$pair := slice . 2"]
    for texts, pairs in alike.items():
        if any(texts):
            code += [f"if eq $pair {strings(pairs)}", *_by_mode(dict(zip(modes, texts, strict=True))), "end"]
    return "\n".join([*code, "end"])


def _by_mode(texts: dict[str, str]) -> list[str]:
    """Returns code that writes the text of `$mode`. A mode that is not among `texts` gets the first mode's text."""
    usual, *others = dict.fromkeys(texts.values())
    code: list[str] = []
    for text in others:
        condition = f"if eq $mode {strings(mode for mode, mode_text in texts.items() if mode_text == text)}"
        code += [f"else {condition}" if code else condition, string(text)]
    return [*code, "else", string(usual), "end"] if others else [string(usual)]
