"""Parses a script or a notebook into cells of Python."""

import ast
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import size_text
from llmctl.files.folders import read_json, read_text, shown

# Code is parsed again after each of IPython's lines is taken out. One file may take so many parses, and longer code
# counts as several.
_REPARSES = 500
_CHARS_PER_REPARSE = 8192

_FIX = "Give the script or notebook that training was started with."
_IPYTHON_LINE = re.compile(
    r"(?P<indent>[ \t]*)(?:(?P<name>\w+)\s*=\s*[!%]|[!%?]|(?:pip3?|conda|cd|ls|pwd|mkdir)\s|[\w.]+\?+\s*$)"
)
_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*%%(?P<command>.*)")
_MAGIC_WITH_PYTHON = re.compile(r"(capture|time|prun|wandb)\b|(write)?file\s.*\.py\s*$")
_ASSIGNED_NAMES = re.compile(r"^[ \t]*(\w+(?:, ?\w+)*)(?:[.\[][^=\n]*| *)=(?!=)", re.M)


@dataclass(frozen=True)
class CodeCell:
    """A cell of a notebook, or the whole of a script."""

    statements: list[ast.stmt]
    is_broken: bool = False  # It is not Python. Its statements just make the variables that it assigns unknown.
    may_not_have_run: bool = False  # The notebook shows that other cells were run, and not that this one was.


@dataclass
class _ReparseBudget:
    """How often the code of one file may still be parsed again."""

    left: int = _REPARSES

    def take(self, text: str) -> bool:
        """Charge for parsing this text again, and return whether the budget allows that."""
        self.left -= 1 + len(text) // _CHARS_PER_REPARSE
        return self.left >= 0


def read_cells(file: Path) -> list[CodeCell]:
    """Return a file's code. Raise LlmctlError if it is too large or not Python, and OSError if it is unreadable."""
    is_notebook = file.suffix.lower() == ".ipynb"
    _check_size(file, file.stat().st_size, limits.NOTEBOOK_BYTES if is_notebook else limits.SCRIPT_BYTES)
    if is_notebook:
        return _notebook_cells(file)
    try:
        return [CodeCell(_parse(read_text(file), _ReparseBudget()))]
    except SyntaxError as error:
        place = f" at line {error.lineno}" if error.lineno else ""
        raise LlmctlError(f"{shown(file)} is not valid Python{place}.", _FIX, code="bad_script") from error


def _check_size(file: Path, size: int, limit: int) -> None:
    """Raise LlmctlError if a size is over its limit."""
    if size > limit:
        raise LlmctlError(f"{shown(file)} is too large: the limit is {size_text(limit)}.", _FIX, code="bad_script")


def _notebook_cells(file: Path) -> list[CodeCell]:
    """Parse a notebook's code cells. If it shows that some were run, the others are marked as perhaps not run."""
    cells = read_json(file, "bad_script").get("cells")
    if not isinstance(cells, list):
        raise LlmctlError(f"{shown(file)} is not a notebook: it has no cells.", _FIX, code="bad_script")
    code_cells = [cell for cell in cells if isinstance(cell, dict) and cell.get("cell_type") == "code"]
    texts = [_text_of(cell) for cell in code_cells]
    _check_size(file, sum(map(len, texts)), limits.SCRIPT_BYTES)
    shows_runs = any(cell.get("execution_count") for cell in code_cells)
    reparses = _ReparseBudget()
    parsed = []
    for cell, text in zip(code_cells, texts, strict=True):
        was_run = cell.get("execution_count") or cell.get("outputs")
        parsed.append(replace(_parse_cell(text, reparses), may_not_have_run=shows_runs and not was_run))
    return parsed


def _text_of(cell: dict[str, object]) -> str:
    """Return the code in a notebook's cell, which stores it as one string or as a list of lines."""
    source = cell.get("source")
    lines = source if isinstance(source, list) else [source]
    return "".join(line for line in lines if isinstance(line, str)).replace("\r\n", "\n")


def _parse_cell(text: str, reparses: _ReparseBudget) -> CodeCell:
    """Parse a notebook's cell. One in another language, as with %%bash, has no statements.

    A cell that is not valid may have been valid when it was run, so the variables that it assigns become unknown.
    """
    magic = _CELL_MAGIC.match(text)
    if magic and not _MAGIC_WITH_PYTHON.match(magic["command"]):
        return CodeCell([])
    code = text[magic.end() :] if magic else text
    try:
        return CodeCell(_parse(_without_first_indent(code), reparses))
    except SyntaxError:
        names = [name.strip() for found in _ASSIGNED_NAMES.findall(text) for name in found.split(",")]
        forget_names = ast.Delete([ast.Name(name, ast.Del()) for name in names])
        return CodeCell([forget_names], is_broken=True)


def _without_first_indent(text: str) -> str:
    """Take the first line's indent off every line, as IPython does."""
    lines = text.lstrip("\n").split("\n")
    indent = lines[0].removesuffix(lines[0].lstrip())
    return "\n".join(line.removeprefix(indent) for line in lines)


def _parse(text: str, reparses: _ReparseBudget) -> list[ast.stmt]:
    """Parse Python that may have IPython's shell lines and magics in it. Raises SyntaxError.

    Only lines that the parser refuses are taken out, since a line of a prompt may start with "!" or "%" too. Each
    such line is charged to `reparses`, which all the cells of a file share.
    """
    lines = re.split(r"\r\n?|\n", text)
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as "\d".
                return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            if not reparses.take(text) or not _take_out_ipython(lines, error.lineno or 0):
                raise
        except (MemoryError, RecursionError, ValueError) as error:  # Nested too deeply, or not text.
            raise SyntaxError(str(error)) from error


def _take_out_ipython(lines: list[str], number: int) -> bool:
    """Replace the line with this number in `lines` if it is a shell line or a magic, and return whether it was.

    Lines that are joined to it by backslashes go with it. It becomes `pass`, or `del name` if it assigns its output.
    """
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
