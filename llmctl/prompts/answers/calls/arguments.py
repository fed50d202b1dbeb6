"""Reads arguments that are written as bare text, where only the tool's schema can tell 12 from "12"."""

from contextlib import suppress
from typing import Any

from llmctl.prompts.answers.calls.base import bare_value, expect, json_at, text_until

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def argument_types(parameters: dict[str, Any], key: str) -> set[str]:
    """Returns the JSON types that a tool allows for one argument. The set is empty if its schema does not say."""
    properties = parameters.get("properties")
    pending = [properties.get(key)] if isinstance(properties, dict) else []
    types: set[str] = set()
    followed_references = set()  # A schema may refer to itself.
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        types |= {str(kind).lower() for kind in _as_list(schema.get("type"))}
        types |= {_type_name(value) for value in _as_list(schema.get("enum"))}
        if "const" in schema:
            types.add(_type_name(schema["const"]))
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(schema.get(keyword))
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed_references:
            followed_references.add(reference)
            pending.append(_resolve_reference(parameters, reference))
    return types


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _resolve_reference(schema: Any, reference: str) -> Any:
    """Returns the part of a schema that a reference such as "#/$defs/City" points to, or None."""
    for step in reference.split("/")[1:]:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema


def cast(text: str, types: set[str]) -> Any:
    """Returns the value that bare text stands for, in an argument that allows these JSON types."""
    is_null = "null" in types and text in ("null", "None")
    if "string" in types and not is_null:
        return text
    return bare_value(text)


def value_until(text: str, start: int, closer: str, types: set[str], padding: str = "") -> tuple[Any, int]:
    """Returns the value that runs up to the tag `closer`, and the index after that tag.

    `padding` is what the format puts on each side of a value.
    """
    if types and "string" not in types:
        with suppress(ValueError):  # JSON is tried first, since a string inside it may hold the tag.
            value, end = json_at(text, start)
            return value, expect(text, end, closer)
    bare, end = text_until(text, start, closer)
    return cast(bare.removeprefix(padding).removesuffix(padding), types), end
