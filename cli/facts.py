"""Prints labelled facts and the problems under them, for `inspect-adapter`, `export` and `doctor`."""

from typing import Any

from rich.table import Table
from rich.text import Text

from llmctl.cli.console import out, safe
from llmctl.core.display import Line as Line

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold"}


def show_facts(lines: list[Line]) -> None:
    """Prints each label with its value and reason. Cells wrap only on a terminal: a pipe needs whole paths."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    indent = max(len(label) for label, _, _ in lines) + 2
    for label, value, reason in lines:
        why = f"  ({safe(reason)})" if reason and reason != "unknown" else ""
        cell = Text.assemble(safe(value or "unknown"), (why, "dim"))
        if out.is_terminal:
            table.add_row(label, cell)
        else:
            print(label.ljust(indent) + cell.plain.replace("\n", "\n" + " " * indent))
    if out.is_terminal:
        out.print(table)
    out.print()


def show_problems(problems: list[dict[str, Any]]) -> None:
    """Prints each problem with its fix, or says that there are none."""
    for problem in problems:
        severity = (f"{problem['severity']}: ", _COLOURS[problem["severity"]])
        out.print(Text.assemble(severity, safe(problem["message"])), soft_wrap=True)
        if problem["fix"]:
            out.print(f"  {problem['fix']}", soft_wrap=True)
    if not problems:
        out.print("No problems found.", style="green")
