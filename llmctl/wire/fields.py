"""Reads typed fields from a JSON body, with errors that name the field.

A null counts as absent. Throughout, `at` is the path of `body` inside the request, such as "messages[2]".
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from llmctl.core.errors import RequestError, invalid, wrong_type
from llmctl.core.events import Finish
from llmctl.core.request import Json


def unsupported(param: str, fix: str | None = None, subcode: str | None = None) -> RequestError:
    return RequestError(f"{param} is not supported.", fix, param=param, code="unsupported_parameter", subcode=subcode)


def left_out_tools_json(kinds: Iterable[str]) -> Json:
    """Returns a reply's `warning` field about the kinds of tool that only their makers' servers run, if any."""
    names = ", ".join(dict.fromkeys(kinds))
    return {"warning": f"The model was not shown these kinds of tool: {names:.300}."} if names else {}


def add_warning(reply: Json, warning: str | None) -> None:
    """Puts a warning in a reply's `warning`, after any that it has."""
    if warning:
        reply["warning"] = f"{reply['warning']} {warning}" if "warning" in reply else warning


def add_remarks(reply: Json, finish: Finish) -> None:
    """Adds a Finish's remarks to a reply that has one answer, and so no choices to put them on."""
    add_warning(reply, finish.warning)
    if finish.probabilities:
        reply["probabilities"] = finish.probabilities
    if finish.score is not None:
        reply["score"] = finish.score
    if finish.confidence:
        reply |= finish.confidence.to_json()


def optional(body: Json, key: str, *kinds: type, at: str = "", default: Any = None) -> Any:
    """Returns a field, which must be of one of the types `kinds`, or `default` if the field is absent."""
    value = body.get(key)
    if value is not None and type(value) not in kinds:
        raise wrong_type(field_path(at, key), *kinds)
    return default if value is None else value


def required(body: Json, key: str, *kinds: type, at: str = "") -> Any:
    """Returns a field, which must be present and of one of the types `kinds`."""
    if body.get(key) is None:
        path = field_path(at, key)
        raise RequestError(f"{path} is required.", param=path, code="missing_required_parameter")
    return optional(body, key, *kinds, at=at)


def one_of(body: Json, key: str, choices: Collection[str], at: str = "") -> str:
    """Returns a field, which must be one of these strings."""
    value = required(body, key, str, at=at)
    if value not in choices:
        listed = ", ".join(choices)
        raise invalid(field_path(at, key), f"one of {listed}", subcode="not_a_choice", values=[listed])
    return value


def objects(items: list[Any], at: str) -> Iterator[tuple[Json, str]]:
    """Yields each item of a list, which must be an object, with its path."""
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise wrong_type(f"{at}[{index}]", dict)
        yield item, f"{at}[{index}]"


def parts(body: Json, key: str, kinds: Collection[str], at: str = "") -> Iterator[tuple[Json, str]]:
    """Yields each part of some content with its path. A part's `type` must be in `kinds`. A string is one text part."""
    content = optional(body, key, str, list, at=at, default=[])
    if isinstance(content, str):
        content = [text_part(content)]
    for part, path in objects(content, field_path(at, key)):
        one_of(part, "type", kinds, path)
        yield part, path


def texts(body: Json, key: str, kinds: Collection[str], at: str = "") -> list[str]:
    """Returns the text of each part, for content that can hold only text."""
    return [required(part, "text", str, at=path) for part, path in parts(body, key, kinds, at)]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def refuse(body: Json, *keys: str) -> None:
    """Raises RequestError if any of these fields is set. They would change the answer, so cannot just be ignored."""
    for key in keys:
        if body.get(key):
            raise unsupported(key)


def field_path(at: str, key: str) -> str:
    return f"{at}.{key}" if at else key
