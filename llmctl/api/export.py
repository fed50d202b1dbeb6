"""Writes a GGUF file for llama.cpp and Ollama. This is all that `llmctl export` does."""

from pathlib import Path

from llmctl.api.row_files import AnyPath, canonical_encoding
from llmctl.core.reporter import SILENT, Reporter
from llmctl.export.gguf.export import Exported, Options, export
from llmctl.export.questions import CheckFile
from llmctl.settings.intent import LoadSettings


def export_gguf(
    settings: LoadSettings,
    reporter: Reporter = SILENT,
    *,
    output: AnyPath,
    type: str | None = None,
    check: AnyPath | None = None,
    encoding: str | None = None,
    no_check: bool = False,
    ollama: str | None = None,
    overwrite: bool = False,
) -> Exported:
    """Writes one merged GGUF file and its Modelfile, and checks them. The keywords are the command's flags.

    If the check finds the file wrong, this raises, and any earlier files of those names stay.
    """
    encoding = canonical_encoding(encoding)
    check_file = CheckFile(Path(check).expanduser(), encoding) if check else None
    options = Options(type=type, checks=not no_check, check_file=check_file, ollama=ollama, overwrite=overwrite)
    return export(settings, Path(output).expanduser(), options, reporter)
