"""Answers that are JSON, or tool calls: each is then its name and its arguments."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from llmctl import limits
from llmctl.data.conversations import Answer
from llmctl.data.records import checked
from llmctl.evaluate.noise import Average
from llmctl.evaluate.tasks.base import Mark, Summary, Task, without_thought
from llmctl.text import refuse_constant

NOT_JSON = object()
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)
_Path = tuple[str | int, ...]


class Structured(Task):
    name = "json"
    metrics = ("json_valid", "json_match", "field_accuracy")
    judged_by = ("json_match", "field_accuracy", "loss")

    def __init__(self, calls_tools: bool) -> None:
        self._calls_tools = calls_tools

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        text = without_thought(reference.text)
        # A program that reads bare JSON would choke on a fence, so one passes only where the reference has one too.
        wanted, given = parsed(text, fenced=True), parsed((answer.text or "").strip(), fenced=text.startswith("```"))
        if reference.calls or (self._calls_tools and _as_calls(wanted)):
            wanted, given = _in_order(reference.calls or _as_calls(wanted)), _in_order(answer.calls or _as_calls(given))
            given = given or NOT_JSON
        elif self._calls_tools and not isinstance(wanted, dict | list):
            return Mark({"json_match": not answer.calls})  # The right thing is to call nothing.
        elif wanted is NOT_JSON:
            return Mark()
        fields: dict[str, list[bool]] = defaultdict(list)
        for path, value in _leaves(wanted):
            fields[_name(path)].append(_equal(value, _at(given, path)))
        marks = [right for own in fields.values() for right in own]
        scores = {"json_valid": given is not NOT_JSON, "json_match": _equal(wanted, given)}
        return Mark(scores | {"field_accuracy": sum(marks) / len(marks)}, fields=dict(fields))

    def summarise(self, marks: Sequence[Mark]) -> Summary:
        rows = [mark.fields for mark in marks if mark.fields]
        common = Counter(name for row in rows for name in row).most_common(limits.JSON_FIELDS)
        parts = {name: _share([row[name] for row in rows if name in row]) for name, _ in common}
        whole = {"field_accuracy": _share([[x for own in row.values() for x in own] for row in rows])} if rows else {}
        return Summary(whole, parts, {"per_field": {name: part.mean for name, part in parts.items()}})


def parsed(text: str, fenced: bool) -> Any:
    """As strictly as a program would."""
    inner = _FENCED.fullmatch(text) if fenced else None
    try:
        value = json.loads(inner[1] if inner else text, parse_constant=refuse_constant)
    except (ValueError, RecursionError):
        return NOT_JSON
    return NOT_JSON if checked(0, {"": value}).fault else value


def _as_calls(value: Any) -> list[dict[str, Any]]:
    """Some data sets, such as xLAM, write their calls as JSON text."""
    calls = value if isinstance(value, list) else [value]
    return calls if all(isinstance(call, dict) and {"name", "arguments"} <= call.keys() for call in calls) else []


def _in_order(calls: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Calls in one turn run side by side, so their order does not count."""
    plain = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    return sorted(plain, key=lambda call: (str(call["name"]), json.dumps(call, sort_keys=True)))


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """A list of plain values is one field."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _name(path: _Path) -> str:
    name = "".join("[]" if isinstance(step, int) else f".{step}" for step in path)
    return name.removeprefix("[]").removeprefix(".") or "(whole)"


def _at(value: Any, path: _Path) -> Any:
    for step in path:
        is_there = (
            isinstance(value, list) and step < len(value)
            if isinstance(step, int)
            else isinstance(value, dict) and step in value
        )
        value = value[step] if is_there else NOT_JSON
    return value


def _equal(a: Any, b: Any) -> bool:
    """1 equals 1.0, and not true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def _share(rows: list[list[bool]]) -> Average:
    return Average([sum(row) / len(row) for row in rows], [*map(len, rows)])
