"""What the commands that read a file of rows share: opening it, reading their options, and guarding their outputs."""

import codecs
import csv
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmctl.api.keywords import checked
from llmctl.core.errors import LlmctlError, RequestError, UsageError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import Form, clean_choices
from llmctl.data.choices_file import read_choices_file
from llmctl.data.columns import Chosen
from llmctl.files.folders import read_json
from llmctl.settings.options import wrong_value

if TYPE_CHECKING:
    from llmctl.data.input_file import InputFile

AnyPath = str | Path
Rows = AnyPath | Iterable[Any]  # A file of rows, a list of them, or a DataFrame.
Choices = AnyPath | Iterable[str]
Schema = AnyPath | dict[str, Any]
STANDARD_STREAM = Path("-")  # As an input it means stdin, and as an output stdout.

_CHOICE_SEPARATORS = ",，、"  # The first of these that a line holds separates its choices.
_HEAD_BYTES = 1 << 16  # How much of an existing file is read to tell what wrote it.


def canonical_encoding(name: str | None) -> str | None:
    """Returns Python's own name for an encoding, so that two spellings of it count as the same option."""
    if not name:
        return None
    try:
        "".encode(name)  # Unlike a look-up, this refuses the codecs that are not for text, such as base64.
    except (LookupError, ValueError, TypeError):
        raise UsageError(f"There is no encoding named {name!r}.", "Use utf-8, gbk, big5, cp1252 or the like.") from None
    return codecs.lookup(name).name


def checked_path(name: str, value: object) -> Path | None:
    """Returns the path that the argument `name` holds, or None if it is None or empty. Raises for any other value."""
    if value is not None and not isinstance(value, str | os.PathLike):
        raise wrong_value(name, "a path", f"{value!r:.60}")
    return Path(os.path.expanduser(value)) if value else None


def path_of_rows(rows: Rows) -> Path | None:
    """Returns the file that holds the rows, or None if they are in memory."""
    return Path(os.path.expanduser(rows)) if isinstance(rows, str | os.PathLike) else None


def chosen_fields(prompt_field: object, reference_field: object) -> Chosen:
    """Returns the keys that these two keywords choose. Raises if one is not a string."""
    return Chosen(checked("prompt_field", prompt_field, str), checked("reference_field", reference_field, str))


def refuse_fields_without_rows(chosen: Chosen, flag: str) -> None:
    """Raises if keys were chosen, though `flag` gave no rows to take them from."""
    if chosen.prompt or chosen.reference:
        message = f"--prompt-field and --reference-field are for the rows of {flag}."
        raise UsageError(message, code="conflicting_options")


def open_rows(
    rows: Rows, chosen: Chosen, reporter: Reporter, encoding: str | None = None, name: str = "input"
) -> "InputFile":
    """Opens a file of rows, stdin if the path is "-", or a list or a DataFrame, which messages then call `name`."""
    from llmctl.data.in_memory import RowsInMemory
    from llmctl.data.input_file import InputFile

    path = path_of_rows(rows)
    if path is None:
        return RowsInMemory(rows, name, chosen)
    if path != STANDARD_STREAM:
        return InputFile.open(path, chosen, reporter, encoding)
    if sys.stdin.isatty():
        raise UsageError("- reads the rows from stdin, and nothing is piped in.")
    return InputFile.open(sys.stdin.buffer, chosen, reporter, encoding)


def read_form(schema: Schema | None, choices: Choices | None, reporter: Reporter = SILENT) -> Form:
    """Returns the form that --schema or --choices holds every answer to.

    `choices` is a list, a line of CSV, or @ and the name of a file that has one choice on each line.
    """
    if schema and choices is not None:
        raise UsageError("Give --schema or --choices, not both.")
    if isinstance(schema, dict):
        return Form(schema=_unwrapped(schema))
    if schema_file := checked_path("schema", schema):
        return Form(schema=_unwrapped(read_json(schema_file)))
    if choices is not None:
        return Form(choices=_read_choices(choices, reporter))
    return Form()


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a JSON schema without OpenAI's wrappers: read as a schema themselves, they would allow anything."""
    if schema.get("type") == "json_schema":
        schema = schema.get("json_schema", schema)
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]
    return schema


def _read_choices(given: Choices, reporter: Reporter) -> tuple[str, ...]:
    if isinstance(given, Path):
        cells = list(read_choices_file(given.expanduser(), reporter))
    elif not isinstance(given, str):
        cells = list(given) if isinstance(given, Iterable) else [given]
        if others := [cell for cell in cells if not isinstance(cell, str)]:
            raise wrong_value("choices", "strings", f"{others[0]!r:.60}")
    elif _names_a_file(given):
        cells = list(read_choices_file(Path(os.path.expanduser(given[1:])), reporter))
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
