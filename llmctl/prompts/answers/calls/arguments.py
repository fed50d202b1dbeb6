"""Arguments that are written as bare text, where only the tool's schema can tell 12 from "12"."""

from contextlib import suppress
from typing import Any

from llmctl.prompts.answers.calls.base import bare_value, expect, json_at, text_until

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def argument_types(parameters: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a tool allows for one argument; none if it does not say."""
    properties = parameters.get("properties")
    pending = [properties.get(key)] if isinstance(properties, dict) else []
    types, followed = set(), set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        types |= {str(kind).lower() for kind in _listed(schema.get("type"))}
        values = [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]
        types |= {_TYPE_NAMES.get(type(value), "null") for value in values}
        pending += [option for word in ("anyOf", "oneOf", "allOf") for option in _listed(schema.get(word))]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(_referred(parameters, reference))
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _referred(schema: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema


def cast(text: str, types: set[str]) -> Any:
    stays_text = "string" in types and not ("null" in types and text in ("null", "None"))
    return text if stays_text else bare_value(text)


def value_until(text: str, start: int, closer: str, types: set[str], padding: str = "") -> tuple[Any, int]:
    """A value that runs up to a tag, and where the tag ends. `padding` is what the format puts on each side of it."""
    if types and "string" not in types:
        with suppress(ValueError):  # As JSON first, since a string inside it may hold the tag.
            value, end = json_at(text, start)
            return value, expect(text, end, closer)
    bare, end = text_until(text, start, closer)
    return cast(bare.removeprefix(padding).removesuffix(padding), types), end
