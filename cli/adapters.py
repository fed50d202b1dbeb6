"""`llmctl adapters`: the adapters under a folder."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from llmctl.bases.names import from_cache_path
from llmctl.cli.console import ConsoleReporter, err, out, print_json
from llmctl.cli.options import with_settings
from llmctl.files.folders import shown
from llmctl.settings import SSH
from llmctl.settings.intent import LoadSettings

Row = dict[str, Any]  # One adapter, as --json prints it.

# The table's titles after the id, each with its key in a row.
_COLUMNS = {
    "Saved": "time",
    "Type": "peft_type",
    "Method": "method",
    "Task": "task_type",
    "Base": "base",
    "Path": "path",
}
_UNLIMITED_WIDTH = 10_000


@with_settings(model=False, sampling=False, remote=(SSH,))
def adapters(
    settings: LoadSettings,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where to look.")] = ".",
    everything: Annotated[bool, typer.Option("--all", help="Add unfinished and broken ones.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List the finished adapters under a folder, newest first.

    An id from the list works as --adapter.

    \b
      llmctl adapters
      llmctl adapters saves --all
    """
    from llmctl.api.machine import machine_for

    with machine_for(settings, ConsoleReporter()) as machine:
        rows = machine.adapters(folder)
    listed = [row for row in rows if everything or row["state"] == "finished"]
    if as_json:
        print_json(listed)
    elif listed:
        _show([_for_display(row, is_local=not settings.ssh) for row in listed], with_state=everything)
    else:
        where = "this folder" if folder == "." else folder
        err.print(f"No {'finished ' if rows else ''}adapters under {where}.", soft_wrap=True)
    if len(listed) < len(rows):
        err.print(f"--all shows {len(rows) - len(listed)} more, unfinished or broken.", style="dim")


def _for_display(row: Row, is_local: bool) -> Row:
    """Returns a row with its time to the minute, a cached base under its Hub id, and a local path shortened."""
    cached_base = from_cache_path(row["base"] or "")
    return row | {
        "time": f"{datetime.fromisoformat(row['time']):%Y-%m-%d %H:%M}",
        "base": cached_base.repo if cached_base else row["base"],
        "path": shown(Path(row["path"])) if is_local else row["path"],
    }


def _show(rows: list[Row], with_state: bool) -> None:
    """Prints the adapters, as a table unless the terminal is too narrow, and then what is wrong with any."""
    table = _table(rows, with_state)
    full_width = out.measure(table, options=out.options.update_width(_UNLIMITED_WIDTH)).maximum
    if full_width <= out.width:
        out.print(table)
    elif out.is_terminal:
        _show_narrow(rows, with_state)
    else:
        table.width = full_width
        out.print(table, crop=False)
    for row in rows:
        if row["detail"]:
            out.print(f"{row['id']} is {row['state']}: {row['detail']}", style="dim", soft_wrap=True)


def _table(rows: list[Row], with_state: bool) -> Table:
    columns = _COLUMNS | {"State": "state"} if with_state else _COLUMNS
    table = Table(box=None, pad_edge=False)
    table.add_column("Id", no_wrap=True)  # It is there to be copied.
    for title in columns:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(row["id"], *(row[key] or "-" for key in columns.values()))
    return table


def _show_narrow(rows: list[Row], with_state: bool) -> None:
    """Prints two lines for each adapter, for a terminal in which a table would fold every cell."""
    for row in rows:
        facts = [row["time"], row["peft_type"], row["method"], row["task_type"], row["state"] if with_state else None]
        out.print(row["id"], style="bold", end="  ", soft_wrap=True)
        out.print("  ".join(filter(None, facts)), soft_wrap=True)
        out.print(f"  {row['path']} on {row['base'] or 'an unknown base'}", style="dim", soft_wrap=True)
