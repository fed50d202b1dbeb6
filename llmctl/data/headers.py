"""A table's header: which of the first rows it is, and the names that it gives to the cells below."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from llmctl.core.errors import LlmctlError
from llmctl.data import columns
from llmctl.data.columns import Chosen
from llmctl.data.records import FENCE, Record, checked

NumberedRow = tuple[int, list[str]]  # The number of the line that a row ends on, and the row's cells.

_NAME_CHARS = 60
_NOT_A_NAME = re.compile(r"[-+\d.,%/: ]+|.*[?？!！。]")  # A number, a date or a sentence.
_COMMON_NAMES = {*columns.OF_PROMPT, *columns.REFERENCE, *columns.OF_PASSAGE, "id", "no", "index", "序号", "编号"}


@dataclass(frozen=True)
class Header:
    """The row of a table that names its columns."""

    cells: list[str]  # As `as_names` gives them.
    delimiter: str  # Empty in a workbook.
    line: int

    @cached_property
    def names(self) -> list[str]:
        """The names of the columns, with a number after any that is repeated."""
        return distinct(self.cells)

    def name_for_unnamed(self, number: int) -> str:
        """Returns a name, which no other column has, for the unnamed column with this number."""
        name = f"column_{number}"
        return distinct([*self.names, name])[-1] if name in self._taken else name

    @cached_property
    def _taken(self) -> set[str]:
        return set(self.names)


def distinct(names: Sequence[str]) -> list[str]:
    """Numbers the names that are repeated: Comment, Comment_2. Blank ones stay blank."""
    taken = set(names)
    last_numbers: dict[str, int] = {}
    result = []
    for name in names:
        if name and name in last_numbers:
            last_numbers[name] += 1
            while f"{name}_{last_numbers[name]}" in taken:
                last_numbers[name] += 1
            result.append(f"{name}_{last_numbers[name]}")
        else:
            last_numbers[name] = 1
            result.append(name)
    return result


def as_names(cells: list[str]) -> list[str]:
    """Returns cells as names: known ones in their usual spelling, and with no blank ones at the end."""
    names = [columns.plain(cell) if columns.plain(cell) in columns.KNOWN else cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def names_prompt(cells: list[str], chosen: Chosen) -> bool:
    """Returns whether one of the cells names the prompt's column."""
    wanted = _chosen_columns(chosen.for_keys(cells).prompt_names) or set(columns.PROMPT)
    return not wanted.isdisjoint(map(columns.plain, cells))


def best_header(candidates: list[Header], rows: dict[str, list[NumberedRow]]) -> Header | None:
    """Chooses among the rows that name a prompt's column. `rows` are the table's first, as each delimiter cuts them.

    The earliest with several columns is taken, unless it is only a heading or a note above a better one.
    """
    best = max(candidates, key=lambda header: (_has_several_names(header), -header.line), default=None)
    if best is None:
        return None
    for later in sorted(candidates, key=lambda header: header.line):
        if later.line > best.line and _is_better(later, best, rows[later.delimiter]):
            best = _with_names_from(best, later) if later.line == best.line + 1 else later
    return best


def no_header_error(first_rows: list[list[str]], name: str, chosen: Chosen) -> LlmctlError:
    """Returns the error for a table in which no row names a prompt's column."""
    widest = max(first_rows, key=lambda cells: len(as_names(cells)), default=[])
    seen = ", ".join(f"{cell.strip()!r:.40}" for cell in widest[: min(12, len(as_names(widest)))]) or "nothing"
    if chosen.prompt:
        wanted = " or ".join(map(repr, chosen.prompt_names))
        return LlmctlError(f"{name} has no column {wanted}.", f"It starts with {seen}.", code="no_column")
    fix = 'Name the column with --prompt-field, or add a header such as "prompt".'
    if image := next((cell.strip() for cell in widest if columns.plain(cell) in columns.IMAGES), None):
        fix = f'To ask one question of every image, pass --prompt-field "{{{image}}}Describe it."'
    return LlmctlError(
        f"{name} has no header that names a prompt's column; it starts with {seen}.", fix, code="no_column"
    )


def check_header(header: Header, name: str, chosen: Chosen) -> None:
    """Refuses two columns of one name where it matters which is meant."""
    meaningful = prompt_columns(chosen) | {*columns.REFERENCE, "rejected", "adapter", "sampling"}
    if chosen.reference:
        meaningful |= _chosen_columns([chosen.reference])
    seen = set()
    for column in map(columns.plain, header.cells):
        if column in seen and column in meaningful:
            message = f"{name}, line {header.line}: two columns are named {column!r}."
            raise LlmctlError(message, "Rename one.", code="repeated_column")
        seen.add(column)


def prompt_columns(chosen: Chosen) -> set[str]:
    """Returns the plain names of the columns that may go into a prompt."""
    return {*columns.OF_PROMPT, *_chosen_columns(chosen.prompt_names)}


def is_row(cells: list[str], header: Header) -> bool:
    """Returns whether cells are data: not blank, nor the header again, nor a code fence round the table."""
    text = "".join(cells).strip()
    return bool(text) and not FENCE.fullmatch(text) and as_names(cells) != header.cells


def record_of(line: int, cells: list[str], header: Header) -> Record:
    """Gives each cell its column's name. One in a column with no name is kept as column_N."""
    names = header.names
    if header.delimiter and any(map(str.strip, cells[len(names) :])):
        fault = f"The row has {len(cells)} cells, and the header {len(names)}."
        return Record(line, fault=f"{fault} Put quotes around text that holds {header.delimiter!r}.")
    fields = {}
    for number, (name, cell) in enumerate(zip_longest(names, map(str.strip, cells), fillvalue=""), 1):
        if name:
            fields[name] = cell
        elif cell:
            fields[header.name_for_unnamed(number)] = cell
    return checked(line, fields)


def _chosen_columns(names: list[str]) -> set[str]:
    """Returns the columns that these names may mean: "a.b" is a column, or a key inside the column "a"."""
    return {columns.plain(column) for name in names for column in (name, name.partition(".")[0])}


def _has_several_names(header: Header) -> bool:
    """Returns whether a row has several cells, all short. A row with the one word "Prompt" may be a title."""
    return sum(map(bool, header.cells)) > 1 and all(len(cell) < _NAME_CHARS for cell in header.cells)


def _is_better(later: Header, earlier: Header, rows: list[NumberedRow]) -> bool:
    """Returns whether `later` is the true header, and not data in which a word such as "question" is a label."""
    below = [cells for line, cells in rows if line > later.line]
    if (
        not below
        or not _has_several_names(later)
        or any(map(_NOT_A_NAME.fullmatch, later.cells))
        or _recurs(later, below)
    ):
        return False
    # The first column does not count, since pandas gives its index no name.
    pairs = zip_longest(earlier.cells[1:], later.cells[1:], fillvalue="")
    if any(name and not heading for heading, name in pairs):
        return True
    follows_gap = all(line != later.line - 1 for line, _ in rows)
    gain = _count_common(later) - _count_common(earlier)
    return gain > 0 or (gain == 0 and follows_gap)


def _recurs(header: Header, below: list[list[str]]) -> bool:
    """Returns whether a well-known name among a row's cells comes again in the same column, as a label would."""
    rows = (cells for cells in map(as_names, below) if cells != header.cells)
    repeats = (name for cells in rows for name, cell in zip(header.cells, cells, strict=False) if name == cell)
    return not _COMMON_NAMES.isdisjoint(map(columns.plain, repeats))


def _count_common(header: Header) -> int:
    return sum(columns.plain(cell) in _COMMON_NAMES for cell in header.cells)


def _with_names_from(heading: Header, header: Header) -> Header:
    """Names a blank column after the heading above it, as where a cell was merged across both rows."""
    pairs = zip_longest(header.cells, heading.cells, fillvalue="")
    return replace(header, cells=[name or above for name, above in pairs])
