"""One sheet of an Excel workbook, as a person sees it: with its merged cells, and with formulas that lack a value."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any
from xml.etree.ElementTree import Element

from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter, range_boundaries
from openpyxl.xml.constants import SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from llmctl.data.headers import NumberedRow

Place = tuple[int, int]  # A row and a column, both from 1.

_NAMESPACE = "{" + SHEET_MAIN_NS + "}"
_ROW = _NAMESPACE + "row"
_FORMULA = _NAMESPACE + "f"
_VALUE = _NAMESPACE + "v"
_MERGE = _NAMESPACE + "mergeCell"


class Sheet:
    """A worksheet's rows, and the cells whose formulas give no value.

    openpyxl streams a sheet's values alone, so its merges and formulas are read from the XML, once.
    """

    def __init__(self, worksheet: Any, awaits_calculation: bool) -> None:
        self._worksheet = worksheet
        self._zeros: set[Place] = set()  # The formulas whose stored value is 0.
        self._has_results = False  # Whether any formula has a value other than 0.
        self._merges: dict[int, list[Place]] = defaultdict(list)  # By first row: the last row, and the first column.
        self.uncalculated: set[Place] = set()
        self.failed: set[Place] = set()  # These show #REF!, #N/A or the like.
        with worksheet._get_source() as xml:
            for _, element in iterparse(xml):
                if element.tag == _ROW:
                    self._note_formulas(element)
                    element.clear()
                elif element.tag == _MERGE:
                    self._note_merge(element.attrib["ref"])
        if awaits_calculation and not self._has_results:  # XlsxWriter, and so pandas, stores 0 for every formula.
            self.uncalculated |= self._zeros

    def rows(self, after: int = 0) -> Iterator[NumberedRow]:
        """Yields the rows below the row `after`. A cell that is merged downwards counts in each row that it spans."""
        spans: dict[int, tuple[int, str]] = {}  # By column: the last row, and the text.
        for line, cells in stored_rows(self._worksheet):
            if line <= after:
                continue
            texts = {
                column: "" if (line, column) in self.uncalculated else text for column, text in enumerate(cells, 1)
            }
            if any(map(str.strip, texts.values())):  # Otherwise this is only the lower part of one tall row.
                texts |= {column: text for column, (last_line, text) in spans.items() if line <= last_line}
            for last_line, column in self._merges.get(line, ()):
                spans[column] = last_line, texts.get(column, "")
            yield line, [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]

    def _note_formulas(self, row: Element) -> None:
        for cell in row:
            if cell.find(_FORMULA) is None or "r" not in cell.attrib:
                continue
            place = coordinate_to_tuple(cell.attrib["r"])
            value = cell.findtext(_VALUE)
            if not value and cell.get("t") not in ("str", "inlineStr"):  # A formula for text may well give "".
                self.uncalculated.add(place)
            elif cell.get("t") == "e":
                self.failed.add(place)
            elif value == "0":
                self._zeros.add(place)
            else:
                self._has_results = True

    def _note_merge(self, cells: str) -> None:
        column, first_line, _, last_line = range_boundaries(cells)
        if column and first_line and last_line and last_line > first_line:
            self._merges[first_line].append((last_line, column))


def stored_rows(worksheet: Any) -> Iterator[NumberedRow]:
    """Yields each row's values as text, with Excel's number for the row."""
    worksheet.reset_dimensions()  # Some programs write wrong ones, and rows past them would be lost.
    for line, values in enumerate(worksheet.iter_rows(values_only=True), 1):
        yield line, [_text(value) for value in values]


def cell_name(line: int, column: int) -> str:
    return f"{get_column_letter(column)}{line}"


def _text(value: Any) -> str:
    """Returns a value as a CSV of the sheet would have it, but for a number's format."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")
