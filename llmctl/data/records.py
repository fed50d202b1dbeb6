"""Reads records from JSONL, JSON arrays and plain text."""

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
DAMAGE = "\udcff"  # Half a character. It stands for bytes that are not text, so that their row is refused.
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
    """Returns the record for any parsed value. A bare string is a prompt, and a bare list is a conversation."""
    if fault := _fault_in(value):
        return Record(line, fault=fault)
    if isinstance(value, str):
        return Record(line, {"prompt": value})
    if isinstance(value, list):
        return Record(line, {"messages": value})
    if isinstance(value, dict):
        return Record(line, value)
    return Record(line, fault="The row is not a JSON object.")


def _fault_in(value: Any) -> str | None:
    """Says what is wrong with a value that has damaged text, or is nested too deeply. It goes level by level."""
    level = [value]
    for _ in range(limits.ROW_DEPTH + 1):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, str) and _SURROGATE.search(item):
                return _NOT_TEXT
            if isinstance(item, dict):
                next_level += [*item.keys(), *item.values()]
            elif isinstance(item, list):
                next_level += item
        if not next_level:
            return None
        level = next_level
    return _TOO_DEEP


def parse_json(text: str) -> Any:
    """Parses JSON as data sets write it. Raises ValueError."""
    try:
        return _DECODER.decode(text)
    except RecursionError as error:
        raise ValueError(_TOO_DEEP) from error


def lines_of(text: IO[str]) -> Iterator[str | None]:
    """Yields each line with its newline, or None for a line that is too long to hold."""
    while line := text.readline(limits.ROW_CHARS + 1):
        if len(line) <= limits.ROW_CHARS or line.endswith("\n"):
            line = line.lstrip("\ufeff")  # Joined files keep their byte-order marks.
            yield line.replace("\0", DAMAGE)  # A power cut leaves zeros, and so does UTF-16 that was appended.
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
    """Yields a record for each item of a JSON array, or for each of a series of objects that may span lines."""
    position = _skip(_SPACE, text, 0)
    in_array = text.startswith("[", position)
    if in_array:
        position += 1
    line = 1
    start = 0  # Where the latest item starts, which is on `line`.
    while (position := _skip(_GAP, text, position)) < len(text):
        line += text.count("\n", start, position)
        start = position
        if in_array and text[position] == "]":
            in_array = False
            position += 1
            continue
        try:
            value, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            # The whole file is refused, since there is no telling where the next row starts.
            raise LlmctlError(
                f"{name}, line {getattr(error, 'lineno', line)}: {_explain(error)}", code="invalid_json"
            ) from None
        yield checked(line, value) if position - start <= limits.ROW_CHARS else Record(line, fault=TOO_LONG)
    if in_array:
        raise LlmctlError(f"{name} ends before its JSON array does.", "Was it copied whole?", code="damaged")


def json_layout(head: str, suffix: str) -> Literal["lines", "document"] | None:
    """Returns whether a file that starts with `head` has JSON on each line or is one document. None means neither."""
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
    """Returns whether the first JSON value in a text takes more than one line."""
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
