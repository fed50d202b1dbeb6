"""Records from an Excel workbook: the values of its first sheet that has a prompt's column."""

import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

import openpyxl

from llmctl import limits
from llmctl.data import tables
from llmctl.data.columns import Chosen
from llmctl.data.records import TOO_LONG, Record
from llmctl.errors import LlmctlError
from llmctl.reporter import Reporter
from llmctl.wording import some


class Workbook:
    def __init__(self, file: IO[bytes], name: str, chosen: Chosen, reporter: Reporter) -> None:
        parts = zipfile.ZipFile(file).infolist()
        if not any(part.filename == "xl/workbook.xml" for part in parts):
            raise LlmctlError(f"{name} is a zip archive, and no Excel workbook.", "Unpack it, or save it as .xlsx.")
        if sum(part.file_size for part in parts) > limits.WORKBOOK_BYTES:
            most = limits.WORKBOOK_BYTES // limits.MIB
            raise LlmctlError(f"{name} unpacks to more than {most} MiB.", "Save it as CSV.")
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and drawings that it would not save.
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        heads = {
            sheet: list(islice(_rows(sheet), limits.TITLE_ROWS + 1))
            for sheet in sheets
            if sheet.sheet_state == "visible"
        }
        found = {sheet: header for sheet, rows in heads.items() if (header := tables.header_among(rows, chosen))}
        if not found:
            raise tables.no_header([cells for rows in heads.values() for _, cells in rows[:3]], name, chosen)
        self._sheet, self._header = next(iter(found.items()))
        tables.check_header(self._header, name)
        if others := [repr(sheet.title) for sheet, rows in heads.items() if rows and sheet is not self._sheet]:
            say = reporter.warn if len(found) > 1 else reporter.note
            say(f"Of {name}, the sheet {self._sheet.title!r} is read, and not {some(others)}.")

    def records(self) -> Iterator[Record]:
        for line, cells in _rows(self._sheet):
            if line > self._header.line and tables.is_row(cells, self._header):
                is_long = sum(map(len, cells)) > limits.ROW_CHARS
                yield Record(line, fault=TOO_LONG) if is_long else tables.record_of(line, cells, self._header)


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with Excel's number for it."""
    sheet.reset_dimensions()  # Some programs write wrong ones, and rows past them would be lost.
    rows = enumerate(([*map(_text, values)] for values in sheet.iter_rows(values_only=True)), 1)
    return ((line, cells) for line, cells in rows if any(map(str.strip, cells)))


def _text(value: Any) -> str:
    """As a CSV of the sheet would have it, but for a number's format."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")
