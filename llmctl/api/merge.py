"""Writes a stand-alone model with the adapter merged in. This is all that `llmctl merge` does."""

from pathlib import Path

from llmctl.api.check_rows import open_check_rows
from llmctl.api.row_files import AnyPath, Rows, chosen_fields
from llmctl.core.reporter import SILENT, Reporter
from llmctl.export.merge import MergedFolder
from llmctl.export.merge import merge as write_merged
from llmctl.settings.intent import LoadSettings


def merge(
    settings: LoadSettings,
    reporter: Reporter = SILENT,
    *,
    output: AnyPath,
    check: Rows | None = None,
    prompt_field: str | None = None,
    reference_field: str | None = None,
    encoding: str | None = None,
    no_check: bool = False,
) -> MergedFolder:
    """Writes the merged model into the new folder `output`, and checks it. The keywords are the command's flags.

    The folder appears whole, or not at all if the check finds it wrong.
    """
    chosen = chosen_fields(prompt_field, reference_field)
    with open_check_rows(check, no_check, chosen, encoding, settings, reporter) as rows:
        return write_merged(settings, Path(output).expanduser(), reporter, checks=not no_check, check_rows=rows)
