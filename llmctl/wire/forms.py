"""Reads the form that an answer is held to (a schema, a regex or choices), as OpenAI, vLLM and llama.cpp spell it."""

import json
from typing import Any

from llmctl.core.errors import RequestError, invalid
from llmctl.core.request import Json, clean_choices
from llmctl.wire.fields import field_path, one_of, optional, required, unsupported

_ANY_OBJECT = {"type": "object"}
# The field of a Request that each key sets, at the top of a body and inside its `structured_outputs`.
_TOP_KEYS = {"json_schema": "schema", "guided_json": "schema", "guided_regex": "regex", "guided_choice": "choices"}
_STRUCTURED_KEYS = {"json": "schema", "regex": "regex", "choice": "choices"}


def format_schema(body: Json, key: str, at: str = "", under: str | None = None) -> Json | None:
    """Returns the JSON schema that the response format at `key` asks for, or None for plain text.

    OpenAI's chat completions keep the schema one level down, `under` another key.
    """
    form = optional(body, key, dict, at=at, default={"type": "text"})
    path = field_path(at, key)
    kind = one_of(form, "type", ("text", "json_object", "json_schema"), path)
    if kind == "text":
        return None
    if under and form.get("schema") is None and (kind == "json_schema" or form.get(under) is not None):
        form = required(form, under, dict, at=path)
        path = field_path(path, under)
    if kind == "json_object":
        return optional(form, "schema", dict, at=path) or dict(_ANY_OBJECT)
    return required(form, "schema", dict, at=path)


def read_form(body: Json, schema: Json | None) -> Json:
    """Returns the one of a Request's `schema`, `regex` and `choices` that a body sets, if any.

    `schema` is what the protocol's own field asks for. Several spellings may be given, as long as they agree.
    """
    given = {key: (field, body[key]) for key, field in _TOP_KEYS.items() if body.get(key) is not None}
    for key, value in optional(body, "structured_outputs", dict, default={}).items():
        if key in _STRUCTURED_KEYS and value is not None:
            given[f"structured_outputs.{key}"] = (_STRUCTURED_KEYS[key], value)
        elif key == "json_object" and value:
            schema = schema or dict(_ANY_OBJECT)
        elif value and not key.startswith("_") and key != "disable_fallback":
            raise unsupported(f"structured_outputs.{key:.40}")
    forms = {param: {field: _read_value(field, value, param)} for param, (field, value) in given.items()}
    # Clients ask for "any object" beside the schema itself, which is no disagreement.
    is_redundant = schema == _ANY_OBJECT and any("schema" in form for form in forms.values())
    if schema is not None and not is_redundant:
        forms["response_format"] = {"schema": schema}
    return _agreed_form(forms)


def _agreed_form(forms: dict[str, Json]) -> Json:
    """Returns the form that all of these parameters ask for. Raises RequestError if two of them differ."""
    if not forms:
        return {}
    first, *others = forms
    for other in others:
        if forms[other] != forms[first]:
            message = f"{first} cannot be used with {other}."
            raise RequestError(message, param=first, code="invalid_value", subcode="two_forms", values=[first, other])
    return forms[first]


def _read_value(field: str, value: Any, param: str) -> Any:
    """Returns the checked value for one of a Request's three fields. A schema may be given as JSON text."""
    if field == "choices":
        return clean_choices(value, param)
    if field == "schema" and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise invalid(param, "a JSON schema") from None
    return required({param: value}, param, dict if field == "schema" else str)
