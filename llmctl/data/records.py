"""Records from JSONL, JSON arrays and plain text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from llmctl.core import limits
from llmctl.core.errors import LlmctlError

TOO_LONG = f"The row is longer than {limits.ROW_CHARS:,} characters."
_TOO_DEEP = f"The row is nested more than {limits.ROW_DEPTH} levels deep."
FENCE = re.compile(r"```[\w-]*")  # A line that a chat model puts above and below what it writes.
_OPENING_FENCE = re.compile(rf"\s*{FENCE.pattern}[ \t]*\n")
_NOT_TEXT = (
    "The row has bytes that are not text in the file's encoding, or half of a character. "
    "Mend the row, or name the right encoding with --encoding."
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE = re.compile(r"\s*")
_GAP = re.compile(r"[\s,]*")
# NaN is how pandas leaves an empty cell. Not being strict admits tabs inside strings.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None, strict=False)


@dataclass(frozen=True)
class Record:
    """A row as the file has it, or the reason that it cannot be read."""

    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None


def checked(line: int, value: Any) -> Record:
    """A record of any parsed value: a bare string is a prompt, and a bare list a conversation."""
    level = [value]
    for _ in range(limits.ROW_DEPTH + 1):
        if any(isinstance(item, str) and _SURROGATE.search(item) for item in level):
            return Record(line, fault=_NOT_TEXT)
        lists = [[*item, *item.values()] if isinstance(item, dict) else item for item in level]
        level = [inner for item in lists if isinstance(item, list) for inner in item]
        if not level:
            break
    else:
        return Record(line, fault=_TOO_DEEP)
    if isinstance(value, str | list):
        return Record(line, {"prompt" if isinstance(value, str) else "messages": value})
    return Record(line, value) if isinstance(value, dict) else Record(line, fault="The row is not a JSON object.")


def parse_json(text: str) -> Any:
    """Parse JSON as data sets write it. Raises ValueError."""
    try:
        return _DECODER.decode(text)
    except RecursionError as error:
        raise ValueError(_TOO_DEEP) from error


def lines_of(text: IO[str]) -> Iterator[str | None]:
    """Each line with its newline, or None for one that is too long to hold."""
    while line := text.readline(limits.ROW_CHARS + 1):
        if len(line) <= limits.ROW_CHARS or line.endswith("\n"):
            yield line.lstrip("\ufeff")  # Joined files keep their byte-order marks.
            continue
        while line and not line.endswith("\n"):
            line = text.readline(limits.ROW_CHARS)
        yield None


def is_fenced(text: str) -> bool:
    return bool(_OPENING_FENCE.match(text))


def unfenced(text: str) -> str:
    """Takes away a code fence round a text, and leaves its lines where they were."""
    opening = _OPENING_FENCE.match(text)
    if not opening:
        return text
    return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")


def from_lines(text: IO[str], is_json: bool, skips_fences: bool = False) -> Iterator[Record]:
    """Yields a record for each line that is not blank: JSONL, or plain prompts."""
    for number, line in enumerate(lines_of(text), 1):
        if line is None:
            yield Record(number, fault=TOO_LONG)
        elif line.strip() and not (skips_fences and FENCE.fullmatch(line.strip())):
            try:
                yield checked(number, parse_json(line.rstrip().removesuffix(",")) if is_json else line.strip())
            except ValueError as error:
                yield Record(number, fault=_explain(error))


def from_document(text: str, name: str) -> Iterator[Record]:
    """The items of an array, or objects one after another that each span lines."""
    position, line, counted = _skip(_SPACE, text, 0), 1, 0
    in_array = text.startswith("[", position)
    position += in_array
    while (position := _skip(_GAP, text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            # There is no telling where the next row starts.
            raise LlmctlError(f"{name}, line {getattr(error, 'lineno', line)}: {_explain(error)}") from None
        yield checked(line, value) if position - counted <= limits.ROW_CHARS else Record(line, fault=TOO_LONG)
    if in_array:
        raise LlmctlError(f"{name} ends before its JSON array does.", "Was it copied whole?")


def json_layout(head: str, suffix: str) -> Literal["lines", "document"] | None:
    """How a file that starts with `head` holds JSON, if it does."""
    head = head.lstrip()
    first, _, rest = head.partition("\n")
    if re.match(r'\[\s*([{"]|\[\s*{|\]\s*$)', head):
        return "lines" if rest.strip() and _parses(first) else "document"
    if head.startswith("{") and (first.strip() == "{" or _spans_lines(head)):
        return "document"
    lines = [line.strip() for line in head.split("\n", 20)[:20] if line.strip()]
    if lines[1:3] == ["[", "{"]:  # An array under a comment: its lines must not pass for rows.
        return "document"
    objects = sum(line.startswith('{"') for line in lines)
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r"""{\s*["']""", head) or objects * 2 > len(lines):
        return "lines"
    return None


def _spans_lines(head: str) -> bool:
    try:
        return "\n" in head[: _DECODER.raw_decode(head)[1]]
    except (ValueError, RecursionError):
        return False


def _parses(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"Not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    return _TOO_DEEP if isinstance(error.__cause__ or error, RecursionError) else "A number is too long."
