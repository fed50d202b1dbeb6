"""Records from CSV and TSV files, as spreadsheets and people write them."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

from llmctl import limits
from llmctl.data import columns
from llmctl.data.columns import UNCHOSEN, Chosen
from llmctl.data.records import TOO_LONG, Record, checked, lines_of
from llmctl.errors import LlmctlError

_DELIMITERS = ",\t;|，"


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str  # Empty in a workbook.
    line: int


def find_header(head: str, name: str, suffix: str, chosen: Chosen) -> Header | None:
    """The row that names a prompt's column, under any title. None means that the file is plain text."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARS))
    is_table = suffix in (".csv", ".tsv") or chosen != UNCHOSEN
    tables = {delimiter: _first_rows(head, delimiter) for delimiter in _DELIMITERS}
    found = [
        Header(_names(cells), delimiter, line)
        for delimiter, rows in tables.items()
        for index, (line, cells) in enumerate(rows)
        if _names_prompt(cells, chosen) and (is_table or _is_plainly_header(rows, index, suffix))
    ]
    if found:
        return max(found, key=_likelihood)
    if not is_table or not head.strip():
        return None
    raise no_header([cells for rows in tables.values() for _, cells in rows[:3]], name, chosen)


def header_among(rows: list[tuple[int, list[str]]], chosen: Chosen) -> Header | None:
    """Of a sheet's first rows, each with its number."""
    found = [Header(_names(cells), "", line) for line, cells in rows if _names_prompt(cells, chosen)]
    return max(found, key=_likelihood, default=None)


def no_header(first_rows: list[list[str]], name: str, chosen: Chosen) -> LlmctlError:
    widest = max(first_rows, key=lambda cells: len(_names(cells)), default=[])
    seen = ", ".join(f"{cell.strip()!r:.40}" for cell in widest[: min(12, len(_names(widest)))]) or "nothing"
    if chosen.prompt:
        return LlmctlError(
            f"{name} has no column {' or '.join(map(repr, chosen.prompt_names))}.", f"It starts with {seen}."
        )
    fix = 'Name the column with --prompt-field, or add a header such as "prompt".'
    if image := next((cell.strip() for cell in widest if columns.plain(cell) in columns.IMAGES), None):
        fix = f'To ask one question of every image, pass --prompt-field "{{{image}}}Describe it."'
    return LlmctlError(f"{name} has no header that names a prompt's column; it starts with {seen}.", fix)


def check_header(header: Header, name: str) -> None:
    names = [columns.plain(column) for column in header.names]
    for column in {*names} & {*columns.KNOWN, *columns.PROMPT, *columns.REFERENCE, *columns.SYSTEM}:
        if names.count(column) > 1:
            raise LlmctlError(f"{name}, line {header.line}: two columns are named {column!r}.", "Rename one.")


def _names_prompt(cells: list[str], chosen: Chosen) -> bool:
    return not {*map(columns.plain, chosen.prompt_names or columns.PROMPT)}.isdisjoint(map(columns.plain, cells))


def from_table(text: IO[str], header: Header, name: str) -> Iterator[Record]:
    names, lines = header.names, _Lines(text, name)
    check_header(header, name)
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
        if len(names) == 1 and any(map(str.strip, cells[1:])):
            cells = ["".join(lines.row)]  # With one column, nobody quotes a comma.
        if lines.too_long:
            yield Record(line, fault=TOO_LONG)
        elif is_row(cells, header):
            yield record_of(line, cells, header)


def is_row(cells: list[str], header: Header) -> bool:
    """Neither blank, nor the header again, nor the end of the code fence that a chat model puts round a table."""
    return "".join(cells).strip() not in ("", "```") and _names(cells) != header.names


class _Lines:
    """Feeds the csv module, and keeps the lines of the row that it is reading."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._lines, self._name = lines_of(text), name
        self._count = self._start = self._size = 0
        self.row: list[str] = []
        self.too_long = self.ended = False

    def start_row(self) -> int:
        self.row, self._size, self.too_long, self._start = [], 0, False, self._count + 1
        return self._start

    def unclosed_quote(self) -> LlmctlError:
        message = f"{self._name}, line {self._start}: a cell opens a quote that is not properly closed."
        return LlmctlError(message, 'Close it, and write "" for a quote inside a quoted cell.')

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.ended = True
        line = next(self._lines)
        self.ended, self.too_long, self._count = False, self.too_long or line is None, self._count + 1
        self.row.append(line or "\n")
        self._size += len(self.row[-1])
        if len(self.row) > 1 and self._size > limits.ROW_CHARS:
            raise self.unclosed_quote()
        return self.row[-1]


def _loose_cells(line: str, delimiter: str) -> list[str]:
    """A line with text after a closing quote: spaces are padding, and anything else means that nothing is quoted."""
    cells = line.split(delimiter)
    with suppress(csv.Error):
        return next(
            csv.reader([delimiter.join(_unpadded(cells))], delimiter=delimiter, skipinitialspace=True, strict=True)
        )
    return cells


def _unpadded(cells: list[str]) -> list[str]:
    return [cell.rstrip() if cell.rstrip().endswith('"') else cell for cell in cells]


def record_of(line: int, cells: list[str], header: Header) -> Record:
    names = header.names
    if header.delimiter and any(map(str.strip, cells[len(names) :])):
        fault = f"The row has {len(cells)} cells, and the header {len(names)}."
        return Record(line, fault=f"{fault} Put quotes around text that holds {header.delimiter!r}.")
    values = [cell.strip() for cell in cells] + [""] * len(names)
    named = enumerate(zip([*names, *[""] * (len(cells) - len(names))], values, strict=False), 1)
    return checked(line, {name or f"column_{index}": value for index, (name, value) in named if name or value})


def _names(cells: list[str]) -> list[str]:
    """Known names are given their usual spelling; the user's own keep theirs."""
    names = [columns.plain(cell) if columns.plain(cell) in columns.KNOWN else cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _likelihood(header: Header) -> tuple[bool, int]:
    """A title may be the one word "Prompt", so several columns beat one; then the earliest wins."""
    return sum(map(bool, header.names)) > 1 and all(len(name) < 60 for name in header.names), -header.line


def _first_rows(head: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Rows that are not blank, each with the line that it ends on."""
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    return list(islice(rows, limits.TITLE_ROWS + 1))


def _is_plainly_header(rows: list[tuple[int, list[str]]], index: int, suffix: str) -> bool:
    """A file not named as a table must look like one, or a prompt such as "Hello, question" would pass."""
    width, below = len(rows[index][1]), [len(cells) for _, cells in rows[index + 1 :]]
    if width == 1:
        return index == 0 and bool(below) and suffix != ".txt"
    return below.count(width) * 2 > len(below)
