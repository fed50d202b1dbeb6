"""Finds the answer that a row expects, where that is not the closing turn of its conversation."""

from dataclasses import replace
from typing import Any

from llmctl.data import columns
from llmctl.data.conversations import (
    NO_ANSWER,
    Answer,
    as_text,
    conversation_of,
    is_conversation,
    parsed_cell,
    split_answer,
)
from llmctl.data.examples import Caveat, Example
from llmctl.data.row_view import Fields, RowView, first_of, is_empty

_TO_AVOID = Caveat(
    "answer_to_avoid", "Rows whose label is false hold an answer to avoid, as in KTO, so they have no reference."
)


def with_reference(example: Example, row: RowView, prompt_name: str) -> Example:
    """Adds the answer from the key that --reference-field names, or else from the first of the usual ones."""
    if row.chosen.reference:
        name = columns.plain(row.chosen.reference)
        return _with_answer(example, name, row.values.get(name))
    if example.request.messages is None:  # A finished text has no answer apart, and a preference has its own.
        return example
    if example.keys.reference is None:
        unused = row.unused(example.keys)
        if usual := first_of(unused, reference_names(prompt_name)):
            example = _with_answer(example, usual, unused[usual])
        elif not row.has(columns.REFERENCE) and (nested := _nested_reference(unused)):
            example = _with_answer(example, *nested)
    return _without_answer_to_avoid(example, row) if example.keys.reference else example


def reference_names(prompt_name: str) -> tuple[str, ...]:
    """Returns the keys that may hold the answer to a prompt of this name, the likeliest first."""
    if prompt_name in (*columns.PASSAGE, "conversation"):
        return (*columns.REFERENCE, *columns.OF_PASSAGE)
    if prompt_name == "question":
        return (*columns.REFERENCE, "query")
    return columns.REFERENCE


def _with_answer(example: Example, name: str, value: Any) -> Example:
    answer = NO_ANSWER if value is None else _answer_in(value, name)
    return replace(example, answer=answer, keys=replace(example.keys, reference=name))


def _nested_reference(values: Fields) -> tuple[str, Any] | None:
    """Returns the dotted name and the value of an answer inside a column, such as verl's reward_model.ground_truth."""
    nested = {name: value for name, value in values.items() if "." in name}  # As pandas flattens them.
    for column, value in values.items():
        if column != "sampling" and isinstance(inner := parsed_cell(value), dict):
            nested |= {f"{column}.{columns.plain(key)}": item for key, item in inner.items() if not is_empty(item)}
    found = (name for key in columns.NESTED_REFERENCE for name in nested if name.endswith(f".{key}"))
    name = next(found, None)
    return (name, nested[name]) if name else None


def _answer_in(value: Any, name: str) -> Answer:
    """Returns the answer that the value of the key `name` holds. Of several right answers, it takes the first."""
    turns = value if isinstance(value, list) else [value]
    if is_conversation(turns):
        messages = conversation_of(turns, name)
        return split_answer(messages if name == "chosen" else messages[:1])[1]
    inner = parsed_cell(value) if name == "answers" else value  # Elsewhere, JSON in a cell is the answer itself.
    if isinstance(inner, dict) and inner.keys() == {"text", "answer_start"}:  # SQuAD's.
        value = inner["text"]
    elif isinstance(value, dict) and {"value", "aliases"} <= value.keys():  # TriviaQA's.
        value = value["value"]
    is_several = name in ("reference", "answers", "targets") and isinstance(value, list)
    if is_several and all(isinstance(each, str) for each in value):
        return Answer(value[0] or None) if value else NO_ANSWER
    return Answer(as_text(value))


def _without_answer_to_avoid(example: Example, row: RowView) -> Example:
    """Drops an answer that a KTO row marks as one to avoid."""
    unused = row.unused(example.keys)
    is_trls_shape = example.keys.reference in (None, "completion", *columns.CONVERSATION)
    for name in ("label", "kto_tag") if is_trls_shape else ("kto_tag",):
        verdict = str(unused.get(name)).lower()
        if verdict in ("true", "false"):
            example = example.using(other=[name])
        if verdict == "false":
            keys = example.keys
            keys = replace(keys, reference=None, other=(*keys.other, str(keys.reference)))
            return replace(example, answer=NO_ANSWER, keys=keys).with_caveat(_TO_AVOID)
    return example
