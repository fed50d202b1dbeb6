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
        _show(listed if settings.ssh else [row | {"path": shown(Path(row["path"]))} for row in listed], everything)
    else:
        where = "this folder" if folder == "." else folder
        err.print(f"No {'finished ' if rows else ''}adapters under {where}.", soft_wrap=True)
    if len(listed) < len(rows):
        err.print(f"--all shows {len(rows) - len(listed)} more, unfinished or broken.", style="dim")


def _show(rows: list[dict[str, Any]], with_state: bool) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("Id", no_wrap=True)  # It is there to be copied.
    for title in ("Saved", "Type", "Method", "Task", "Base", "Path", *(["State"] if with_state else [])):
        table.add_column(title, overflow="fold")
    rows = [row | {"base": cached.repo} if (cached := from_cache_path(row["base"] or "")) else row for row in rows]
    for row in rows:
        saved = f"{datetime.fromisoformat(row['time']):%Y-%m-%d %H:%M}"
        cells = [row["id"], saved, *(row[name] or "-" for name in ("peft_type", "method", "task_type", "base"))]
        table.add_row(*cells, row["path"], *([row["state"]] if with_state else []))
    needed = out.measure(table, options=out.options.update_width(10_000)).maximum
    if needed <= out.width:
        out.print(table)
    elif out.is_terminal:
        _show_narrow(rows, with_state)
    else:
        table.width = needed
        out.print(table, crop=False)
    for row in rows:
        if row["detail"]:
            out.print(f"{row['id']} is {row['state']}: {row['detail']}", style="dim", soft_wrap=True)


def _show_narrow(rows: list[dict[str, Any]], with_state: bool) -> None:
    """Two lines for each adapter, where a table would fold every cell."""
    for row in rows:
        saved = f"{datetime.fromisoformat(row['time']):%Y-%m-%d %H:%M}"
        facts = [saved, row["peft_type"], row["method"], row["task_type"], row["state"] if with_state else None]
        out.print(row["id"], style="bold", end="  ", soft_wrap=True)
        out.print("  ".join(filter(None, facts)), soft_wrap=True)
        out.print(f"  {row['path']} on {row['base'] or 'an unknown base'}", style="dim", soft_wrap=True)
