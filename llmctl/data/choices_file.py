"""Reads the file of `--choices @FILE`, which has one choice on each line."""

import csv
import re
from pathlib import Path

from llmctl.core.errors import UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.wording import some
from llmctl.data.records import FENCE
from llmctl.files.folders import not_found, read_small
from llmctl.files.text import decode

_FIX = "Save it as plain text, with one choice on each line."
_END_OF_FILE = "\x1a"  # Windows' `copy` puts this at the end of the files that it joins.
_SEPARATOR_LINE = re.compile("sep=([,;|])")  # A first line that tells Excel a table's separator.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")


def read_choices_file(path: Path, reporter: Reporter) -> list[str]:
    """Returns the choices in a file, without blank lines or the spaces around a choice.

    A heading cannot be told from a choice, so a note says how many were read, and names the first.
    """
    if not path.exists():
        raise not_found("file", str(path), "--choices @FILE names a file that has one choice on each line.")
    if path.suffix.lower() == ".json":
        raise _refusal(f"--choices does not read JSON, such as {path}.")
    text = decode(read_small(path, may_be_empty=True), path, reporter.warn).removesuffix(_END_OF_FILE)
    separator = "," if path.suffix.lower() == ".csv" else "\t"
    found = []
    for number, raw_line in enumerate(text.splitlines(), 1):
        line = raw_line.lstrip("\ufeff").strip()
        if number == 1 and (declared := _SEPARATOR_LINE.fullmatch(line)):
            separator = declared[1]
        elif not FENCE.fullmatch(line):
            found.append(_choice_in(line, separator, f"{path}, line {number},"))
    choices = list(dict.fromkeys(filter(None, found)))
    if len(choices) < 2:
        raise _refusal(f"{path} has fewer than two choices.")
    reporter.note(f"{path} has {len(choices):,} choices: {some(f'{choice!r:.40}' for choice in choices)}.")
    return choices


def _choice_in(line: str, separator: str, place: str) -> str:
    """Returns a line's choice, or "" if it has none. Quotes around it come off, since spreadsheets add them."""
    if _CONTROL.search(line):
        raise _refusal(f"{place} has a control character.")
    try:
        row = next(csv.reader([line], delimiter=separator, strict=True), [])
    except csv.Error:
        raise _refusal(f"{place} starts with a quote, and does not end with its closing one.") from None
    cells = [cell for cell in row if cell.strip()]
    if len(cells) > 1:
        raise _refusal(f"{place} has more than one column.")
    return cells[0] if cells else ""


def _refusal(message: str) -> UsageError:
    return UsageError(message, _FIX, code="bad_choices_file")
