"""Go's template language, and the subtemplates that make up for the functions that Ollama's lacks.

Code is written as statements without their braces, one to a line. There is no arithmetic, so a loop over a text
takes slices off it until nothing is left.
"""

import json
from collections.abc import Iterable

_ESCAPES = {"\n": "\\n", "\t": "\\t", '"': '\\"', "\\": "\\\\"}
_OPENERS = ("if", "else", "range", "define", "with")
_ESCAPED_BY_GO = "<>&\u2028\u2029"  # In JSON, for the sake of HTML. Python leaves them as they are.


def source(code: Iterable[str]) -> str:
    """Returns code as an indented template that writes none of its own layout. A line with braces stays as it is."""
    lines = []
    depth = 0
    for statement in filter(None, (line.strip() for block in code for line in block.split("\n"))):
        keyword = statement.split()[0]
        if keyword in ("else", "end"):
            depth -= 1
        lines.append("  " * depth + (statement if keyword.startswith("{{") else "{{- " + statement + " }}"))
        if keyword in _OPENERS:
            depth += 1
    return "\n".join(lines)


def string(text: str) -> str:
    """Returns a Go string, in which neither the template's braces nor the Modelfile's quotes mean anything."""
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(char: str) -> str:
    if char in _ESCAPES:
        return _ESCAPES[char]
    return char if char.isprintable() else f"\\U{ord(char):08x}"


def strings(texts: Iterable[str]) -> str:
    return " ".join(map(string, texts))


def required_first(values: str, required: str, body: str) -> str:
    """Returns a loop over a map's `$key` and `$value`, in the order that `ollama_requests` explains."""
    return f"""
        range $name := {required}
            range $key, $value := {values}
                if eq $key $name
                    {body}
                end
            end
        end
        range $key, $value := {values}
            $isOptional := true
            range $name := {required}
                $isOptional = and $isOptional (ne $key $name)
            end
            if $isOptional
                {body}
            end
        end
    """


def json_object(values: str, required: str) -> str:
    """Returns code that leaves a map in `$object`, as compact JSON with its required keys first."""
    member = """
        $object = print $object $comma (json $key) ":" (json $value)
        $comma = ","
    """
    return f"""
        $object := "{{"
        $comma := ""
        {required_first(values, required, member)}
        $object = print $object "}}"
    """


def define_trim(name: str, chars: str) -> str:
    """Defines a subtemplate that writes a text without these characters at its ends."""
    return f"""
        define {string(name)}
            $text := .
            range len .
                $length := len $text
                range $some := {max(len(char.encode()) for char in chars) + 1}
                    if and $some (le $some (len $text))
                        $cut := len (slice $text $some)
                        if eq (slice $text 0 $some) {strings(chars)}
                            $text = slice $text $some
                        else if eq (slice $text $cut) {strings(chars)}
                            $text = slice $text 0 $cut
                        end
                    end
                end
                if eq $length (len $text)
                    break
                end
            end
            $text
        end
    """


def define_json(name: str, indent: int | None) -> str:
    """Defines a subtemplate that lays Go's compact JSON out as Python's `json.dumps` does."""
    unescaped = "\n".join(f'else if eq $next "\\\\u{ord(char):04x}"\n{string(char)}' for char in _ESCAPED_BY_GO)
    return rf"""
        define {string(name)}
            $rest := .
            $isQuoted := false
            $line := "\n"
            range len .
                if not $rest
                    break
                end
                $next := slice $rest 0 1
                if eq $next "\\"
                    $next = slice $rest 0 2
                    if eq $next "\\u"
                        $next = slice $rest 0 6
                    end
                else if and (not $isQuoted) (eq $next "{{" "[") (eq (slice $rest 1 2) "}}" "]")
                    $next = slice $rest 0 2
                end
                $rest = slice $rest (len $next)
                if eq $next "\""
                    $isQuoted = not $isQuoted
                    $next
                {unescaped}
                else if $isQuoted
                    $next
                else if eq $next ":"
                    ": "
                {_on_one_line() if indent is None else _on_lines(indent)}
                else
                    $next
                end
            end
        end
    """


def _on_one_line() -> str:
    """Returns the branch of `define_json` for JSON with no indentation."""
    return """
        else if eq $next ","
            ", "
    """


def _on_lines(indent: int) -> str:
    """Returns the branches of `define_json` for indented JSON."""
    return f"""
        else if eq $next ","
            print "," $line
        else if eq $next "{{" "["
            $line = print $line {string(" " * indent)}
            print $next $line
        else if eq $next "}}" "]"
            $line = slice $line 0 (len (slice $line {indent}))
            print $line $next
    """


def python_json(value: object, indent: int | None = None) -> str:
    """Returns what `define_json` is to write for a value."""
    return json.dumps(value, ensure_ascii=False, indent=indent)
