"""Writes a stand-alone model with the adapter merged in. This is all that `llmctl merge` does."""

from pathlib import Path

from llmctl.api.row_files import AnyPath, canonical_encoding
from llmctl.core.reporter import SILENT, Reporter
from llmctl.export.merge import MergedFolder
from llmctl.export.merge import merge as write_merged
from llmctl.export.questions import CheckFile
from llmctl.settings.intent import LoadSettings


def merge(
    settings: LoadSettings,
    reporter: Reporter = SILENT,
    *,
    output: AnyPath,
    check: AnyPath | None = None,
    encoding: str | None = None,
    no_check: bool = False,
) -> MergedFolder:
    """Writes the merged model into the new folder `output`, and checks it. The keywords are the command's flags.

    The folder appears whole, or not at all if the check finds it wrong.
    """
    encoding = canonical_encoding(encoding)
    check_file = CheckFile(Path(check).expanduser(), encoding) if check else None
    return write_merged(settings, Path(output).expanduser(), reporter, checks=not no_check, check_file=check_file)
