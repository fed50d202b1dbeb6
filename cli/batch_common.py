"""What the commands that read a file of rows share."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.data.input_file import InputFile
from llmctl.errors import UsageError
from llmctl.reporter import Reporter

PromptField = Annotated[
    str | None, typer.Option("--prompt-field", metavar="NAME", help="The key or column that holds the prompt.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Send the prompt as it is, with no template.")]


def open_source(path: Path, prompt_field: str | None, reporter: Reporter) -> InputFile:
    if str(path) == "-" and sys.stdin.isatty():
        raise UsageError("- reads the rows from stdin, and nothing is piped in.")
    return InputFile.open(sys.stdin.buffer if str(path) == "-" else path, prompt_field, reporter)


def check_not_input(output: Path, source: Path) -> None:
    if output.exists() and source.exists() and output.samefile(source):
        raise UsageError(f"{output} is the input file.", "Name another file to write.")


def print_json(value: Any, indent: int | None = 2) -> None:
    """Readable in any script, with the characters that a terminal would obey left as escapes."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    print(re.sub("[\x7f-\x9f\u202d\u202e]", lambda match: f"\\u{ord(match[0]):04x}", text), flush=True)
