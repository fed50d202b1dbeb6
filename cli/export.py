"""`llmctl export`: one merged GGUF file, for llama.cpp and Ollama."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmctl.cli.console import ConsoleReporter, out, print_json, safe
from llmctl.cli.facts import show_facts
from llmctl.cli.options import with_settings
from llmctl.cli.row_options import Encoding, PromptField, ReferenceField
from llmctl.cli.writing import CheckOption, NoCheckOption, exiting_on_signals
from llmctl.settings.intent import LoadSettings

if TYPE_CHECKING:
    from llmctl.api.export import ExportResult

_TYPE_HELP = (
    "Q8_0, F16, BF16, Q5_0, Q4_0, or with llama-quantize a K-quant such as Q4_K_M. "
    "The default is Q8_0, or a larger type if that changes answers."
)


@with_settings
def export(
    settings: LoadSettings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NAME.gguf", help="The file to write.")],
    kind: Annotated[str | None, typer.Option("--type", metavar="TYPE", help=_TYPE_HELP)] = None,
    check: CheckOption = None,
    prompt_field: PromptField = None,
    reference_field: ReferenceField = None,
    encoding: Encoding = None,
    no_check: NoCheckOption = False,
    ollama: Annotated[str | None, typer.Option("--ollama", metavar="NAME", help="Also add it to Ollama.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the files, and Ollama's model.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Write one merged GGUF file and its Modelfile, for llama.cpp and Ollama, and check them.

    The prompt format, system prompt, stops and sampling go with it. The check measures how far the file is from the
    unmerged model, and tries it in llama-server and Ollama if they are installed. A wrong file is not kept.
    A vision model's tower goes into NAME.mmproj.gguf.

    \b
      llmctl export -a out/my-lora -o my-model.gguf
      llmctl export -a out/my-lora -o my-model.gguf --type Q4_K_M --ollama my-model
    """
    from llmctl.api.export import export_gguf

    with exiting_on_signals():
        result = export_gguf(
            settings=settings,
            reporter=ConsoleReporter(),
            output=output,
            type=kind,
            check=check,
            prompt_field=prompt_field,
            reference_field=reference_field,
            encoding=encoding,
            no_check=no_check,
            ollama=ollama,
            overwrite=overwrite,
        )
    if as_json:
        print_json(result.to_json())
    else:
        _show_summary(result)


def _show_summary(result: "ExportResult") -> None:
    """Prints what was written, what the check found, and the commands that run the file."""
    show_facts(result.lines())
    out.print("Run it with:")
    for command in result.exported.commands:
        print(f"  {safe(command)}")  # The console would turn a tab into spaces.
