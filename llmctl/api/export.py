"""Writes a GGUF file for llama.cpp and Ollama. This is all that `llmctl export` does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llmctl.api.check_rows import open_check_rows
from llmctl.api.export_lines import export_lines
from llmctl.api.keywords import check_switches, checked, settings_for
from llmctl.api.row_files import AnyPath, Rows, checked_path, chosen_fields
from llmctl.api.stderr_reporter import reporter_or_stderr
from llmctl.core.display import Block, Displayed, Line, Table
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json
from llmctl.export.gguf.export import Exported, Options, export
from llmctl.settings import Settings
from llmctl.settings.options import wrong_value


@dataclass(frozen=True, repr=False)
class ExportResult(Displayed):
    """What an export wrote, what its check found, and the commands that run the file."""

    exported: Exported
    is_checked: bool

    def lines(self) -> list[Line]:
        return export_lines(self.exported, self.is_checked)

    def to_json(self) -> Json:
        """Returns the object that `export --json` prints."""
        return self.exported.to_json()

    def _blocks(self) -> Iterator[Block]:
        yield Table.of_lines(self.lines())
        yield "\n  ".join(["Run it with:", *self.exported.commands])


def export_gguf(
    adapter: AnyPath | None = None,
    *,
    output: AnyPath,
    type: str | None = None,
    check: Rows | None = None,
    prompt_field: str | None = None,
    reference_field: str | None = None,
    encoding: str | None = None,
    no_check: bool = False,
    ollama: str | None = None,
    overwrite: bool = False,
    settings: Settings | None = None,
    reporter: Reporter | None = None,
    **model_options: Any,
) -> ExportResult:
    """Writes one merged GGUF file and its Modelfile, and checks them.

    The keywords are the command's flags, and `settings` may stand in for those that choose and load the model.
    Notes, warnings and progress go to stderr, unless a `reporter` is given.

    If the check finds the file wrong, this raises, and any earlier files of those names stay.
    """
    reporter = reporter_or_stderr(reporter)
    settings = settings_for("export", model_options | {"adapter": adapter}, reporter, given=settings)
    check_switches(no_check=no_check, overwrite=overwrite)
    output_path = checked_path("output", output)
    if output_path is None:
        raise wrong_value("output", "the path of a .gguf file", repr(output))
    chosen = chosen_fields(prompt_field, reference_field)
    with open_check_rows(check, no_check, chosen, encoding, settings, reporter) as rows:
        options = Options(
            type=checked("type", type, str),
            checks=not no_check,
            check_rows=rows,
            ollama=checked("ollama", ollama, str),
            overwrite=overwrite,
        )
        return ExportResult(export(settings, output_path, options, reporter), is_checked=options.checks)
