"""Opens the rows that export and merge check their output on."""

from contextlib import AbstractContextManager, nullcontext

from llmctl.api.head_columns import with_heads_columns
from llmctl.api.row_files import Rows, canonical_encoding, open_rows, refuse_fields_without_rows
from llmctl.core.errors import UsageError
from llmctl.core.reporter import Reporter
from llmctl.data.columns import Chosen
from llmctl.data.input_file import InputFile
from llmctl.settings.intent import LoadSettings


def open_check_rows(
    rows: Rows | None, no_check: bool, chosen: Chosen, encoding: str | None, settings: LoadSettings, reporter: Reporter
) -> AbstractContextManager[InputFile | None]:
    """Opens the rows of --check. With none, the context holds None."""
    encoding = canonical_encoding(encoding)
    if rows is None:
        refuse_fields_without_rows(chosen, "--check")
        return nullcontext()
    if no_check:
        raise UsageError("--check and --no-check contradict each other.", code="conflicting_options")
    return open_rows(rows, with_heads_columns(chosen, settings), reporter, encoding, "check")
