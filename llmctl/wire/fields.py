"""Typed reads from a JSON body, with errors that name the field. A null counts as absent."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from llmctl.core.errors import RequestError, invalid, wrong_type
from llmctl.core.events import Finish
from llmctl.core.request import Json


def unsupported(param: str, fix: str | None = None, subcode: str | None = None) -> RequestError:
    return RequestError(f"{param} is not supported.", fix, param=param, code="unsupported_parameter", subcode=subcode)


def left_out_json(kinds: Iterable[str]) -> Json:
    """A reply's `warning`, about tools of kinds that only their makers' servers run."""
    names = ", ".join(dict.fromkeys(kinds))
    return {"warning": f"The model was not shown these kinds of tool: {names:.300}."} if names else {}


def add_warning(reply: Json, warning: str | None) -> None:
    """Puts a warning in a reply's `warning`, after any that it has."""
    if warning:
        reply["warning"] = f"{reply['warning']} {warning}" if "warning" in reply else warning


def add_remarks(reply: Json, finish: Finish) -> None:
    """Gives a reply that has only one answer the fields that OpenAI's older routes put on each choice."""
    add_warning(reply, finish.warning)
    if finish.probabilities:
        reply["probabilities"] = finish.probabilities


def optional(body: Json, key: str, *kinds: type, at: str = "", default: Any = None) -> Any:
    """`at` is the path of `body` inside the request."""
    value = body.get(key)
    if value is not None and type(value) not in kinds:
        raise wrong_type(_path(at, key), *kinds)
    return default if value is None else value


def required(body: Json, key: str, *kinds: type, at: str = "") -> Any:
    if body.get(key) is None:
        raise RequestError(f"{_path(at, key)} is required.", param=_path(at, key), code="missing_required_parameter")
    return optional(body, key, *kinds, at=at)


def one_of(body: Json, key: str, choices: Collection[str], at: str = "") -> str:
    value = required(body, key, str, at=at)
    if value not in choices:
        listed = ", ".join(choices)
        raise invalid(_path(at, key), f"one of {listed}", subcode="not_a_choice", values=[listed])
    return value


def objects(items: list[Any], at: str) -> Iterator[tuple[Json, str]]:
    """Each object of a list, with its path."""
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise wrong_type(f"{at}[{index}]", dict)
        yield item, f"{at}[{index}]"


def parts(body: Json, key: str, kinds: Collection[str], at: str = "") -> Iterator[tuple[Json, str]]:
    """Each part of some content, with its path. A string is one text part."""
    content = optional(body, key, str, list, at=at, default=[])
    for part, place in objects([text_part(content)] if isinstance(content, str) else content, _path(at, key)):
        one_of(part, "type", kinds, place)
        yield part, place


def texts(body: Json, key: str, kinds: Collection[str], at: str = "") -> list[str]:
    """The parts of content that can only be text."""
    return [required(part, "text", str, at=place) for part, place in parts(body, key, kinds, at)]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def refuse(body: Json, *keys: str) -> None:
    """For fields that would change the answer if they were honoured."""
    for key in keys:
        if body.get(key):
            raise unsupported(key)


def _path(at: str, key: str) -> str:
    return f"{at}.{key}" if at else key
