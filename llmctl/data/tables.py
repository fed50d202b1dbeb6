"""Reads records from CSV and TSV files, as spreadsheets and people write them."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.data import headers
from llmctl.data.columns import UNCHOSEN, Chosen
from llmctl.data.headers import Header, NumberedRow
from llmctl.data.records import TOO_LONG, Record, lines_of

_DELIMITERS = ",\t;|，"


def find_header(head: str, name: str, suffix: str, chosen: Chosen) -> Header | None:
    """Finds the row that names a prompt's column, under any title. None means that the file is plain text."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARS))
    is_table = suffix in (".csv", ".tsv") or chosen != UNCHOSEN
    tables = {delimiter: _first_rows(head, delimiter) for delimiter in _DELIMITERS}
    candidates = [
        Header(headers.as_names(cells), delimiter, line)
        for delimiter, rows in tables.items()
        for index, (line, cells) in enumerate(rows)
        if headers.names_prompt(cells, chosen) and (is_table or _is_plainly_header(rows, index, suffix))
    ]
    if candidates:
        return headers.best_header(candidates, tables)
    if not is_table or not head.strip():
        return None
    raise headers.no_header_error([cells for rows in tables.values() for _, cells in rows[:3]], name, chosen)


def from_table(text: IO[str], header: Header, name: str) -> Iterator[Record]:
    """Yields a record for each row below the header. Raises LlmctlError for a quote that is not closed."""
    lines = _Lines(text, name)
    for _ in islice(lines, header.line):
        pass
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = lines.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(lines.row) > 1 or lines.ended:
                raise lines.unclosed_quote() from None
            cells = _loose_cells(lines.row[0], header.delimiter)
        if len(header.names) == 1 and any(map(str.strip, cells[1:])):
            cells = ["".join(lines.row)]  # With one column, nobody quotes a comma.
        if lines.too_long:
            yield Record(line, fault=TOO_LONG)
        elif headers.is_row(cells, header):
            yield headers.record_of(line, cells, header)


class _Lines:
    """Feeds the csv module, and keeps the lines of the row that it is reading."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._lines = lines_of(text)
        self._name = name
        self._lines_read = 0
        self._row_start = 0  # The number of the row's first line.
        self._row_chars = 0
        self.row: list[str] = []
        self.too_long = False  # Whether a line of the row was too long to hold.
        self.ended = False  # Whether the end of the file has been reached.

    def start_row(self) -> int:
        """Forgets the last row, and returns the number of the line on which the next one starts."""
        self.row = []
        self.too_long = False
        self._row_chars = 0
        self._row_start = self._lines_read + 1
        return self._row_start

    def unclosed_quote(self) -> LlmctlError:
        message = f"{self._name}, line {self._row_start}: a cell opens a quote that is not properly closed."
        return LlmctlError(message, 'Close it, and write "" for a quote inside a quoted cell.', code="unclosed_quote")

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        try:
            line = next(self._lines)
        except StopIteration:
            self.ended = True
            raise
        self._lines_read += 1
        if line is None:
            self.too_long = True
        self.row.append(line or "\n")
        self._row_chars += len(self.row[-1])
        if len(self.row) > 1 and self._row_chars > limits.ROW_CHARS:
            raise self.unclosed_quote()
        return self.row[-1]


def _loose_cells(line: str, delimiter: str) -> list[str]:
    """Splits a line that has text after a closing quote.

    Spaces there are only padding. Anything else means that the line's quotes are a part of its text.
    """
    cells = line.split(delimiter)
    with suppress(csv.Error):
        return next(
            csv.reader([delimiter.join(_unpadded(cells))], delimiter=delimiter, skipinitialspace=True, strict=True)
        )
    return cells


def _unpadded(cells: list[str]) -> list[str]:
    return [cell.rstrip() if cell.rstrip().endswith('"') else cell for cell in cells]


def _first_rows(head: str, delimiter: str) -> list[NumberedRow]:
    """Returns the first rows that are not blank."""
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    return list(islice(rows, limits.TITLE_ROWS + 1))


def _is_plainly_header(rows: list[NumberedRow], index: int, suffix: str) -> bool:
    """Returns whether the row at `index` looks like a header, by the widths of the rows below it.

    A file that is not named as a table must pass this, or a prompt such as "Hello, question" would be a header.
    """
    width = len(rows[index][1])
    below = [len(cells) for _, cells in rows[index + 1 :]]
    if width == 1:
        return index == 0 and bool(below) and suffix != ".txt"
    return below.count(width) * 2 > len(below)
