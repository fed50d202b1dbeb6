"""What the commands that read a file of rows share."""

import codecs
import csv
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmctl.core.errors import LlmctlError, RequestError, UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Form, clean_choices
from llmctl.data.columns import Chosen
from llmctl.files.folders import read_json

if TYPE_CHECKING:
    from llmctl.data.input_file import InputFile


def _check_encoding(name: str | None) -> str | None:
    """Returns Python's own name for an encoding, so that two spellings of one are the same option."""
    if not name:
        return None
    try:
        "".encode(name)  # Unlike a look-up, this refuses the codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise UsageError(f"There is no encoding named {name!r}.", "Use utf-8, gbk, big5, cp1252 or the like.") from None
    return codecs.lookup(name).name


Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="The input's encoding, such as gbk or cp1251, where it cannot be told.",
        callback=_check_encoding,
    ),
]
PromptField = Annotated[
    str | None,
    typer.Option(
        "--prompt-field", metavar="NAME", help='The key or column of the prompt, or several: "{context}\\n{question}".'
    ),
]
ReferenceField = Annotated[
    str | None, typer.Option("--reference-field", metavar="NAME", help="The key or column of the right answer.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Send the prompt as it is, with no template.")]
SchemaFile = Annotated[
    Path | None, typer.Option("--schema", metavar="FILE", help="A JSON schema that every answer must fit.")
]
Choices = Annotated[
    str | None,
    typer.Option(
        "--choices", metavar="A,B,...", help="Hold each answer to one of these, and give their probabilities."
    ),
]


def open_source(path: Path, chosen: Chosen, reporter: Reporter, encoding: str | None = None) -> "InputFile":
    from llmctl.data.input_file import InputFile

    if str(path) == "-" and sys.stdin.isatty():
        raise UsageError("- reads the rows from stdin, and nothing is piped in.")
    return InputFile.open(sys.stdin.buffer if str(path) == "-" else path, chosen, reporter, encoding)


def read_form(schema_file: Path | None, choices: str | None) -> Form:
    if schema_file and choices is not None:
        raise UsageError("Give --schema or --choices, not both.")
    return Form(_read_schema(schema_file) if schema_file else None, None if choices is None else _read_choices(choices))


def _read_schema(path: Path) -> dict[str, Any]:
    schema = read_json(path)
    # OpenAI's wrappers around a schema would, taken as one, allow anything.
    if schema.get("type") == "json_schema":
        schema = schema.get("json_schema", schema)
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]
    return schema


def _read_choices(text: str) -> tuple[str, ...]:
    """A line of CSV, so that a choice in quotes may hold a comma. Chinese ones part them too, if it has no others."""
    delimiter = next((mark for mark in ",，、" if mark in text), ",")
    cells = next(csv.reader([" ".join(text.splitlines())], delimiter=delimiter, skipinitialspace=True), [])
    choices = tuple(dict.fromkeys(cell.rstrip() for cell in cells if cell.strip()))
    if len(choices) < 2:
        raise UsageError("--choices needs two or more, with commas between them.", "As in --choices billing,bug,other.")
    try:
        return clean_choices(choices, "--choices")
    except RequestError as error:
        raise UsageError(error.message) from None


def check_replaceable(path: Path, flag: str, start: bytes, *others: Path | None) -> None:
    """Before the work and not after it. A file is replaced only if its `start` shows that this flag wrote it."""
    if any(other and os.path.realpath(other) == os.path.realpath(path) for other in others):
        raise UsageError(f"{flag} names {path}, which this command also reads or writes.", "Name another file.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder.", f"{flag} takes the name of a file.")
    if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise UsageError(f"{flag} does not write {path.suffix} files.", "Name a .csv file, which Excel opens.")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(1 << 16)
        if head and not re.match(start, head):
            raise LlmctlError(f"{path} exists, and is not one that {flag} wrote.", "Name another file, or remove it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise LlmctlError(f"Cannot write {path}.", "Name another file.")


def check_not_input(output: Path, source: Path) -> None:
    if output.exists() and source.exists() and output.samefile(source):
        raise UsageError(f"{output} is the input file.", "Name another file to write.")
