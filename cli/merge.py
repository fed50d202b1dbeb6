"""llmctl merge."""

from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli.batch_common import Encoding
from llmctl.cli.console import ConsoleReporter, note, safe
from llmctl.cli.facts import Line
from llmctl.cli.options import with_settings
from llmctl.cli.writing import CheckOption, NoCheckOption, check_lines, exiting_on_signals, setup_lines
from llmctl.core.wording import size_text
from llmctl.settings.intent import LoadSettings


@with_settings(sampling=False)
def merge(
    settings: LoadSettings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to make. It must be new.")],
    check: CheckOption = None,
    encoding: Encoding = None,
    no_check: NoCheckOption = False,
) -> None:
    """Write a stand-alone model with the adapter merged in, and check it.

    The folder has safetensors weights, the tokenizer, and the adapter's template, stop tokens and sampling. A QLoRA
    adapter is merged into the dequantised weights. The check measures how far the folder is from the unmerged model.
    A wrong folder is not kept.

    \b
      llmctl merge -a out/my-lora -o my-model
    """
    from llmctl.export.merge import merge as write_merged
    from llmctl.export.questions import CheckFile

    output = output.expanduser()
    rows = CheckFile(check.expanduser(), encoding) if check else None
    with exiting_on_signals():
        result = write_merged(settings, output, ConsoleReporter(), checks=not no_check, check_file=rows)
    lines: list[Line] = [
        ("Weights", result.dtype, size_text(result.bytes)),
        *setup_lines(result.setup, result.sampling),
        *check_lines(result.setup, result.kl, result.unchanged_answers, result.checked_on, result.checked_rows),
    ]
    if (trial := result.prompts) and not trial.error:
        lines.append(("Prompts", f"{trial.same_prompts} of {trial.prompts} as llmctl's", f"in {trial.program}"))
    # Scripts read the folder's path from stdout, so the summary goes to stderr.
    width = max(len(label) for label, _, _ in lines)
    for label, value, reason in lines:
        note(f"{label:{width}}  {value}" + (f"  ({reason})" if reason else ""), style="none")
    print(safe(str(output)))
