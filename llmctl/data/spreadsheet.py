"""Writes CSV that Excel opens right: Chinese as Chinese, and no cell as a formula."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmctl.files.folders import writing_whole

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)


def write_table(path: Path, names: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes a table whole or not at all. Raises LlmctlError that names the file."""
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with writing_whole(path) as file:
        # Without the byte-order mark, Excel reads the system's code page. Half of a character is kept as its escape.
        text = codecs.getwriter("utf-8-sig")(file, "backslashreplace")
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def without_formula_guard(value: Any) -> Any:
    """Returns a cell that was read back without the apostrophe that `write_table` puts before a formula."""
    is_guarded = isinstance(value, str) and value.startswith("'") and _FORMULA.match(value[1:])
    return value[1:] if is_guarded else value


def _cell(value: Any) -> str:
    """Returns a value as a cell's text, with an apostrophe in front if Excel would take it for a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
