"""llmctl merge."""

from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli.console import ConsoleReporter, out
from llmctl.cli.options import with_settings
from llmctl.settings import Settings


@with_settings(sampling=False)
def merge(
    settings: Settings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to make. It must be new.")],
) -> None:
    """Write a stand-alone model with the adapter merged in.

    The folder has safetensors weights, the tokenizer, and the template and stop tokens that the adapter was trained
    with. A QLoRA adapter is merged into the dequantised weights that it was trained on.

    \b
      llmctl merge -a out/my-lora -o my-model
    """
    from llmctl.export.merge import merge as write_merged

    output = output.expanduser()
    write_merged(settings, output, ConsoleReporter())
    out.print(str(output), soft_wrap=True)
