"""`llmctl merge`: a stand-alone model with the adapter merged in."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmctl.api.written_lines import check_lines, setup_lines
from llmctl.cli.console import ConsoleReporter, note, safe
from llmctl.cli.facts import Line
from llmctl.cli.options import with_settings
from llmctl.cli.row_options import Encoding, PromptField, ReferenceField
from llmctl.cli.writing import CheckOption, NoCheckOption, exiting_on_signals
from llmctl.core.wording import size_text
from llmctl.settings.intent import LoadSettings

if TYPE_CHECKING:
    from llmctl.export.merge import MergedFolder


@with_settings(sampling=False)
def merge(
    settings: LoadSettings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to make. It must be new.")],
    check: CheckOption = None,
    prompt_field: PromptField = None,
    reference_field: ReferenceField = None,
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
    from llmctl.api import merge as api

    with exiting_on_signals():
        result = api.merge(
            settings,
            ConsoleReporter(),
            output=output,
            check=check,
            prompt_field=prompt_field,
            reference_field=reference_field,
            encoding=encoding,
            no_check=no_check,
        )
    _show_summary(result)
    print(safe(str(output.expanduser())))


def _show_summary(result: "MergedFolder") -> None:
    """Prints what was written and what the check found, on stderr: scripts read the folder's path from stdout."""
    lines: list[Line] = [
        ("Weights", result.dtype, size_text(result.bytes)),
        *setup_lines(result.setup, result.sampling),
    ]
    if result.head_difference is None:
        lines += check_lines(result.setup, result.kl, result.unchanged_answers, result.checked_on, result.checked_rows)
    else:
        difference = f"within {result.head_difference:.2g} of the unmerged model's"
        lines.append(("Outputs", difference, f"on {result.checked_rows} texts"))
    trial = result.prompts
    if trial and not trial.error:
        lines.append(("Prompts", f"{trial.same_prompts} of {trial.prompts} as llmctl's", f"in {trial.program}"))
    width = max(len(label) for label, _, _ in lines)
    for label, value, reason in lines:
        why = f"  ({reason})" if reason else ""
        note(f"{label:{width}}  {value}{why}", style="none")
