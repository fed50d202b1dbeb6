"""What the commands that read a file of rows share: opening it, reading their options, and guarding their outputs."""

import codecs
import csv
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmctl.core.errors import LlmctlError, RequestError, UsageError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import Form, clean_choices
from llmctl.data.choices_file import read_choices_file
from llmctl.data.columns import Chosen
from llmctl.files.folders import read_json

if TYPE_CHECKING:
    from llmctl.data.input_file import InputFile

AnyPath = str | Path
STANDARD_STREAM = Path("-")  # As an input it means stdin, and as an output stdout.

_CHOICE_SEPARATORS = ",，、"  # The first of these that a line holds separates its choices.
_HEAD_BYTES = 1 << 16  # How much of an existing file is read to tell what wrote it.


def canonical_encoding(name: str | None) -> str | None:
    """Returns Python's own name for an encoding, so that two spellings of it count as the same option."""
    if not name:
        return None
    try:
        "".encode(name)  # Unlike a look-up, this refuses the codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise UsageError(f"There is no encoding named {name!r}.", "Use utf-8, gbk, big5, cp1252 or the like.") from None
    return codecs.lookup(name).name


def open_rows(path: Path, chosen: Chosen, reporter: Reporter, encoding: str | None = None) -> "InputFile":
    """Opens a file of rows, or stdin if the path is "-"."""
    from llmctl.data.input_file import InputFile

    if path != STANDARD_STREAM:
        return InputFile.open(path, chosen, reporter, encoding)
    if sys.stdin.isatty():
        raise UsageError("- reads the rows from stdin, and nothing is piped in.")
    return InputFile.open(sys.stdin.buffer, chosen, reporter, encoding)


def read_form(schema_file: AnyPath | None, choices: str | Sequence[str] | None, reporter: Reporter = SILENT) -> Form:
    """Returns the form that --schema or --choices holds every answer to.

    `choices` is a list, a line of CSV, or @ and the name of a file that has one choice on each line.
    """
    if schema_file and choices is not None:
        raise UsageError("Give --schema or --choices, not both.")
    if schema_file:
        return Form(schema=_read_schema(Path(schema_file)))
    if choices is not None:
        return Form(choices=_read_choices(choices, reporter))
    return Form()


def _read_schema(path: Path) -> dict[str, Any]:
    """Reads a JSON schema, and takes off OpenAI's wrappers: read as a schema themselves, they would allow anything."""
    schema = read_json(path)
    if schema.get("type") == "json_schema":
        schema = schema.get("json_schema", schema)
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]
    return schema


def _read_choices(given: str | Sequence[str], reporter: Reporter) -> tuple[str, ...]:
    if not isinstance(given, str):
        cells = given
    elif _names_a_file(given):
        cells = read_choices_file(Path(os.path.expanduser(given[1:])), reporter)
    else:
        cells = _split_choices(given)
    choices = tuple(dict.fromkeys(cell.rstrip() for cell in cells if cell.strip()))
    if len(choices) < 2:
        fix = "As in --choices billing,bug,other, or --choices @FILE for a file that has one a line."
        raise UsageError("--choices needs two or more, with commas between them.", fix)
    try:
        return clean_choices(choices, "--choices")
    except RequestError as error:
        raise UsageError(error.message) from None


def _names_a_file(choices: str) -> bool:
    """Returns whether --choices is @FILE. A list such as "@alice,@bob" is not."""
    if not choices.startswith("@"):
        return False
    return len(_split_choices(choices)) == 1 or os.path.exists(os.path.expanduser(choices[1:]))


def _split_choices(text: str) -> list[str]:
    """Splits a line as CSV, so that a choice in quotes may hold a comma. With no ASCII comma, Chinese ones split it."""
    delimiter = next((mark for mark in _CHOICE_SEPARATORS if mark in text), ",")
    line = " ".join(text.splitlines())
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def check_replaceable(path: Path, flag: str, start_pattern: bytes, *other_files: Path | None) -> None:
    """Raises unless `flag` may write `path`, and makes its folder. Call this before the work, so that none is lost.

    An existing file is replaced only if it matches `start_pattern`, which shows that this flag wrote it.
    `other_files` are the files that the command also reads or writes.
    """
    if any(other and os.path.realpath(other) == os.path.realpath(path) for other in other_files):
        raise UsageError(f"{flag} names {path}, which this command also reads or writes.", "Name another file.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder.", f"{flag} takes the name of a file.")
    if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise UsageError(f"{flag} does not write {path.suffix} files.", "Name a .csv file, which Excel opens.")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not re.match(start_pattern, head):
            raise LlmctlError(f"{path} exists, and is not one that {flag} wrote.", "Name another file, or remove it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise LlmctlError(f"Cannot write {path}.", "Name another file.")
