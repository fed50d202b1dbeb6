"""What an answer is held to, in each of the spellings of OpenAI, vLLM and llama.cpp."""

import json
from typing import Any

from llmctl.core.errors import RequestError, invalid
from llmctl.core.request import Json, clean_choices
from llmctl.wire.fields import one_of, optional, required, unsupported

_ANY_OBJECT = {"type": "object"}
# Where each field of a Request may be given.
_AT_TOP = {"json_schema": "schema", "guided_json": "schema", "guided_regex": "regex", "guided_choice": "choices"}
_STRUCTURED = {"json": "schema", "regex": "regex", "choice": "choices"}


def format_schema(body: Json, key: str, at: str = "", under: str | None = None) -> Json | None:
    """The JSON schema that a response format asks for. OpenAI's chat completions keep it `under` another key."""
    form, at = optional(body, key, dict, at=at, default={"type": "text"}), f"{at}.{key}".lstrip(".")
    kind = one_of(form, "type", ("text", "json_object", "json_schema"), at)
    if kind == "text":
        return None
    if under and form.get("schema") is None and (kind == "json_schema" or form.get(under) is not None):
        form, at = required(form, under, dict, at=at), f"{at}.{under}"
    if kind == "json_object":
        return optional(form, "schema", dict, at=at) or dict(_ANY_OBJECT)
    return required(form, "schema", dict, at=at)


def read_form(body: Json, schema: Json | None) -> Json:
    """A Request's `schema`, `regex` or `choices`. `schema` is what the protocol's own field asks for."""
    found = {key: (field, body[key]) for key, field in _AT_TOP.items() if body.get(key) is not None}
    for key, value in optional(body, "structured_outputs", dict, default={}).items():
        if key in _STRUCTURED and value is not None:
            found[f"structured_outputs.{key}"] = (_STRUCTURED[key], value)
        elif key == "json_object" and value:
            schema = schema or dict(_ANY_OBJECT)
        elif value and not key.startswith("_") and key != "disable_fallback":
            raise unsupported(f"structured_outputs.{key:.40}")
    form = {param: {field: _value(field, value, param)} for param, (field, value) in found.items()}
    # Clients ask for any object beside the schema itself.
    if schema is not None and not (schema == _ANY_OBJECT and any("schema" in each for each in form.values())):
        form["response_format"] = {"schema": schema}
    first, *others = list(form) or [""]
    if clash := next((param for param in others if form[param] != form[first]), None):
        message = f"{first} cannot be used with {clash}."
        raise RequestError(message, param=first, code="invalid_value", subcode="two_forms", values=[first, clash])
    return form.get(first, {})


def _value(field: str, value: Any, param: str) -> Any:
    if field == "choices":
        return clean_choices(value, param)
    if field == "schema" and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise invalid(param, "a JSON schema") from None
    return required({param: value}, param, dict if field == "schema" else str)
