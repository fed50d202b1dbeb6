"""A row's values by name, whatever the case of its keys and however deep in the row they lie."""

from collections.abc import Iterable
from typing import Any

from llmctl.core.errors import RequestError
from llmctl.data import columns
from llmctl.data.columns import Chosen
from llmctl.data.conversations import bad_row, is_conversation, parsed_cell
from llmctl.data.examples import Keys

Fields = dict[str, Any]

_KEYS_SHOWN = 12
_ABSENT = object()
_MAY_HOLD_MESSAGES = (*columns.QUESTION, *columns.WRITTEN, "chosen", "rejected")


class RowView:
    """A row whose values are looked up by plain name (see `columns.plain`).

    Making one raises RequestError if the row lacks something that --prompt-field or --reference-field names.
    """

    def __init__(self, row: Fields, chosen: Chosen, is_table: bool) -> None:
        self.chosen = chosen
        self._row = row if chosen.prompt else _with_prompt_lifted(row)
        self._names = set(map(columns.plain, self._row))
        # The row's values by plain name, without the empty ones.
        self.values = {columns.plain(name): value for name, value in self._row.items() if not is_empty(value)}
        for name in filter(None, [chosen.reference, *chosen.prompt_names]):
            self._add_nested(name)
        self.is_table = is_table
        self.cells_of_messages = self._parse_messages() if is_table else []
        # The free values are all but the one that --reference-field names, which can become nothing else.
        reference = columns.plain(chosen.reference) if chosen.reference else None
        self.free_values = {name: value for name, value in self.values.items() if name != reference}

    def has(self, names: Iterable[str]) -> bool:
        """Returns whether the row has any of these keys.

        An empty one counts, so that all the rows of a file are read in the same way.
        """
        return not self._names.isdisjoint(names)

    def unused(self, keys: Keys) -> Fields:
        """Returns the free values whose keys an example has not used yet."""
        used = keys.used
        return {name: value for name, value in self.free_values.items() if name not in used}

    def spelling(self, name: str) -> str:
        """Returns a plain name as the row spells it."""
        return next((key for key in self._row if columns.plain(key) == name), name)

    def listed_keys(self) -> str:
        return ", ".join(f"{name!r:.40}" for name in list(self._row)[:_KEYS_SHOWN]) or "none"

    def _add_nested(self, name: str) -> None:
        """Makes a name such as "reward_model.ground_truth" one of the row's own."""
        plain = columns.plain(name)
        if plain in self._names:
            return
        column, *path = plain.split(".")
        if column not in self._names:
            raise self._lacks(name)
        value = self.values.get(column)
        for step in path:
            value = _inside(parsed_cell(value), step)
        if value is _ABSENT:
            raise self._lacks(name)
        self._names.add(plain)
        if not is_empty(value):
            self.values[plain] = value

    def _parse_messages(self) -> list[str]:
        """Reads the messages that a table keeps as text in a prompt's or an answer's cell, and names those columns."""
        chosen = set(map(columns.plain, self.chosen.prompt_names))
        names = set(_MAY_HOLD_MESSAGES)
        names = names - chosen if self.chosen.is_template else names | chosen  # A template takes cells as text.
        if not self.chosen.prompt and self.has(["instruction"]):
            names.remove("input")  # Alpaca's is something to work on, even if that is a conversation.
        cells = {name: parsed_cell(self.values[name]) for name in names if isinstance(self.values.get(name), str)}
        parsed = {name: value for name, value in cells.items() if is_conversation(value)}
        self.values |= parsed
        return list(parsed)

    def _lacks(self, name: str) -> RequestError:
        return bad_row(f"The row has no {name!r}; its keys are {self.listed_keys()}.")


def first_of(values: Fields, names: Iterable[str]) -> str | None:
    """Returns the first of the names that has a value."""
    return next((name for name in names if name in values), None)


def is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _inside(value: Any, step: str) -> Any:
    """Returns an object's value by its plain name, or a list's by its index, or else _ABSENT."""
    if is_empty(value):
        return None
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return _ABSENT
    return next((item for key, item in value.items() if columns.plain(key) == step), _ABSENT)


def _with_prompt_lifted(row: Fields) -> Fields:
    """Opens the object that holds the prompt, as in {"inputs": {"question": …}}, if the row has none of its own."""
    objects = {name: value for name, value in row.items() if isinstance(value, dict)}
    others = {name: value for name, value in row.items() if name not in objects}
    if not objects or any(columns.plain(name) in (*columns.PROMPT, "chosen") for name in others):
        return row
    for name, inner in objects.items():
        if any(columns.plain(key) in (*columns.CONVERSATION, *columns.QUESTION) for key in inner):
            return {key: value for key, value in row.items() if key != name} | inner
    return row
