"""Shows the checkpoints of a run that is being watched, in the order of training."""

from llmctl.cli.compare_view import print_table
from llmctl.cli.console import err, note, out, print_line
from llmctl.evaluate.history import History
from llmctl.evaluate.verdict import Verdict

_LATEST_SHOWN = 10


def show_progress(history: History, verdict: Verdict) -> None:
    """Prints the latest checkpoints and the best so far on stderr, since stdout is for the result."""
    headings, *rows = history.table()
    first_of_latest = len(rows) - _LATEST_SHOWN
    shown = [row for index, row in enumerate(rows) if index == 0 or index >= first_of_latest or row[-1].best]
    err.print()
    print_table([headings, *shown], err)
    note(f"So far: {verdict.headline}", style="bold")
    if history.plateau:
        note(history.plateau.text, style="bold yellow")
    if warning := history.deletion_warning(verdict.best):
        note(warning, style="yellow")
    err.print()


def show_history(history: History) -> None:
    """Prints every checkpoint, above the usual result."""
    print_table(history.table())
    if history.plateau:
        print_line(history.plateau.text)
    out.print()
