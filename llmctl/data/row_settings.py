"""A row's own settings: its sampling, and the adapter that answers it.

"sampling" always holds settings. A key such as "temperature" or "stop" may as well be data, and is a setting only
where the caller allows it.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llmctl.core.errors import RequestError
from llmctl.core.request import Sampling
from llmctl.data import columns
from llmctl.data.conversations import bad_row, is_structured, structured, text_of
from llmctl.data.examples import Example, ReadingVersion
from llmctl.data.row_view import Fields, RowView, is_empty

# A key of the row itself with more than this is likelier a measurement than a setting.
LIKELY_MOST = {"temperature": 2, "repetition_penalty": 3}
_IF_DATA = 'If it is data, rename the key. If it is meant, put it in "sampling": {…}.'


def with_sampling(example: Example, row: RowView, keys_are_data: bool) -> Example:
    """Adds the settings in "sampling", and unless `keys_are_data`, those among the row's own keys."""
    if not row.has(["sampling", *columns.SAMPLING]):
        return example
    unused = row.unused(example.keys)
    loose = {name: unused[name] for name in columns.SAMPLING if name in unused}
    sampling = Sampling()
    if loose and keys_are_data:
        example = example.read_since(ReadingVersion.THIRD)
    elif loose:
        sampling = _loose_sampling(loose)
        example = example.using(settings=loose)
    if is_structured(unused.get("sampling")):  # A column of plain text, such as "stratified", is data.
        sampling = _named_sampling(unused["sampling"]).over(sampling)
        example = example.using(settings=["sampling"]).read_since(ReadingVersion.THIRD)
    return replace(example, request=replace(example.request, sampling=sampling))


def with_model(example: Example, row: RowView) -> Example:
    """Adds the adapter that the row asks for. A "model" is only a hint, since it may name a hosted one.

    In a table, a column of that name is data, such as the model of a car.
    """
    if not row.has(["adapter", "model"]):
        return example
    unused = row.unused(example.keys)
    request = replace(example.request, model=text_of(unused.get("adapter"), "adapter") or None)
    hint = unused["model"] if isinstance(unused.get("model"), str) else None
    if hint and row.is_table:
        example = example.read_since(ReadingVersion.THIRD)
        hint = None
    used = [name for name, value in (("adapter", request.model), ("model", hint)) if value]
    return replace(example, request=request, model_hint=hint).using(settings=used)


def _loose_sampling(values: Fields) -> Sampling:
    """Reads settings from keys of the row itself. A value that is likelier to be data raises RequestError."""
    try:
        sampling = _sampling_of(values)
    except RequestError as error:
        raise RequestError(
            error.message, "If it is data, rename the key.", param=error.param, code=error.code
        ) from None
    for name, most in LIKELY_MOST.items():
        value = getattr(sampling, name)
        if value is not None and value > most:
            message = f'"{name}" is {value}, which as a setting would make the answer noise.'
            raise RequestError(message, _IF_DATA, param=name, code="invalid_value")
    return sampling


def _named_sampling(value: Any) -> Sampling:
    """Reads the settings in a row's "sampling". Raises RequestError."""
    settings = structured(value, "sampling")
    if not isinstance(settings, dict):
        raise bad_row('"sampling" must be an object, such as {"temperature": 0.7}.')
    values = {columns.plain(name): value for name, value in settings.items() if not is_empty(value)}
    if unknown := next((name for name in values if name not in columns.SAMPLING), None):
        raise bad_row(f'"sampling" has {unknown!r:.40}, which is no setting.', f"Use: {', '.join(columns.SAMPLING)}.")
    return _sampling_of(values)


def _sampling_of(values: Fields) -> Sampling:
    settings = {columns.SAMPLING[name]: _setting(value, name) for name, value in values.items()}
    if settings.get("ignore_eos", False) not in (True, False):
        raise RequestError("ignore_eos must be true or false.", param="ignore_eos", code="invalid_value")
    return Sampling(**settings)


def _setting(value: Any, name: str) -> Any:
    """Reads a value that a table once held: there every cell is text, and pandas writes whole numbers as 64.0."""
    if isinstance(value, str) and (name != "stop" or value.startswith('["')):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower() if name == "ignore_eos" else value)
    if isinstance(value, str) and name != "stop" and re.fullmatch(r"[-+]?\d*[.,]\d{1,2}|0,\d+|\+\d+", value):
        value = float(value.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() else value
