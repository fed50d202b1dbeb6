"""Reads a Python program's list, DataFrame or Dataset as the rows of a file are read."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.core.digest import digest
from llmctl.data.arrow import record_of
from llmctl.data.columns import UNCHOSEN, Chosen
from llmctl.data.headers import distinct
from llmctl.data.input_file import InputFile
from llmctl.data.records import Record
from llmctl.settings.options import wrong_value


def is_data_frame(rows: object) -> bool:
    """Returns whether this is a DataFrame of pandas, without importing that: whoever has one has imported it."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(rows, pandas.DataFrame)


class RowsInMemory(InputFile):
    """Rows that stand in for a file. A row's line is its position, counted from 1."""

    def __init__(self, rows: Any, name: str, chosen: Chosen = UNCHOSEN) -> None:
        """Copies the rows. `name` is the argument that held them, for messages."""
        self.name = name
        self.chosen = chosen
        self.encoding = None
        self.folder = Path()
        self.is_table = is_data_frame(rows) or bool(_features_of(rows))
        self._files = []
        self._records = [_record(number, row) for number, row in enumerate(_plain_rows(rows, name), 1)]

    def records(self) -> Iterator[Record]:
        return iter(self._records)

    def digest(self) -> str:
        return digest([record.fields for record in self._records])


def _record(number: int, row: Any) -> Record:
    """Returns a row's record. The fault of a missing value or a number names it, since there is no JSON to blame."""
    record = record_of(number, row)
    if record.fault and not isinstance(row, Iterable):
        return replace(record, fault=f"The row must be a string, a chat or a dict, not {row!r:.60}.")
    return record


def _plain_rows(rows: Any, name: str) -> Iterable[Any]:
    """Returns each row as a string, a list of messages or a dict."""
    if is_data_frame(rows):
        return _frame_rows(rows)
    # These either have no order, or yield their columns and not their rows.
    yields_no_rows = isinstance(rows, Mapping | Set | bytes) or hasattr(rows, "columns")
    if yields_no_rows or not isinstance(rows, Iterable):
        raise wrong_value(name, "a path, a list or a DataFrame of pandas", f"this {type(rows).__name__}")
    if features := _features_of(rows):
        return _dataset_rows(rows, features)
    return rows


def _features_of(rows: object) -> Mapping[str, Any] | None:
    """Returns the types of a Dataset's columns, by name. One column of it has a single type, and counts as a list."""
    features = getattr(rows, "features", None)
    return features if isinstance(features, Mapping) else None


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """Yields a DataFrame's rows. Each of the ways in which pandas marks an empty cell becomes None."""
    names = distinct([str(column) for column in frame.columns])
    cells = frame.astype(object).where(frame.notna(), None)
    for row in cells.itertuples(index=False, name=None):
        yield dict(zip(names, row, strict=True))


def _dataset_rows(dataset: Iterable[dict[str, Any]], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the rows of a Dataset of `datasets`, with each class's name in place of its number, as its files give."""
    classes = {key: dict(enumerate(kind.names)) for key, kind in features.items() if hasattr(kind, "names")}
    for row in dataset:
        yield row | {key: names.get(row[key]) for key, names in classes.items()}
