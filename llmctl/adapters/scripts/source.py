"""Parses a script or a notebook into cells of Python."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import size_text
from llmctl.files.folders import read_json, read_text, shown

_REPARSES = 500  # In one file. Code is parsed again after each of IPython's lines is taken out,
_CHARS_PER_REPARSE = 8192  # and longer code counts as several.

_FIX = "Give the script or notebook that training was started with."
_IPYTHON_LINE = re.compile(
    r"(?P<indent>[ \t]*)(?:(?P<name>\w+)\s*=\s*[!%]|[!%?]|(?:pip3?|conda|cd|ls|pwd|mkdir)\s|[\w.]+\?+\s*$)"
)
_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*%%(?P<command>.*)")
_MAGIC_WITH_PYTHON = re.compile(r"(capture|time|prun|wandb)\b|(write)?file\s.*\.py\s*$")
_ASSIGNED_NAMES = re.compile(r"^[ \t]*(\w+(?:, ?\w+)*)(?:[.\[][^=\n]*| *)=(?!=)", re.M)


@dataclass(frozen=True)
class Cell:
    """A cell of a notebook, or the whole of a script."""

    statements: list[ast.stmt]
    is_broken: bool = False  # It is not Python. Its statements only make what it assigns unknown.
    is_doubtful: bool = False  # The notebook shows that other cells were run, and not that this one was.


def read_cells(file: Path) -> list[Cell]:
    """Returns a file's code. Raises LlmctlError if it is too large or not Python, and OSError if it is unreadable."""
    is_notebook = file.suffix.lower() == ".ipynb"
    _check_size(file, file.stat().st_size, limits.NOTEBOOK_BYTES if is_notebook else limits.SCRIPT_BYTES)
    if is_notebook:
        return _notebook_cells(file)
    try:
        return [Cell(_parse(read_text(file), iter(range(_REPARSES))))]
    except SyntaxError as error:
        place = f" at line {error.lineno}" if error.lineno else ""
        raise LlmctlError(f"{shown(file)} is not valid Python{place}.", _FIX, code="bad_script") from error


def _check_size(file: Path, size: int, limit: int) -> None:
    if size > limit:
        raise LlmctlError(f"{shown(file)} is too large: the limit is {size_text(limit)}.", _FIX, code="bad_script")


def _notebook_cells(file: Path) -> list[Cell]:
    cells = read_json(file, "bad_script").get("cells")
    if not isinstance(cells, list):
        raise LlmctlError(f"{shown(file)} is not a notebook: it has no cells.", _FIX, code="bad_script")
    code = [cell for cell in cells if isinstance(cell, dict) and cell.get("cell_type") == "code"]
    texts = [_text_of(cell) for cell in code]
    _check_size(file, sum(map(len, texts)), limits.SCRIPT_BYTES)
    were_run = [bool(cell.get("execution_count") or cell.get("outputs")) for cell in code]
    shows_runs = any(cell.get("execution_count") for cell in code)
    reparses = iter(range(_REPARSES))
    return [
        replace(_parse_cell(text, reparses), is_doubtful=shows_runs and not was_run)
        for text, was_run in zip(texts, were_run, strict=True)
    ]


def _text_of(cell: dict[str, object]) -> str:
    source = cell.get("source")
    lines = source if isinstance(source, list) else [source]
    return "".join(line for line in lines if isinstance(line, str)).replace("\r\n", "\n")


def _parse_cell(text: str, reparses: Iterator[int]) -> Cell:
    """Parses a cell. A broken one may have been whole when it was run, so what it assigns becomes unknown."""
    magic = _CELL_MAGIC.match(text)
    if magic and not _MAGIC_WITH_PYTHON.match(magic["command"]):
        return Cell([])
    try:
        return Cell(_parse(_without_first_indent(text[magic.end() :] if magic else text), reparses))
    except SyntaxError:
        names = [name.strip() for found in _ASSIGNED_NAMES.findall(text) for name in found.split(",")]
        return Cell([ast.Delete([ast.Name(name, ast.Del()) for name in names])], is_broken=True)


def _without_first_indent(text: str) -> str:
    """Takes the first line's indent off every line, as IPython does."""
    lines = text.lstrip("\n").split("\n")
    indent = lines[0].removesuffix(lines[0].lstrip())
    return "\n".join(line.removeprefix(indent) for line in lines)


def _parse(text: str, reparses: Iterator[int]) -> list[ast.stmt]:
    """Parses Python that may have IPython's shell lines and magics in it. Raises SyntaxError.

    Only lines that the parser refuses are taken out, since a line of a prompt may start with "!" or "%" too.
    Each takes from `reparses`, which all the cells of a file share.
    """
    lines = re.split(r"\r\n?|\n", text)
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):  # Of escapes such as "\d".
                return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            may_go_on = next(islice(reparses, len(text) // _CHARS_PER_REPARSE, None), None) is not None
            if not may_go_on or not _take_out_ipython(lines, error.lineno or 0):
                raise
        except (MemoryError, RecursionError, ValueError) as error:  # Nested too deeply, or not text.
            raise SyntaxError(str(error)) from error


def _take_out_ipython(lines: list[str], number: int) -> bool:
    """Replaces the line with this number, and those that continue it, if it is IPython's. Returns whether it was."""
    if not 0 < number <= len(lines):
        return False
    first = last = number - 1
    while first and lines[first - 1].endswith("\\"):
        first -= 1
    while last + 1 < len(lines) and lines[last].endswith("\\"):
        last += 1
    found = _IPYTHON_LINE.match(lines[first])
    if not found:
        return False
    statement = f"del {found['name']}" if found["name"] else "pass"
    lines[first : last + 1] = [found["indent"] + statement] + [""] * (last - first)
    return True
