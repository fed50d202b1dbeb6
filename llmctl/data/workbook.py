"""Reads records from an Excel workbook."""

import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import IO

import openpyxl

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.wording import some
from llmctl.data import columns, headers
from llmctl.data.columns import Chosen
from llmctl.data.headers import Header, NumberedRow
from llmctl.data.records import TOO_LONG, Record
from llmctl.data.sheet import Sheet, cell_name, stored_rows

_RECALCULATE = "Open the workbook in Excel or LibreOffice, and save it again."


class Workbook:
    """An Excel workbook, of which the first visible sheet that has a prompt's column is read."""

    is_table = True

    def __init__(self, file: IO[bytes], name: str, chosen: Chosen, reporter: Reporter) -> None:
        archive = zipfile.ZipFile(file)
        _check_archive(archive, name)
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles and drawings that it would not save.
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        heads = {sheet: _head(stored_rows(sheet)) for sheet in sheets if sheet.sheet_state == "visible"}
        usable = {sheet: header for sheet, rows in heads.items() if (header := _find_header(rows, chosen))}
        if not usable:
            raise headers.no_header_error([cells for rows in heads.values() for _, cells in rows[:3]], name, chosen)
        first = next(iter(usable))

        # Programs that write formulas without working them out ask Excel to do so when it opens the file.
        self._sheet = Sheet(first, awaits_calculation=b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"))
        self._header = _find_header(_head(self._sheet.rows()), chosen) or usable[first]
        headers.check_header(self._header, name, chosen)
        wanted = headers.prompt_columns(chosen)
        self._prompt_columns = [
            number for number, column in enumerate(self._header.cells, 1) if columns.plain(column) in wanted
        ]

        if others := [repr(sheet.title) for sheet, rows in heads.items() if rows and sheet is not first]:
            say = reporter.warn if len(usable) > 1 else reporter.note
            say(f"Of {name}, the sheet {first.title!r} is read, and not {some(others)}.")
        if empty := [cell_name(*place) for place in sorted(self._sheet.uncalculated) if place[0] > self._header.line]:
            reporter.warn(f"{name} has formulas with no stored value, in {some(empty)}. {_RECALCULATE}")

    def records(self) -> Iterator[Record]:
        for line, cells in self._sheet.rows(after=self._header.line):
            if sum(map(len, cells)) > limits.ROW_CHARS:
                yield Record(line, fault=TOO_LONG)
            elif fault := self._formula_fault(line):
                yield replace(headers.record_of(line, cells, self._header), fault=fault)
            elif headers.is_row(cells, self._header):
                yield headers.record_of(line, cells, self._header)

    def _formula_fault(self, line: int) -> str | None:
        """Says why a formula leaves a row without a part of its prompt, if one does."""
        for column in self._prompt_columns:
            if (line, column) in self._sheet.uncalculated:
                return f"The cell {cell_name(line, column)} has a formula with no stored value. {_RECALCULATE}"
            if (line, column) in self._sheet.failed:
                return f"The cell {cell_name(line, column)} has a formula that failed."
        return None


def _check_archive(archive: zipfile.ZipFile, name: str) -> None:
    if "xl/workbook.xml" not in archive.namelist():
        raise LlmctlError(f"{name} is a zip archive, and no Excel workbook.", "Unpack it, or save it as .xlsx.")
    if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
        most = limits.WORKBOOK_BYTES // limits.MIB
        raise LlmctlError(f"{name} unpacks to more than {most} MiB.", "Save it as CSV.", code="file_too_large")


def _head(rows: Iterator[NumberedRow]) -> list[NumberedRow]:
    """Returns the rows among which the header may be."""
    return list(islice((row for row in rows if any(map(str.strip, row[1]))), limits.TITLE_ROWS + 1))


def _find_header(rows: list[NumberedRow], chosen: Chosen) -> Header | None:
    candidates = [
        Header(headers.as_names(cells), "", line) for line, cells in rows if headers.names_prompt(cells, chosen)
    ]
    return headers.best_header(candidates, {"": rows})
