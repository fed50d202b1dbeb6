"""Reads the file of `--choices @FILE`, which has one choice on each line."""

import csv
from pathlib import Path

from llmctl.core.errors import UsageError
from llmctl.core.reporter import Reporter
from llmctl.files.folders import not_found, read_small
from llmctl.files.text import decode

_FIX = "Save it as plain text, with one choice on each line."
_END_OF_FILE = "\x1a"  # Windows' `copy` puts this at the end of the files that it joins.


def read_choices_file(path: Path, reporter: Reporter) -> list[str]:
    """Returns the choices in a file, without blank lines or the spaces around a choice."""
    if not path.exists():
        raise not_found("file", str(path), "--choices @FILE names a file that has one choice on each line.")
    text = decode(read_small(path, may_be_empty=True), path, reporter.warn)
    lines = [line.strip().lstrip("\ufeff") for line in text.removesuffix(_END_OF_FILE).splitlines()]
    if path.suffix.lower() == ".json":
        raise UsageError(f"--choices does not read JSON, such as {path}.", _FIX, code="bad_choices")
    choices = [_choice_in(line, number, path) for number, line in enumerate(lines, 1) if line]
    if len(set(choices)) < 2:
        raise UsageError(f"{path} must have two or more choices, one on each line.", code="bad_choices")
    return choices


def _choice_in(line: str, number: int, path: Path) -> str:
    """Returns a line's choice. Quotes around it are taken off, since a spreadsheet puts them around a comma."""
    if "\t" in line:
        raise UsageError(f"{path}, line {number}, has more than one column.", _FIX, code="bad_choices")
    if line.startswith('"') and line.endswith('"'):
        cells = next(csv.reader([line]))
        if len(cells) == 1:
            return cells[0]
    return line
