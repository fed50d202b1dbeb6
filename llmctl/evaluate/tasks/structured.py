"""Answers that are JSON, or tool calls. A call is marked as an object of its name and its arguments."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from llmctl.core import limits
from llmctl.data.answer_kinds import NOT_JSON, parsed, without_thought
from llmctl.data.conversations import Answer
from llmctl.evaluate.noise import Average
from llmctl.evaluate.tasks.base import Mark, Summary, Task
from llmctl.evaluate.tasks.json_fields import MISSING, is_same, mark_fields


class Structured(Task):
    name = "json"
    metrics = ("json_valid", "json_match", "field_accuracy")
    judged_by = ("json_match", "field_accuracy", "loss")

    def __init__(self, calls_tools: bool) -> None:
        self._calls_tools = calls_tools

    def mark(self, reference: Answer, answer: Answer) -> Mark:
        text = without_thought(reference.text)
        # A program that reads bare JSON would choke on a fence, so one passes only where the reference has one too.
        wanted = parsed(text, fenced=True)
        given = parsed((answer.text or "").strip(), fenced=text.startswith("```"))
        if reference.calls or (self._calls_tools and _as_calls(wanted)):
            wanted = _plain_calls(reference.calls or _as_calls(wanted))
            given = _plain_calls(answer.calls or _as_calls(given)) or NOT_JSON
        elif self._calls_tools and not isinstance(wanted, dict | list):
            return Mark({"json_match": not answer.calls})  # The right thing is to call nothing.
        elif wanted is NOT_JSON:
            return Mark()
        is_valid = given is not NOT_JSON
        fields, invented = mark_fields(wanted, given if is_valid else MISSING)
        values = _all_values(fields, invented)
        scores = {
            "json_valid": is_valid,
            "json_match": is_same(wanted, given),
            "field_accuracy": sum(values) / len(values),
        }
        return Mark(scores, fields=fields, invented=invented)

    def summarise(self, marks: Sequence[Mark]) -> Summary:
        marks = [mark for mark in marks if mark.fields]
        common = Counter(name for mark in marks for name in mark.fields).most_common(limits.JSON_FIELDS)
        parts = {
            name: _share_right([(mark.prompt, mark.fields[name]) for mark in marks if name in mark.fields])
            for name, _ in common
        }
        rows = [(mark.prompt, _all_values(mark.fields, mark.invented)) for mark in marks]
        whole = {"field_accuracy": _share_right(rows)} if rows else {}
        return Summary(whole, parts, {"per_field": {name: part.mean for name, part in parts.items()}})


def _as_calls(value: Any) -> list[dict[str, Any]]:
    """Returns the calls in a JSON value. Some data sets, such as xLAM, write their calls as text."""
    calls = value if isinstance(value, list) else [value]
    return calls if all(isinstance(call, dict) and {"name", "arguments"} <= call.keys() for call in calls) else []


def _plain_calls(calls: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"name": call["name"], "arguments": call["arguments"]} for call in calls]


def _all_values(fields: dict[str, list[bool]], invented: list[str]) -> list[bool]:
    """Returns whether each value of a row is right. One that was made up is not."""
    return [is_right for values in fields.values() for is_right in values] + [False for _ in invented]


def _share_right(rows: list[tuple[str | None, list[bool]]]) -> Average:
    """Returns the share of right values, over rows that are each a prompt's key and its values."""
    shares = [sum(values) / len(values) for _, values in rows]
    return Average(shares, [len(values) for _, values in rows], prompts=[prompt for prompt, _ in rows])
